"""How far an output is from the float model's: as a whole, by column and by sample.

One pooled SQNR cannot see the ruin of what varies about an offset, of a small column, or of a
quiet sample. So noise is set against four signals, and the worst ratio counts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, Node
from relayq.passes.quantization.profiling.statistics import HUGE
from relayq.tuning.constants import FLOAT32_DB, PART_DB

VIEWS = ("as a whole", "about its mean", "column by column", "sample by sample")
_WEIGHTS = np.array([1, *[10 ** (-PART_DB / 10)] * 3])
# The variance of fewer values may be near zero by chance.
_FEWEST_VALUES = 16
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
        self._by_column = np.where(varies, spread, np.inf)
        self._power = np.sum((spread + mean**2) * counts) / np.sum(each) or np.inf
        self._variance = np.sum(spread * varies * counts) / np.sum(each) or np.inf

    def noise(self, expected: Array, actual: Array) -> Array:
        """Sums of each view's ratio over one sample's values, and then the number of those."""
        x, counted = self._rows(expected)
        result = np.nan_to_num(self._columns(actual), nan=HUGE, posinf=HUGE, neginf=HUGE)
        errors = np.square(np.where(counted, result - np.where(counted, x, 0), 0)).sum(0)
        total, count = errors.sum(), counted.sum()
        own = x[counted].var() if count >= _FEWEST_VALUES else 0
        # A column that is all but dead is no worse than wholly wrong.
        by_column = np.minimum(errors / self._by_column, counted.sum(0)).sum()
        by_sample = min(total / own, count) if own else 0
        sums = np.array([total / self._power, total / self._variance, by_column, by_sample])
        return np.append(sums * _WEIGHTS, count)

    def _columns(self, x: Array) -> Array:
        x = x.reshape(-1, 1) if self._axis is None else np.moveaxis(x, self._axis, -1)
        return x.reshape(-1, x.shape[-1]).astype(np.float64)

    def _rows(self, values: Array) -> tuple[Array, Array]:
        x = self._columns(values)
        return x, _unmasked(x)


def measure(
    signals: Sequence[Signal], results: Iterable[tuple[Sequence[Array], Sequence[Array]]]
) -> list[Array]:
    """For each tensor, a row from `Signal.noise` for each pair of expected and actual results."""
    rows: list[list[Array]] = [[] for _ in signals]
    for expected, actual in results:
        for signal, kept, a, b in zip(signals, rows, expected, actual, strict=True):
            # A size that depends on values may well change.
            kept.append(signal.noise(a, b) if a.shape == b.shape else np.zeros(len(VIEWS) + 1))
    return [np.reshape(kept, (-1, len(VIEWS) + 1)) for kept in rows]


def pooled(rows: Sequence[Array], *, cautious: bool = False) -> Noise:
    """Over the samples. A `cautious` figure has one standard error more noise."""
    ratios = np.zeros((len(rows), len(VIEWS)))
    for index, table in enumerate(rows):
        if len(table) and (count := table[:, -1].mean()):
            each = table[:, :-1] / count
            error = each.std(0, ddof=1) / math.sqrt(len(each)) if cautious and len(each) > 1 else 0
            ratios[index] = each.mean(0) + error
    unmeasured = tuple(n for n, table in enumerate(rows) if not table[:, -1].any())
    return Noise(np.minimum(ratios, 1e30), unmeasured)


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
