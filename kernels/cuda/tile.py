"""The tiled matrix product, on tensor cores or with `dp4a`, `dp2a` or float multiply-adds.

Shared memory holds the rotating buffers, each with a step's rows and then its weights. When the
product is done, the sums take their place. After them lies the address of each row of the results.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.cuda import epilogue
from relayq.kernels.cuda.gemm import WORD, Arguments, Engine, LayerCode
from relayq.kernels.cuda.kernel import CHUNK, PACK, WARP, Machine, Values
from relayq.kernels.cuda.tiling import PANEL, SLICE, Tiling
from relayq.kernels.cuda.windows import Window
from relayq.runtime.program import round_up

BLOCK_BYTES = PANEL * SLICE  # one slice of one panel
ADDRESS_BYTES = 8
# Rows of the epilogue whose operands are read together, so that their waits overlap.
ROWS_IN_FLIGHT = 4


class Tile(NamedTuple):
    first_row: Values
    first_column: Values  # within its group
    group: Values
    weights: Values
    fetched: list[Window]  # the rows that this thread copies a chunk of


class Seat(NamedTuple):
    """A thread's share of a tile.

    In each of its warp's panels, lane 4g + t sums columns 4g to 4g + 3 of the rows 8j + 2t and
    8j + 2t + 1. That is where `mma` leaves its results, given weights as its first operand and
    the order of `pack_panels`.
    """

    split: Values
    first_row: Values
    first_panel: Values
    g: Values
    t: Values


def pack_panels(words: Array, engine: Engine, tilings: list[Tiling]) -> Array:
    """(groups, columns, words) to (groups, panels, slices, words), as threads read them."""
    groups, columns, depth = words.shape
    wide = round_up(columns, max(tiling.columns for tiling in tilings))
    deep = round_up(depth * WORD, max(tiling.step_bytes for tiling in tilings))
    padded = np.pad(words, [(0, 0), (0, wide - columns), (0, deep // WORD - depth)])
    # A column is 4g + 2i + h of panel n; a word is 4t + 2s + u of slice k.
    parts = padded.reshape(groups * wide // PANEL, 8, 2, 2, deep // SLICE, 4, 2, 2)
    order = "nkisgtuh" if engine is Engine.MMA else "nksugtih"
    packed: Array = np.einsum(f"ngihktsu->{order}", parts)
    return packed.reshape(groups, wide // PANEL, deep // SLICE, BLOCK_BYTES // WORD)


@dataclass(frozen=True)
class TileCode(LayerCode):
    """A block takes one tile through shared memory. `items` are the rows."""

    unit: int  # bytes of a row that are sure to be together and aligned: 4, 8 or 16
    tiling: Tiling

    def source(self, m: Machine) -> Callable[[Any], None]:
        synchronize = m.inline(lambda m: m.synchronize())
        locate, begin, advance, park = map(
            m.inline, (self.locate, self.begin, self.advance, self.park)
        )
        reach, read_columns, finish = map(
            m.inline, (self.reach, self.read_columns, self.finish_rows)
        )
        stride = self._rows_in_pass * self._rows_in_flight

        def kernel(a: Arguments) -> None:
            tile = locate(a)
            state = begin(a, tile)
            for step in range(a.steps):
                state = advance(a, tile, state, step)
            first, end, column = reach(a, tile)
            steady = read_columns(a, column)
            synchronize()
            park(state[0])
            synchronize()
            for row in range(first, end, stride):
                finish(row, column, steady)

        return kernel

    # Sizes

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def resident(self) -> int:
        return self.tiling.resident if self.engine is Engine.MMA else 1

    @property
    def shared_bytes(self) -> int:
        return self._addresses + len(self._row_views) * self.tiling.rows * ADDRESS_BYTES

    @property
    def _slice_pitch(self) -> int:
        """The gap puts neighbouring slices of a row in different banks."""
        return (self.tiling.rows + (self.tiling.slices > 1)) * SLICE

    @property
    def _rows_bytes(self) -> int:
        return self.tiling.slices * self._slice_pitch

    @property
    def _buffer_bytes(self) -> int:
        return self._rows_bytes + self.tiling.columns * self.tiling.step_bytes

    @property
    def _sums_pitch(self) -> int:
        return self.tiling.columns * WORD + CHUNK

    @property
    def _addresses(self) -> int:
        t = self.tiling
        return max(t.buffers * self._buffer_bytes, t.splits * t.rows * self._sums_pitch)

    @property
    def _row_views(self) -> list[int]:
        return [0, *(i for i, x in enumerate(self.epilogue.operands, 1) if x.per_row)]

    @property
    def _rows_in_pass(self) -> int:
        return self.threads * self.width // self.tiling.columns

    @property
    def _rows_in_flight(self) -> int:
        return min(max(self.tiling.rows // self._rows_in_pass, 1), ROWS_IN_FLIGHT)

    # Filling the buffers

    def locate(self, m: Machine, a: Arguments) -> Tile:
        t = self.tiling
        row_tile, column_tile = a.column_tiles.divide(m.block())
        group, within = a.group_tiles.divide(column_tile)
        first_row, chunks = row_tile * t.rows, t.step_bytes // CHUNK
        rows = (m.thread() // chunks + i for i in range(0, t.rows, self.threads // chunks))
        fetched = [self.row(m, a, _place(m, a, first_row + row), group) for row in rows]
        panel = group * a.group_panels + within * (t.columns // PANEL)
        weights = a.weights + panel * a.panel_bytes
        return Tile(first_row, within * t.columns, group, weights, fetched)

    def begin(self, m: Machine, a: Arguments, tile: Tile) -> list[Values]:
        """Gives the sums, the entries of the next rows to fetch, and the next buffer to fill."""
        t, ahead = self.tiling, range(self.tiling.buffers - 1)
        for step in ahead:
            self._fetch_weights(m, a, tile, step, step * self._buffer_bytes)
        entries = [self._entries(m, a, tile, step) for step in range(t.buffers)]
        self._note_addresses(m, a, tile)
        m.await_inputs()
        for step in ahead:
            self._fetch_rows(m, a, tile, step, step * self._buffer_bytes, entries[step])
        sums = [m.constant(0, self.engine.dtype, PACK)] * (t.warp_rows * t.warp_columns // 128)
        return [sums, entries[-1], m.constant_index(len(ahead) * self._buffer_bytes)]

    def advance(self, m: Machine, a: Arguments, tile: Tile, state: Values, step: Values) -> Values:
        t, (sums, entries, free) = self.tiling, state
        full = m.where(free < (t.buffers - 1) * self._buffer_bytes, free + self._buffer_bytes, 0)
        later, seat = step + (t.buffers - 1), self._seat(m)
        m.await_batches(t.buffers - 2)
        m.synchronize()  # all have this step's data, and are done with the buffer to be filled
        self._fetch_weights(m, a, tile, later, free)
        self._fetch_rows(m, a, tile, later, free, entries)
        entries = self._entries(m, a, tile, later + 1)
        multiply = self._multiply_mma if self.engine is Engine.MMA else self._multiply
        for turn in range(0, t.slices, t.splits):
            part, buffer = seat.split + turn, m.shared_memory() + full
            rows = buffer + part * self._slice_pitch + seat.first_row * SLICE
            weights = buffer + self._rows_bytes + (seat.first_panel * t.slices + part) * BLOCK_BYTES
            sums = multiply(m, list(sums), rows, weights)
        return [sums, entries, full]

    def _units(self, m: Machine, tile: Tile, step: Values) -> Iterator[tuple[Window, Values]]:
        """Each row that the thread copies from in a step, and the place in its depth."""
        at = step * self.tiling.step_bytes + m.thread() * CHUNK % self.tiling.step_bytes
        return itertools.product(tile.fetched, [at + part for part in range(0, CHUNK, self.unit)])

    def _entries(self, m: Machine, a: Arguments, tile: Tile, step: Values) -> list[Values]:
        return [self.look_up(m, a, *unit) for unit in self._units(m, tile, step)]

    def _fetch_rows(
        self, m: Machine, a: Arguments, tile: Tile, step: Values, buffer: Values, entries: Values
    ) -> None:
        """Padding is written, not copied: every block would wait for the same line of the cache."""
        chunks, own = self.tiling.step_bytes // CHUNK, m.thread()
        first = m.shared_memory() + buffer + own // chunks * SLICE + own % 4 * CHUNK
        first = first + own % chunks // 4 * self._slice_pitch
        rows = range(0, self.tiling.rows * SLICE, self.threads // chunks * SLICE)
        targets = (first + (row + part) for row in rows for part in range(0, CHUNK, self.unit))
        fill = m.repeat(m.cast(a.fill, "int32"), self.unit // WORD)
        units = zip(targets, self._units(m, tile, step), entries, strict=True)
        moves = [(target, *self.byte(m, a, *unit, entry)) for target, unit, entry in units]
        for target, inside, source in moves:
            m.start_copy(inside, target, source, self.unit)
        for target, inside, _ in moves:
            m.store_shared_if((a.steps > step) & m.equal(inside, False), target, fill)
        m.end_batch()

    def _fetch_weights(
        self, m: Machine, a: Arguments, tile: Tile, step: Values, buffer: Values
    ) -> None:
        run, own = self.tiling.slices * BLOCK_BYTES, m.thread() * CHUNK
        target = m.shared_memory() + buffer + self._rows_bytes + own
        first = tile.weights + step * run + own // run * a.panel_bytes + own % run
        for at in range(0, self.tiling.columns // PANEL * run, self.threads * CHUNK):
            source = first + at // run * a.panel_bytes + at % run
            m.start_copy(a.steps > step, target + at, source, CHUNK)

    # Multiplying

    def _seat(self, m: Machine) -> Seat:
        t, warp = self.tiling, m.thread() // WARP
        across, down = t.columns // t.warp_columns, t.rows // t.warp_rows
        first_row = warp // across % down * t.warp_rows
        first_panel = warp % across * (t.warp_columns // PANEL)
        split = warp // (across * down) % t.splits
        return Seat(split, first_row, first_panel, m.thread() % WARP // 4, m.thread() % 4)

    def _panels(self, m: Machine, weights: Values, chunk: Values) -> list[list[Values]]:
        t, first = self.tiling, weights + (self._seat(m).g * 4 + chunk) * CHUNK
        starts = (first + n * t.slices * BLOCK_BYTES for n in range(t.warp_columns // PANEL))
        slots = range(0, BLOCK_BYTES, WARP * CHUNK)
        return [[m.load_shared(at + slot, self.engine.dtype) for slot in slots] for at in starts]

    def _multiply_mma(self, m: Machine, sums: Values, rows: Values, weights: Values) -> Values:
        """A lane feeds both halves of a slice from one chunk: a sum's order does not matter."""
        seat, count = self._seat(m), self.tiling.warp_rows // 8
        panels, first = self._panels(m, weights, seat.t), rows + seat.g * SLICE + seat.t * CHUNK
        words = [m.lanes(m.load_shared(first + j * 8 * SLICE, "int32")) for j in range(count)]
        for j, s, (n, panel), i in itertools.product(
            range(count), range(2), enumerate(panels), range(2)
        ):
            at = (n * count + j) * 2 + i
            sums[at] = m.mma(panel[2 * i + s], *words[j][2 * s : 2 * s + 2], sums[at])
        return sums

    def _multiply(self, m: Machine, sums: Values, rows: Values, weights: Values) -> Values:
        seat, count = self._seat(m), self.tiling.warp_rows // 4
        for turn in range(4):
            chunk = (seat.t + turn) % 4  # so that neighbouring lanes use different banks
            panels = self._panels(m, weights, chunk)
            for r in range(count):
                at = rows + _seat_row(seat, r) * SLICE + chunk * CHUNK
                words = m.lanes(m.load_shared(at, self.engine.dtype))
                for n, panel in enumerate(panels):
                    for columns, word in zip(panel, words, strict=True):
                        total = sums[n * count + r]
                        sums[n * count + r] = self.engine.add_product(m, columns, word, total)
        return sums

    # The epilogue, in which a thread keeps to the same columns

    def _note_addresses(self, m: Machine, a: Arguments, tile: Tile) -> None:
        for first in range(0, self.tiling.rows, self.threads):
            row = first + m.thread()
            place = self.in_result(m, a, _place(m, a, tile.first_row + row))
            for slot, view in enumerate(self._row_views):
                address = m.cast(place.row_of(a.results[view]), "int64")
                m.store_shared_if(row < self.tiling.rows, self._noted(m, slot, row), address)

    def _noted(self, m: Machine, slot: int, row: Values) -> Values:
        return m.shared_memory() + self._addresses + (row + slot * self.tiling.rows) * ADDRESS_BYTES

    def park(self, m: Machine, sums: list[Values]) -> None:
        if self.engine is Engine.MMA:
            pairs = [m.lanes(sums[n]) + m.lanes(sums[n + 1]) for n in range(0, len(sums), 2)]
            sums = [m.pack(lanes[row::2]) for lanes in pairs for row in range(2)]
        seat, count = self._seat(m), self.tiling.warp_rows // 4
        for number, pack in enumerate(sums):
            row = seat.split * self.tiling.rows + seat.first_row + _seat_row(seat, number % count)
            column = (seat.first_panel + number // count) * PANEL + seat.g * PACK
            m.store_shared(m.shared_memory() + row * self._sums_pitch + column * WORD, pack)

    def _own_columns(self, m: Machine) -> Values:
        """Threads take a panel of one row and then of the next, which meets every bank once."""
        run, own = PANEL // self.width, m.thread()
        return own // (2 * run) % (self.tiling.columns // PANEL) * PANEL + own % run * self.width

    def reach(self, m: Machine, a: Arguments, tile: Tile) -> list[Values]:
        """The thread's first row, the end of its rows, and its column in the result."""
        own, column = m.thread(), tile.first_column + self._own_columns(m)
        first = own // (PANEL // self.width) % 2 + own * self.width // (2 * self.tiling.columns) * 2
        exists = column < a.group_columns.size
        end = m.where(exists, m.minimum(a.items.total - tile.first_row, self.tiling.rows), 0)
        return [first, end, tile.group * a.group_columns.size + m.where(exists, column, 0)]

    def read_columns(self, m: Machine, a: Arguments, column: Values) -> list[Values]:
        """The start of the sums, and the operands that are the same in every row."""
        pairs = zip(self.epilogue.operands, a.results[1:], strict=True)
        steady = [(operand, view.address) for operand, view in pairs if not operand.per_row]
        values = [epilogue.read(m, self, *pair, column) for pair in steady]
        return [self.start_of(m, a, column), *values]

    def finish_rows(self, m: Machine, first: Values, column: Values, steady: Values) -> None:
        """Rows past the last are copies of it, and store the same result in the same place."""
        work = []
        for row in (first + i * self._rows_in_pass for i in range(self._rows_in_flight)):
            slots = (self._noted(m, slot, row) for slot in range(len(self._row_views)))
            target, *noted = (m.index(m.load_shared(slot, "int64", 1)) for slot in slots)
            start, *same = steady
            operands = [
                epilogue.read(m, self, x, noted.pop(0), column) if x.per_row else same.pop(0)
                for x in self.epilogue.operands
            ]
            work.append((target, [self._parked(m, row) + start, *operands]))
        for target, values in work:
            epilogue.store(m, self, target, column, values)

    def _parked(self, m: Machine, row: Values) -> Values:
        t, first = self.tiling, m.shared_memory() + self._own_columns(m) * WORD
        places = (first + (row + split * t.rows) * self._sums_pitch for split in range(t.splits))
        parts = (m.load_shared(at, self.engine.dtype, self.width) for at in places)
        return functools.reduce(operator.add, parts)


def _place(m: Machine, a: Arguments, row: Values) -> Values:
    return a.items.place_in_row(m.minimum(row, a.items.total - 1), 0)


def _seat_row(seat: Seat, number: int) -> Values:
    return seat.t * 2 + (number // 2 * 8 + number % 2)
