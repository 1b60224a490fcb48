"""A copy between any two layouts: what remains of a transpose, pad or concatenation.

The best way to copy depends on the sizes, and a new size must not compile anything.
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
from relayq.kernels.cpu.grid import Grid, Piece, cycles, even_share, per_task
from relayq.runtime.expressions import (
    Size,
    all_of,
    any_of,
    at_most,
    equal,
    less,
    minimum,
    number,
    where,
)
from relayq.runtime.views import View, merge_axes, typical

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
    EVERY_OTHER = 6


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

    def every_other(self) -> None:
        """The second load ends at the last element that is wanted. So does a last, short block."""
        v, piece, lanes = self.v, self.piece, self.lanes
        picks = [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
        with v.loop(piece.first_row, piece.end_row) as row:
            with v.loop(0, piece.end_column, lanes) as next_column:
                column = next_column.minimum(piece.end_column - lanes)
                first = self.source(row, column)
                low, high = (
                    v.load(first + n * self.itemsize, self.dtype, lanes) for n in (0, lanes - 1)
                )
                v.store(self.target(row, column), low.shuffle(picks, high))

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
        rows, nbytes = sizes[-1], number(columns) * size
        fills, runs, skips = (
            all_of(equal(strides[0], n * size), equal(strides[1], size)) for n in range(3)
        )
        are_short = all_of(runs, at_most(MOVES[0], nbytes), less(nbytes, 2 * MOVES[-1]))
        transposes = all_of(equal(sources.row_stride, size), equal(strides[1], size))
        are_planes = any_of(*(equal(columns, planes) for planes in PLANES))
        packs = all_of(
            transposes, are_planes, equal(targets.row_stride, nbytes), at_most(lanes, rows)
        )
        has_blocks = all_of(transposes, at_most(BLOCK, minimum(rows, columns)))
        by_runs = Grid.by_cost(sizes, columns, cycles(size / 16), 64, cycles(4))
        method: Size = Method.ELEMENTS.value
        shares = _shares(Grid.by_cost(sizes, columns, cycles(2), 64))
        for applies, better, its_shares in (  # the last that applies is the best
            (has_blocks, Method.BLOCKS, _whole_rows(rows, columns, 0.5)),
            (packs, Method.INTERLEAVE, _whole_rows(rows, columns, 0.25)),
            (
                all_of(skips, at_most(4 * lanes, nbytes)),
                Method.EVERY_OTHER,
                _whole_rows(rows, columns, 0.25),
            ),
            (fills, Method.FILL, _shares(by_runs)),
            (runs, Method.RUNS, _shares(by_runs)),
            (are_short, Method.SHORT_RUNS, (even_share(rows, per_task(cycles(3))), columns)),
        ):
            method = where(applies, better.value, method)
            shares = (
                where(applies, its_shares[0], shares[0]),
                where(applies, its_shares[1], shares[1]),
            )
        grid = Grid.of(sizes, columns, *shares)
        yield launch(CopyCode(size), grid.tasks, grid, Columns(method, *strides), sources, targets)


def _shares(grid: Grid) -> tuple[Size, Size]:
    return grid.rows.share, grid.columns.share


def _whole_rows(rows: Size, columns: Size, element_cycles: float) -> tuple[Size, Size]:
    return even_share(rows, per_task(columns, cycles(element_cycles)), 16), columns


def _in_copy_order(source: View, target: View) -> tuple[View, View]:
    """Columns are where the target is densest. Rows are where the source is, if that differs."""
    order = sorted(range(len(target.shape)), key=lambda axis: -abs(typical(target.strides[axis])))
    source, target = source.transpose(order), target.transpose(order)
    sizes, strides = merge_axes(target.shape, [source.strides, target.strides])
    spare = [1] * (2 - len(sizes))
    source, target = (
        view.laid_out([*spare, *sizes], [*spare, *steps])
        for view, steps in zip((source, target), strides, strict=True)
    )
    *outer, last = range(len(target.shape))
    outer.sort(key=lambda axis: source.strides[axis] == source.itemsize)
    return source.transpose([*outer, last]), target.transpose([*outer, last])
