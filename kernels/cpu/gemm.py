"""The loops round a microkernel: for convolution, dense layers and matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from relayq.ir import Dim
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.strided import Strided, Word
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import DOT_BYTES, Builder, Variable
from relayq.kernels.cpu.epilogue import Writer
from relayq.kernels.cpu.grid import Grid, Piece, cycles, even_share, per_task
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.microkernel import Microkernel, Tile
from relayq.kernels.cpu.routes import Routes, Run
from relayq.kernels.cpu.sweeps import load_vectors
from relayq.runtime import expressions
from relayq.runtime.expressions import (
    Size,
    all_of,
    at_most,
    ceildiv,
    floordiv,
    less,
    maximum,
    number,
    where,
)

# The last few rows get a tile of their own: a full one would mostly repeat itself.
SHORT_TILE_ROWS = 2
# The inputs that a task reuses for each panel, and the weights that it reuses for each tile,
# should stay in the second-level cache.
CACHE_BYTES = 384 * 1024


class Panels(NamedTuple):
    """The right-hand side, in panels as wide as a tile. A grid's columns count panels."""

    weights: Strided  # its rows are the steps along the depth
    panel_bytes: Word
    depth_bytes: Word  # of one input row
    group_panels: Word
    group_columns: Word
    group_bytes: Word  # from one group's input channels to the next's
    prefetch_step: Word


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

    def step_bytes(self, isa: Isa) -> int:
        """Of a panel's weights, for each word of the inputs."""
        return self.microkernel.step_bytes(self.vectors * isa.lanes)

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
        self.routes = v.arguments(Routes) if code.windowed else None
        self.arguments = [v.arguments(record) for record in code.microkernel.records]
        self.ahead = Variable(v.constant(0))

    def emit(self) -> None:
        v, piece = self.v, self.piece
        with v.loop(piece.first_column, piece.end_column) as index:
            panel = self._panel(index)
            for row, height in tiles(v, piece, self.code.height):
                self._tile(panel, row, height)

    def _panel(self, index: Value) -> Panel:
        p, height = self.panels, self.code.height
        group, skipped = index // p.group_panels, index % p.group_panels * self.width
        address = p.weights.at(self.piece.outer) + index * p.panel_bytes
        # Between them, the tiles of a panel fetch the one after it.
        steps_before = self.piece.first_row // height * (p.panel_bytes // self.step_bytes)
        self.ahead.value = address + p.panel_bytes + steps_before * p.prefetch_step
        count = p.group_columns - skipped if self.code.ragged else None
        return Panel(
            index, address, group * p.group_columns + skipped, count, group * p.group_bytes
        )

    def _tile(self, panel: Panel, first_row: Value, height: int) -> None:
        v, piece, code = self.v, self.piece, self.code
        if self.routes is None:
            rows = [(first_row + row).minimum(piece.end_row - 1) for row in range(height)]
        else:
            rows = self.routes.rows(v, first_row, height)
        self.out.prefetch(piece.outer, rows, panel.column, self.width)
        tile = Tile(
            v,
            code.vectors,
            panel.number,
            weights=Variable(panel.address),
            stride=self.step_bytes if code.packed else self.panels.weights.row_stride,
            columns=None if code.packed else panel.columns,
            ahead=self.ahead,
            prefetch_step=self.panels.prefetch_step,
            arguments=self.arguments,
        )
        if code.microkernel.sums == "int32":  # a panel starts with the zero point's share of each
            starts = code.microkernel.next_weights(tile)
        else:
            starts = [v.constant(0, "float32", v.isa.lanes)] * code.vectors
        tile.totals = [[Variable(start) for start in starts] for _ in rows]
        if self.routes is None:
            sources = [self.inputs.at(piece.outer, row) for row in rows]
            self._accumulate(tile, Run(sources, v.constant(0), self.panels.depth_bytes))
        else:
            image, first = self.inputs.at(piece.outer), tile.weights.value
            for run in self.routes.follow(v, image, first_row, height, panel.channel_offset):
                tile.weights.value = first + run.first_step * self.step_bytes
                self._accumulate(tile, run)
        sums = [[total.value for total in row] for row in tile.totals]
        self.out.store(sums, piece.outer, rows, panel.column, panel.columns)

    def _accumulate(self, tile: Tile, run: Run) -> None:
        microkernel, whole = self.code.microkernel, run.nbytes - self.code.spare_bytes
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
    words, dot = ("int32", v.isa.dot_halves) if dtype == "int16" else (dtype, v.isa.dot)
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


def tile_shape(columns: Dim, dtype: str, isa: Isa, rows: Dim | None = None) -> tuple[int, int]:
    """The height and the vectors that waste least. A narrow tile loads more for each product."""
    heights = isa.tiles(dtype)
    vectors = max(heights)
    if isinstance(columns, int):
        vectors = min(heights, key=lambda n: -(-columns // (n * isa.lanes)) * (n + 0.25))
    height = heights[vectors]
    if isinstance(rows, int) and SHORT_TILE_ROWS < rows <= 2 * height:
        height = rows if rows <= height else -(-rows // 2)
    return height, vectors


def divide(
    code: GemmCode, isa: Isa, sizes: Sequence[Size], panels: Size, steps: Size, input_bytes: Size
) -> tuple[Grid, Size]:
    """Tasks for `sizes` (ending in the rows) times `panels` of `steps` words, and a prefetch step.

    `input_bytes` is what all rows read, each byte counted once.
    """
    height, step_bytes = code.height, code.step_bytes(isa)
    rows = sizes[-1] if sizes else 1
    row_cost = code.vectors * (
        number(steps) * cycles(0.5) + cycles(code.epilogue.cycles * isa.lanes)
    )
    weight_bytes = expressions.product((panels, steps, step_bytes))
    # Each core should fetch its own part of the larger side, and all of the smaller.
    by_panels = all_of(less(input_bytes, weight_bytes), at_most(input_bytes, 2 * CACHE_BYTES))
    by_rows = at_most(weight_bytes, 2 * CACHE_BYTES)
    # If both sides are large, a task takes a block of rows through one panel.
    block = floordiv(number(rows) * CACHE_BYTES, input_bytes)
    wanted = where(by_panels, per_task(row_cost), where(by_rows, per_task(row_cost, panels), block))
    task_rows = even_share(rows, wanted, height)
    some_panels = even_share(panels, per_task(row_cost, maximum(task_rows, height)))
    task_panels = where(by_panels, some_panels, where(by_rows, panels, 1))
    tiles = maximum(floordiv(where(by_panels, rows, task_rows), height), 1)
    prefetch = where(less(by_panels, by_rows), 0, ceildiv(step_bytes, tiles))
    return Grid.of(sizes, panels, task_rows, task_panels, columns_first=by_panels), prefetch
