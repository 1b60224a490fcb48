"""The loops round a microkernel: for convolution, dense layers and matrix products."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call
from relayq.kernels.common.strided import Pointer, Strided, Word
from relayq.kernels.common.values import Value, concatenate
from relayq.kernels.cpu.builder import CACHE_LINE, DOT_BYTES, Builder, Variable
from relayq.kernels.cpu.epilogue import Writer
from relayq.kernels.cpu.grid import Grid, Piece
from relayq.kernels.cpu.indirection import Indirection, Run
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.microkernel import (
    LayerWeights,
    Microkernel,
    PackingMicrokernel,
    Room,
    StagingMicrokernel,
    Tile,
)
from relayq.kernels.cpu.vector_loops import load_vectors
from relayq.runtime.program import round_up

# The last few rows get a tile of their own: a full one would mostly repeat itself.
SHORT_TILE_ROWS = 2
# A core fetches so many streams from memory about a quarter faster than one.
ONE_ROW_PANELS = 4


class Panels(NamedTuple):
    """The right-hand side, in panels as wide as a tile. A grid's columns count panels."""

    weights: Strided  # its rows are the steps along the depth
    panel_bytes: Word
    depth_bytes: Word  # of one input row
    group_panels: Word
    group_columns: Word
    group_bytes: Word  # from one group's input channels to the next's
    prefetch_step: Word


class Scratch(NamedTuple):
    address: Pointer
    thread_bytes: Word


class Panel(NamedTuple):
    number: Value
    address: Value
    column: Value
    columns: Value | None  # how many exist, where that may be less than all
    channel_offset: Value


@dataclass(frozen=True)
class GemmCode:
    microkernel: Microkernel
    height: int
    vectors: int
    epilogue: Epilogue
    ragged: bool  # the last panel is not full
    windowed: bool = False
    packed: bool = True  # else the right-hand side is a plain float matrix
    spare_bytes: int = 0  # of the depth, after its last whole word
    span: int = 1  # panels that a tile takes side by side

    def step_bytes(self, isa: Isa) -> int:
        """Of a panel's weights, for each word of the inputs."""
        return self.microkernel.step_bytes(self.vectors * isa.lanes)

    def fitted(self, layer: LayerWeights) -> GemmCode:
        """With the quickest microkernel for these weights."""
        microkernel = self.microkernel.fitted(layer)
        if not isinstance(microkernel, PackingMicrokernel):
            return replace(self, microkernel=microkernel)
        height = microkernel.tile_rows[self.vectors - 1]
        return replace(self, microkernel=microkernel, height=height, spare_bytes=0)

    def for_one_row(self, columns: int, isa: Isa) -> GemmCode:
        """On the same packed weights, for a product that only memory bounds."""
        ragged = columns % (ONE_ROW_PANELS * self.vectors * isa.lanes) != 0
        return replace(self, height=1, span=ONE_ROW_PANELS, ragged=ragged)

    def scratch(self, call: Call, steps: int, isa: Isa) -> list[Scratch]:
        """The last argument of a launch, if the microkernel packs inputs or stages panels."""
        if isinstance(self.microkernel, PackingMicrokernel):
            nbytes = self.microkernel.input_bytes(steps)
        elif isinstance(self.microkernel, StagingMicrokernel):
            nbytes = self.microkernel.staged_bytes(steps * self.step_bytes(isa))
        else:
            return []
        nbytes = round_up(nbytes, CACHE_LINE)
        return [Scratch(call.scratch(call.threads * nbytes), nbytes)]

    def emit(self, v: Builder) -> None:
        _Gemm(v, self).emit()


