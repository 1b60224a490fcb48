"""Microkernels that read weights of four bits, and never hold more than a panel unpacked.

After its starting sums, a panel has the multipliers of each *run* of the depth, a byte for each
column. Then it has the packed words, each of which serves two steps of uint8 inputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.avx2 import byte_pairs
from relayq.kernels.cpu.builder import DOT_BYTES, Variable
from relayq.kernels.cpu.indirection import Run
from relayq.kernels.cpu.microkernel import Microkernel, StagingMicrokernel, Tile
from relayq.ops import int4
from relayq.runtime.program import round_up

if TYPE_CHECKING:
    from relayq.kernels.cpu.isa import Isa

RUNS = (2 * int4.LEAST_RUN, int4.LEAST_RUN)


@dataclass(frozen=True)
class Int4(StagingMicrokernel):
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
        return np.concatenate([in_panels(part, width) for part in parts], 1)

    def staged_bytes(self, panel_bytes: int) -> int:
        return 2 * self._itemsize * panel_bytes

    def stage(self, tile: Tile, depth_bytes: Value) -> Iterator[Sequence[Value]]:
        for multipliers in self._runs(tile, depth_bytes):
            for words in self._words(tile):
                yield from zip(*map(self._codes, words, multipliers), strict=True)

    def accumulate(self, tile: Tile, run: Run) -> None:
        (totals,), source = tile.totals, Variable(run.sources[0])
        for weights in self.stage(tile, run.nbytes):
            x = _next_inputs(tile, source)
            for total, vector in zip(totals, weights, strict=True):
                total.value = self.dot(tile.v.isa, total.value, x, vector)

    def _codes(self, word: Value, multipliers: Value) -> list[Value]:
        shorts = word.view("uint16")
        if self.dtype == "int16":
            weights = ((shorts >> shift & 15) - int4.OFFSET for shift in (0, 8, 4, 12))
            return [(x * multipliers).view("int32") for x in weights]
        # With 128 added, neither byte of an int16 borrows from the other.
        offset = (128 - multipliers * int4.OFFSET) * 0x0101
        biased = ((x & 0x0F0F) * multipliers + offset for x in (shorts, shorts >> 4))
        return [(x ^ 0x8080).view("int32") for x in biased]

    def _runs(self, tile: Tile, depth_bytes: Value) -> Iterator[list[Value]]:
        """Runs its `for` body once, in a loop. It gives the multipliers, in each half of a word."""
        v, lanes, runs = tile.v, tile.v.isa.lanes, depth_bytes // (self.run * self._itemsize)
        table, width = Variable(tile.weights.value), tile.vectors * lanes
        tile.weights.value += ((runs + DOT_BYTES - 1) & -DOT_BYTES) * width
        twice = [lane // 2 for lane in range(2 * lanes)]
        with v.loop(0, runs):
            loaded = (v.load(at, "int8", lanes) for at in tile.places(table.value, lanes))
            yield [x.shuffle(twice).cast("int16").view("uint16") for x in loaded]
            table.value += width

    def _words(self, tile: Tile) -> Iterator[list[Value]]:
        """The same for the packed words of a run."""
        with tile.v.loop(0, self.run, int4.WORD_WEIGHTS):
            yield self.next_weights(tile)

    @property
    def _itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Avx2Int4(Int4):
    """Weights so small cannot saturate: a whole run is added in 16 bits, and then multiplied."""

    @property
    def reader(self) -> Microkernel:
        return _Avx2Runs(self.dtype, self.tile_rows, run=self.run)

    def staged_bytes(self, panel_bytes: int) -> int:
        return 3 * panel_bytes

    def stage(self, tile: Tile, depth_bytes: Value) -> Iterator[Sequence[Value]]:
        for multipliers in self._runs(tile, depth_bytes):
            for words in self._words(tile):
                yield from ([x - int4.OFFSET for x in step] for step in _nibbles(words))
            yield multipliers

    def accumulate(self, tile: Tile, run: Run) -> None:
        """The offset's share is taken from the sums, which may wrap until then."""
        v, (totals,), source = tile.v, tile.totals, Variable(run.sources[0])
        eights = v.constant(int4.OFFSET, "int8", DOT_BYTES * v.isa.lanes)
        for multipliers in self._runs(tile, run.nbytes):
            share, *sums = _short_sums(tile, 1 + len(totals))
            for weights in (step for words in self._words(tile) for step in _nibbles(words)):
                x = _next_inputs(tile, source)
                for partial, vector in zip([share, *sums], [eights, *weights], strict=True):
                    partial.value += byte_pairs(x, vector)
            for total, partial, factor in zip(totals, sums, multipliers, strict=True):
                total.value = v.isa.dot_int16(total.value, partial.value - share.value, factor)


@dataclass(frozen=True)
class _Avx2Runs(Microkernel):
    """The steps of a run, then its multipliers. The short sums take all the registers."""

    run: int = RUNS[0]

    def accumulate(self, tile: Tile, run: Run) -> None:
        v, totals = tile.v, [total for row in tile.totals for total in row]
        size = v.isa.lanes * DOT_BYTES
        first_total = v.scratch(len(totals) * size)
        places = [first_total + n * size for n in range(len(totals))]
        for place, total in zip(places, totals, strict=True):
            v.store(place, total.value)
        with v.loop(0, run.nbytes, self.run) as first:
            sums = [_short_sums(tile, tile.vectors) for _ in tile.totals]
            tile.prefetch(self.run // int4.WORD_WEIGHTS)
            with v.loop(first, first + self.run, 2 * DOT_BYTES) as offset:
                for skip in 0, DOT_BYTES:
                    weights = self.next_weights(tile)
                    for shorts, source in zip(sums, run.sources, strict=True):
                        x = v.load(source + offset + skip, "int32").splat(v.isa.lanes)
                        for partial, vector in zip(shorts, weights, strict=True):
                            partial.value += byte_pairs(x, vector)
            factors = self.next_weights(tile) * len(sums)
            for place, partial, factor in zip(places, itertools.chain(*sums), factors, strict=True):
                v.store(
                    place,
                    v.isa.dot_int16(v.load(place, "int32", v.isa.lanes), partial.value, factor),
                )
        for place, total in zip(places, totals, strict=True):
            total.value = v.load(place, "int32", v.isa.lanes)


def _nibbles(words: Sequence[Value]) -> list[list[Value]]:
    """The two steps that they hold, with the offset."""
    return [[(word >> shift & 0x0F0F0F0F).view("int8") for word in words] for shift in (0, 4)]


def _short_sums(tile: Tile, count: int) -> list[Variable]:
    return [Variable(tile.v.constant(0, "int16", 2 * tile.v.isa.lanes)) for _ in range(count)]


def _next_inputs(tile: Tile, source: Variable) -> Value:
    word = tile.v.load(source.value, "int32")
    source.value += DOT_BYTES
    return word.splat(tile.v.isa.lanes)


def in_panels(rows: Array, width: int) -> Array:
    padded = np.pad(rows, [(0, -len(rows) % width), (0, 0)]) if len(rows) % width else rows
    by_depth = padded.reshape(-1, width, rows.shape[1]).swapaxes(1, 2)
    if rows.itemsize == DOT_BYTES:
        return by_depth
    return np.ascontiguousarray(by_depth).view(np.int32).reshape(len(by_depth), -1, width)
