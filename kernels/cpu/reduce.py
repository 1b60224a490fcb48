"""Sums, products, means and extremes over neighbouring axes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relayq import ops
from relayq.ir import Node, Op
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Strided, Word, arrange
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.epilogue import Writer
from relayq.kernels.cpu.grid import Grid, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.reducers import Kind, Reducer
from relayq.kernels.cpu.vector_loops import UNROLL, load_vectors, reduce_row, vector_loop
from relayq.ops import qnn
from relayq.ops.reductions import are_neighbours
from relayq.runtime.expressions import product
from relayq.runtime.views import View, merge_axes

# So many values are combined in their own type before they join the long total.
BLOCK = 4096


class Reduced(NamedTuple):
    length: Word
    stride: Word
    zero_codes: Word


@dataclass(frozen=True)
class ReduceCode:
    reducer: Reducer
    along_rows: bool  # the values of one result are next to each other
    epilogue: Epilogue

    def emit(self, v: Builder) -> None:
        piece = v.arguments(Grid).piece(v)
        axis = v.arguments(Reduced)
        inputs = v.arguments(Strided)
        out = Writer(v, self.epilogue)
        finish = functools.partial(
            self.reducer.finish, divisor=axis.length, zero_codes=axis.zero_codes
        )
        with v.loop(piece.first_row, piece.end_row) as row:
            source = inputs.at(piece.outer, row)
            if self.along_rows:
                result = finish(self._along_row(v, source, axis)).splat(v.isa.lanes)
                out.store([[result]], piece.outer, [row], 0, v.constant(1))
                return
            for column, vectors, count in vector_loop(v, piece.first_column, piece.end_column):
                first = source + column * bytes_of(self.reducer.dtype)
                total = self._across_rows(v, first, axis, vectors * v.isa.lanes, count)
                out.store([[finish(total)]], piece.outer, [row], column, count)

    def _along_row(self, v: Builder, source: Value, axis: Reduced) -> Value:
        if self.reducer.kind == "prod":
            return self._across_rows(v, source, axis, None, None)
        reducer, combine = self.reducer, functools.partial(self.reducer.combine, v)
        length = axis.length
        total = Variable(reducer.start(v, v.isa.lanes).cast(reducer.long_dtype))
        with v.loop(0, length, BLOCK) as first:

            def values(column: Value, vectors: int, count: Value | None) -> list[Value]:
                loaded = load_vectors(v, source, reducer.dtype, first + column, vectors, count)
                return list(map(reducer.widen, loaded))

            part = reduce_row(v, (length - first).minimum(BLOCK), values, reducer.start(v), combine)
            total.value = combine(total.value, part.cast(reducer.long_dtype))
        return total.value.fold(combine)

    def _across_rows(
        self, v: Builder, source: Value, axis: Reduced, lanes: int | None, count: Value | None
    ) -> Value:
        reducer = self.reducer
        # A product is taken in one order, since a part of it may overflow where the whole does not.
        block = axis.length if reducer.kind == "prod" else BLOCK
        total = Variable(reducer.start(v, lanes).cast(reducer.long_dtype))
        with v.loop(0, axis.length, block) as first:
            part = Variable(reducer.start(v, lanes))
            with v.loop(first, (first + block).minimum(axis.length)) as index:
                values = v.load(source + index * axis.stride, reducer.dtype, lanes, count)
                part.value = reducer.combine(v, part.value, reducer.widen(values))
            total.value = reducer.combine(v, total.value, part.value.cast(reducer.long_dtype))
        return total.value


_KINDS: dict[Op, Kind] = {
    ops.reduce_sum: "sum",
    ops.reduce_prod: "prod",
    ops.reduce_max: "max",
    ops.reduce_min: "min",
    ops.mean: "mean",
    qnn.mean: "mean",
}


class Reduce(Kernel):
    ops = tuple(_KINDS)
    code: ReduceCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        return Reducer.supports(_KINDS[anchor.op], anchor) and are_neighbours(anchor.attrs["axes"])

    def prepare(self) -> None:
        axes = self.anchor.attrs["axes"]
        self._span = slice(min(axes), max(axes) + 1)
        reducer = Reducer(_KINDS[self.anchor.op], self.anchor.inputs[0].dtype)
        self.code = ReduceCode(reducer, self.column_axis in axes, self.epilogue)

    def reads(self, position: int, view: View) -> bool:
        runs, _ = merge_axes(view.shape[self._span], [view.strides[self._span]])
        contiguous = len(view.shape[self._span]) if self.code.along_rows else 1
        return len(runs) <= 1 and view.is_contiguous(contiguous)

    def launches(self, call: Call) -> Iterator[Launch]:
        (source,) = call.inputs
        *shape, columns = call.results[0].shape
        lengths, (strides,) = merge_axes(source.shape[self._span], [source.strides[self._span]])
        length = product(lengths)
        axis = Reduced(length, sum(strides), length * call.attrs.get("zero_point", 0))
        for sizes, operands in arrange(shape, [source, *call.results]):
            grid = Grid.by_cost(
                sizes, columns, length * cycles(1 / 16) + cycles(1), UNROLL * self.isa.lanes
            )
            yield launch(self.code, grid.tasks, grid, axis, *operands)