class _Gemm:
    def __init__(self, v: Builder, code: GemmCode) -> None:
        self.v = v
        self.code = code
        self.width = code.vectors * v.isa.lanes
        self.step_bytes = code.step_bytes(v.isa)
        self.piece = v.arguments(Grid).piece(v)
        self.panels = v.arguments(Panels)
        self.inputs = v.arguments(Strided)
        self.out = Writer(v, code.epilogue)
        self.indirection = v.arguments(Indirection) if code.windowed else None
        self.arguments = [v.arguments(record) for record in code.microkernel.records]
        self.ahead = Variable(v.constant(0))
        self.microkernel = code.microkernel

    def emit(self) -> None:
        v, piece, code = self.v, self.piece, self.code
        if isinstance(code.microkernel, PackingMicrokernel):
            self._emit_by_tile(code.microkernel)
            return
        staging = code.microkernel if code.span == 1 else None
        if isinstance(staging, StagingMicrokernel):
            self.microkernel, room = staging.reader, self._own_room()
        with v.loop(piece.first_column, piece.end_column, code.span) as index:
            panel = self._panel(index // self.panels.group_panels, index)
            # Between them, the tiles of a panel fetch the one after it.
            self._look_ahead(panel.address, self.panels.panel_bytes)
            if isinstance(staging, StagingMicrokernel):
                panel = self._staged(staging, panel, room)
            for row, height in tiles(v, piece, code.height):
                with self._tile(panel, row, height) as tile:
                    first = tile.weights.value
                    for run in self._runs(row, height, panel.channel_offset):
                        tile.weights.value = first + run.first_step * self.step_bytes
                        self._accumulate(tile, run)

    def _emit_by_tile(self, microkernel: PackingMicrokernel) -> None:
        v, piece, zero = self.v, self.piece, self.v.constant(0)
        room = Room(v, self._own_room(), self.arguments)
        block_bytes = (piece.end_column - piece.first_column) * self.panels.panel_bytes
        self._look_ahead(self._panel(zero, piece.first_column).address, block_bytes)
        for row, height in tiles(v, piece, self.code.height):
            runs = self._runs(row, height, zero)
            inputs = microkernel.pack_inputs(room, height, self.code.vectors, runs)
            with (
                v.loop(piece.first_column, piece.end_column, self.code.span) as index,
                self._tile(self._panel(zero, index), row, height) as tile,
            ):
                microkernel.multiply(tile, inputs)

    def _own_room(self) -> Value:
        scratch = self.v.arguments(Scratch)
        address: Value = scratch.address + self.v.thread * scratch.thread_bytes
        return address

    def _staged(self, microkernel: StagingMicrokernel, panel: Panel, room: Value) -> Panel:
        v, target, weights = self.v, Variable(room), Variable(panel.address)
        ahead = (self.ahead, self.panels.prefetch_step)
        tile = Tile(v, self.code.vectors, panel.number, weights, self.step_bytes, None, *ahead, [])
        starts = [microkernel.next_weights(tile)] if microkernel.sums == "int32" else []
        for step in itertools.chain(starts, microkernel.stage(tile, self.panels.depth_bytes)):
            v.store(target.value, concatenate(step))
            target.value += self.step_bytes
        return panel._replace(address=room)

    def _panel(self, group: Value, index: Value) -> Panel:
        p = self.panels
        skipped = (index - group * p.group_panels) * self.width
        address = p.weights.at(self.piece.outer) + index * p.panel_bytes
        count = p.group_columns - skipped if self.code.ragged else None
        return Panel(
            index, address, group * p.group_columns + skipped, count, group * p.group_bytes
        )

    def _look_ahead(self, weights: Value, nbytes: Value) -> None:
        steps_before = self.piece.first_row // self.code.height * (nbytes // self.step_bytes)
        self.ahead.value = weights + nbytes + steps_before * self.panels.prefetch_step

    def _rows(self, first: Value, height: int) -> list[Value]:
        if self.indirection is None:
            return [(first + row).minimum(self.piece.end_row - 1) for row in range(height)]
        return self.indirection.rows(self.v, first, height)

    def _runs(self, first: Value, height: int, channel_offset: Value) -> Iterator[Run]:
        """Runs its `for` body once, for all the inputs of a tile."""
        v, outer = self.v, self.piece.outer
        if self.indirection is None:
            sources = [self.inputs.at(outer, row) for row in self._rows(first, height)]
            return iter([Run(sources, v.constant(0), self.panels.depth_bytes)])
        return self.indirection.follow(v, self.inputs.at(outer), first, height, channel_offset)

    @contextlib.contextmanager
    def _tile(self, panel: Panel, first_row: Value, height: int) -> Iterator[Tile]:
        """Starts the sums, and stores them once the body has added to them."""
        v, piece, code, rows = self.v, self.piece, self.code, self._rows(first_row, height)
        self.out.prefetch(piece.outer, rows, panel.column, self.width * code.span)
        left = piece.end_column - 1 - panel.number  # a panel past the last repeats it
        offsets = [left.minimum(n) * self.panels.panel_bytes for n in range(1, code.span)]
        tile = Tile(
            v,
            code.vectors,
            panel.number,
            weights=Variable(panel.address),
            stride=self.step_bytes if code.packed else self.panels.weights.row_stride,
            columns=None if code.packed else panel.columns,
            ahead=self.panels.panel_bytes * code.span if offsets else self.ahead,
            prefetch_step=self.panels.prefetch_step,
            arguments=self.arguments,
            panel_offsets=[0, *offsets],
        )
        if code.microkernel.sums == "int32":  # a panel starts with the zero point's share of each
            starts = self.microkernel.next_weights(tile)
        else:
            starts = [v.constant(0, "float32", v.isa.lanes)] * (code.vectors * code.span)
        tile.totals = [[Variable(start) for start in starts] for _ in rows]
        yield tile
        sums = [[total.value for total in row] for row in tile.totals]
        self.out.store(sums, piece.outer, rows, panel.column, panel.columns)

    def _accumulate(self, tile: Tile, run: Run) -> None:
        microkernel, whole = self.microkernel, run.nbytes - self.code.spare_bytes
        microkernel.accumulate(tile, run._replace(nbytes=whole))
        if self.code.spare_bytes:
            microkernel.step(tile, (self._spare_word(source + whole) for source in run.sources))

    def _spare_word(self, address: Value) -> Value:
        """The last bytes of a row, read without passing its end. The rest meet zero weights."""
        v, spare = self.v, self.code.spare_bytes
        if spare == 3:
            high = v.load(address + 2, "uint8").cast("int32") << 16
            return v.load(address, "uint16").cast("int32") | high
        repeats = v.isa.lanes * DOT_BYTES // spare
        return v.load(address, f"uint{8 * spare}").splat(repeats).view("int32")


def tiles(v: Builder, piece: Piece, height: int) -> Iterator[tuple[Value, int]]:
    """Runs its `for` body twice: in a loop over whole tiles, and for a last, short one.

    It gives the tile's first row and its height, which may reach past the piece's end.
    """
    if height == 1:
        with v.loop(piece.first_row, piece.end_row) as row:
            yield row, 1
        return
    rest = (piece.end_row - piece.first_row) % height
    end = (rest > SHORT_TILE_ROWS).select(piece.end_row, piece.end_row - rest)
    with v.loop(piece.first_row, end, height) as row:
        yield row, height
    with v.when(end < piece.end_row):
        yield end, SHORT_TILE_ROWS


def product(
    v: Builder,
    dtype: str,
    left: Sequence[Value],
    right: Callable[[Value], Value],
    steps: Value,
    vectors: int,
    count: Value | None = None,
) -> list[list[Value]]:
    """A tile of float32, or of pairs of int16. `right` gives the address of each step's words."""
    lanes, zero = v.isa.lanes, v.constant(0)
    words, dot = ("int32", v.isa.dot_int16) if dtype == "int16" else (dtype, v.isa.dot)
    totals = [[Variable(v.constant(0, words, lanes)) for _ in range(vectors)] for _ in left]
    with v.loop(0, steps) as k:
        step = load_vectors(v, right(k), words, zero, vectors, count)
        for row, address in zip(totals, left, strict=True):
            inputs = v.load(address + k * DOT_BYTES, words).splat(lanes)
            for total, vector in zip(row, step, strict=True):
                total.value = dot(total.value, inputs, vector)
    return [[total.value for total in row] for row in totals]


def add_products(
    v: Builder, totals: Sequence[Variable], x: Value, weights: Sequence[Value]
) -> None:
    inputs = x.splat(v.isa.lanes)
    for total, vector in zip(totals, weights, strict=True):
        total.value = v.isa.dot(total.value, inputs, vector)
