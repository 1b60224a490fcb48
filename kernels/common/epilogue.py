"""The elementwise operators that a kernel applies to its results before it stores them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from relayq.ir import Function, Node, Op


class Operand(NamedTuple):
    """A tensor that the epilogue reads, and the axes of the result that it varies along."""

    dtype: str
    per_row: bool
    per_column: bool
    is_table: bool = False  # read whole, not element by element


class Instruction(NamedTuple):
    """Values are numbered: the kernel's own result, then the operands, then the instructions."""

    op: Op
    inputs: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]
    dtype: str
    source: str  # see `formula_tag`

    @staticmethod
    def of(node: Node, inputs: Sequence[int]) -> Instruction:
        attrs = tuple(sorted(node.attrs.items()))
        source = formula_tag(node.op.formula or node.op.evaluate)
        return Instruction(node.op, tuple(inputs), attrs, node.dtype, source)

    def apply(self, m: Any, inputs: Sequence[Any]) -> Any:
        """`m` has NumPy's functions for the device's values."""
        if self.op.formula is None or ("float16" in {x.dtype for x in inputs} and not self.is_cast):
            raise NotImplementedError(self.op.name)
        return self.op.formula(m, *inputs, **dict(self.attrs))

    @property
    def is_cast(self) -> bool:
        return ("dtype", self.dtype) in self.attrs


@dataclass(frozen=True)
class Epilogue:
    """It holds no size and no constant, so layers of one form share their code."""

    dtype: str
    operands: tuple[Operand, ...] = ()
    instructions: tuple[Instruction, ...] = ()

    @staticmethod
    def of(body: Function, anchor: Node | None, column_axis: int) -> Epilogue:
        """`column_axis` may be one past the last, when every element is a row of its own."""
        (result,) = body.outputs
        params = body.params[len(anchor.inputs) if anchor else 0 :]
        nodes = [node for node in body.nodes[len(body.params) :] if node is not anchor]
        numbers = {node: number for number, node in enumerate([anchor, *params, *nodes])}
        tables = {table for node in nodes for table in tables_of(node)}

        def operand(param: Node) -> Operand:
            if param in tables:
                return Operand(param.dtype, per_row=False, per_column=False, is_table=True)
            shape = (1,) * (result.rank - param.rank) + param.shape + (1,)
            per_row = any(size != 1 for size in shape[:column_axis])
            return Operand(param.dtype, per_row, shape[column_axis] != 1)

        instructions = (Instruction.of(node, [numbers[x] for x in node.inputs]) for node in nodes)
        return Epilogue(result.dtype, tuple(map(operand, params)), tuple(instructions))

    @property
    def cycles(self) -> float:
        """A rough cost of one element, for sizing tasks."""
        return (2 + len(self.operands) + len(self.instructions)) / 24


@functools.cache
def formula_tag(formula: Callable[..., Any]) -> str:
    """What a kernel's `Code` says of a formula, so that cached code is never another's.

    relayq's own sources are in every key. A user's formula may read any file, setting or closure,
    so it is like no other, until `untagged` is given the code that it emits.
    """
    is_own = (getattr(formula, "__module__", None) or "").startswith("relayq.")
    return "" if is_own else f"<formula {os.urandom(16).hex()}>"


def untagged(description: str, emitted: Callable[[], str]) -> str:
    """A code's `repr`, in a form that holds in other processes too."""
    plain, tags = re.subn(r"<formula \w+>", "", description)
    return plain + emitted() if tags else plain


def tables_of(node: Node) -> tuple[Node, ...]:
    return () if node.op.data_inputs is None else node.inputs[node.op.data_inputs :]
