"""Masks that are built from sizes, with what the sizes already settle taken out."""

from __future__ import annotations

from relayq import ops
from relayq.ir import Dim, Fusion, Node, Uses, const, dims, rule
from relayq.passes.base import RulePass
from relayq.passes.simplification import arithmetic, folding, movement
from relayq.passes.simplification.matching import REACH, after_measured_sizes, scalar


@rule(ops.less, ops.less_equal, avoid=after_measured_sizes)
def compare_by_bounds(node: Node, uses: Uses) -> Node | None:
    """Exporters check that an `arange` is in range, which it is at every size."""
    left, right = map(_bounds, node.inputs)
    if left is None or right is None:
        return None
    gap = int(node.op is ops.less)
    is_true = dims.is_nonnegative(right[0] - left[1] - gap)
    if not (is_true or dims.is_nonnegative(left[0] - right[1] - 1 + gap)):
        return None
    return ops.broadcast_to(const(is_true, "bool"), shape=node.shape)


def _bounds(x: Node) -> tuple[Dim, Dim] | None:
    """The least and the greatest value of a counter or a size."""
    for _ in range(REACH):
        x = x.inputs[0] if x.op in (ops.reshape, ops.broadcast_to) else x
    if x.op is ops.iota:
        return 0, x.shape[0] - 1
    if x.op is ops.sizes and len(x.attrs["values"]) == 1:
        return x.attrs["values"] * 2  # type: ignore[no-any-return]
    if x.is_const and x.dtype == "int64" and x.value.size == 1:
        return x.value.item(), x.value.item()
    return None


@rule()
def broadcast_last(node: Node, uses: Uses) -> Node | None:
    """What is computed from a mask's repeats is computed once, and repeated."""
    if node.op.fusion is not Fusion.ELEMENTWISE or node.op.name.startswith("qnn."):
        return None
    inputs = [x.inputs[0] if x.op is ops.broadcast_to else x for x in node.inputs]
    if inputs == list(node.inputs):
        return None
    return ops.broadcast_to(node.replace(inputs=inputs, name=None), shape=node.shape)


@rule(ops.bitwise_and)
def drop_true_operand(node: Node, uses: Uses) -> Node | None:
    for known, other in (node.inputs, node.inputs[::-1]):
        if node.dtype == "bool" and scalar(known):
            return ops.broadcast_to(other, shape=node.shape)
    return None


@rule(ops.attention)
def narrow_masks(node: Node, uses: Uses) -> Node | None:
    """Attention repeats a mask itself, and has no need of one that is 0."""
    operands, masks = node.inputs[:3], node.inputs[3:]
    narrow = tuple(_before_broadcast(mask) for mask in masks)
    if len(narrow) == 1 and scalar(narrow[0]) == 0:
        narrow = ()
    if narrow == masks:
        return None
    changed = node.with_inputs([*operands, *narrow])
    return changed if changed.type == node.type else None


def _before_broadcast(mask: Node) -> Node:
    if mask.op is not ops.broadcast_to:
        return mask
    (x,) = mask.inputs
    is_enough = scalar(x) == 0 or (x.rank == mask.rank and x.shape[-1:] == mask.shape[-1:])
    return x if is_enough else mask


class NarrowMasks(RulePass):
    """A padding mask stays one row for each sample, and a mask that hides nothing goes."""

    rules = (
        folding.fold,
        compare_by_bounds,
        broadcast_last,
        drop_true_operand,
        narrow_masks,
        arithmetic.pick_known_side,
        movement.drop_same_shape,
        movement.keep_last_shape,
    )
