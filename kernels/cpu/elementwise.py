"""A kernel that is nothing but an epilogue."""

from collections.abc import Iterator
from dataclasses import dataclass

from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call, Launch, launch, with_columns
from relayq.kernels.common.strided import Strided, arrange
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.epilogue import Producer, Writer
from relayq.kernels.cpu.grid import Grid, Piece, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.vector_loops import UNROLL, vector_loop
from relayq.runtime.views import View, merge_axes


@dataclass(frozen=True)
class ElementwiseCode:
    epilogue: Epilogue
    ragged: bool = True

    def emit(self, v: Builder) -> None:
        piece = v.arguments(Grid).piece(v)
        self.bind(v)(piece, None)

    def bind(self, v: Builder) -> Producer:
        writer, unused = Writer(v, self.epilogue), v.constant(0, "int32", v.isa.lanes)

        def produce(piece: Piece, target: Strided | None) -> None:
            out = writer.aimed_at(target)
            with v.loop(piece.first_row, piece.end_row) as row:
                columns = vector_loop(v, piece.first_column, piece.end_column, self.ragged)
                for column, vectors, count in columns:
                    out.store([[unused] * vectors], piece.outer, [row], column, count)

        return produce


class Elementwise(Kernel):
    @property
    def column_axis(self) -> int:
        longer = [axis for axis, size in enumerate(self.node.shape) if size != 1]
        return longer[-1] if longer else self.node.rank

    @property
    def description(self) -> str:
        return f"elementwise {self.epilogue.dtype}"

    def prepare(self) -> None:
        self.code = ElementwiseCode(self.epilogue)

    def launches(self, call: Call) -> Iterator[Launch]:
        views = _with_long_rows([with_columns(view, self.column_axis) for view in call.results])
        *shape, columns = views[0].shape
        for sizes, operands in arrange(shape, views):
            grid = Grid.by_cost(
                sizes, columns, cycles(self.epilogue.cycles), UNROLL * self.isa.lanes
            )
            yield launch(self.code, grid.tasks, grid, *operands)


def _with_long_rows(views: list[View]) -> list[View]:
    """Join the columns with the axes before them, where every view allows it."""
    if views[0].shape[-1] == 1:
        return views
    sizes, strides = merge_axes(views[0].shape, [view.strides for view in views])
    return [view.laid_out(sizes, steps) for view, steps in zip(views, strides, strict=True)]
