"""Which layers keep 8 bits, in a model whose weights are to have 4."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Sequence

from relayq import ops
from relayq.ir import Node
from relayq.passes.quantization.layers import choice_name
from relayq.passes.quantization.recipe import ERROR_FEEDBACK
from relayq.tuning.constants import PACKED_BITS
from relayq.tuning.data_split import last_layers
from relayq.tuning.goals import Goal
from relayq.tuning.methods.choosing import fed_back
from relayq.tuning.search import Trial
from relayq.tuning.trials import Trials, with_verdict

_MULTIPLIER_BITS = 8
_CHANNEL_BITS = 3 * 32  # a scale, as the layer and its rescale have it, and a sum or a bias


def with_int4(trials: Trials, start: Trial, goal: Goal | None) -> Trial:
    """The layers with most noise for their size get what bits are spare, and more for a goal.

    `start` has 8 bits throughout. It is the result if nothing less meets the goal, unless it
    misses that too: then bits are not what is lacking.
    """
    recipe, group = fed_back(trials, start.recipe), trials.config.weight_group
    kept = _tied_to_head(trials)
    weights = {
        name: list(_weights(trials.nodes[name]))
        for name, choice in recipe.layers.items()
        if choice.input.is_integer and name not in kept
    }

    def bits(names: Iterable[str], each: float, for_channel: int = 0) -> float:
        arrays = (x.value for name in names for x in weights.get(name, ()))
        return sum(each * x.size + for_channel * len(x) for x in arrays)

    packed = 4 + (_MULTIPLIER_BITS / group if group else 0)
    spare = bits(weights, PACKED_BITS) - bits(weights, packed, _CHANNEL_BITS)
    everywhere = trials.checked(recipe.with_int4(weights))
    merits = [
        (noise / cost, cost, names)
        for noise, names in trials.own_noises(everywhere)
        if (cost := bits(names, 8 - packed))
    ]
    later = []
    narrow = set(weights)
    for _, cost, names in sorted(merits, reverse=True):
        # Shared weights would be stored both ways.
        if cost <= spare and trials.sharing.isdisjoint(names):
            spare, narrow = spare - cost, narrow.difference(names)
        else:
            later.append(names)

    @functools.cache
    def attempt(count: int) -> Trial:
        names = narrow.difference(*later[:count])
        mixed = recipe.with_int4(names)
        if not trials.config.has_budget:  # beside this noise, 8 bits gain nothing by it
            mixed = mixed.with_method(ERROR_FEEDBACK, names & recipe.using(ERROR_FEEDBACK))
        trial = everywhere if names == set(weights) else trials.checked(mixed)
        return with_verdict(trial, goal) if goal else trial

    if goal is None or attempt(0).verdict.is_met or not with_verdict(start, goal).verdict.is_met:
        return attempt(0)
    count = bisect.bisect(range(len(later)), False, key=lambda n: attempt(n).verdict.is_met)
    return attempt(count) if count < len(later) else start


def with_given_int4(trials: Trials, start: Trial, goal: Goal) -> Trial:
    """Weights that came with four bits keep them, but for the noisiest if the goal needs that."""
    recipe = start.recipe
    given = {name for name in recipe.given_int4 if recipe.layers[name].input.is_integer}
    if not given:
        return start
    everywhere = with_verdict(trials.checked(recipe.with_int4(given)), goal)
    if everywhere.verdict.is_met or not with_verdict(start, goal).verdict.is_met:
        return everywhere
    merits = [
        (noise / sum(x.value.size for name in own for x in _weights(trials.nodes[name])), own)
        for noise, names in trials.own_noises(everywhere)
        if (own := [name for name in names if name in given])
    ]
    order = [names for _, names in sorted(merits, reverse=True)]

    @functools.cache
    def attempt(count: int) -> Trial:
        return with_verdict(
            trials.checked(recipe.with_int4(given.difference(*order[:count]))), goal
        )

    count = bisect.bisect(range(len(order)), False, 1, key=lambda n: attempt(n).verdict.is_met)
    return attempt(count) if count < len(order) else start


def _weights(nodes: Sequence[Node]) -> Iterable[Node]:
    operands = (node.inputs[node.op is not ops.take] for node in nodes)
    return (x for x in operands if x.is_const)


def _tied_to_head(trials: Trials) -> set[str]:
    """No method can be fitted to a last layer that is a table too, and every token needs it."""
    heads = map(choice_name, last_layers(trials.checker.compared)) if trials.generates else ()
    return set() if trials.sharing.isdisjoint(heads) else trials.sharing
