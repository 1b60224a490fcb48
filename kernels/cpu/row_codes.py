"""Codes with a scale for each row, from floats in memory or straight from the kernel before."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relayq.ir import Node
from relayq.kernels.common.kernel import Call, Launch, anchor_of, launch
from relayq.kernels.common.strided import Pointer, Strided, Word, arrange
from relayq.kernels.common.values import Value, concatenate, fold_each
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.elementwise import ElementwiseCode
from relayq.kernels.cpu.grid import Grid, Piece, cycles
from relayq.kernels.cpu.isa import FLOAT, Isa
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.rows import Row, Rowwise, RowwiseCode
from relayq.kernels.cpu.vector_loops import vector_loop
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops import qnn
from relayq.ops.fusion import fused, fused_quantize_rows
from relayq.runtime.expressions import ceildiv, less, minimum, product
from relayq.runtime.views import ConstantPool, View

# Rows are measured together, to share the folds and divisions, and then read again from cache.
BLOCK_BYTES = 16 * 1024


class Blocks(NamedTuple):
    rows: Word
    floats: Pointer  # a block for each thread, where a producer leaves its rows


@dataclass(frozen=True)
class QuantizeRowsCode:
    producer: RowwiseCode | ElementwiseCode | None
    ragged: bool  # in a short row, such as a pixel, masks would be most of the work

    def emit(self, v: Builder) -> None:
        piece, blocks = v.arguments(Grid).piece(v), v.arguments(Blocks)
        outputs = [v.arguments(Strided) for _ in range(3)]
        produce = self.producer.bind(v) if self.producer else None
        floats = None if produce else v.arguments(Strided)
        with v.loop(piece.first_row, piece.end_row, blocks.rows) as first:
            end = (first + blocks.rows).minimum(piece.end_row)
            block = piece._replace(first_row=first, end_row=end)
            if produce:
                row_bytes = piece.end_column * FLOAT
                start = blocks.floats + (v.thread * blocks.rows - first) * row_bytes
                floats = Strided(start, 0, 0, 0, row_bytes)
                produce(block, floats)
            assert floats is not None
            _quantize(v, block, self.ragged, floats, *outputs)


def _quantize(v: Builder, block: Piece, ragged: bool, floats: Strided, *outputs: Strided) -> None:
    codes, scales, zeros = outputs
    m, lanes, outer, first = VectorMath(v), v.isa.lanes, block.outer, block.first_row
    size, rows = lanes * FLOAT, block.end_row - first
    ends, inverses = [v.scratch(lanes * size) for _ in range(2)], v.scratch(size)
    with v.loop(first, block.end_row) as index:
        row = Row(v, floats.at(outer, index), block.end_column)
        for address, extreme in zip(ends, row.extremes_by_lane(ragged), strict=True):
            v.store(address + (index - first) * size, extreme)
    low, high = (
        fold_each(
            [v.load(address + (rows - 1).minimum(i) * size, dtype, lanes) for i in range(lanes)],
            Value.maximum,
        ).view("float32")
        for address, dtype in zip(ends, ("uint32", "int32"), strict=True)
    )
    scale, zero_point = qnn.row_parameters(m, low, high)
    v.store(scales.at(outer, first), scale, rows)
    v.store(zeros.at(outer, first), zero_point, rows)
    v.store(inverses, 1 / scale)
    with v.loop(first, block.end_row) as index:
        row, target = Row(v, floats.at(outer, index), block.end_column), codes.at(outer, index)
        inverse = v.load(inverses + (index - first) * FLOAT, "float32")
        zero_point = v.load(zeros.at(outer, index), "uint8")
        for column, vectors, count in vector_loop(v, 0, row.length, ragged):
            steps = concatenate(row.vectors(column, vectors, count)) * inverse
            v.store(target + column, m.round_small_to_bytes(steps, zero_point), count)
        with v.when(~(inverse > 0)), v.loop(0, row.length) as column:  # the row is not finite
            v.store(target + column, zero_point)


class QuantizeRows(Kernel):
    ops = (qnn.quantize_rows, fused_quantize_rows)

    def __init__(self, node: Node, isa: Isa, constants: ConstantPool) -> None:
        super().__init__(_producer(node) or node, isa, constants)

    @staticmethod
    def supports(anchor: Node) -> bool:
        producer = _producer(anchor)
        inner = producer and anchor_of(producer)
        return inner is None or (inner.op in Rowwise.ops and inner.shape == inner.inputs[0].shape)

    @property
    def description(self) -> str:
        is_after_anchor = self.anchor is not self.node
        return f"{self.anchor.op.name.removeprefix('nn.')}, " * is_after_anchor + "quantize rows"

    def prepare(self) -> None:
        producer: RowwiseCode | ElementwiseCode | None = None
        columns = (self.node if self.node.op is fused else self.node[0]).shape[-1]
        ragged = not isinstance(columns, int) or columns % self.isa.lanes > 0
        if self.node.op is fused and self.anchor_inputs:
            producer = RowwiseCode.of(self.anchor, self.epilogue)
        elif self.node.op is fused:
            producer = ElementwiseCode(self.epilogue, ragged)
        self.code = QuantizeRowsCode(producer, ragged)

    def writes(self, view: View) -> bool:
        return False

    def launches(self, call: Call) -> Iterator[Launch]:
        outputs, operands = call.results[:3], call.results[3:]
        *shape, columns = outputs[0].shape
        call.require(less(0, columns), f"{self.node.label!r} cannot be computed from empty rows")
        rows = minimum(ceildiv(BLOCK_BYTES // FLOAT, columns), self.isa.lanes)
        is_fused = self.node.op is fused
        blocks = Blocks(
            rows, call.scratch(product((call.threads, rows, columns, FLOAT, int(is_fused))))
        )
        # A producer's code reads the arguments of a result, though it is told where to write.
        views = [*outputs, *call.inputs, *outputs[:is_fused], *operands]
        cost = cycles(0.25 + self.epilogue.cycles + 0.3 * (self.anchor is not self.node))
        for sizes, arguments in arrange(shape, views):
            grid = Grid.by_cost(sizes, columns, cost, row_cost=cycles(20))
            yield launch(self.code, grid.tasks, grid, blocks, *arguments)


def _producer(node: Node) -> Node | None:
    return node.replace(op=fused) if node.op is fused_quantize_rows else None
