"""Calibration modes: each picks the range that a tensor's codes will cover."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relayq.ir import Array
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.scales import Range, code_bounds, scales_and_zero_points

PERCENTILE = 0.99999
_KL_BINS = 2048
_KL_STRIDE = 16
_KL_LEAST_KEPT = 0.998
# Clipping errs to one side, so its errors add up in the next layer, where rounding's cancel.
_CLIPPING_WEIGHT = 4.0
# An int16 range leaves this much room for larger values, as long as the seen ones keep these codes.
_HEADROOM, _FEWEST_WIDE_CODES = 4, 2047
_TAIL_VALUES = 16
_MSE_FRACTIONS = np.geomspace(1, 1 / 16, 49)


def largest(statistics: Statistics, config: QConfig) -> Range:
    return statistics.range


def percentile(statistics: Statistics, config: QConfig) -> Range:
    """Clip the largest magnitudes, one value in 100,000."""
    _, outer, counts = statistics.histogram()
    order = np.argsort(-np.abs(outer))
    total = int(statistics.counts.sum())
    clipped = total - 1 - int(PERCENTILE * total)
    index = np.searchsorted(np.cumsum(counts[order]), clipped, side="right")
    # Where nearly all is zero, the few other values are the signal.
    return _within(statistics, abs(outer[order[index]]) if index < len(order) else np.inf)


def kl_divergence(statistics: Statistics, config: QConfig) -> Range:
    """The threshold at which the codes' distribution is nearest to that of the magnitudes.

    P is the histogram up to a threshold, with the tail added to its last bin. Q merges the same
    bins, without the tail, into one group for each code, and spreads it over its occupied bins.
    Spikes in a histogram can make it best to clip nearly all, so such thresholds are not tried.
    """
    low, high = statistics.range
    top = max(-low, high)
    if not len(statistics.histogram()[2]):
        return low, high
    signed = config.symmetric or (low < 0 < high)
    levels = 2 ** (config.byte_bits - signed)
    counts = _linear_magnitudes(statistics, top)
    mass, occupied, entropy = (
        np.concatenate([[0], np.cumsum(x)]) for x in (counts, counts > 0, _x_log_y(counts, counts))
    )
    ends = np.arange(_KL_BINS, 2 * levels - 1, -_KL_STRIDE)
    ends = ends[mass[ends] >= _KL_LEAST_KEPT * mass[-1]]
    edges = ends[:, None] * np.arange(levels + 1) // levels
    group_mass, group_bins = np.diff(mass[edges]), np.diff(occupied[edges])
    tail, last = mass[-1] - mass[ends], counts[ends - 1]
    p_log_p = entropy[ends - 1] + _x_log_y(last + tail, last + tail)
    q = group_mass / np.maximum(group_bins, 1) / np.maximum(mass[ends], 1)[:, None] * mass[-1]
    group_mass[:, -1] += tail
    divergence = p_log_p - _x_log_y(group_mass, np.maximum(q, 1e-4)).sum(1)
    return _within(statistics, top * ends[np.argmin(divergence)] / _KL_BINS)


def mse(statistics: Statistics, config: QConfig) -> Range:
    """The range of least squared error: both ends together first, then each alone."""
    error = SquaredError(statistics, config)
    lows, highs = np.multiply.outer(statistics.range, _MSE_FRACTIONS)
    low, high = error.best(lows, highs)
    low, high = error.best(lows, high)
    return error.best(low, highs)


def auto(statistics: Statistics, config: QConfig) -> Range:
    """Of the other modes' ranges, the one that should harm the tensor's readers least."""
    ranges = [mode(statistics, config) for mode in (largest, percentile, kl_divergence, mse)]
    low, high = SquaredError(statistics, config, _CLIPPING_WEIGHT).best(*np.transpose(ranges))
    if config.power2_activations:  # rounding the scale up leaves room already
        return low, high
    below, above = (_unseen_tail(statistics, side, config) for side in (-1, 1))
    return statistics.low - below if below else low, statistics.high + above if above else high


def _unseen_tail(statistics: Statistics, side: int, config: QConfig) -> float:
    """How far past the extreme on one side it pays to reach, where few values were seen.

    One fresh value in `size` is past it, by about the mean excess of the last few. Reaching
    further shrinks that error exponentially, and adds to that of rounding.
    """
    _, outer, counts = statistics.histogram()
    order = np.argsort(-side * outer)[:_TAIL_VALUES]
    last = np.repeat(side * outer[order], np.minimum(counts[order], _TAIL_VALUES))[:_TAIL_VALUES]
    last = last[last > 0]
    if len(last) < 2 or not (excess := (last[:-1] - last[-1]).mean()):
        return 0.0
    low, high = statistics.range
    gain = 12 * 4**config.byte_bits * excess / (statistics.counts.sum() * (high - low))
    return float(excess * np.log(max(gain, 1)))


def wide_range(statistics: Statistics, largest_code: int, config: QConfig) -> Range:
    """With 16 bits, clipping gains nothing, so only the mode that is defined by it clips."""
    if config.calibrate_mode == "percentile":
        return percentile(statistics, config)
    room = np.clip(largest_code / _FEWEST_WIDE_CODES, 1, _HEADROOM)
    low, high = np.multiply(statistics.range, room if config.calibrate_mode == "auto" else 1)
    return float(low), float(high)


MODES: dict[str, Callable[[Statistics, QConfig], Range]] = {
    "auto": auto,
    "max": largest,
    "percentile": percentile,
    "kl_divergence": kl_divergence,
    "mse": mse,
}


class SquaredError:
    """The error of rounding and clipping a tensor, for many ranges at once."""

    def __init__(
        self, statistics: Statistics, config: QConfig, clipping_weight: float = 1.0
    ) -> None:
        self._config, self._clipping_weight = config, clipping_weight
        inner, outer, counts = statistics.histogram()
        values = (inner + outer) / 2
        if len(values):  # the extremes are known exactly, and are often where a clamp piles values
            for index, extreme in (
                (values.argmin(), statistics.low),
                (values.argmax(), statistics.high),
            ):
                values[index] = extreme if extreme else values[index]
        order = np.argsort(values)
        self._values = values[order]
        # Running sums of count * value**power give the squared distance of any run of bins.
        moments = counts[order] * self._values ** np.arange(3)[:, None]
        self._moments = np.concatenate([np.zeros((3, 1)), np.cumsum(moments, 1)], 1)

    def __call__(self, low: Any, high: Any) -> Array:
        scale, zero_point = scales_and_zero_points(low, high, self._config)
        step = scale.astype(np.float64)
        first, last = code_bounds(self._config, self._config.symmetric)
        bottom, top = (first - zero_point) * step, (last - zero_point) * step
        # Half a step beyond either end still rounds as any other value does.
        marks = (bottom - step / 2, -step / 2, step / 2, top + step / 2)
        below, negative, positive, above = (
            self._moments[:, np.searchsorted(self._values, mark)] for mark in marks
        )
        rounded = (negative - below + above - positive)[0] * step**2 / 12
        clipped = _distance(below, bottom) + _distance(self._moments[:, -1:] - above, top)
        return np.asarray(rounded + (positive - negative)[2] + self._clipping_weight * clipped)

    def best(self, lows: Any, highs: Any) -> Range:
        lows, highs = np.broadcast_arrays(lows, highs)
        index = np.argmin(self(lows, highs))
        return float(lows[index]), float(highs[index])


def _distance(moments: Array, point: Array) -> Any:
    return moments[2] - 2 * point * moments[1] + point**2 * moments[0]


def _within(statistics: Statistics, threshold: float) -> Range:
    low, high = statistics.range
    return max(low, -float(threshold)), min(high, float(threshold))


def _linear_magnitudes(statistics: Statistics, top: float) -> Array:
    """Counts of magnitudes in equal bins up to `top`. Zeros have a code anyway, so are left out."""
    inner, outer, counts = statistics.histogram()
    edges, below = np.linspace(0, top, _KL_BINS + 1), np.zeros(_KL_BINS + 1)
    for side in (inner > 0, inner < 0):
        if side.any():
            running = np.cumsum(counts[side])
            points = np.abs(np.stack([inner[side], outer[side]], 1)).ravel()
            below += np.interp(
                edges, points, np.stack([running - counts[side], running], 1).ravel()
            )
    return np.diff(below)


def _x_log_y(x: Array, y: Array) -> Array:
    return np.asarray(x * np.log(np.where(y > 0, y, 1)))
