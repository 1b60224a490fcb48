"""Dense layers, and products of two activations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from relayq import ops
from relayq.ir import Node, fixed
from relayq.kernels.common.kernel import Call, Launch, has_fixed_weights, is_pointwise, launch
from relayq.kernels.common.strided import Strided, arrange
from relayq.kernels.cpu import blocking
from relayq.kernels.cpu.builder import DOT_BYTES
from relayq.kernels.cpu.gemm import GemmCode, Panels
from relayq.kernels.cpu.grid import Grid
from relayq.kernels.cpu.int4 import RUNS
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.microkernel import Layer, Microkernel
from relayq.kernels.cpu.packing import for_input, pack_panels
from relayq.ops import int4, qnn
from relayq.ops.formats import PRECISIONS
from relayq.runtime.expressions import at_most, ceildiv, product, where

# Smaller weights come from a cache, and do not repay compiling a kernel for one row.
_STREAMED_BYTES = 48 * 1024


class Dense(Kernel):
    ops = (ops.dense, qnn.dense, ops.conv, qnn.conv)
    packed = (1,)
    code: GemmCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        return has_fixed_weights(anchor) and (anchor.inputs[1].rank == 2 or is_pointwise(anchor))

    def prepare(self) -> None:
        data, weights = self.anchor.inputs[0], self.anchor.inputs[1].value
        zero_point = self.anchor.attrs.get("zero_point", 0)
        weights, zero_point = for_input(weights, data.dtype, zero_point, self.isa)
        columns, depth = weights.shape[:2]
        height, vectors = blocking.tile_shape(columns, data.dtype, self.isa)
        self._depth_bytes = depth * weights.itemsize
        panels = pack_panels(weights.reshape(1, columns, 1, depth), vectors, self.isa, zero_point)
        is_single = _has_one_row(self.anchor)
        layer = Layer(
            panels, self._depth_bytes, columns, zero_point, self.is_dynamic, has_one_row=is_single
        )
        microkernel = self.isa.microkernel(data.dtype)
        code = self._code(microkernel, height, vectors, self._depth_bytes % DOT_BYTES)
        self.code = code.fitted(layer)
        self._weights, self._arguments = self.code.microkernel.pack(layer, self.isa, self.constants)

    def _code(
        self, microkernel: Microkernel, height: int, vectors: int, spare: int = 0
    ) -> GemmCode:
        ragged = self.anchor.shape[-1] % (vectors * self.isa.lanes) != 0
        return GemmCode(microkernel, height, vectors, self.epilogue, ragged, spare_bytes=spare)

    def launches(self, call: Call) -> Iterator[Launch]:
        *shape, columns = call.results[0].shape
        count, steps, width = fixed(self._weights.shape)
        weights, depth = Strided.of(self._weights.address, ()), self._depth_bytes
        more = (*self._arguments, *self.code.scratch(call, steps))
        is_large = count * steps * width * DOT_BYTES >= _STREAMED_BYTES
        may_stream = is_large and _has_one_row(self.anchor) and self.code.microkernel.spans_panels
        is_one = at_most(product(shape), 1) if may_stream else 0
        for sizes, operands in arrange(shape, [*call.inputs, *call.results]):
            work = blocking.Work(sizes, count, steps, product((*sizes, depth)))
            panels = Panels(weights, steps * width * DOT_BYTES, depth, count, columns, 0, 0)
            if is_one != 0:
                code = self.code.for_one_row(fixed([columns])[0], self.isa)
                grid = blocking.divide_one_row(code, work, call.threads)
                yield launch(code, where(is_one, grid.tasks, 0), grid, panels, *operands, *more)
            if is_one != 1:
                grid, step = blocking.divide(self.code, self.isa, work, call.threads)
                tasks, panels = where(is_one, 0, grid.tasks), panels._replace(prefetch_step=step)
                yield launch(self.code, tasks, grid, panels, *operands, *more)


class DenseInt4(Dense):
    @staticmethod
    def supports(anchor: Node) -> bool:
        return int4.stays_packed(anchor)

    @property
    def description(self) -> str:
        return f"dense {PRECISIONS[self.anchor.inputs[0].dtype]} by int4"

    def prepare(self) -> None:
        data, weights = self.anchor.inputs
        columns, depth = fixed(weights.shape)
        run = next(n for n in RUNS if depth % n == weights.attrs["group_size"] % n == 0)
        microkernel = replace(self.isa.for_int4(data.dtype), run=run)
        _, vectors = blocking.tile_shape(columns, data.dtype, self.isa)
        self.code = self._code(microkernel, microkernel.heights[vectors - 1], vectors)
        width, zero_point = vectors * self.isa.lanes, self.anchor.attrs["zero_point"]
        self._weights = self.constants.add(microkernel.panels(weights, width, zero_point, self.isa))
        self._depth_bytes, self._arguments = depth * np.dtype(data.dtype).itemsize, ()


def _has_one_row(layer: Node) -> bool:
    """A sequence of any length may be a decoder's, which mostly gets one token."""
    is_sequence = layer.op in (ops.dense, qnn.dense)
    lengths = (n for n in layer.inputs[0].shape[1:-1] if isinstance(n, int) or not is_sequence)
    return all(length == 1 for length in lengths)


class MatMul(Kernel):
    """The right-hand side is read as it lies: each of its rows is one step of a panel."""

    ops = (ops.matmul,)
    code: GemmCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.dtype == "float32"

    def prepare(self) -> None:
        columns = self.anchor.shape[-1]
        height, vectors = blocking.tile_shape(columns, "float32", self.isa)
        ragged = columns % (vectors * self.isa.lanes) != 0
        microkernel = self.isa.for_floats
        self.code = GemmCode(microkernel, height, vectors, self.epilogue, ragged, packed=False)

    def launches(self, call: Call) -> Iterator[Launch]:
        *batch, rows, columns = call.results[0].shape
        left, right = (view.broadcast_to((*batch, *view.shape[-2:])) for view in call.inputs)
        steps, width = left.shape[-1], self.code.vectors * self.isa.lanes
        count, depth = ceildiv(columns, width), steps * DOT_BYTES
        views = [right, left, *call.results]
        for sizes, (weights, *operands) in arrange((*batch, rows), views, keep_rows=True):
            work = blocking.Work(sizes[-1:], count, steps, rows * depth)
            grid, _ = blocking.divide(self.code, self.isa, work, call.threads)
            grid = Grid.of(sizes, count, grid.rows.share, grid.columns.share)
            panels = Panels(weights, width * DOT_BYTES, depth, count, columns, 0, 0)
            yield launch(self.code, grid.tasks, grid, panels, *operands)
