"""From a float module and a profile to a calibrated module: the methods, then the search."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tqdm import tqdm

from relayq import ops
from relayq.errors import Error, PerformanceWarning, warn
from relayq.ir import IRModule, Node
from relayq.ops.formats import FLOAT32, STATIC_INT16, STATIC_UINT8, Format
from relayq.passes.quantization.annotation.candidates import Candidates
from relayq.passes.quantization.attributes import ACCURACY
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.imported.four_bits import given_blocks, nearest_groups
from relayq.passes.quantization.layers import choice_name, is_layer, nested_nodes, node_macs
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.recipe import (
    BIAS_CORRECTION,
    Recipe,
)
from relayq.tuning import costs
from relayq.tuning.building import Builder
from relayq.tuning.constants import (
    BESIDE_INT4_DB,
    CHANCE_DB,
    DEFAULT_DB,
    LEAST_INTEGER_SHARE,
    RUINED_DB,
    RUINED_TEXT_DB,
)
from relayq.tuning.data_split import gating_layers, last_layers, unseen_tensors
from relayq.tuning.diagnosis import report_ruin, report_unmeasured
from relayq.tuning.fallback import with_bounds
from relayq.tuning.goals import Goal, SqnrGoal
from relayq.tuning.layerwise import Site, Step, Stored
from relayq.tuning.methods.choosing import with_balances, with_feedback, with_output_bias
from relayq.tuning.noise import ratio_at
from relayq.tuning.search import Search, Trial
from relayq.tuning.trials import Trials, with_verdict
from relayq.tuning.weight_bits import with_given_int4, with_int4

_UNSEEN = "Calibration did not show the range of its input."
_NO_DATA = "There was no calibration data."
_ONE_ROW = "Generating gives it one row, so int16 takes no longer than fetching its weights."
# A layer is named as a cause of ruin if it makes this share of the noise.
_GUILTY_SHARE = 1 / 12


def without_data(mod: IRModule, config: QConfig) -> IRModule:
    """Run-time scales suit inputs of any size, where the options allow them."""
    candidates = Candidates(mod.main, config)
    recipe = _with_given_int4(candidates.first_recipe(), mod)
    if not config.packs_weights:
        recipe = recipe.with_int4(recipe.given_int4)
    if config.allows_rows:
        layers = [node for node, _ in nested_nodes(mod.main) if is_layer(node)]
        recipe = _at_run_time(recipe, candidates, layers, _NO_DATA)
        if any(node.op is not ops.attention and _is_static(recipe, node) for node in layers):
            what = "a convolution for target='onnx'" if config.for_onnx else "int16"
            raise Error(
                f"{what} has scales that are fixed in advance, so it needs calibration data"
            )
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
        return _Tuner(mod, Trials(mod, profile, config, bar.update), metric).result()


class _Tuner:
    def __init__(self, mod: IRModule, trials: Trials, metric: Goal | None) -> None:
        self._plain, self._trials, self._config = mod, trials, trials.config
        self._candidates, self._checker = Candidates(mod.main, trials.config), trials.checker
        self._goal = metric or self._sqnr_goal()
        trials.advance(0.1)

    def result(self) -> IRModule:
        config, trials, recipe = self._config, self._trials, self._first_recipe()
        if config.calibrate_mode != "auto" and not config.has_budget:
            trial = trials.checked(recipe)
        else:
            trial = self._with_formats(recipe.with_int4(()))
            if config.packs_weights:
                trial = with_int4(trials, trial, self._int4_goal())
        if not config.packs_weights:
            trial = with_given_int4(trials, trial, self._goal)
        if config.calibrate_mode == "auto" and config.bias_correction and not config.metric:
            trial = with_output_bias(trials, trial)
        self._report(trial)
        is_wary = config.min_sqnr_db is not None
        estimates = self._checker.estimates(
            (trial if is_wary else trials.with_unseen_clipping(trial)).noise
        )
        result = trial.calibrated.with_attrs(**{ACCURACY: tuple(estimates.items())})
        return with_bounds(result, self._plain, trials.split) if config.adaptive else result

    def _with_formats(self, recipe: Recipe) -> Trial:
        config, trial = self._config, with_balances(self._trials, recipe)
        if config.has_budget or not config.packs_weights:  # else few of these weights will stay
            trial = with_feedback(self._trials, trial)
        self._trials.advance(0.2)
        if (trial := with_verdict(trial, self._goal)).verdict.is_met:
            return trial
        if self._candidates.allows_wide and not (config.adaptive or config.has_budget):
            # Bytes ruin this integer core. As it must pay for int16, it may as well be right.
            self._goal = self._sqnr_goal(has_int16=True)
            trial = with_verdict(trial, self._goal)
        return self._searched(trial)

    def _sqnr_goal(self, has_int16: bool = False) -> Goal:
        config, checker = self._config, self._checker
        if config.min_sqnr_db is not None:
            if not checker.compared:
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
        wanted = RUINED_DB + BESIDE_INT4_DB * config.packs_weights if is_coarse else DEFAULT_DB
        return SqnrGoal(wanted, f"the goal of {wanted:g} dB", checker.labels)

    def _int4_goal(self) -> Goal | None:
        """Text suffers by degrees, and its size is what the user asked for."""
        if self._config.has_budget:
            return self._goal
        return None if self._trials.generates else SqnrGoal(RUINED_DB, "", self._checker.labels)

    def _first_recipe(self) -> Recipe:
        config = self._config
        recipe = _with_given_int4(self._candidates.first_recipe(), self._plain)
        if config.calibrate_mode != "auto":
            return recipe
        function = self._trials.builder.mod.main
        unseen = unseen_tensors(self._trials.split, function)
        blind = [x for x in function.nodes if is_layer(x) and x.inputs[0] in unseen]
        blind += gating_layers(function)
        recipe = _at_run_time(recipe, self._candidates, blind, _UNSEEN)
        if config.for_onnx and config.allows_rows:  # where a convolution has no run-time scales
            names = (choice_name(x) for x in blind if _is_static(recipe, x))
            floats = {name: FLOAT32 for name in names if FLOAT32 in self._candidates.formats[name]}
            recipe = recipe.with_inputs(floats, _UNSEEN)
        if self._trials.generates and config.allows_rows:
            heads = set(map(choice_name, last_layers(self._checker.compared)))
            if config.packs_weights:  # these need a rotation, if they can have one
                heads &= self._trials.sharing
            wide = {
                name: STATIC_INT16
                for name in heads
                if STATIC_INT16 in self._candidates.formats[name]
            }
            recipe = recipe.with_inputs(wide, _ONE_ROW)
        return recipe.with_method(BIAS_CORRECTION, recipe.layers if config.bias_correction else ())

    def _searched(self, start: Trial) -> Trial:
        goal, checks = self._goal, self._checker.affordable

        self._trials.builder.observe_inputs()
        simulation = self._trials.simulation(start)
        sites = simulation.sites()
        prices = costs.ONNX_RUNTIME if self._config.for_onnx else costs.OWN

        def attempt(step: Step) -> Trial:
            formats = {site: each for site, each in step.items() if isinstance(site, str)}
            floats = [
                x.key for x, each in step.items() if isinstance(x, Stored) and each == FLOAT32
            ]
            recipe = start.recipe.with_inputs(formats, f"A coarser format would miss {goal.text}.")
            trial = self._trials.checked(recipe.with_unrounded(floats))
            self._trials.advance(0.3 / checks)
            return with_verdict(trial, goal)

        def cost(site: Site, input: Format) -> float:
            price = prices.tensor if isinstance(site, Stored) else prices.layer
            # Generating reads all the weights for each single token.
            return price(sites[site], input, {} if self._trials.generates else self._trials.sizes)

        units = self._trials.units(
            simulation, {site: self._formats_of(site, start.recipe) for site in sites}
        )
        borders = prices.borders(simulation.function, self._trials.sizes)
        found = Search(units, cost, attempt, goal, checks, borders).run(start)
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

    def _formats_of(self, site: Site, recipe: Recipe) -> Sequence[Format]:
        """From the present format up."""
        if isinstance(site, Stored):
            return [STATIC_UINT8] if self._config.is_integral else [STATIC_UINT8, FLOAT32]
        choice, formats = recipe.layers[site], self._candidates.formats[site]
        higher = formats[formats.index(choice.input) :]
        return [x for x in higher if choice.reason != _UNSEEN or x.is_dynamic or x == FLOAT32]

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
        nodes = (node for name in integer for node in self._trials.nodes[name])
        return sum(
            node_macs(node, self._trials.sizes) for node in nodes if node.op is not ops.attention
        )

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
        is_trade = self._trials.generates and self._config.packs_weights
        if noise.sqnr_db < (RUINED_TEXT_DB if is_trade else RUINED_DB):
            report_ruin(
                labels[noise.worst_tensor], noise.sqnr_db, self._guilty(trial), self._config
            )

    def _guilty(self, trial: Trial) -> list[str]:
        least = min(trial.noise.worst * _GUILTY_SHARE, ratio_at(RUINED_DB))
        own = sorted(self._trials.own_noises(trial), reverse=True)
        return [name for noise, names in own if noise > least for name in names]


def _with_given_int4(recipe: Recipe, mod: IRModule) -> Recipe:
    given_int4 = {name: nearest_groups(blocks) for name, blocks in given_blocks(mod).items()}
    return dataclasses.replace(recipe, given_int4=given_int4)


def _at_run_time(
    recipe: Recipe, candidates: Candidates, layers: Sequence[Node], reason: str
) -> Recipe:
    """With run-time scales for those of the layers that can have them."""
    static = [choice_name(node) for node in layers if _is_static(recipe, node)]
    found = {name: each for name in static if (each := candidates.dynamic(name))}
    return recipe.with_inputs(found, reason)


def _is_static(recipe: Recipe, layer: Node) -> bool:
    chosen = recipe.layers[choice_name(layer)].input
    return chosen.is_integer and not chosen.is_dynamic
