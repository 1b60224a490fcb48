"""Running sums and products. Each line is combined in order, so floats round as NumPy's do."""

from __future__ import annotations

from dataclasses import dataclass

from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.along_axis import AlongAxis, Axis, rows_of
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.grid import Grid
from relayq.kernels.cpu.vector_loops import vector_loop
from relayq.ops import indexing


@dataclass(frozen=True)
class ScanCode:
    dtype: str
    multiplies: bool
    along_rows: bool

    def emit(self, v: Builder) -> None:
        piece, axis = v.arguments(Grid).piece(v), v.arguments(Axis)
        for source, target in rows_of(v, piece):
            if self.along_rows:
                self._scan(v, axis, source, target)
                continue
            for column, vectors, count in vector_loop(v, piece.first_column, piece.end_column):
                skip = column * bytes_of(self.dtype)
                self._scan(v, axis, source + skip, target + skip, vectors * v.isa.lanes, count)

    def _scan(
        self,
        v: Builder,
        axis: Axis,
        source: Value,
        target: Value,
        lanes: int | None = None,
        count: Value | None = None,
    ) -> None:
        # Adding to -0.0 keeps the sign of either zero.
        total = Variable(v.constant(1 if self.multiplies else -0.0, self.dtype, lanes))
        with v.loop(0, axis.length) as index:
            x = v.load(source + index * axis.stride, self.dtype, lanes, count)
            total.value = total.value * x if self.multiplies else total.value + x
            v.store(target + index * axis.result_stride, total.value, count)


class Scan(AlongAxis):
    ops = (indexing.cumsum, indexing.cumprod)

    def prepare(self) -> None:
        self.code = ScanCode(self.dtype, self.anchor.op is indexing.cumprod, self.along_rows)
