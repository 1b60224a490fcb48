"""An epilogue as vector code."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from relayq.ir import Node, Role
from relayq.kernels.common.epilogue import Epilogue, Instruction, tables_of
from relayq.kernels.common.strided import Strided
from relayq.kernels.common.values import Value, bytes_of, concatenate
from relayq.kernels.cpu.builder import CACHE_LINE, Builder, Index
from relayq.kernels.cpu.grid import Piece
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops.formats import PRECISIONS

# Emits a kernel's work on a piece. Given a view, it writes there and not to the kernel's result.
Producer = Callable[[Piece, Strided | None], None]


def has_vector_form(node: Node, isa: Isa) -> bool:
    """Whether an elementwise node can be part of an epilogue."""
    if not all(isinstance(attr, Hashable) for attr in node.attrs.values()):
        return False
    data = [x.dtype for x in node.inputs[: node.op.data_inputs]]
    return _can_emit(Instruction.of(node, ()), tuple(data), len(tables_of(node)), isa)


@functools.lru_cache(maxsize=1024)
def _can_emit(instruction: Instruction, dtypes: tuple[str, ...], tables: int, isa: Isa) -> bool:
    v = Builder.for_trial(isa)
    try:
        inputs = [v.load(v.task, dtype, isa.lanes) for dtype in dtypes] + [v.task] * tables
        return bool(instruction.apply(VectorMath(v), inputs).dtype == instruction.dtype)
    except (NotImplementedError, TypeError, AttributeError):  # the formula needs real arrays
        return False


class Writer:
    """Generates an epilogue. Its arguments are the result's view, then each operand's."""

    def __init__(self, v: Builder, epilogue: Epilogue) -> None:
        self.v = v
        self.epilogue = epilogue
        self.result, *self.views = (v.arguments(Strided) for _ in range(1 + len(epilogue.operands)))
        self.scalars = {
            number: view.address if operand.is_table else v.load(view.address, operand.dtype)
            for number, (operand, view) in enumerate(
                zip(epilogue.operands, self.views, strict=True), 1
            )
            if not (operand.per_row or operand.per_column)
        }

    def aimed_at(self, target: Strided | None) -> Writer:
        writer = copy.copy(self)
        writer.result = target or self.result
        return writer

    def prefetch(
        self, outer: Sequence[Index], rows: Sequence[Value], column: Value, columns: int
    ) -> None:
        """Ask for the lines that storing a tile will touch."""
        operands = zip(self.views, self.epilogue.operands, strict=True)
        whole = [(view, x.dtype) for view, x in operands if x.per_row and x.per_column]
        for view, dtype in [(self.result, self.epilogue.dtype), *whole]:
            for row in rows:
                start = view.at(outer, row) + column * bytes_of(dtype)
                for skip in range(0, columns * bytes_of(dtype), CACHE_LINE):
                    self.v.prefetch(start + skip)

    def store(
        self,
        tile: Sequence[Sequence[Value]],
        outer: Sequence[Index],
        rows: Sequence[Value],
        column: Index,
        count: Value | None = None,
    ) -> None:
        """Finish and store rows of vectors, of which only the first `count` columns exist.

        Rows are stored last first, so a tile may end in unwanted rows that repeat the index of
        its last true one.
        """
        v = self.v
        results = _Tile(self, tile, outer, rows, v.index(column), count).results()
        start = self.result.at(outer) + column * bytes_of(self.epilogue.dtype)
        for row, result in reversed(list(zip(rows, results, strict=True))):
            address = start + row * self.result.row_stride
            skipped = 0
            for part in result:
                left = None if count is None else count - skipped
                v.store(address + skipped * bytes_of(part.dtype), part, left)
                skipped += part.lanes or 1


def _joined(parts: Sequence[Value], lanes: int) -> Value:
    is_one = all(part is parts[0] for part in parts) and (len(parts) == 1 or not parts[0].lanes)
    return parts[0] if is_one else concatenate([part.splat(lanes) for part in parts])


@dataclass
class _Tile:
    """Evaluates an epilogue on one tile, making each value once."""

    writer: Writer
    tile: Sequence[Sequence[Value]]
    outer: Sequence[Index]
    rows: Sequence[Value]
    column: Value
    count: Value | None

    def __post_init__(self) -> None:
        epilogue = self.writer.epilogue
        self.instructions = dict(enumerate(epilogue.instructions, 1 + len(epilogue.operands)))
        self.lanes = self.tile[0][0].lanes or 1
        self.width = len(self.tile[0])
        self.made: dict[tuple[int, int | None, int | None], Value] = {}

    def results(self) -> list[list[Value]]:
        last = max(self.instructions, default=0)
        rows, vectors = range(len(self.rows)), range(self.width)
        # A column at a time, so that few of its constants need registers at once.
        for vector in vectors:
            for row in rows:
                for number in self._wide_values(last):
                    self._value(number, row, vector)
        if self._is_narrow(last):
            return [[self._whole_row(last, row)] for row in rows]
        return [[self._value(last, row, vector) for vector in vectors] for row in rows]

    def _is_narrow(self, number: int) -> bool:
        """Codes of several vectors fit one register, so the last steps take a row at once."""
        return number in self.instructions and self.instructions[number].dtype in PRECISIONS

    def _wide_values(self, number: int) -> list[int]:
        if not self._is_narrow(number):
            return [number]
        return [n for x in self.instructions[number].inputs for n in self._wide_values(x)]

    def _whole_row(self, number: int, row: int) -> Value:
        if (number, row, None) not in self.made:
            if self._is_narrow(number):
                inputs = [self._whole_row(x, row) for x in self.instructions[number].inputs]
                value = self._apply(number, inputs, self.width * self.lanes)
            else:
                parts = [self._value(number, row, vector) for vector in range(self.width)]
                value = concatenate(parts) if parts[0].lanes else parts[0]
            self.made[number, row, None] = value
        return self.made[number, row, None]

    def _value(self, number: int, row: int, vector: int) -> Value:
        if number == 0:
            return self.tile[row][vector]
        if number in self.writer.scalars:
            return self.writer.scalars[number]
        if number not in self.instructions:
            return self._operand(number, row, vector)
        if (number, row, vector) not in self.made:
            cells = self._together(number, row, vector)
            inputs = [
                _joined([self._value(x, *cell) for cell in cells], self.lanes)
                for x in self.instructions[number].inputs
            ]
            result = self._apply(number, inputs, len(cells) * self.lanes)
            for index, cell in enumerate(cells):
                self.made[(number, *cell)] = result.part(index * self.lanes, self.lanes)
        return self.made[number, row, vector]

    def _together(self, number: int, row: int, vector: int) -> list[tuple[int, int]]:
        """A long formula takes several registers at once, or the core would wait on each step."""
        isa, instruction = self.writer.v.isa, self.instructions[number]
        is_long = instruction.op.quantization is Role.POINTWISE and instruction.dtype == "float32"
        most = isa.interleaved if is_long and self.lanes == isa.lanes else 1
        cells = [(r, column) for column in range(self.width) for r in range(len(self.rows))]
        count = math.ceil(len(cells) / math.ceil(len(cells) / most))
        return cells[cells.index((row, vector)) // count * count :][:count]

    def _apply(self, number: int, inputs: Sequence[Value], lanes: int) -> Value:
        instruction = self.instructions[number]
        data = len(inputs) if instruction.op.data_inputs is None else instruction.op.data_inputs
        vectors = [x.splat(lanes) for x in inputs[:data]]
        result: Value = instruction.apply(VectorMath(self.writer.v), [*vectors, *inputs[data:]])
        return result

    def _operand(self, number: int, row: int, vector: int) -> Value:
        operand, view = self.writer.epilogue.operands[number - 1], self.writer.views[number - 1]
        key = (number, row if operand.per_row else None, vector if operand.per_column else -1)
        if key not in self.made:
            address = view.at(self.outer, self.rows[row]) if operand.per_row else view.address
            if operand.per_column:
                skipped = vector * self.lanes
                address = address + (self.column + skipped) * bytes_of(operand.dtype)
                left = None if self.count is None else self.count - skipped
                self.made[key] = self.writer.v.load(address, operand.dtype, self.lanes, left)
            else:
                self.made[key] = self.writer.v.load(address, operand.dtype)
        return self.made[key]
