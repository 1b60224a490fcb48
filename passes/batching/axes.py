"""Where an axis of an operand is in the result, for the operators that keep its slices apart."""

from __future__ import annotations

from relayq import ops
from relayq.ir import Fusion, Node, TensorType
from relayq.ops import dynamic, indexing, recurrent


def result_types(node: Node) -> tuple[TensorType, ...]:
    return node.type if isinstance(node.type, tuple) else (node.type,)


def follow(node: Node, operand: int, axis: int) -> int | None:
    """The axis of the first result whose slices each come from one slice of the operand's.

    None where the operator works along the axis, or does not say. A reshape does not.
    """
    op, attrs = node.op, node.attrs
    rank = node.inputs[operand].rank
    last, aligned = rank - 1, axis + result_types(node)[0].rank - rank
    if op.fusion is Fusion.ELEMENTWISE or op is ops.broadcast_to:
        return aligned if op.data_inputs is None or operand < op.data_inputs else None
    if op is ops.matmul:
        return None if axis == last - operand else aligned
    if op is ops.attention:  # queries and the mask have a row for each result; keys and values not
        return aligned if axis < last - (operand in (1, 2)) else None
    if op is ops.transpose:
        return int(attrs["axes"].index(axis))
    if op is ops.take:
        along: int = attrs["axis"]
        return along + axis if operand else None if axis == along else (axis, aligned)[axis > along]
    if (op.extends or op) in recurrent.CELLS:
        is_state = operand > 2 and rank == 2
        return 1 if (operand, axis) in ((0, 1), (2, 0)) or (is_state and axis == 0) else None
    if op in (ops.concatenate, indexing.scatter):
        return None if axis == attrs["axis"] else axis
    if op is indexing.scatter_nd:
        depth = node.inputs[1].shape[-1]
        return aligned if operand != 1 and isinstance(depth, int) and aligned >= depth else None
    return axis if operand == 0 and _keeps(node, axis) else None


def _keeps(node: Node, axis: int) -> bool:
    """For operators whose first operand is their only data, and has the rank of their result."""
    op, attrs, x = node.op, node.attrs, node.inputs[0]
    if op is ops.strided_slice:
        starts = (attrs["begin"][axis], attrs["steps"][axis]) == (0, 1)
        return starts and node.shape[axis] == x.shape[axis]
    if op is ops.pad:
        return bool(attrs["pad_width"][axis] == (0, 0))
    return op is dynamic.after or bool(op.keeps_apart and op.keeps_apart(node, axis))


def in_result(node: Node, index: int, axis: int) -> int:
    """The axis of another result that stands for this axis of the first."""
    return 0 if index and node.op in recurrent.CELLS else axis
