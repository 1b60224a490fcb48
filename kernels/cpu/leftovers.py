"""Exact sums from a byte product that saturates.

AVX2's `vpmaddubsw` adds two products in 16 bits, which is safe while the two weights add up to
128 or less in size. Most pairs do. What the others have beyond that is left over for extra steps,
in which each column picks the two inputs that it needs from a window of the row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.isa import DOT_BYTES
from relayq.kernels.cpu.routes import Run
from relayq.runtime.views import ConstantPool

LARGEST_PAIR = 128
# With more extra steps than this, for each step, it is faster to widen the bytes.
MOST_EXTRA_STEPS = 0.75
_WINDOWS = (16, 8, 4)  # bytes; a shuffle reaches no further than the first
_INDEX = 4  # bytes


def window_bytes(tap_bytes: int) -> int:
    """A window stays within one tap, since the next may lie elsewhere."""
    return next(size for size in _WINDOWS if size <= tap_bytes)


class Leftovers(NamedTuple):
    # For each extra step, a vector of picks and one of weights. Half `h` of a word is vector `h`'s.
    vectors: Pointer
    offsets: Pointer  # where each one's window starts, in the depth
    firsts: Pointer  # for each step of each panel, the number of extra steps before it
    panel_steps: Word

    @staticmethod
    def split(
        panels: Array, tap_bytes: int, lanes: int, constants: ConstantPool
    ) -> tuple[Array, Leftovers] | None:
        """Int8 panels without what is left over, and that; None if it is too much."""
        count, steps = len(panels), panels.shape[1] - 1  # a panel starts with sums
        pairs, excess = _large_pairs(panels)
        step, column, byte, weight = _cuts(pairs, excess, panels.shape[2])
        panel, step = np.divmod(step, steps + 1)
        depth = (step - 1) * DOT_BYTES + byte
        window, in_tap = window_bytes(tap_bytes), depth % tap_bytes
        pick = in_tap - np.minimum(in_tap // window * window, tap_bytes - window)
        start = panel * steps + (depth - pick) // DOT_BYTES
        rank = _ranks(start * panels.shape[2] + column)
        extras = np.zeros(count * steps, np.int32)  # of the window that starts at each step
        for turn in range(0, rank.max(initial=0) + 1, 2):
            extras[start[rank == turn]] += 1
        firsts = np.append(0, extras.cumsum())
        if firsts[-1] > MOST_EXTRA_STEPS * count * steps:
            return None
        kept = panels.copy(order="C")
        kept.view(np.int8).ravel()[2 * pairs] -= excess.astype(np.int8)
        vectors = np.zeros((firsts[-1], 2, lanes, 2, 2), np.int8)
        places = (firsts[start] + rank // 2, slice(None), column % lanes, column // lanes, rank % 2)
        vectors[places] = np.stack([pick, weight], 1)
        offsets = np.tile(np.arange(steps) * DOT_BYTES, count).repeat(extras)
        tables = (vectors, offsets.astype(np.int32), firsts.astype(np.int32))
        return kept, Leftovers._make([*(constants.add(x).address for x in tables), steps])

    def add(
        self,
        v: Builder,
        totals: Sequence[Sequence[Variable]],
        panel: Value,
        run: Run,
        window: int,
    ) -> None:
        """Takes the extra steps of a run of inputs."""
        lanes = v.isa.lanes
        at = self.firsts + (panel * self.panel_steps + run.first_step) * _INDEX
        start, end = (_index(v, at + skip * _INDEX) for skip in (0, run.nbytes // DOT_BYTES))
        with v.loop(start, end) as extra:
            offset = _index(v, self.offsets + extra * _INDEX) - run.first_step * DOT_BYTES
            both = v.load(self.vectors + extra * (2 * lanes * DOT_BYTES), "int32", 2 * lanes)
            for row, source in zip(totals, run.sources, strict=True):
                words = v.load(source + offset, "int32", window // DOT_BYTES)
                codes = words.shuffle([lane % (window // DOT_BYTES) for lane in range(lanes)])
                halves = v.isa.picked_pairs(codes, both.part(0, lanes), both.part(lanes, lanes))
                for total, half in zip(row, halves, strict=False):
                    total.value += half


def _large_pairs(panels: Array) -> tuple[Array, Array]:
    """Where the pairs are that are too large, and by how much."""
    pairs = np.ascontiguousarray(panels).view(np.int16)
    sums = pairs << 8
    sums >>= 8
    sums += pairs >> 8
    sums[:, 0] = 0
    large = np.flatnonzero(np.abs(sums) > LARGEST_PAIR)
    sizes = sums.ravel()[large]
    return large, sizes - sizes.clip(-LARGEST_PAIR, LARGEST_PAIR)


def _cuts(pairs: Array, excess: Array, width: int) -> tuple[Array, ...]:
    """The step, column, byte and size of each cut.

    One of more than half the limit comes as two, so that any two cuts are a safe pair.
    """
    first = excess.clip(-LARGEST_PAIR // 2, LARGEST_PAIR // 2)
    is_long = first != excess
    word, byte = np.divmod(2 * np.append(pairs, pairs[is_long]), DOT_BYTES)
    return *np.divmod(word, width), byte, np.append(first, (excess - first)[is_long])


def _ranks(keys: Array) -> Array:
    """How many equal keys come before each."""
    order = np.argsort(keys, kind="stable")
    places, ranks = np.arange(len(keys)), np.empty(len(keys), np.intp)
    ranks[order] = places - np.maximum.accumulate(places * (np.diff(keys[order], prepend=-1) > 0))
    return ranks


def _index(v: Builder, address: Value) -> Value:
    return v.load(address, "uint32").cast("int64")
