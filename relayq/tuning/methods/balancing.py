"""Choosing the gains of smoothing and equalization, by the error on rows that were held out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, Node
from relayq.ops import rotation
from relayq.ops.formats import Format, Scale
from relayq.passes.quantization.annotation.annotate import Plan
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_axis
from relayq.passes.quantization.methods.balancing import (
    Balance,
    Group,
    by_group,
    gain_by_channel,
    gained_tensors,
    spread,
)
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.traits import ceiling_of
from relayq.passes.quantization.weights import fitted
from relayq.tuning.incremental import IncrementalRunner
from relayq.tuning.methods.layer_rows import LayerRows, draw_rows

_STRENGTHS = (0.3, 0.5, 0.65, 0.8)
_ROTATED_STRENGTHS = (0, 0.125, 0.25)  # the last is best where rounding has no feedback
_ROWS = 1024
_SAMPLES = 32
_FILTERS = 128  # of each layer, on which candidates are compared
# A channel that was quiet in the samples may not stay so: gains differ by no more than this.
_WIDEST_GAINS = 64.0
# Static scales need a larger gain, because the new range is known only from the samples.
_LEAST_SMOOTHING_DB = 1.0
_LEAST_EQUALIZING_DB = 3.0
# Error feedback, which comes later, gains this much more on 4-bit weights that are rotated.
_ROTATION_CREDIT_DB = 2.0


def best_balances(
    plan: Plan, groups: Sequence[Group], samples: Sequence[Sample], may_rotate: bool = False
) -> dict[Group, Balance]:
    """For each group of layers that gains by one."""
    leaders = {group[0]: group for group in groups}
    wanted = dict.fromkeys(leaders, _ROWS)
    chosen = {}
    for leader, rows in draw_rows(plan.function, wanted, samples[:_SAMPLES]):
        trial = _Trial(leaders[leader], rows, plan.layers[leader], plan.config)
        if best := trial.best(may_rotate):
            chosen[leaders[leader]] = best
    return chosen


def rescaled_statistics(
    function: Function,
    balances: Mapping[Group, Balance],
    samples: Sequence[Sample],
) -> dict[Node, Statistics]:
    """For each tensor that equalizing would multiply, the statistics of the product."""
    gains = {
        x: (gain_by_channel(balance, group[0]), channel_axis(group[0]))
        for group, balance in balances.items()
        for x in gained_tensors(group[0], balance)
    }
    found: dict[Node, Statistics] = {}
    for values in IncrementalRunner(function, [s.inputs for s in samples]).show(list(gains)):
        for x, (gain, axis) in gains.items():
            with np.errstate(all="ignore"):
                seen = Statistics.of((values[x] * gain)[None], [axis])
            found[x] = found[x].merge(seen) if x in found else seen
    return found


class _Trial:
    """The error of the layers that read one tensor, under each balance that its rows suggest."""

    def __init__(
        self, layers: Sequence[Node], rows: LayerRows, input: Format, config: QConfig
    ) -> None:
        self._is_dynamic, self._config = input.is_dynamic, config
        self._by_rows = input.scale is Scale.ROW
        x = layers[0].inputs[0]
        x = x.inputs[0] if x.op is ops.max_pool else x
        self._ceiling = ceiling_of(x) if config.for_onnx and not input.is_dynamic else None
        taps = math.prod(layers[0].inputs[1].value.shape[2:])
        self._fitting, self._held_out = (
            x.reshape(len(x), -1, taps) for x in (rows.fitting, rows.held_out)
        )
        # The rarest peak sets a static scale for all, but a row's own scale only for that row.
        drawn = np.stack([self._fitting.min((0, 2)), self._fitting.max((0, 2))])
        self._ends = drawn if self._by_rows else rows.ends
        self._weights = {}
        for layer in layers:
            weights = by_group(layer)
            self._weights[layer] = weights[:, :: math.ceil(weights.shape[1] / _FILTERS)]
        peaks = [np.abs(by_group(layer)).max((1, 3)).ravel() for layer in layers]
        self._weight_peaks = np.max(peaks, 0)
        energies = (np.square(x).mean((1, 3)).ravel() for x in self._weights.values())
        self._weight_energies = np.sum([x / (x.mean() or 1) for x in energies], 0)

    def best(self, may_rotate: bool) -> Balance | None:
        with np.errstate(all="ignore"):
            plain = self._errors(Balance(np.ones_like(self._weight_peaks)))
            channels = len(self._weight_peaks)
            size = next((n for n in rotation.SIZES if may_rotate and channels % n == 0), 0)
            least_db = _LEAST_SMOOTHING_DB if self._is_dynamic else _LEAST_EQUALIZING_DB
            best, lowest = None, 10 ** (-least_db / 10)
            for candidate in self._candidates(size):
                remaining = float(np.mean(self._errors(candidate) / plain))
                if candidate.rotation and self._config.packs_weights:
                    remaining *= 10 ** (-_ROTATION_CREDIT_DB / 10)
                if candidate.shift is not None and self._config.for_onnx:  # one more pass there
                    remaining *= 10 ** (_LEAST_SMOOTHING_DB / 10)
                if remaining < lowest:
                    best, lowest = candidate, remaining
        return best

    def _candidates(self, block: int) -> Iterator[Balance]:
        # Static codes have a zero point already, and a shift would move a convolution's padding.
        for shift in (None, self._fitting.mean((0, 2))) if self._is_dynamic else (None,):
            peaks = np.abs(self._ends if shift is None else self._ends - shift).max(0)
            for strength in _STRENGTHS:
                gain = _floored(self._weight_peaks) ** (1 - strength) / _floored(peaks) ** strength
                gain = _limited(gain)
                if self._ceiling:  # the codes' saturation is then the clamp of every channel
                    gain = np.maximum(gain, np.float32((peaks * gain).max() / self._ceiling))
                yield Balance(gain, shift)
            if block:  # after a rotation, energies count and not peaks
                centred = self._fitting[..., 0] - (0 if shift is None else shift)
                ratio = _floored(self._weight_energies) / _floored(np.square(centred).mean(0))
                for strength in _ROTATED_STRENGTHS:
                    yield Balance(_limited(ratio**strength), shift, block)

    def _errors(self, balance: Balance) -> Array:
        """Each layer's squared error on the held-out rows."""
        gain, shift, size = balance
        x = (self._held_out if shift is None else self._held_out - shift[:, None]) * gain[:, None]
        if size:
            x = rotation.rotated(x, size=size)
        if self._by_rows:
            low, high = x.min((1, 2), keepdims=True), x.max((1, 2), keepdims=True)
        else:
            ends = (self._ends if shift is None else self._ends - shift) * gain
            low, high = ends.min(), ends.max()
        extent = np.maximum(high, 0) - np.minimum(low, 0)
        step = np.maximum(extent / (2**self._config.byte_bits - 1), np.finfo(np.float32).tiny)
        rounded = np.rint(x / step) * step
        return np.array([self._error(layer, balance, x, rounded) for layer in self._weights])

    def _error(self, layer: Node, balance: Balance, x: Array, rounded: Array) -> float:
        exact = self._weights[layer] / spread(balance.gain, layer)
        groups, filters = exact.shape[:2]
        exact = exact.reshape(groups * filters, -1)
        if size := balance.rotation:
            exact = rotation.rotated(exact, size=size) / size
        config = self._config
        weights = fitted(exact, layer, config, config.packs_weights)
        coarse = weights.codes() * weights.scale

        def product(data: Array, weights: Array) -> Array:
            columns = data.reshape(len(data), groups, -1).transpose(1, 2, 0)
            return np.asarray(weights.reshape(groups, filters, -1) @ columns)

        return float(np.square(product(rounded, coarse) - product(x, exact), dtype=float).sum())


def _limited(gain: Array) -> Array:
    gain = np.minimum(gain / gain.min(), _WIDEST_GAINS)
    return np.asarray(gain / np.median(gain), np.float32)


def _floored(peaks: Array) -> Array:
    return np.asarray(np.maximum(peaks, peaks.max() * 1e-6))
