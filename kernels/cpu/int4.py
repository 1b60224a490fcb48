"""Microkernels that read weights of four bits, and unpack them in registers.

After its starting sums, a panel has the multipliers of each *run* of the depth, a byte for each
column. Then it has the packed words, each of which serves two steps of uint8 inputs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.avx2 import byte_pairs
from relayq.kernels.cpu.builder import CACHE_LINE, DOT_BYTES, Variable
from relayq.kernels.cpu.microkernel import Microkernel, Tile
from relayq.kernels.cpu.routes import Run
from relayq.ops import int4
from relayq.runtime.program import round_up

if TYPE_CHECKING:
    from relayq.kernels.cpu.isa import Isa

RUNS = (2 * int4.LEAST_RUN, int4.LEAST_RUN)


@dataclass(frozen=True)
class Int4(Microkernel):
    """Makes the int8 codes of each step, for the instruction set's own dot product."""

    run: int = RUNS[0]  # weights that share a multiplier

    def panels(
        self, stored: Array, groups: int4.Groups, vectors: int, zero_point: int, isa: Isa
    ) -> Array:
        """(panels, rows, width) words."""
        (columns, depth), (multipliers, size) = (len(stored), 2 * stored.shape[1]), groups
        runs, width = depth // self.run, vectors * isa.lanes
        if self.dtype == "int16":  # a word's halves then hold neighbours
            stored = stored.reshape(-1, DOT_BYTES)[:, [0, 2, 1, 3]].reshape(stored.shape)
        starts = np.zeros((columns, 1), np.int32)
        if self.dtype == "uint8" and (offset := isa.code_offset - zero_point):
            codes = int4.unpack.evaluate(
                stored, multipliers, shape=(columns, depth), group_size=size
            )
            starts[:, 0] = offset * codes.sum(1, np.int32)
        by_run = np.zeros((columns, round_up(runs, DOT_BYTES)), np.int8)
        by_run[:, :runs] = multipliers[:, np.arange(runs) * self.run // size]
        parts = (starts, by_run, np.ascontiguousarray(stored).view(np.int32))
        return np.concatenate([_in_panels(part, width) for part in parts], 1)

    def accumulate(self, tile: Tile, run: Run) -> None:
        isa = tile.v.isa
        for first, multipliers in self._runs(tile, run):
            for offset, words in self._words(tile, first):
                steps = zip(*map(self._codes, words, multipliers), strict=True)
                for step, weights in enumerate(steps):
                    for totals, source in zip(tile.totals, run.sources, strict=True):
                        x = _inputs(tile, source + offset, step)
                        for total, vector in zip(totals, weights, strict=True):
                            total.value = self.dot(isa, total.value, x, vector)

    def _codes(self, word: Value, multipliers: Value) -> list[Value]:
        halves = word.view("uint16")
        if self.dtype == "int16":
            weights = ((halves >> shift & 15) - int4.OFFSET for shift in (0, 8, 4, 12))
            return [(x * multipliers).view("int32") for x in weights]
        # With 128 added, neither byte of a half borrows from the other.
        offset = (128 - multipliers * int4.OFFSET) * 0x0101
        biased = ((x & 0x0F0F) * multipliers + offset for x in (halves, halves >> 4))
        return [(x ^ 0x8080).view("int32") for x in biased]

    def _runs(self, tile: Tile, run: Run) -> Iterator[tuple[Value, list[Value]]]:
        """Runs its `for` body once, in a loop. It gives an offset, and multipliers in each half."""
        v, lanes, run_bytes = tile.v, tile.v.isa.lanes, self.run * self._itemsize
        table, width = Variable(tile.weights.value), tile.vectors * lanes
        tile.weights.value += ((run.nbytes // run_bytes + DOT_BYTES - 1) & -DOT_BYTES) * width
        twice = [lane // 2 for lane in range(2 * lanes)]
        with v.loop(0, run.nbytes, run_bytes) as first:
            loaded = (v.load(at, "int8", lanes) for at in tile.places(table.value, lanes))
            yield first, [x.shuffle(twice).cast("int16").view("uint16") for x in loaded]
            table.value += width

    def _words(self, tile: Tile, first: Value) -> Iterator[tuple[Value, list[Value]]]:
        """The same for the packed words of a run."""
        word_bytes = int4.WORD_WEIGHTS * self._itemsize
        with tile.v.loop(0, self.run * self._itemsize, word_bytes) as offset:
            tile.prefetch(1, lines=-(-tile.vectors * tile.v.isa.lanes * DOT_BYTES // CACHE_LINE))
            yield first + offset, self.next_weights(tile)

    @property
    def _itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Avx2Int4(Int4):
    """Weights so small cannot saturate: a whole run is added in 16 bits, and then multiplied."""

    def accumulate(self, tile: Tile, run: Run) -> None:
        v, zero = tile.v, tile.v.constant(0, "int16", 2 * tile.v.isa.lanes)
        eights = v.constant(int4.OFFSET, "int8", DOT_BYTES * v.isa.lanes)
        # One row takes the offset's share from its sums, which may wrap until then. That is
        # quicker than to take it from each weight.
        is_late = len(tile.totals) == 1
        for first, multipliers in self._runs(tile, run):
            sums = [[Variable(zero) for _ in totals] for totals in tile.totals]
            share = Variable(zero)
            for offset, words in self._words(tile, first):
                for step in range(2):
                    weights = [(word >> 4 * step & 0x0F0F0F0F).view("int8") for word in words]
                    weights = weights if is_late else [vector - eights for vector in weights]
                    for halves, source in zip(sums, run.sources, strict=True):
                        x = _inputs(tile, source + offset, step)
                        share.value += byte_pairs(x, eights) if is_late else zero
                        for half, vector in zip(halves, weights, strict=True):
                            half.value += byte_pairs(x, vector)
            for totals, halves in zip(tile.totals, sums, strict=True):
                for total, half, factor in zip(totals, halves, multipliers, strict=True):
                    total.value = v.isa.dot_halves(total.value, half.value - share.value, factor)


def _inputs(tile: Tile, address: Value, step: int) -> Value:
    return tile.v.load(address + step * DOT_BYTES, "int32").splat(tile.v.isa.lanes)


def _in_panels(rows: Array, width: int) -> Array:
    padded = np.pad(rows, [(0, -len(rows) % width), (0, 0)]) if len(rows) % width else rows
    by_depth = padded.reshape(-1, width, rows.shape[1]).swapaxes(1, 2)
    if rows.itemsize == DOT_BYTES:
        return by_depth
    return np.ascontiguousarray(by_depth).view(np.int32).reshape(len(by_depth), -1, width)
