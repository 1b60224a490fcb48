"""How far an output is from the float model's: as a whole, by column and by sample.

One pooled SQNR cannot see the ruin of what varies about an offset, of a small column, or of a
quiet sample. So noise is set against four signals, and the worst ratio counts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, Node, walk
from relayq.passes.quantization.profiling.statistics import HUGE
from relayq.passes.quantization.traits import has_rows
from relayq.tuning.constants import FLOAT32_DB, MEAN_DB, OFFSET_DEVIATIONS, PART_DB

VIEWS = ("as a whole", "about its mean", "column by column", "sample by sample")
_WEIGHTS = 10 ** (-np.array([0, MEAN_DB, PART_DB, PART_DB]) / 10)
# The energy of fewer values may be near zero by chance.
_FEWEST_VALUES, _FEWEST_IN_A_COLUMN = 16, 8
# A column that varies by less than this share of its mean is constant, but for float32's rounding.
_LEAST_VARIATION = 1e-5


class Noise(NamedTuple):
    """Ratios of noise to signal, as (tensors, views). Those of independent causes add up."""

    ratios: Array
    unmeasured: tuple[int, ...] = ()  # tensors that never had the float model's size

    @property
    def worst(self) -> float:
        return float(self.ratios.max(initial=0))

    @property
    def worst_tensor(self) -> int:
        return int(self.ratios.max(1).argmax())

    @property
    def sqnr_db(self) -> float:
        return decibels(self.worst)


def decibels(ratio: float) -> float:
    return -10 * math.log10(min(max(ratio, ratio_at(FLOAT32_DB)), 1e30))


def ratio_at(sqnr_db: float) -> float:
    return float(10 ** (-max(sqnr_db, -300) / 10))


class Errors(NamedTuple):
    """One sample's squared errors in one tensor, each over the signal of a view."""

    size: int
    whole: float
    centred: float
    columns: Array
    alone: float


class Signal:
    """What one tensor of the float model holds, over all the samples."""

    def __init__(self, tensor: Node, values: Iterable[Array]) -> None:
        self._axis = _column_axis(tensor)
        parts = [self._rows(x) for x in values]
        counts = sum(counted.sum(0) for _, counted in parts)
        each = np.maximum(counts, 1)
        mean = sum(np.where(counted, x, 0).sum(0) for x, counted in parts) / each
        spread = (
            sum(np.square(np.where(counted, x - mean, 0)).sum(0) for x, counted in parts) / each
        )
        varies = spread > np.square(_LEAST_VARIATION * mean)
        spread = np.maximum(spread, np.square(_resolution(tensor) * mean) * varies)
        is_known = varies & (counts >= _FEWEST_IN_A_COLUMN)
        self._offset = np.where(is_known & (mean**2 > OFFSET_DEVIATIONS**2 * spread), mean, 0)
        power = spread + np.square(mean - self._offset)
        self._by_column = np.where(is_known, power, np.inf)
        self._power = np.sum(power * counts) / np.sum(each) or np.inf
        self._variance = np.sum(spread * varies * counts) / np.sum(each) or np.inf

    def noise(self, expected: Array, actual: Array) -> Errors:
        x, counted = self._rows(expected)
        result = np.nan_to_num(self._columns(actual), nan=HUGE, posinf=HUGE, neginf=HUGE)
        errors = np.square(np.where(counted, result - np.where(counted, x, 0), 0)).sum(0)
        total, count = errors.sum(), int(counted.sum())
        own = np.square((x - self._offset)[counted]).sum() if count >= _FEWEST_VALUES else 0
        # A column that is all but dead is no worse than wholly wrong.
        columns = np.minimum(errors / self._by_column, counted.sum(0)) * len(errors)
        alone = min(total / own, 1) if own else 0
        return Errors(count, total / self._power, total / self._variance, columns, alone)

    def _columns(self, x: Array) -> Array:
        x = x.reshape(-1, 1) if self._axis is None else np.moveaxis(x, self._axis, -1)
        return x.reshape(-1, x.shape[-1]).astype(np.float64)

    def _rows(self, values: Array) -> tuple[Array, Array]:
        x = self._columns(values)
        return x, _unmasked(x)


def measure(
    signals: Sequence[Signal], expected: Sequence[Array], actual: Sequence[Array]
) -> list[Errors | None]:
    """Of one sample, for each tensor. A size that depends on values may well change."""
    triples = zip(signals, expected, actual, strict=True)
    return [signal.noise(a, b) if a.shape == b.shape else None for signal, a, b in triples]


def pooled(
    tensors: int, samples: Sequence[Sequence[Errors | None]], cautious: bool = False
) -> Noise:
    """A `cautious` figure has one standard error more noise."""
    found = [[x for sample in samples if (x := sample[n]) and x.size] for n in range(tensors)]
    ratios = np.reshape([_ratios(errors, cautious) for errors in found], (tensors, len(VIEWS)))
    return Noise(np.minimum(ratios, 1e30), tuple(n for n in range(tensors) if not found[n]))


def _ratios(samples: Sequence[Errors], cautious: bool) -> Array:
    """A root mean square lets one bad part count for more than a mean does, yet not by chance."""
    if not samples:
        return np.zeros(len(VIEWS))
    counts, whole, centred, columns, alone = map(np.array, zip(*samples, strict=True))
    parts = [columns.sum(0) / counts.sum(), alone]
    ratios = [whole.sum() / counts.sum(), centred.sum() / counts.sum()]
    ratios += [np.sqrt(np.square(part).mean()) for part in parts]
    is_spread = cautious and len(samples) > 1 and whole.any()
    error = whole.std(ddof=1) / whole.mean() / math.sqrt(len(samples)) if is_spread else 0
    return np.asarray(np.multiply(ratios, 1 + error) * _WEIGHTS)


def _resolution(tensor: Node) -> float:
    """The share of a mean that is 40 dB above the rounding of the float model's longest sum."""
    layers = (x for x in walk([tensor]) if has_rows(x) and x.inputs[1].is_const)
    longest = max((math.prod(x.inputs[1].value.shape[1:]) for x in layers), default=1)
    return 100 * 2.0**-24 * math.sqrt(longest)


def _column_axis(tensor: Node) -> int | None:
    """Channels or features come second or last, and there are fewer of them than of positions."""
    sizes = {axis: tensor.shape[axis] for axis in {1, tensor.rank - 1} if 0 < axis < tensor.rank}
    fixed = [(size, -axis) for axis, size in sizes.items() if isinstance(size, int) and size > 1]
    return -min(fixed)[1] if fixed else None


def _unmasked(x: Array) -> Array:
    """Masks are NaN, infinite, or a level far below zero with a wide gap above it."""
    counted: Array = np.abs(x) < HUGE
    while (lowest := np.where(counted, x, 0).min(initial=0)) < 0:
        level = counted & (x < 0.99 * lowest)
        others = np.abs(np.where(counted & ~level, x, 0)).max(initial=0)
        if not 0 < others < -lowest / 8:
            break
        counted = counted & ~level
    return counted
