"""Which methods a model gets. A layer's own error chooses, and only the outputs can overrule it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from relayq.passes.quantization.annotation.annotate import Plan
from relayq.passes.quantization.layers import choice_name
from relayq.passes.quantization.methods.balancing import Balance, Group, equalizable, smoothable
from relayq.passes.quantization.recipe import EQUALIZE, ERROR_FEEDBACK, ROTATE, SMOOTH, Recipe
from relayq.passes.quantization.traits import is_depthwise
from relayq.tuning.building import Builder
from relayq.tuning.constants import AMPLE_DB, CHANCE_DB, DEFAULT_DB, RUINED_DB
from relayq.tuning.methods.balancing import best_balances, rescaled_statistics
from relayq.tuning.methods.output_bias import recentred
from relayq.tuning.search import Trial
from relayq.tuning.trials import Trials


def with_balances(trials: Trials, recipe: Recipe) -> Trial:
    config = trials.config
    if config.adaptive and config.smooth:
        plan = Plan(trials.builder.mod.main, recipe)
        # Where fetching the weights takes the time, a rotation takes none that shows.
        may_rotate = config.rotate and (trials.generates or config.packs_weights)
        groups = _changeable(trials, smoothable(plan))
        balances = best_balances(plan, groups, trials.split.fitting, may_rotate)
        trials.builder = trials.builder.balanced(balances, {})
        rotated = (group for group, balance in balances.items() if balance.rotation)
        recipe = recipe.with_method(SMOOTH, _names(balances)).with_method(ROTATE, _names(rotated))
    trial = trials.checked(recipe)
    if config.adaptive and config.equalize and trial.noise.sqnr_db < DEFAULT_DB + AMPLE_DB:
        return _equalized(trials, trial)
    return trial


def fed_back(trials: Trials, recipe: Recipe) -> Recipe:
    """With error feedback, if the options allow it."""
    is_allowed = trials.config.calibrate_mode == "auto" and trials.config.error_feedback
    names = recipe.layers.keys() - trials.fixed_weights
    return recipe.with_method(ERROR_FEEDBACK, names) if is_allowed else recipe


def with_feedback(trials: Trials, start: Trial) -> Trial:
    if (recipe := fed_back(trials, start.recipe)) is start.recipe:
        return start
    trial = trials.checked(recipe)
    # Ruined outputs cannot tell good weights from bad, and the search will need good ones.
    is_worse = RUINED_DB < start.noise.sqnr_db >= trial.noise.sqnr_db + CHANCE_DB
    return start if is_worse else trial


def _equalized(trials: Trials, start: Trial) -> Trial:
    """A gain that no rescale can take is a float step, which only a short output is worth."""
    function, fitting = trials.builder.mod.main, trials.split.fitting
    plan, profile = Plan(function, start.recipe), trials.builder.profile
    pinned = {x for x, seen in profile.by_node(function).items() if seen.pinned} if profile else ()
    integer_only = trials.config.for_onnx or start.noise.sqnr_db > DEFAULT_DB + CHANCE_DB
    groups = equalizable(plan, pinned, integer_only)
    balances = best_balances(plan, _changeable(trials, groups), fitting)
    rescaled = rescaled_statistics(function, balances, fitting)

    def applied(chosen: Mapping[Group, Balance]) -> tuple[Trial, Builder]:
        builder = trials.builder.balanced(chosen, rescaled)
        recipe = start.recipe.with_method(EQUALIZE, _names(chosen))
        return trials.checked(recipe, builder) if chosen else start, builder

    trial, builder = applied(balances)
    if trial.noise.sqnr_db < max(start.noise.sqnr_db + CHANCE_DB, RUINED_DB):
        # Gains cost a depthwise layer's weights nothing, so they help in any format.
        is_short = start.noise.sqnr_db < DEFAULT_DB
        free = {g: b for g, b in balances.items() if is_short and all(map(is_depthwise, g))}
        if len(free) < len(balances):
            trial, builder = applied(free)
    trials.builder = builder
    return trial


def with_output_bias(trials: Trials, trial: Trial) -> Trial:
    mod, checker = trial.calibrated, trials.checker
    main = recentred(mod.main, trials.split.fitting, lambda: checker.runner(mod))
    if main is mod.main:
        return trial
    shifted = mod.with_main(main)
    noise = checker.noise(shifted)
    is_better = noise.worst < trial.noise.worst
    return trial._replace(calibrated=shifted, noise=noise) if is_better else trial


def _changeable(trials: Trials, groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if trials.fixed_weights.isdisjoint(_names([group]))]


def _names(groups: Iterable[Group]) -> list[str]:
    return [choice_name(layer) for group in groups for layer in group]
