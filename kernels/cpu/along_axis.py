"""What the kernels share that turn each line of values along one axis into another line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from relayq.ir import Node, dims
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Strided, Word, arrange
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.grid import Grid, Piece, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.vector_loops import UNROLL
from relayq.runtime.views import View


class Axis(NamedTuple):
    length: Word
    stride: Word
    result_length: Word
    result_stride: Word


def rows_of(v: Builder, piece: Piece) -> Iterator[tuple[Value, Value]]:
    """Runs its `for` body with each row's address in the input and in the result.

    Those two views are the kernel's last arguments. A row holds one line for each column.
    """
    sources, targets = v.arguments(Strided), v.arguments(Strided)
    with v.loop(piece.first_row, piece.end_row) as row:
        yield sources.at(piece.outer, row), targets.at(piece.outer, row)


def as_number(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


class AlongAxis(Kernel):
    """The axes before `axis` are the rows, and those after it are joined into the columns."""

    column_unit: ClassVar[int] = UNROLL  # in vectors

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.inputs[0].dtype != "float16"

    @property
    def description(self) -> str:
        return f"{self.anchor.op.name} {self.anchor.inputs[0].dtype}"

    @property
    def dtype(self) -> str:
        return as_number(self.anchor.inputs[0].dtype)

    @property
    def along_rows(self) -> bool:
        """Whether the values of a line are next to each other."""
        return all(size == 1 for size in self.anchor.shape[self.anchor.attrs["axis"] + 1 :])

    def reads(self, position: int, view: View) -> bool:
        return self.writes(view)

    def writes(self, view: View) -> bool:
        columns = self.anchor.rank - 1 - self.anchor.attrs["axis"]
        return view.is_contiguous(columns + self.along_rows)

    def more_arguments(self, call: Call) -> tuple[Any, ...]:
        return ()

    def launches(self, call: Call) -> Iterator[Launch]:
        (source,), (target,), at = call.inputs, call.results, call.attrs["axis"]
        axis = Axis(source.shape[at], source.strides[at], target.shape[at], target.strides[at])
        columns, more = dims.product(target.shape[at + 1 :]), self.more_arguments(call)
        for sizes, views in arrange(target.shape[:at], [source, target]):
            grid = Grid.by_cost(
                sizes, columns, (axis.length + 4) * cycles(1), self.column_unit * self.isa.lanes
            )
            yield launch(self.code, grid.tasks, grid, axis, more, *views)
