"""Float matrices as int16 with a scale for each row, two values to a 32-bit word."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from relayq.kernels.common.kernel import Launch, launch
from relayq.kernels.common.strided import Strided, Word, arrange
from relayq.kernels.common.values import Value, fold_each
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.grid import Grid, cycles, even_share, per_task
from relayq.kernels.cpu.isa import FLOAT, SHORT
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.runtime.views import View

_SMALLEST_SCALE = 1e-30  # the largest code over this is still a float32


class Limit(NamedTuple):
    largest_code: Word


@dataclass(frozen=True)
class Int16RowsCode:
    """Where a matrix has an odd size, the second half of its last words is 0."""

    pairs_rows: bool  # a word holds neighbours in a column, and not in a row

    def emit(self, v: Builder) -> None:
        piece, limit = v.arguments(Grid).piece(v), v.arguments(Limit).largest_code
        source, target, scales = (v.arguments(Strided) for _ in range(3))
        m, lanes, unit = VectorMath(v), v.isa.lanes, 1 / limit.cast("float32")
        inverses = v.scratch(lanes * FLOAT)

        def codes(first: Value, row: Value, column: Value, count: Value | None) -> Value:
            x = v.load(source.at(piece.outer, row) + column * FLOAT, "float32", lanes, count)
            return m.round_product(x, v.load(inverses + (row - first) * FLOAT, "float32"))

        with v.loop(piece.first_row, piece.end_row, lanes) as first:
            end = (first + lanes).minimum(piece.end_row)
            rows = [source.at(piece.outer, (first + i).minimum(end - 1)) for i in range(lanes)]
            largest = _largest(v, rows, piece.end_column, ahead=source.row_stride * lanes)
            scale = (largest * unit).maximum(_SMALLEST_SCALE)
            v.store(scales.at(piece.outer, first), scale, end - first)
            v.store(inverses, 1 / scale)
            with v.loop(first, end, 1 + self.pairs_rows) as row:
                for column, count in v.blocks(0, piece.end_column, lanes):
                    low = codes(first, row, column, count)
                    if self.pairs_rows:
                        high = codes(first, (row + 1).minimum(end - 1), column, count)
                        words = low & 0xFFFF | (row + 1 < end).select(high << 16, 0)
                        v.store(target.at(piece.outer, row >> 1) + column * FLOAT, words, count)
                    else:
                        even = None if count is None else count + (count & 1)
                        address = target.at(piece.outer, row) + column * SHORT
                        v.store(address, low.cast("int16"), even)


def _largest(v: Builder, rows: Sequence[Value], length: Value, ahead: Value) -> Value:
    """A lane for each row. Magnitudes compare as their bits do, and NaN's are the greatest."""
    tops = [Variable(v.constant(0, "int32", v.isa.lanes)) for _ in rows]
    with v.loop(0, length, v.isa.lanes) as column:
        for top, row in zip(tops, rows, strict=True):
            bits = v.load(row + column * FLOAT, "int32", v.isa.lanes, length - column)
            v.prefetch(row + ahead + column * FLOAT)
            top.value = top.value.maximum(bits & 2**31 - 1)
    return fold_each([top.value for top in tops], Value.maximum).view("float32")


def int16_launches(
    code: Int16RowsCode, source: View, words: View, scales: View, largest_code: int
) -> Iterator[Launch]:
    *shape, columns = source.shape
    for sizes, operands in arrange(shape, [source, words, scales], keep_rows=True):
        task_rows = even_share(sizes[-1], per_task(columns, cycles(0.5)), unit=16)
        grid = Grid.of(sizes, columns, task_rows, columns)
        yield launch(code, grid.tasks, grid, Limit(largest_code), *operands)
