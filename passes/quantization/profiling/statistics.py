"""What calibration keeps of one tensor. It is small, and it merges exactly, in any order."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from relayq.ir import Array

# Values this large are masks, such as `finfo.min`. Like NaN and infinity, they set no range.
HUGE = 2.0**120
_HIGH_HALF = int(sys.byteorder == "little")
_SIGN = 1 << 15
_CHUNK = 1 << 17  # elements at a time, so that the passes over them stay in cache


@dataclass(frozen=True, eq=False)
class Statistics:
    """A range, a histogram and channel sums.

    A value's bin is the upper half of its float32 bits. That grid is the same for all data, so
    no range need be known first, and each bin is under 1% wide, whatever the magnitude.
    """

    low: float
    high: float
    bins: Array  # those that are not empty, ascending, as uint16
    counts: Array
    channel_sums: Mapping[int, Array]  # by axis
    size: int  # the values seen, masks and all
    pinned: tuple[float, float] | None = None  # a range that a user set, which every mode keeps

    @staticmethod
    def of(
        values: Array, channel_axes: Collection[int] = (), range_only: bool = False
    ) -> Statistics:
        """Axis 0 of `values` runs over samples; `channel_axes` count within one sample."""
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        low, high = float(flat.min(initial=np.inf)), float(flat.max(initial=-np.inf))
        if not (low > -HUGE and high < HUGE):
            ordinary = np.abs(values) < HUGE
            flat, values = values[ordinary], np.where(ordinary, values, 0)
            low, high = float(flat.min(initial=np.inf)), float(flat.max(initial=-np.inf))
        if range_only:
            return Statistics(low, high, *_count(flat[:0]), {}, values.size)
        sums = {axis: _channel_sums(values, axis + 1) for axis in channel_axes}
        return Statistics(low, high, *_count(flat), sums, values.size)

    def merge(self, other: Statistics) -> Statistics:
        bins = np.union1d(self.bins, other.bins)
        counts = np.zeros(len(bins), np.int64)
        for part in (self, other):
            counts[np.searchsorted(bins, part.bins)] += part.counts
        sums = {axis: total + other.channel_sums[axis] for axis, total in self.channel_sums.items()}
        low, high = min(self.low, other.low), max(self.high, other.high)
        pins = [end for part in (self, other) for end in part.pinned or ()]
        pinned = (min(pins), max(pins)) if pins else None
        return Statistics(low, high, bins, counts, sums, self.size + other.size, pinned)

    @property
    def range(self) -> tuple[float, float]:
        """The least range that holds zero and every ordinary value."""
        return min(self.low, 0.0), max(self.high, 0.0)

    def channel_means(self, axis: int) -> Array | None:
        sums = self.channel_sums.get(axis)
        return None if sums is None else (sums * len(sums) / max(self.size, 1)).astype(np.float32)

    def histogram(self) -> tuple[Array, Array, Array]:
        """The edges nearer to and further from zero, and the count, of each bin but zero's."""
        bins = self.bins.astype(np.uint32)
        inner, outer = (((bins + step) << 16).view(np.float32).astype(float) for step in (0, 1))
        nonzero = bins % _SIGN != 0
        return inner[nonzero], np.clip(outer[nonzero], *self.range), self.counts[nonzero]


def _count(flat: Array) -> tuple[Array, Array]:
    keys = flat.view(np.uint16)[_HIGH_HALF::2]
    if len(keys) < _CHUNK // 8:
        return np.unique(keys, return_counts=True)
    counts = np.zeros(1 << 16, np.int64)
    for start in range(0, len(keys), _CHUNK):
        part = np.bincount(keys[start : start + _CHUNK])
        counts[: len(part)] += part
    bins = np.flatnonzero(counts)
    return bins.astype(np.uint16), counts[bins]


def _channel_sums(values: Array, axis: int) -> Array:
    """Each sample is summed alone, so that the total does not depend on their grouping."""
    others = tuple(index for index in range(1, values.ndim) if index != axis)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(values.sum(others)).sum(0, np.float64))
