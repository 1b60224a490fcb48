"""Operators that work along each row: softmax, the norms and the Hadamard transform."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from relayq import ops
from relayq.ir import Node, Op
from relayq.kernels.common.epilogue import Epilogue, formula_tag
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Strided, arrange
from relayq.kernels.common.values import Value, concatenate
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.epilogue import Producer, Writer
from relayq.kernels.cpu.grid import Grid, Piece, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.vector_loops import Combine, load_vectors, reduce_row, vector_loop
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops import rotation
from relayq.ops.reductions import lowest
from relayq.runtime.expressions import less

Mapping = Callable[[Value], Value]


class Row(NamedTuple):
    """Contiguous values."""

    v: Builder
    address: Value
    length: Value
    dtype: str = "float32"

    def vectors(self, column: Value, vectors: int, count: Value | None) -> list[Value]:
        return load_vectors(self.v, self.address, self.dtype, column, vectors, count)

    def sum(self, term: Mapping = lambda x: x) -> Value:
        return self._reduce(term, operator.add, lambda dtype: 0)

    def max(self, term: Mapping = lambda x: x) -> Value:
        """NaN is ignored."""
        return self._reduce(term, Value.maximum, lowest)

    def _reduce(self, term: Mapping, combine: Combine, neutral: Callable[[str], float]) -> Value:
        def terms(column: Value, vectors: int, count: Value | None) -> list[Value]:
            return list(map(term, self.vectors(column, vectors, count)))

        dtype = term(self.v.constant(0, self.dtype, self.v.isa.lanes)).dtype
        start = self.v.constant(neutral(dtype), dtype)
        return reduce_row(self.v, self.length, terms, start, combine).fold(combine)

    def extremes(self) -> tuple[Value, Value]:
        """The least and the greatest of the values and 0. A NaN becomes one of them."""
        low, high = (end.fold(Value.maximum).view("float32") for end in self.extremes_by_lane())
        return low, high

    def extremes_by_lane(self, ragged: bool = True) -> list[Value]:
        """As unsigned integers the most negative float is the greatest; as signed ones, the most
        positive. A NaN lies beyond the infinity of its sign.
        """
        v = self.v
        ends = [
            Variable(v.constant(*start, v.isa.lanes)) for start in ((2**31, "uint32"), (0, "int32"))
        ]
        for column, vectors, count in vector_loop(v, 0, self.length, ragged):
            loaded = self.vectors(column, vectors, count)
            for end in ends:
                bits = (x.view(end.value.dtype) for x in loaded)
                end.value = end.value.maximum(functools.reduce(Value.maximum, bits))
        return [end.value for end in ends]


class ByBlocks(NamedTuple):
    """A function of so many neighbours at once. They fill whole vectors, and divide the row."""

    size: int
    mapping: Mapping


# `formula(m, row, **attrs)` gives the row's one result, or a function from an element to its own.
RowFormula = Callable[..., Value | Mapping | ByBlocks]
_FORMULAS: dict[Op, RowFormula] = {}


def row_kernel(op: Op) -> Callable[[RowFormula], RowFormula]:
    """Compile an operator of one input, which works along the last axis, from a formula."""

    def register(formula: RowFormula) -> RowFormula:
        _FORMULAS[op] = formula
        Rowwise.ops = tuple(_FORMULAS)
        return formula

    return register


@dataclass(frozen=True)
class RowwiseCode:
    op: Op
    attrs: tuple[tuple[str, Any], ...]
    dtype: str
    source: str
    epilogue: Epilogue

    @staticmethod
    def of(anchor: Node, epilogue: Epilogue) -> RowwiseCode:
        attrs = tuple(item for item in sorted(anchor.attrs.items()) if item[0] != "axis")
        source = formula_tag(_FORMULAS[anchor.op])
        return RowwiseCode(anchor.op, attrs, anchor.inputs[0].dtype, source, epilogue)

    def emit(self, v: Builder) -> None:
        piece = v.arguments(Grid).piece(v)
        self.bind(v)(piece, None)

    def bind(self, v: Builder) -> Producer:
        inputs, writer = v.arguments(Strided), Writer(v, self.epilogue)

        def produce(piece: Piece, target: Strided | None) -> None:
            out, lanes = writer.aimed_at(target), v.isa.lanes
            with v.loop(piece.first_row, piece.end_row) as index:
                row = Row(v, inputs.at(piece.outer, index), piece.end_column, self.dtype)
                result = _FORMULAS[self.op](VectorMath(v), row, **dict(self.attrs))
                if isinstance(result, Value):
                    out.store([[result.splat(lanes)]], piece.outer, [index], 0, v.constant(1))
                    return
                if isinstance(result, ByBlocks):
                    with v.loop(0, row.length, result.size) as column:
                        block = concatenate(row.vectors(column, result.size // lanes, None))
                        block = result.mapping(block)
                        results = [block.part(n, lanes) for n in range(0, result.size, lanes)]
                        out.store([results], piece.outer, [index], column)
                    return
                for column, vectors, count in vector_loop(v, 0, row.length):
                    results = list(map(result, row.vectors(column, vectors, count)))
                    out.store([results], piece.outer, [index], column, count)

        return produce


class Rowwise(Kernel):
    @staticmethod
    def supports(anchor: Node) -> bool:
        (x, *others), last = anchor.inputs, anchor.rank - 1
        along_rows = anchor.attrs.get("axis", last) == last and anchor.shape[:-1] == x.shape[:-1]
        return along_rows and not others and x.dtype not in ("float16", "float64")

    @property
    def description(self) -> str:
        return f"{self.anchor.op.name.removeprefix('nn.')} {self.anchor.inputs[0].dtype}"

    def prepare(self) -> None:
        self.code = RowwiseCode.of(self.anchor, self.epilogue)

    def launches(self, call: Call) -> Iterator[Launch]:
        *shape, columns = call.inputs[0].shape
        call.require(less(0, columns), f"{self.node.label!r} cannot be computed from empty rows")
        for sizes, operands in arrange(shape, [*call.inputs, *call.results]):
            grid = Grid.by_cost(
                sizes, columns, cycles(0.4 + self.epilogue.cycles), row_cost=cycles(80)
            )
            yield launch(self.code, grid.tasks, grid, *operands)


@row_kernel(ops.softmax)
def _softmax(m: VectorMath, row: Row) -> Mapping:
    top = row.max()
    scale = 1 / row.sum(lambda x: m.exp_of_negative(x - top))
    return lambda x: m.exp_of_negative(x - top) * scale


@row_kernel(ops.log_softmax)
def _log_softmax(m: VectorMath, row: Row) -> Mapping:
    top = row.max()
    offset = m.log(row.sum(lambda x: m.exp(x - top)))
    return lambda x: x - top - offset


@row_kernel(ops.layer_norm)
def _layer_norm(m: VectorMath, row: Row, *, epsilon: float) -> Mapping:
    length = m.cast(row.length, "float32")
    mean = row.sum() / length
    scale = 1 / m.sqrt(row.sum(lambda x: (x - mean) * (x - mean)) / length + epsilon)
    return lambda x: (x - mean) * scale


@row_kernel(ops.rms_norm)
def _rms_norm(m: VectorMath, row: Row, *, epsilon: float) -> Mapping:
    scale = 1 / m.sqrt(row.sum(lambda x: x * x) / m.cast(row.length, "float32") + epsilon)
    return lambda x: x * scale


@row_kernel(ops.hadamard)
def _hadamard(m: VectorMath, row: Row, *, size: int) -> ByBlocks:
    def butterflies(x: Value) -> Value:
        x *= row.v.vector(rotation.signs(size), "float32")
        for bit in (1 << stage for stage in range(size.bit_length() - 1)):
            signs = row.v.vector([-1 if lane & bit else 1 for lane in range(size)], "float32")
            x = x.multiply_add(signs, x.shuffle([lane ^ bit for lane in range(size)]))
        return x

    return ByBlocks(size, butterflies)
