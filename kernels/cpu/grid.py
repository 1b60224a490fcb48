"""The launch grid: how a kernel's work is cut into tasks, as CUDA's is into blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from relayq.kernels.common.strided import Word, with_leading
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Builder
from relayq.runtime.expressions import (
    Number,
    Size,
    ceildiv,
    floordiv,
    maximum,
    number,
    product,
    rounded_up,
    where,
)


def cycles(count: float) -> int:
    """A cost as a whole number, which a call can compute with."""
    return math.ceil(count * 256)


# A task this long hides the cost of claiming it, and is short enough to even threads out.
TASK_COST = cycles(12_000)


class Piece(NamedTuple):
    """The share of one task."""

    outer: tuple[Value, ...]
    first_row: Value
    end_row: Value
    first_column: Value
    end_column: Value


class Cut(NamedTuple):
    """One axis in equal shares. Task `t` has share `t // period % shares`."""

    size: Word
    share: Word
    shares: Word
    period: Word

    def span(self, task: Value) -> tuple[Value, Value]:
        first = task // self.period % self.shares * self.share
        return first, (first + self.share).minimum(self.size)


class Grid(NamedTuple):
    size0: Word
    size1: Word
    size2: Word
    rows: Cut
    columns: Cut

    @staticmethod
    def of(
        sizes: Sequence[Size],
        columns: Size,
        task_rows: Size,
        task_columns: Size,
        *,
        columns_first: Size = 0,
    ) -> Grid:
        """`sizes` ends with the rows. Each thread starts on a run of neighbouring tasks."""
        size0, size1, size2, rows = with_leading(1, sizes)
        row_shares, column_shares = ceildiv(rows, task_rows), ceildiv(columns, task_columns)
        others = product((size0, size1, size2, row_shares))
        row_cut = Cut(rows, task_rows, row_shares, where(columns_first, 1, column_shares))
        column_cut = Cut(columns, task_columns, column_shares, where(columns_first, others, 1))
        return Grid(size0, size1, size2, row_cut, column_cut)

    @staticmethod
    def by_cost(
        sizes: Sequence[Size], columns: Size, cost: Size, column_unit: int = 0, row_cost: int = 0
    ) -> Grid:
        """`cost` is an element's, in `cycles`. Rows are cut into columns only given a unit."""
        task_columns = columns
        if column_unit:
            task_columns = even_share(columns, per_task(cost), column_unit)
        rows = per_task(product((task_columns, cost)) + row_cost)
        return Grid.of(sizes, columns, even_share(sizes[-1] if sizes else 1, rows), task_columns)

    @property
    def tasks(self) -> Number:
        return product((self.size0, self.size1, self.size2, self.rows.shares, self.columns.shares))

    def piece(self, v: Builder) -> Piece:
        index = v.task // (self.rows.period * self.rows.shares)
        rest = index // self.size2
        outer = (rest // self.size1 % self.size0, rest % self.size1, index % self.size2)
        return Piece(outer, *self.rows.span(v.task), *self.columns.span(v.task))


def per_task(*costs: Size) -> Number:
    """How many pieces make a task, if the product of these is the cost of each."""
    return floordiv(TASK_COST, maximum(product(costs), 1))


def even_share(size: Size, wanted: Size, unit: int = 1) -> Number:
    """A multiple of `unit` near `wanted` that cuts `size` into nearly equal parts."""
    wanted = maximum(wanted, unit)
    shares = maximum(floordiv(number(size) + floordiv(wanted, 2), wanted), 1)
    return rounded_up(ceildiv(size, shares), unit)
