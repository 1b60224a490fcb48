"""Dense layers, and products of two activations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Node, fixed
from relayq.kernels.common.kernel import Call, Launch, has_fixed_weights, is_dense_on_pixels, launch
from relayq.kernels.common.strided import Strided, arrange
from relayq.kernels.cpu import blocking
from relayq.kernels.cpu.blocks import FloatBlocks
from relayq.kernels.cpu.builder import DOT_BYTES
from relayq.kernels.cpu.gemm import GemmCode, Panels
from relayq.kernels.cpu.grid import Grid
from relayq.kernels.cpu.int4 import RUNS
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.microkernel import LayerWeights, Microkernel, Packed
from relayq.kernels.cpu.packing import for_input, pack_panels
from relayq.ops import blocks, int4, qnn
from relayq.ops.formats import PRECISIONS
from relayq.runtime import paging
from relayq.runtime.expressions import Size, at_most, ceildiv, product, where
from relayq.runtime.program import round_up

# Smaller weights come from a cache, and do not repay compiling a kernel for one row.
_STREAMED_BYTES = 48 * 1024
# Packing takes several times the weights' memory, so a large layer is cut along its columns.
_PART_WEIGHTS, _PART_COLUMNS = 2 << 20, 256


class _Part(NamedTuple):
    """Some columns of a layer."""

    columns: range
    code: GemmCode
    packed: Packed


class Dense(Kernel):
    ops = (ops.dense, qnn.dense, ops.conv, qnn.conv)
    packed = (1,)
    code: GemmCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        return has_fixed_weights(anchor) and (
            anchor.inputs[1].rank == 2 or is_dense_on_pixels(anchor)
        )

    def prepare(self) -> None:
        data, weights = self.anchor.inputs
        columns, depth = fixed(weights.shape[:2])
        self._depth_bytes = depth * np.dtype(data.dtype).itemsize
        count = columns * depth // _PART_WEIGHTS
        step = round_up(-(-columns // max(count, 1)), _PART_COLUMNS)
        self._parts = []
        for first in range(0, columns, step):
            some = range(first, min(first + step, columns))
            self._parts.append(_Part(some, *self._pack(slice(some.start, some.stop), len(some))))
            paging.release((weights if weights.is_const else weights.inputs[0]).value)
        self.code = self._parts[0].code

    def _pack(self, some: slice, columns: int) -> tuple[GemmCode, Packed]:
        data, weights = self.anchor.inputs[0], self.anchor.inputs[1].value[some]
        zero_point, depth = self.anchor.attrs.get("zero_point", 0), self._depth_bytes
        weights, zero_point = for_input(weights, data.dtype, zero_point, self.isa)
        height, vectors = blocking.tile_shape(columns, data.dtype, self.isa)
        panels = pack_panels(weights.reshape(1, columns, 1, -1), vectors, self.isa, zero_point)
        is_single = _has_one_row(self.anchor)
        layer = LayerWeights(
            panels, depth, columns, zero_point, self.is_dynamic, has_one_row=is_single
        )
        code = self._code(self.isa.microkernel(data.dtype), height, vectors, columns).fitted(layer)
        return code, code.microkernel.pack(layer, self.isa, self.constants)

    def _code(self, microkernel: Microkernel, height: int, vectors: int, columns: int) -> GemmCode:
        ragged, spare = columns % (vectors * self.isa.lanes) > 0, self._depth_bytes % DOT_BYTES
        return GemmCode(microkernel, height, vectors, self.epilogue, ragged, spare_bytes=spare)

    def launches(self, call: Call) -> Iterator[Launch]:
        *shape, _ = call.results[0].shape
        for part in self._parts:
            first = (*[0] * len(shape), part.columns.start)
            results = [view.slice(first, (*shape, len(part.columns))) for view in call.results]
            for sizes, operands in arrange(shape, [*call.inputs, *results]):
                yield from self._launches(call, part, sizes, operands)

    def _launches(
        self, call: Call, part: _Part, sizes: Sequence[Size], operands: Sequence[Strided]
    ) -> Iterator[Launch]:
        code, (weights, arguments), columns = part.code, part.packed, len(part.columns)
        (count, steps, width), depth = fixed(weights.shape), self._depth_bytes
        panel_bytes = steps * width * DOT_BYTES
        panels = Panels(Strided.of(weights.address, ()), panel_bytes, depth, count, columns, 0, 0)
        more = (*operands, *arguments, *code.scratch(call, steps, self.isa))
        work = blocking.Work(sizes, count, steps, product((*sizes, depth)))
        may_stream = count * panel_bytes >= _STREAMED_BYTES and code.microkernel.spans_panels
        is_one = at_most(product(sizes), 1) if may_stream and _has_one_row(self.anchor) else 0
        if is_one != 0:
            wide = code.for_one_row(columns, self.isa)
            grid = blocking.divide_one_row(wide, work, call.threads)
            yield launch(wide, where(is_one, grid.tasks, 0), grid, panels, *more)
        if is_one != 1:
            grid, step = blocking.divide(code, self.isa, work, call.threads)
            panels = panels._replace(prefetch_step=step)
            yield launch(code, where(is_one, 0, grid.tasks), grid, panels, *more)


class DenseInt4(Dense):
    @staticmethod
    def supports(anchor: Node) -> bool:
        return int4.stays_packed(anchor)

    @property
    def description(self) -> str:
        return f"dense {PRECISIONS[self.anchor.inputs[0].dtype]} by int4"

    def _pack(self, some: slice, columns: int) -> tuple[GemmCode, Packed]:
        (data, weights), zero_point = self.anchor.inputs, self.anchor.attrs["zero_point"]
        stored, groups = weights.inputs[0].value[some], int4.groups_of(weights).of(some)
        run = next(n for n in RUNS if weights.shape[1] % n == groups.size % n == 0)
        microkernel = replace(self.isa.for_int4(data.dtype), run=run)
        _, vectors = blocking.tile_shape(columns, data.dtype, self.isa)
        panels = microkernel.panels(stored, groups, vectors, zero_point, self.isa)
        code = self._code(microkernel, microkernel.tile_rows[vectors - 1], vectors, columns)
        return code, Packed(self.constants.add(panels))


class DenseBlocks(Dense):
    @staticmethod
    def supports(anchor: Node) -> bool:
        return blocks.stays_packed(anchor)

    @property
    def description(self) -> str:
        return "dense float32 by int4"

    def _pack(self, some: slice, columns: int) -> tuple[GemmCode, Packed]:
        weights = blocks.blocks_of(self.anchor.inputs[1])
        assert weights is not None
        run = next(n for n in RUNS if weights.depth % n == weights.size % n == 0)
        microkernel = FloatBlocks(
            "float32",
            self.isa.for_floats.tile_rows,
            run=run,
            has_zero_points=not weights.is_symmetric,
        )
        height, vectors = blocking.tile_shape(columns, "float32", self.isa)
        panels = microkernel.panels(weights, some, vectors * self.isa.lanes)
        return self._code(microkernel, height, vectors, columns), Packed(self.constants.add(panels))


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
