"""Rows picked by index: embeddings, resizing, and padding that repeats the edge."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relayq import ops
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call, Launch, launch, with_columns
from relayq.kernels.common.strided import Strided, Word, arrange
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.epilogue import Writer
from relayq.kernels.cpu.grid import Grid, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.vector_loops import UNROLL, load_vectors, vector_loop
from relayq.runtime.views import View


class Indexed(NamedTuple):
    size: Word
    stride: Word

    def from_start(self, given: Value) -> Value:
        index = given.cast("int64")
        return (index < 0).select(index + self.size, index)

    def holds(self, index: Value) -> Value:
        inside: Value = index.unsigned() < self.size
        return inside


@dataclass(frozen=True)
class TakeCode:
    dtype: str
    index_dtype: str
    picks_elements: bool  # each column has an index of its own; else each row has
    epilogue: Epilogue

    def emit(self, v: Builder) -> None:
        piece = v.arguments(Grid).piece(v)
        axis = v.arguments(Indexed)
        data, indices = v.arguments(Strided), v.arguments(Strided)
        out = Writer(v, self.epilogue)
        with v.loop(piece.first_row, piece.end_row) as row:
            source, chosen = data.at(piece.outer, row), indices.at(piece.outer, row)
            if self.picks_elements:
                for column, count in v.blocks(piece.first_column, piece.end_column, v.isa.lanes):
                    first = chosen + column * bytes_of(self.index_dtype)
                    values = self._elements(v, axis, source, first, count)
                    out.store([[values]], piece.outer, [row], column, count)
            else:
                for start in self._if_inside(v, axis, source, chosen):
                    for column, vectors, count in vector_loop(
                        v, piece.first_column, piece.end_column
                    ):
                        part = load_vectors(v, start, self.dtype, column, vectors, count)
                        out.store([part], piece.outer, [row], column, count)

    def _if_inside(self, v: Builder, axis: Indexed, source: Value, at: Value) -> Iterator[Value]:
        """Runs its `for` body with the address that the index `at` picks, or else fails."""
        index = axis.from_start(v.load(at, self.index_dtype))
        with v.provided(axis.holds(index)):
            yield source + index * axis.stride

    def _elements(
        self, v: Builder, axis: Indexed, source: Value, first: Value, count: Value | None
    ) -> Value:
        """A vector of elements. Padding mostly picks neighbours, and those are one load."""
        lanes, size = v.isa.lanes, bytes_of(self.dtype)
        indices = v.load(first, self.index_dtype, lanes, count).cast("int64")
        start = indices.lane(0)
        is_run = indices.equals(v.vector(range(lanes), "int64") + start).all()
        is_run &= (start >= 0) & (start <= axis.size - lanes) & axis.stride.equals(size)
        staged = v.scratch(lanes * size)
        with v.when(~is_run):
            v.store(staged, v.constant(0, self.dtype, lanes))
            with v.loop(0, lanes if count is None else count) as lane:
                at = first + lane * bytes_of(self.index_dtype)
                for address in self._if_inside(v, axis, source, at):
                    v.store(staged + lane * size, v.load(address, self.dtype))
        return v.load(is_run.select(source + start * size, staged), self.dtype, lanes)


class Take(Kernel):
    ops = (ops.take,)
    failure = "an index is out of range"

    @property
    def _picks_elements(self) -> bool:
        return bool(self.anchor.attrs["axis"] == self.anchor.inputs[0].rank - 1)

    @property
    def column_axis(self) -> int:
        return self.node.rank - (not self._picks_elements or self.anchor.inputs[1].rank > 0)

    def prepare(self) -> None:
        data, indices = self.anchor.inputs
        self.code = TakeCode(data.dtype, indices.dtype, self._picks_elements, self.epilogue)

    def reads(self, position: int, view: View) -> bool:
        along_columns = 1 if self._picks_elements else 0
        return position != along_columns or view.is_contiguous()

    def launches(self, call: Call) -> Iterator[Launch]:
        (data, indices), axis, full = call.inputs, call.attrs["axis"], call.results[0].shape
        before, after = data.strides[:axis], data.strides[axis + 1 :]
        spread = [
            data.laid_out(full, before + (0,) * len(indices.shape) + after),
            indices.laid_out(full, (0,) * axis + indices.strides + (0,) * len(after)),
        ]
        views = [with_columns(view, self.column_axis) for view in (*spread, *call.results)]
        *shape, columns = views[-1].shape
        indexed = Indexed(data.shape[axis], data.strides[axis])
        for sizes, operands in arrange(shape, views):
            cost = cycles(3 * self._picks_elements + self.epilogue.cycles)
            grid = Grid.by_cost(sizes, columns, cost, UNROLL * self.isa.lanes, cycles(6))
            yield launch(self.code, grid.tasks, grid, indexed, *operands)
