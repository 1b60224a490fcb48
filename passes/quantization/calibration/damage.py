"""Measuring what quantization does to the outputs, and finding the roundings that ruin them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import ITEM, Array, Function, Node, TensorType, map_functions, transform, variable
from relayq.ops.simulation import bias_correction, simulated_quantize
from relayq.passes.quantization import markers
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.profiling.statistics import HUGE
from relayq.passes.quantization.running import Compiler, Runner
from relayq.passes.quantization.sweep import in_parts, weight_bytes

# Outputs at this SQNR are left as they are.
_GOOD_DB = 28.0
# Even the best layers leave this much noise each, so a graph of thousands cannot be that good.
_BEST_LAYER_DB = 52.0
# This is enough where better would take more than half of the work out of int8.
_FAIR_DB = 23.0
# A layer that alone brings an output below this is given up, whatever the others do.
_RUINOUS_DB = 18.0
# Others are looked at if they alone bring it below this, and make this share of its noise...
_SUSPICIOUS_DB = 31.0
_SUSPICIOUS_SHARE = 1 / 12
# ...and are given up only if that pays. Where the error is spread thinly, no layer is to blame.
_LEAST_GAIN_DB = 5.0
_LEAST_GAIN_EACH_DB = 0.8
# The search ends after this many runs over the sample, so its time is linear in a graph's size.
_MOST_TRIALS = 160
# Fewer could not narrow a large graph down to even a few of its layers.
_FEWEST_TRIALS = 24
# Compiled whole, trials hold three more copies of the weights. Beyond this they spend time instead.
_HUGE_MODEL_BYTES = 1 << 30


class Damage(NamedTuple):
    """The noise of the worst output, as a share of its signal."""

    noise: float
    output: int = 0
    unmeasured: tuple[int, ...] = ()  # outputs that never had the size of the float model's

    @property
    def sqnr_db(self) -> float:
        return -10 * math.log10(min(max(self.noise, 1e-30), 1e30))


def noise_at(sqnr_db: float) -> float:
    return float(10 ** (-sqnr_db / 10))


def measure(run: Runner, samples: Collection[Sample], extra: Sequence[Array] = ()) -> Damage:
    """Compare with the float results. Where those are NaN or masked, nothing is expected."""
    energies = np.sum(
        [list(map(_energies, s.results, run([*s.inputs, *extra]))) for s in samples], axis=0
    )
    noises = [noise / signal if signal else 0.0 for signal, noise, _ in energies]
    unmeasured = tuple(index for index, (*_, compared) in enumerate(energies) if not compared)
    return max(Damage(float(noise), index, unmeasured) for index, noise in enumerate(noises))


def _energies(expected: Array, actual: Array) -> tuple[float, float, bool]:
    """Of the signal and of the noise, and whether the two could be compared."""
    if expected.shape != actual.shape:  # a size that depends on values may well change
        return 0.0, 0.0, False
    expected = expected.astype(np.float64)
    ordinary = np.abs(expected) < HUGE
    signal = expected[ordinary]
    error = np.nan_to_num(actual[ordinary].astype(np.float64), nan=HUGE, posinf=HUGE, neginf=HUGE)
    return float(np.square(signal).sum()), float(np.square(error - signal).sum()), True


def suspects(function: Function) -> list[Node]:
    """What can be given up: each reader of rounded weights, and each rounding that others read."""
    return [
        node
        for node in function.nodes
        if markers.reads_weights(node)
        or (markers.grid_of(node) and not all(map(markers.reads_weights, function.readers[node])))
    ]


def is_good(damage: Damage, function: Function) -> bool:
    unavoidable = noise_at(_BEST_LAYER_DB) * len(suspects(function))
    return damage.noise <= max(noise_at(_GOOD_DB), unavoidable)


class Trials:
    """A calibrated graph in which each suspect can be switched off."""

    def __init__(
        self,
        function: Function,
        compiler: Compiler,
        samples: Collection[Sample],
        affordable: int = _MOST_TRIALS,
    ) -> None:
        self.runs = 0
        self._samples = samples
        self._most = min(max(affordable, _FEWEST_TRIALS), _MOST_TRIALS)
        self._switches = {
            node: variable(f"switch {index}", TensorType((), "bool"))
            for index, node in enumerate(suspects(function))
        }
        self._markers: dict[Node, Node] = {}
        self._choices: dict[Node, Node] = {}
        outputs = transform(function, self._switched).outputs
        switched = Function((*function.params, *self._switches.values()), outputs)
        is_huge = weight_bytes(function.nodes) > _HUGE_MODEL_BYTES
        self._run = in_parts(switched, compiler) if is_huge else compiler(switched)

    def _switched(self, old: Node, inputs: Sequence[Node]) -> Node:
        if old.op is ITEM and (layer := old.inputs[0]) in self._switches:
            exact = old.with_inputs([self._choices[layer]])
            return ops.where(self._switches[layer], old.with_inputs(inputs), exact)
        if old.op is bias_correction:
            return ops.where(self._switches[old.inputs[0]], old.with_inputs(inputs), inputs[0])
        if not markers.reads_weights(old):
            node = old.with_inputs(inputs)
            if old.op is simulated_quantize:
                self._markers[old] = node
            switch = self._switches.get(old)
            return ops.where(switch, node, inputs[0]) if switch else node
        # Kernels need constant weights, so a layer runs in both forms, and one result is picked.
        operands = [self._markers.get(x, new) for x, new in zip(old.inputs, inputs, strict=True)]
        rounded = old.with_inputs(operands)
        exact = old.with_inputs(list(map(markers.unmarked, operands)))
        exact = map_functions(exact, lambda body: markers.strip(body)[0])
        if isinstance(old.type, TensorType):
            return ops.where(self._switches[old], rounded, exact)
        self._choices[old] = exact
        return rounded

    def damage(self, active: Collection[Node]) -> Damage:
        self.runs += 1
        switches = [np.array(suspect in active) for suspect in self._switches]
        return measure(self._run, self._samples, switches)

    def worst(self) -> dict[Node, Damage]:
        """The suspects that alone make a real share of the noise, worst first."""
        return self._suspicious(self.damage(self._switches))

    def _suspicious(self, total: Damage) -> dict[Node, Damage]:
        share = min(total.noise * _SUSPICIOUS_SHARE, noise_at(_RUINOUS_DB))
        return self._noisier_than(max(share, noise_at(_SUSPICIOUS_DB)))

    def culprits(self, cost: Callable[[Node], int], spare: float) -> dict[Node, Damage]:
        """The fewest suspects to give up, each with the damage that it does alone.

        Their costs add up to more than `spare` only if the outputs cannot be fair otherwise.
        """
        active = set(self._switches)
        start = self.damage(active)
        ranked = list(self._suspicious(start).items())
        cheap = {}
        for suspect, own in ranked:
            if cost(suspect) <= max(spare, 0):
                cheap[suspect] = own
                spare -= cost(suspect)
        if len(cheap) < len(ranked) and self.damage(active - set(cheap)).sqnr_db >= _FAIR_DB:
            ranked = list(cheap.items())
        blamed = 0
        for count, (suspect, own) in enumerate(ranked, 1):
            active.remove(suspect)
            reached = self.damage(active).sqnr_db
            needed = max(min(_LEAST_GAIN_DB, _GOOD_DB - start.sqnr_db), _LEAST_GAIN_EACH_DB * count)
            if own.sqnr_db < _RUINOUS_DB or reached - start.sqnr_db >= needed:
                blamed = count
                if reached >= _GOOD_DB:
                    break
        return dict(ranked[:blamed])

    def _noisier_than(self, tolerable: float) -> dict[Node, Damage]:
        """The suspects that alone make more than `tolerable` noise, worst first.

        Noises add up, so a group that is quiet clears all its members in one trial.
        """
        order = list(self._switches)
        groups = [(-math.inf, 0, len(order))]
        found: dict[Node, Damage] = {}
        for _ in range(self._most // 2):
            if not groups:
                break
            _, start, stop = heapq.heappop(groups)
            middle = (start + stop) // 2
            for first, end in ((start, middle), (middle, stop)):
                damage = self.damage(set(order[first:end])) if first < end else Damage(0.0)
                if damage.noise > tolerable and end - first == 1:
                    found[order[first]] = damage
                elif damage.noise > tolerable:
                    heapq.heappush(groups, (-damage.noise / (end - first), first, end))
        return dict(sorted(found.items(), key=lambda item: -item[1].noise))
