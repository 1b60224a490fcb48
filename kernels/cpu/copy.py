"""A copy between any two layouts: what remains of a transpose, pad or concatenation.

Whether a view needs copying can depend on the sizes, and a new size must not compile anything.
So there is one kernel for each element size, and an argument picks its method.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from relayq.kernels.common.kernel import Launch, launch
from relayq.kernels.common.strided import Strided, Word, arrange
from relayq.kernels.common.values import Value, interleave
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.grid import TASK_CYCLES, Grid, Piece, even_share
from relayq.runtime.views import View, merge_axes

BLOCK = 8  # the side of a square that is transposed in registers
PLANES = (2, 3, 4)  # so few columns are interleaved whole, as an image's colours are
MOVES = (2, 4, 8, 16)  # a run of up to twice so many bytes is two moves, which may overlap


class Method(enum.IntEnum):
    ELEMENTS = 0
    RUNS = 1
    FILL = 2
    BLOCKS = 3
    INTERLEAVE = 4
    SHORT_RUNS = 5


class Columns(NamedTuple):
    method: Word
    source_stride: Word
    target_stride: Word


@dataclass(frozen=True)
class CopyCode:
    itemsize: int

    def emit(self, v: Builder) -> None:
        piece, columns = v.arguments(Grid).piece(v), v.arguments(Columns)
        copy = _Copy(v, self.itemsize, piece, columns, v.arguments(Strided), v.arguments(Strided))
        for method in Method:
            with v.when(columns.method.equals(method)):
                getattr(copy, method.name.lower())()


@dataclass
class _Copy:
    v: Builder
    itemsize: int
    piece: Piece
    columns: Columns
    sources: Strided
    targets: Strided

    def __post_init__(self) -> None:
        self.dtype = f"uint{8 * self.itemsize}"
        self.lanes = self.v.isa.lanes * 4 // self.itemsize

    def source(self, row: Value, column: Value | int) -> Any:
        return self.sources.at(self.piece.outer, row) + column * self.columns.source_stride

    def target(self, row: Value, column: Value | int) -> Any:
        return self.targets.at(self.piece.outer, row) + column * self.columns.target_stride

    def elements(self) -> None:
        v, piece = self.v, self.piece
        with v.loop(piece.first_row, piece.end_row) as row:
            with v.loop(piece.first_column, piece.end_column) as column:
                v.store(self.target(row, column), v.load(self.source(row, column), self.dtype))

    def runs(self) -> None:
        v, piece = self.v, self.piece
        with v.loop(piece.first_row, piece.end_row) as row:
            for column, count in v.blocks(piece.first_column, piece.end_column, self.lanes):
                values = v.load(self.source(row, column), self.dtype, self.lanes, count)
                v.store(self.target(row, column), values, count)

    def short_runs(self) -> None:
        v, piece = self.v, self.piece
        nbytes = piece.end_column * self.itemsize
        for move in MOVES:
            with v.when((nbytes >= move) & (nbytes < 2 * move)):
                with v.loop(piece.first_row, piece.end_row) as row:
                    for skip in (0, nbytes - move):
                        part = v.load(self.source(row, 0) + skip, "uint8", move)
                        v.store(self.target(row, 0) + skip, part)

    def fill(self) -> None:
        v, piece = self.v, self.piece
        with v.loop(piece.first_row, piece.end_row) as row:
            values = v.load(self.source(row, 0), self.dtype).splat(self.lanes)
            for column, count in v.blocks(piece.first_column, piece.end_column, self.lanes):
                v.store(self.target(row, column), values, count)

    def blocks(self) -> None:
        """A last block that would be short starts early, and copies some elements again."""
        v, piece = self.v, self.piece
        with v.loop(piece.first_row, piece.end_row, BLOCK) as next_row:
            with v.loop(piece.first_column, piece.end_column, BLOCK) as next_column:
                row = next_row.minimum(piece.end_row - BLOCK)
                column = next_column.minimum(piece.end_column - BLOCK)
                sources = (self.source(row, column + i) for i in range(BLOCK))
                square = interleave([v.load(source, self.dtype, BLOCK) for source in sources])
                for i in range(BLOCK):
                    v.store(self.target(row + i, column), square.part(i * BLOCK, BLOCK))

    def interleave(self) -> None:
        v, piece = self.v, self.piece
        lanes = v.isa.lanes
        for planes in PLANES:
            with v.when(piece.end_column.equals(planes)):
                with v.loop(piece.first_row, piece.end_row, lanes) as next_row:
                    row = next_row.minimum(piece.end_row - lanes)
                    parts = [v.load(self.source(row, i), self.dtype, lanes) for i in range(planes)]
                    v.store(self.target(row, 0), interleave(parts))


def copy_launches(source: View, target: View, lanes: int) -> Iterator[Launch]:
    source, target = _in_copy_order(source, target)
    *shape, columns = target.shape
    size, strides = target.itemsize, (source.strides[-1], target.strides[-1])
    for sizes, (sources, targets) in arrange(shape, [source, target], keep_rows=True):
        transposes = (sources.row_stride, strides[1]) == (size, size)
        packs = transposes and columns in PLANES and targets.row_stride == columns * size
        if strides == (size, size) and MOVES[0] <= columns * size < 2 * MOVES[-1]:
            method, grid = Method.SHORT_RUNS, Grid.by_cost(sizes, columns, 3 / columns)
        elif strides in ((size, size), (0, size)):
            method = Method.RUNS if strides[0] else Method.FILL
            grid = Grid.by_cost(sizes, columns, size / 16 + 4 / columns, 64)
        elif packs and sizes[-1] >= lanes:
            method, grid = Method.INTERLEAVE, _whole_rows(sizes, columns, 0.25)
        elif transposes and min(sizes[-1], columns) >= BLOCK:
            method, grid = Method.BLOCKS, _whole_rows(sizes, columns, 0.5)
        else:
            method, grid = Method.ELEMENTS, Grid.by_cost(sizes, columns, 2, 64)
        yield launch(CopyCode(size), grid.tasks, grid, Columns(method, *strides), sources, targets)


def _whole_rows(sizes: list[int], columns: int, cycles: float) -> Grid:
    return Grid.of(
        sizes, columns, even_share(sizes[-1], TASK_CYCLES / cycles / columns, 16), columns
    )


def _in_copy_order(source: View, target: View) -> tuple[View, View]:
    """Columns are where the target is densest. Rows are where the source is, if that differs."""
    order = sorted(range(len(target.shape)), key=lambda axis: -abs(target.strides[axis]))
    source, target = source.transpose(order), target.transpose(order)
    sizes, strides = merge_axes(target.shape, [source.strides, target.strides])
    spare = [1] * (2 - len(sizes))
    source, target = (
        view.laid_out(spare + sizes, spare + steps)
        for view, steps in zip((source, target), strides, strict=True)
    )
    *outer, last = range(len(target.shape))
    outer.sort(key=lambda axis: source.strides[axis] == source.itemsize)
    return source.transpose([*outer, last]), target.transpose([*outer, last])
