"""An assignment to a slice, which PyTorch exports as a scatter, needs no indices at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Dim, Node, Uses, fixed, rule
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
    if node.attrs["combine"] is not None or not indices.is_const:
        return None
    depth = indices.value.shape[-1]
    spans, rest = _spans(indices.value.reshape(-1, depth), x.shape[:depth]), x.shape[depth:]
    if spans is None or updates.shape[indices.rank - 1 :] != rest:
        return None
    box = reshaped(updates, (*map(len, spans), *rest))
    return _with_box(x, box, list(enumerate(spans)))


@rule(indexing.scatter, avoid=after_measured_sizes)
def concatenate_round_span(node: Node, uses: Uses) -> Node | None:
    """The same for indices that count along their axis, alike at every place of the others."""
    (x, indices, updates), axis = node.inputs, node.attrs["axis"]
    given = indices.inputs[0] if indices.op is ops.broadcast_to else indices
    if node.attrs["combine"] is not None or not given.is_const or not given.value.size:
        return None
    lines = np.moveaxis(given.value[(np.newaxis,) * (x.rank - given.rank)], axis, -1)
    line = lines[(0,) * (x.rank - 1)]
    whole = (*x.shape[:axis], len(line), *x.shape[axis + 1 :])
    if (lines != line).any() or not indices.shape == updates.shape == whole:
        return None
    spans = _spans(line[:, np.newaxis], [x.shape[axis]])
    return None if spans is None else _with_box(x, updates, [(axis, spans[0])])


def _spans(rows: Array, shape: Sequence[Dim]) -> list[range] | None:
    """The box whose positions the rows list in order, if it lies within fixed sizes."""
    if not rows.size or not all(isinstance(size, int) for size in shape):
        return None
    sizes = np.array(shape, np.int64)
    places = np.where(rows < 0, rows + sizes, rows)
    if ((places < 0) | (places >= sizes)).any():
        return None
    spans = list(map(range, places[0], places[-1] + 1))
    extent = list(map(len, spans))
    if math.prod(extent) != len(places):
        return None
    in_order = np.indices(extent).reshape(len(extent), -1).T + places[0]
    return spans if (places == in_order).all() else None


def _with_box(x: Node, box: Node, spans: list[tuple[int, range]]) -> Node:
    if not spans:
        return box
    (axis, span), *others = spans
    (size,) = fixed([x.shape[axis]])
    middle = _with_box(_joined(_parts(x, axis, span.start, span.stop), axis), box, others)
    return _joined(
        [*_parts(x, axis, 0, span.start), middle, *_parts(x, axis, span.stop, size)], axis
    )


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

    rules = (
        concatenate_round_box,
        concatenate_round_span,
        drop_whole_slice,
        merge_slices,
        slice_one_part,
    )
