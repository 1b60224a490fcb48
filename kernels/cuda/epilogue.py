"""An epilogue on one thread's columns, by the operators' own formulas."""

import functools
from collections.abc import Hashable

import numpy as np

from relayq.ir import Node
from relayq.kernels.common.epilogue import Instruction, Operand, tables_of
from relayq.kernels.cuda.formulas import Formulas
from relayq.kernels.cuda.kernel import Code, Machine, Place, Results, Values


def write(m: Machine, code: Code, results: Results, place: Place, own: Values = None) -> None:
    """Finish and store the kernel's `own` results for the item at `place`."""
    values = [own]
    for operand, view in zip(code.epilogue.operands, results[1:], strict=True):
        row = place.row_of(view) if operand.per_row else view.address
        values.append(read(m, code, operand, row, place.column))
    store(m, code, place.row_of(results[0]), place.column, values)


def read(m: Machine, code: Code, operand: Operand, row: Values, column: Values) -> Values:
    if operand.is_table:
        return m.table(row)
    if operand.per_column:
        return load_columns(m, row, column, operand.dtype, code.width)
    return m.repeat(m.load(row, operand.dtype), code.width)


def store(m: Machine, code: Code, row: Values, column: Values, values: list[Values]) -> None:
    """`values` are the kernel's own results, and then the operands."""
    epilogue = code.epilogue
    for instruction in epilogue.instructions:
        values = [*values, instruction.apply(m, [values[x] for x in instruction.inputs])]
    address = row + column * np.dtype(epilogue.dtype).itemsize
    m.store(address, values[-1 if epilogue.instructions else 0])


def load_columns(m: Machine, row: Values, column: Values, dtype: str, width: int) -> Values:
    return m.load(row + column * np.dtype(dtype).itemsize, dtype, width)


def has_formula(node: Node) -> bool:
    """Whether an elementwise node can be part of an epilogue."""
    dtypes = tuple(x.dtype for x in node.inputs[: node.op.data_inputs])
    if "float16" in (node.dtype, *dtypes):
        return False
    hashable = all(isinstance(attr, Hashable) for attr in node.attrs.values())
    return hashable and _can_emit(Instruction.of(node, ()), dtypes, len(tables_of(node)))


@functools.lru_cache(maxsize=1024)
def _can_emit(instruction: Instruction, dtypes: tuple[str, ...], tables: int) -> bool:
    m = Formulas()
    inputs = [m.constant(0, dtype) for dtype in (*dtypes, *["int64"] * tables)]
    try:
        return bool(instruction.apply(m, inputs).dtype == instruction.dtype)
    except (NotImplementedError, TypeError, AttributeError):  # the formula needs real arrays
        return False
