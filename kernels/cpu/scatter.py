"""A copy of a tensor, and then updates written into it at indices.

Updates that can meet are made by one task, in order. So the last of several wins, and sums round
alike, on any number of threads.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from relayq.ir import Dim, Node, dims
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Strided, Word, arrange
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.copy import copy_launches
from relayq.kernels.cpu.grid import Grid, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.take import Indexed
from relayq.kernels.cpu.vector_loops import UNROLL
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops import indexing
from relayq.runtime.expressions import maximum
from relayq.runtime.views import View

_OF_BOOLEANS = {"add": "max", "mul": "min"}


class Updates(NamedTuple):
    """The run of updates that each row and column has."""

    count: Word
    stride: Word
    index_stride: Word
    index_column_stride: Word  # 0 if the columns share their index
    spare: Word  # negative if the other axes are longer than the result's


@dataclass(frozen=True)
class ScatterCode:
    dtype: str
    index_dtype: str
    depth: int  # the indices that make one position
    combine: str | None
    has_columns: bool

    def emit(self, v: Builder) -> None:
        piece, run = v.arguments(Grid).piece(v), v.arguments(Updates)
        axes = [v.arguments(Indexed) for _ in range(self.depth)]
        views = [v.arguments(Strided) for _ in range(3)]
        size, shares_index = bytes_of(self.dtype), run.index_column_stride.equals(0)
        with v.loop(piece.first_row, piece.end_row) as row, v.loop(0, run.count) as number:
            result, indices, updates = (view.at(piece.outer, row) for view in views)
            indices, updates = indices + number * run.index_stride, updates + number * run.stride
            place = functools.partial(self._if_inside, v, axes, run.spare >= 0)
            if not self.has_columns:
                for offset in place(indices):
                    self._write(v, result + offset, updates)
                return
            with v.when(shares_index):
                for offset in place(indices):
                    lanes = v.isa.lanes * 4 // size
                    for column, count in v.blocks(piece.first_column, piece.end_column, lanes):
                        skip = column * size
                        self._write(v, result + offset + skip, updates + skip, lanes, count)
            with v.when(~shares_index), v.loop(piece.first_column, piece.end_column) as column:
                for offset in place(indices + column * run.index_column_stride):
                    self._write(v, result + offset + column * size, updates + column * size)

    def _if_inside(
        self, v: Builder, axes: Sequence[Indexed], inside: Value, at: Value
    ) -> Iterator[Value]:
        """Runs its `for` body with the offset that the indices `at` pick, or else fails."""
        offset = v.constant(0)
        for number, axis in enumerate(axes):
            index = axis.from_start(
                v.load(at + number * bytes_of(self.index_dtype), self.index_dtype)
            )
            inside &= axis.holds(index)
            offset += index * axis.stride
        with v.provided(inside):
            yield offset

    def _write(
        self,
        v: Builder,
        target: Value,
        source: Value,
        lanes: int | None = None,
        count: Value | None = None,
    ) -> None:
        value, m = v.load(source, self.dtype, lanes, count), VectorMath(v)
        if self.combine is not None:
            ways = {"add": operator.add, "mul": operator.mul, "max": m.maximum, "min": m.minimum}
            value = ways[self.combine](v.load(target, self.dtype, lanes, count), value)
        v.store(target, value, count)


class _Scatter(Kernel):
    failure = "an index is out of range"

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.dtype != "float16" or anchor.attrs["combine"] is None

    @property
    def description(self) -> str:
        return f"{self.anchor.op.name} {self.anchor.dtype}"

    def _code(self, depth: int, has_columns: bool) -> ScatterCode:
        dtype, combine = self.anchor.dtype, self.anchor.attrs["combine"]
        if dtype == "bool":
            combine = _OF_BOOLEANS.get(combine, combine)
        if dtype == "bool" or combine is None:
            dtype = f"uint{8 * bytes_of(dtype)}"
        return ScatterCode(dtype, self.anchor.inputs[1].dtype, depth, combine, has_columns)

    def launches(self, call: Call) -> Iterator[Launch]:
        (x, indices, updates), (result,) = call.inputs, call.results
        yield from copy_launches(x, result, self.isa.lanes)
        if updates.size != 0:
            yield from self._updates(result, indices, updates)

    def _updates(self, result: View, indices: View, updates: View) -> Iterator[Launch]:
        raise NotImplementedError

    def _grid(self, sizes: Sequence[Dim], columns: Dim, run: Updates) -> Grid:
        return Grid.by_cost(sizes, columns, (run.count + 4) * cycles(1), UNROLL * self.isa.lanes)


class ScatterElements(_Scatter):
    ops = (indexing.scatter,)
    code: ScatterCode

    def prepare(self) -> None:
        self.code = self._code(1, has_columns=self.anchor.attrs["axis"] < self.anchor.rank - 1)

    def reads(self, position: int, view: View) -> bool:
        return position != 2 or not self.code.has_columns or view.is_contiguous()

    def _updates(self, result: View, indices: View, updates: View) -> Iterator[Launch]:
        at, wide = self.anchor.attrs["axis"], self.code.has_columns
        others = [axis for axis in range(self.anchor.rank) if axis != at]
        spare = -maximum(0, *(updates.shape[a] - result.shape[a] for a in others))
        strides = (updates.strides[at], indices.strides[at], indices.strides[-1])
        run = Updates(updates.shape[at], *strides, spare)
        axis = Indexed(result.shape[at], result.strides[at])
        views = [view.transpose([*others, at]) for view in (result, indices, updates)]
        shape = views[-1].shape[: len(others) - wide]
        for sizes, operands in arrange(shape, views):
            grid = self._grid(sizes, updates.shape[-1] if wide else 1, run)
            yield launch(self.code, grid.tasks, grid, run, axis, *operands)


class ScatterSlices(_Scatter):
    ops = (indexing.scatter_nd,)
    code: ScatterCode

    def prepare(self) -> None:
        depth = self.anchor.inputs[1].shape[-1]
        assert isinstance(depth, int)
        self.code = self._code(depth, any(size != 1 for size in self.anchor.shape[depth:]))

    def reads(self, position: int, view: View) -> bool:
        return position == 0 or view.is_contiguous(len(view.shape))

    def writes(self, view: View) -> bool:
        columns = self.anchor.rank - self.code.depth
        return not columns or view.is_contiguous(columns)

    def _updates(self, result: View, indices: View, updates: View) -> Iterator[Launch]:
        depth = self.code.depth
        count, columns = dims.product(indices.shape[:-1]), dims.product(result.shape[depth:])
        run = Updates(count, columns * updates.itemsize, depth * indices.itemsize, 0, 0)
        axes = list(map(Indexed, result.shape[:depth], result.strides))
        views = (Strided.of(view.address, ()) for view in (result, indices, updates))
        grid = self._grid((), columns, run)
        yield launch(self.code, grid.tasks, grid, run, axes, *views)
