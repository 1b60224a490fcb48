"""What calibration keeps of one tensor. It is small, and it merges exactly, in any order."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from relayq.ir import Array

# Values this large are masks, such as `finfo.min`. Like NaN and infinity, they set no range.
HUGE = 2.0**120
_SIGN = 1 << 15
_CHUNK = 1 << 16  # elements at a time, so that the passes over them stay in cache


@dataclass(frozen=True, eq=False)
class Statistics:
    """A range, a histogram and channel sums.

    A value's bin is the upper half of its float32 bits. The bins are the same for all data, so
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
        flat = np.asarray(values, np.float32).ravel("K")
        low, high = float(flat.min(initial=np.inf)), float(flat.max(initial=-np.inf))
        if not (low > -HUGE and high < HUGE):
            ordinary = np.abs(values) < HUGE
            flat, values = values[ordinary], np.where(ordinary, values, 0)
            low, high = float(flat.min(initial=np.inf)), float(flat.max(initial=-np.inf))
        if range_only:
            return Statistics(
                low, high, np.zeros(0, np.uint16), np.zeros(0, np.int64), {}, values.size
            )
        sums = {axis: _channel_sums(values, axis + 1) for axis in channel_axes}
        return Statistics(low, high, *_count(flat), sums, values.size)

    def merge(self, other: Statistics) -> Statistics:
        bins = np.concatenate([self.bins, other.bins])
        order = np.argsort(bins, kind="stable")
        bins, counts = _runs(bins[order], np.concatenate([self.counts, other.counts])[order])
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
    bits = flat.view(np.uint32)
    if len(bits) < _CHUNK // 4:
        return np.unique((bits >> 16).astype(np.uint16), return_counts=True)
    counts, keys = np.zeros(1 << 16, np.int64), np.empty(_CHUNK, np.intp)
    for start in range(0, len(bits), _CHUNK):
        chunk = bits[start : start + _CHUNK]
        part = np.bincount(np.right_shift(chunk, 16, out=keys[: len(chunk)]))
        counts[: len(part)] += part
    bins = np.flatnonzero(counts > 0)
    return bins.astype(np.uint16), counts[bins]


def _runs(ascending: Array, counts: Array) -> tuple[Array, Array]:
    """Each distinct bin, with the sum of its counts."""
    is_first = np.ones(len(ascending), bool)
    is_first[1:] = ascending[1:] != ascending[:-1]
    return ascending[is_first], np.add.reduceat(counts, np.flatnonzero(is_first))


def _channel_sums(values: Array, axis: int) -> Array:
    """Each sample is summed alone and in one layout, so that their grouping changes no bit."""
    channels_last = np.ascontiguousarray(np.moveaxis(values, axis, -1))
    with np.errstate(over="ignore", invalid="ignore"):
        sums = channels_last.sum(tuple(range(1, values.ndim - 1)))
        return np.asarray(np.nan_to_num(sums).sum(0, np.float64))
