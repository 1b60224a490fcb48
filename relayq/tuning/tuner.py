"""From a float module and a profile to a calibrated module: the methods, then the search."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from relayq import ops
from relayq.errors import Error, PerformanceWarning, warn
from relayq.ir import IRModule, Node
from relayq.ops.formats import FLOAT32, STATIC_INT16, STATIC_UINT8, Format
from relayq.passes.quantization.annotation.annotate import Plan
from relayq.passes.quantization.annotation.rules import Ladders
from relayq.passes.quantization.attributes import ACCURACY, SIZES
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import choice_name, is_layer, nested_nodes, node_macs
from relayq.passes.quantization.methods.balancing import Balance, Group, equalizable, smoothable
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.realization.sharing import sharing_weights
from relayq.passes.quantization.recipe import (
    BIAS_CORRECTION,
    EQUALIZE,
    ERROR_FEEDBACK,
    SMOOTH,
    Recipe,
)
from relayq.passes.quantization.traits import is_depthwise
from relayq.runtime.language import language_of
from relayq.tuning import costs
from relayq.tuning.building import Builder
from relayq.tuning.checking import Checker
from relayq.tuning.constants import (
    AMPLE_DB,
    CHANCE_DB,
    DEFAULT_DB,
    LEAST_INTEGER_SHARE,
    RUINED_DB,
)
from relayq.tuning.diagnosis import report_ruin, report_unmeasured
from relayq.tuning.evidence import gating_layers, last_layers, unseen_tensors, weigh
from relayq.tuning.fallback import with_bounds
from relayq.tuning.goals import Goal, SqnrGoal, Verdict
from relayq.tuning.methods.balancing import best_balances, rescaled_statistics
from relayq.tuning.methods.output_bias import recentred
from relayq.tuning.noise import Noise, ratio_at
from relayq.tuning.search import Search, Trial
from relayq.tuning.sensitivity import Unit, sensitivities
from relayq.tuning.twins import Site, Step, Stored, Twins

_UNSEEN = "Calibration did not show the range of its input."
_NO_DATA = "There was no calibration data."
_ONE_ROW = "Generating gives it one row, so int16 takes no longer than fetching its weights."
# A layer is named as a cause of ruin if it makes this share of the noise.
_GUILTY_SHARE = 1 / 12


def without_data(mod: IRModule, config: QConfig) -> IRModule:
    """Run-time scales suit inputs of any size, where the options allow them."""
    ladders = Ladders(mod.main, config)
    recipe = ladders.first_recipe()
    if config.allows_rows:
        layers = [node for node, _ in nested_nodes(mod.main) if is_layer(node)]
        recipe = _at_run_time(recipe, ladders, layers, _NO_DATA)
        if any(node.op is not ops.attention and _is_static(recipe, node) for node in layers):
            raise Error("int16 has scales that are fixed in advance, so it needs calibration data")
    elif config.calibrate_mode == "auto":
        warn(
            "there is no calibration data, and the options rule out run-time scales, so "
            f"activations are clipped at {config.global_scale:g} whatever their range: pass a "
            "dataset, or calibrate_mode='global_scale' to accept this"
        )
    return Builder(mod, None, (), config).build(recipe)


def tune(mod: IRModule, profile: Profile, config: QConfig, metric: Goal | None = None) -> IRModule:
    """A calibrated module that records its recipe and its accuracy. A terminal shows progress."""
    form = "{l_bar}{bar}| {elapsed}"
    with tqdm(total=1, desc="choosing formats", bar_format=form, disable=None, leave=False) as bar:
        return _Tuner(mod, profile, config, metric, bar.update).result()


class _Tuner:
    def __init__(
        self,
        mod: IRModule,
        profile: Profile,
        config: QConfig,
        metric: Goal | None,
        advance: Callable[[float], object],
    ) -> None:
        self._config, self._advance, self._sizes = config, advance, profile.sizes
        self._evidence = weigh(profile, mod.main, config)
        self._ladders = Ladders(mod.main, config)
        self._plain, self._generates = mod, language_of(mod) is not None
        self._checker = Checker(mod, self._evidence, config)
        self._goal = metric or self._sqnr_goal()
        mod = mod.with_attrs(**{SIZES: tuple(profile.sizes.items())})
        self._builder = Builder(mod, self._evidence.profile, self._evidence.fitting, config)
        self._nodes: dict[str, list[Node]] = {}
        for node, _ in nested_nodes(mod.main):
            if is_layer(node) or node.op is ops.take:
                self._nodes.setdefault(choice_name(node), []).append(node)
        self._sharing = sharing_weights(mod.main)
        advance(0.1)

    def result(self) -> IRModule:
        config, trial = self._config, self._with_methods(self._first_recipe())
        self._advance(0.2)
        trial = trial._replace(verdict=self._goal(trial.calibrated, trial.noise))
        if not trial.verdict.is_met and (config.calibrate_mode == "auto" or config.has_budget):
            if self._ladders.allows_wide and not (config.adaptive or config.has_budget):
                # Bytes ruin this integer core. As it must pay for int16, it may as well be right.
                self._goal = self._sqnr_goal(has_int16=True)
                trial = trial._replace(verdict=self._goal(trial.calibrated, trial.noise))
            trial = self._searched(trial)
        if config.calibrate_mode == "auto" and config.bias_correction and not config.metric:
            trial = self._recentred(trial)
        self._report(trial)
        is_wary = config.min_sqnr_db is not None
        estimates = self._checker.estimates((trial if is_wary else self._wary(trial)).noise)
        result = trial.calibrated.with_attrs(**{ACCURACY: tuple(estimates.items())})
        return with_bounds(result, self._plain, self._evidence) if config.adaptive else result

    def _sqnr_goal(self, has_int16: bool = False) -> Goal:
        config, checker = self._config, self._checker
        if config.min_sqnr_db is not None:
            if not checker.judged:
                raise Error("a budget needs a float output to measure, and this model has none")
            if not checker.held_out:
                raise Error("min_sqnr_db needs two different samples or more: one to check on")
            return SqnrGoal(
                config.min_sqnr_db, f"min_sqnr_db={config.min_sqnr_db:g}", checker.labels
            )
        # Fewer bits, or integers throughout, are what the user asked for, as long as they work.
        is_coarse = (
            not (config.adaptive or has_int16) or min(config.nbit_input, config.nbit_weight) < 8
        )
        wanted = RUINED_DB if is_coarse else DEFAULT_DB
        return SqnrGoal(wanted, f"the goal of {wanted:g} dB", checker.labels)

    def _first_recipe(self) -> Recipe:
        config, recipe = self._config, self._ladders.first_recipe()
        if config.calibrate_mode != "auto":
            return recipe
        function = self._builder.mod.main
        unseen = unseen_tensors(self._evidence, function)
        blind = [x for x in function.nodes if is_layer(x) and x.inputs[0] in unseen]
        recipe = _at_run_time(recipe, self._ladders, blind + gating_layers(function), _UNSEEN)
        if self._generates and config.allows_rows:
            heads = map(choice_name, last_layers(self._checker.judged))
            wide = {
                name: STATIC_INT16 for name in heads if STATIC_INT16 in self._ladders.rungs[name]
            }
            recipe = recipe.with_inputs(wide, _ONE_ROW)
        return recipe.with_method(BIAS_CORRECTION, recipe.layers if config.bias_correction else ())

    def _with_methods(self, recipe: Recipe) -> Trial:
        """A layer's own error chooses its methods. Only the outputs can overrule that."""
        config, fitting = self._config, self._evidence.fitting
        if config.adaptive and config.smooth:
            plan = Plan(self._builder.mod.main, recipe)
            balances = best_balances(plan, self._unshared(smoothable(plan)), fitting)
            self._builder = self._builder.balanced(balances, {})
            recipe = recipe.with_method(SMOOTH, _names(list(balances)))
        best = self._checked(recipe, self._builder)
        if config.adaptive and config.equalize and best.noise.sqnr_db < DEFAULT_DB + AMPLE_DB:
            best = self._equalized(best)
        if config.calibrate_mode == "auto" and config.error_feedback:
            fed = best.recipe.with_method(ERROR_FEEDBACK, recipe.layers.keys() - self._sharing)
            trial = self._checked(fed, self._builder)
            # Ruined outputs cannot tell good weights from bad, and the search will need good ones.
            is_worse = RUINED_DB < best.noise.sqnr_db >= trial.noise.sqnr_db + CHANCE_DB
            best = best if is_worse else trial
        return best

    def _equalized(self, start: Trial) -> Trial:
        """A gain that no rescale can take is a float step, which only a short output is worth."""
        function, fitting = self._builder.mod.main, self._evidence.fitting
        plan, profile = Plan(function, start.recipe), self._builder.profile
        pinned = (
            {x for x, seen in profile.by_node(function).items() if seen.pinned} if profile else ()
        )
        groups = equalizable(
            plan, pinned, integer_only=start.noise.sqnr_db > DEFAULT_DB + CHANCE_DB
        )
        balances = best_balances(plan, self._unshared(groups), fitting)
        rescaled = rescaled_statistics(function, balances, fitting)

        def applied(chosen: Mapping[Group, Balance]) -> tuple[Trial, Builder]:
            builder = self._builder.balanced(chosen, rescaled)
            recipe = start.recipe.with_method(EQUALIZE, _names(list(chosen)))
            return self._checked(recipe, builder) if chosen else start, builder

        trial, builder = applied(balances)
        if trial.noise.sqnr_db < max(start.noise.sqnr_db + CHANCE_DB, RUINED_DB):
            # Gains cost a depthwise layer's weights nothing, so they help in any format.
            is_short = start.noise.sqnr_db < DEFAULT_DB
            free = {g: b for g, b in balances.items() if is_short and all(map(is_depthwise, g))}
            if len(free) < len(balances):
                trial, builder = applied(free)
        self._builder = builder
        return trial

    def _recentred(self, trial: Trial) -> Trial:
        mod, checker = trial.calibrated, self._checker
        main = recentred(mod.main, self._evidence.fitting, lambda: checker.runner(mod))
        if main is mod.main:
            return trial
        shifted = mod.with_main(main)
        noise = checker.noise(shifted)
        is_better = noise.worst < trial.noise.worst
        return trial._replace(calibrated=shifted, noise=noise) if is_better else trial

    def _unshared(self, groups: Sequence[Group]) -> list[Group]:
        """A method would give a layer weights of its own, where it shares them."""
        return [group for group in groups if self._sharing.isdisjoint(_names([group]))]

    def _checked(self, recipe: Recipe, builder: Builder) -> Trial:
        calibrated = builder.build(recipe)
        trial = Trial(recipe, calibrated, self._checker.noise(calibrated), Verdict(False, 0, ""))
        return trial if self._config.min_sqnr_db is None else self._wary(trial)

    def _wary(self, trial: Trial) -> Trial:
        """With the clipping that a named mode's ranges spare the samples which set them."""
        if self._evidence.narrower is None:
            return trial
        builder = Builder(self._builder.mod, self._evidence.narrower, (), self._config)
        clipped = self._checker.noise(builder.build(trial.recipe))
        ratios = np.maximum(trial.noise.ratios, clipped.ratios)
        return trial._replace(noise=trial.noise._replace(ratios=ratios))

    def _searched(self, start: Trial) -> Trial:
        goal, checks = self._goal, self._checker.affordable

        self._builder.observe_inputs()
        twins = Twins(start.calibrated.main, self._builder.profile, self._config)
        sites = twins.sites()

        def attempt(step: Step) -> Trial:
            formats = {site: each for site, each in step.items() if isinstance(site, str)}
            floats = [
                x.key for x, each in step.items() if isinstance(x, Stored) and each == FLOAT32
            ]
            recipe = start.recipe.with_inputs(formats, f"A coarser format would miss {goal.text}.")
            trial = self._checked(recipe.with_unrounded(floats), self._builder)
            self._advance(0.3 / checks)
            return trial._replace(verdict=goal(trial.calibrated, trial.noise))

        def cost(site: Site, input: Format) -> float:
            price = costs.tensor_cost if isinstance(site, Stored) else costs.layer_cost
            # Generating reads all the weights for each single token.
            return price(sites[site], input, {} if self._generates else self._sizes)

        units = self._units(twins, {site: self._ladder(site, start.recipe) for site in sites})
        found = Search(units, cost, attempt, goal, checks).run(start)
        if not found.verdict.is_met and self._config.has_budget:
            raise Error(
                f"{goal.text} cannot be met, even with the most precise formats allowed: "
                f"the best reached is {found.verdict.text}, and with no layer changed it is "
                f"{start.verdict.text}; ask for less"
            )
        if found.noise.sqnr_db < start.noise.sqnr_db + CHANCE_DB and not found.verdict.is_met:
            return start
        self._warn_if_slow(start, found)
        return found

    def _ladder(self, site: Site, recipe: Recipe) -> Sequence[Format]:
        """From the present format up."""
        if isinstance(site, Stored):
            is_bound = self._config.partition_conversions == "fully_integral"
            return [STATIC_UINT8] if is_bound else [STATIC_UINT8, FLOAT32]
        choice, rungs = recipe.layers[site], self._ladders.rungs[site]
        higher = rungs[rungs.index(choice.input) :]
        return [x for x in higher if choice.reason != _UNSEEN or x.is_dynamic or x == FLOAT32]

    def _units(self, twins: Twins, ladders: Mapping[Site, Sequence[Format]]) -> list[Unit]:
        def advance(share: float) -> None:
            self._advance(0.4 * share)

        return sensitivities(twins, ladders, self._checker, self._sizes, advance, self._generates)

    def _warn_if_slow(self, start: Trial, found: Trial) -> None:
        before, after = (self._integer_macs(trial.recipe) for trial in (start, found))
        # A budget asks for float where it is needed.
        if after < LEAST_INTEGER_SHARE * before and not (after and self._config.has_budget):
            left = (
                f"only {after / before:.0%} of the multiply-adds integer"
                if after
                else "no layer in int8"
            )
            warn(
                f"{self._goal.text} leaves {left}, because only float is accurate enough; with no "
                f"layer changed the model reaches {start.verdict.text}",
                PerformanceWarning,
            )

    def _integer_macs(self, recipe: Recipe) -> int:
        integer = (name for name, choice in recipe.layers.items() if choice.input.is_integer)
        nodes = (node for name in integer for node in self._nodes[name])
        return sum(node_macs(node, self._sizes) for node in nodes if node.op is not ops.attention)

    def _report(self, trial: Trial) -> None:
        noise, labels = trial.noise, self._checker.labels
        varying = [
            n for n in noise.unmeasured if any(s.results[n].size for s in self._checker.samples)
        ]
        if varying and self._config.min_sqnr_db is not None:
            raise Error(
                f"{self._goal.text} cannot be checked: the data decides the size of "
                f"{labels[varying[0]]!r}, which was never the float model's; give a metric"
            )
        if varying:
            report_unmeasured([labels[index] for index in varying])
        if noise.sqnr_db < RUINED_DB:
            report_ruin(
                labels[noise.worst_tensor], noise.sqnr_db, self._guilty(trial), self._config
            )

    def _guilty(self, trial: Trial) -> list[str]:
        least = min(trial.noise.worst * _GUILTY_SHARE, ratio_at(RUINED_DB))
        twins = Twins(trial.calibrated.main, self._builder.profile, self._config)
        layers = {x: [trial.recipe.layers[x].input] for x in twins.sites() if isinstance(x, str)}
        units = self._units(twins, dict(layers.items()))
        own = sorted(
            ((Noise(u.noises[0]).worst, [*map(str, u.steps[0])]) for u in units), reverse=True
        )
        return [name for noise, names in own if noise > least for name in names]


def _at_run_time(recipe: Recipe, ladders: Ladders, layers: Sequence[Node], reason: str) -> Recipe:
    """With run-time scales for those of the layers that can have them."""
    static = [choice_name(node) for node in layers if _is_static(recipe, node)]
    found = {name: [each for each in ladders.rungs[name] if each.is_dynamic] for name in static}
    return recipe.with_inputs({name: each[0] for name, each in found.items() if each}, reason)


def _is_static(recipe: Recipe, layer: Node) -> bool:
    chosen = recipe.layers[choice_name(layer)].input
    return chosen.is_integer and not chosen.is_dynamic


def _names(groups: Sequence[Group]) -> list[str]:
    return [choice_name(layer) for group in groups for layer in group]
