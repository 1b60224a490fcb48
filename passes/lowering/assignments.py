"""An assignment to a slice, which PyTorch exports as a scatter, needs no indices at run time."""

from __future__ import annotations

import numpy as np

from relayq import ops
from relayq.ir import Node, Uses, fixed, rule
from relayq.ops import indexing
from relayq.passes.base import RulePass
from relayq.passes.simplification.matching import after_measured_sizes, reshaped
from relayq.passes.simplification.movement import drop_whole_slice, merge_slices, slice_one_part

# Every part is a copy of its own, so a long chain of assignments is joined now and then.
_MOST_PARTS = 16


@rule(indexing.scatter_nd, avoid=after_measured_sizes)
def concatenate_round_box(node: Node, uses: Uses) -> Node | None:
    """Indices that list a box in order replace it, and leave what lies before and after it."""
    x, indices, updates = node.inputs
    if node.attrs["combine"] is not None or not indices.is_const or not indices.value.size:
        return None
    depth = indices.value.shape[-1]
    sizes, rest = x.shape[:depth], x.shape[depth:]
    if not all(isinstance(n, int) for n in sizes) or updates.shape[indices.rank - 1 :] != rest:
        return None
    given = indices.value.reshape(-1, depth).astype(np.int64)
    places = np.where(given < 0, given + fixed(sizes), given)
    if ((places < 0) | (places >= sizes)).any():
        return None
    begin, extent = places[0], places[-1] - places[0] + 1
    if extent.min() < 1 or extent.prod() != len(places):
        return None
    if (places - begin != np.indices(extent).reshape(depth, -1).T).any():
        return None
    return _with_box(x, reshaped(updates, (*extent.tolist(), *rest)), begin.tolist())


def _with_box(x: Node, box: Node, begin: list[int], axis: int = 0) -> Node:
    if axis == len(begin):
        return box
    size, extent = fixed([x.shape[axis], box.shape[axis]])
    start, end = begin[axis], begin[axis] + extent
    middle = _with_box(_joined(_parts(x, axis, start, end), axis), box, begin, axis + 1)
    return _joined([*_parts(x, axis, 0, start), middle, *_parts(x, axis, end, size)], axis)


def _parts(x: Node, axis: int, start: int, end: int) -> list[Node]:
    """A span along an axis. It takes an earlier assignment's parts, so that one may be dropped."""
    is_joined = x.op is ops.concatenate and x.attrs["axis"] == axis and len(x.inputs) <= _MOST_PARTS
    is_known = all(isinstance(part.shape[axis], int) for part in x.inputs) if is_joined else False
    found = []
    for part in x.inputs if is_known else [x]:
        (size,) = fixed([part.shape[axis]])
        first, count = max(start, 0), min(end, size) - max(start, 0)
        if count > 0:
            begin = [first * (a == axis) for a in range(x.rank)]
            shape = (*part.shape[:axis], count, *part.shape[axis + 1 :])
            piece = ops.strided_slice(part, begin=begin, shape=shape, steps=[1] * x.rank)
            found.append(part if count == size else piece)
        start, end = start - size, end - size
    return found


def _joined(parts: list[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else ops.concatenate(*parts, axis=axis)


class LowerAssignments(RulePass):
    """Spell scatters into a box as concatenations, which their producers write straight into."""

    rules = (concatenate_round_box, drop_whole_slice, merge_slices, slice_one_part)
