"""Indices that count the samples, as in `x[arange(batch), column]`.

Transformers read their masks so. Such an index differs with a sample's place in the batch, yet
what it picks does not, if it steps from one sample's rows to the next one's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Dim, Node, dims, walk
from relayq.ops import indexing

_MOVING = (ops.reshape, ops.transpose, ops.broadcast_to)


class Place(NamedTuple):
    """Where a tensor holds its samples: `axis` runs through them `outer` times.

    With a `stride`, a value is that times the number of its sample, plus the sample's own `terms`.
    """

    axis: int
    outer: Dim = 1
    stride: Dim = 0
    terms: frozenset[Node] = frozenset()


class SampleNumbers:
    """What `iota(batch)` becomes on its way to a `take`."""

    def __init__(self, batch: Dim) -> None:
        self._batch = batch
        self._settled: dict[Node, bool] = {}
        self._nonnegative: dict[Node, bool] = {}

    def is_settled(self, node: Node, inputs: Sequence[object]) -> bool:
        """Whether this checks that a sample's number is in range, whose result is then noted."""
        if node.op in (ops.less, ops.less_equal):
            sides = [
                "number" if _is_bare_number(state) else _scalar(x)
                for x, state in zip(node.inputs, inputs, strict=True)
            ]
            if node.op is ops.less and sides in (["number", 0], ["number", self._batch]):
                self._settled[node] = sides[1] != 0
            elif node.op is ops.less_equal and sides == [0, "number"]:
                self._settled[node] = True
        return node in self._settled

    def chosen_operand(self, node: Node) -> int | None:
        """The one that a `where` takes, after such a check."""
        if node.op is not ops.where or node.inputs[0] not in self._settled:
            return None
        return 1 if self._settled[node.inputs[0]] else 2

    def place(self, node: Node, inputs: Sequence[Place | None]) -> Place | None:
        """Of the numbers themselves, and of what is picked with them."""
        if node.op is ops.iota and node.shape == (self._batch,):
            return Place(0, stride=1)
        if node.op is not ops.take or not inputs[0] or inputs[0] != Place(node.attrs["axis"]):
            return None
        (x, indices), numbers, axis = node.inputs, inputs[1], inputs[0].axis
        if indices.is_const:
            return self._picked_by_constant(axis, x.shape[axis], indices)
        if not numbers or numbers.stride * self._batch != x.shape[axis]:
            return None
        # Past its sample's end an index fails when that runs alone, but a negative one would wrap.
        if not all(map(self._is_nonnegative, numbers.terms)):
            return None
        return Place(axis + numbers.axis, numbers.outer)

    def in_constant(self, node: Node, axis: int) -> Place | None:
        """If it holds the numbers along this axis, times a stride, with nothing negative added."""
        is_index = node.is_const and node.value.dtype.kind == "i" and (node.value >= 0).all()
        if not (is_index and axis >= 0 and node.shape[axis] == self._batch):
            return None
        strides = np.unique(np.diff(node.value, axis=axis))
        return Place(axis, stride=int(strides[0])) if len(strides) == 1 and strides[0] > 0 else None

    def numbered(self, node: Node, inputs: Sequence[Place | None], place: Place) -> Place | None:
        """The node's `place`, with what it keeps of its inputs' numbers, if that is known."""
        found = [(n, state) for n, state in enumerate(inputs) if state and state.stride != 0]
        if not found:
            return place
        (operand, numbers), *others = found
        place = place._replace(stride=numbers.stride, terms=numbers.terms)
        if node.op in _MOVING:
            return place
        if node.op is ops.add and not others:
            return place._replace(terms=place.terms | {node.inputs[1 - operand]})
        if node.op is ops.multiply:
            factor = _scalar(node.inputs[1 - operand])
            if factor is not None and factor != 0 and dims.is_nonnegative(factor):
                return place._replace(stride=place.stride * factor)
        return None

    def guarded(self, node: Node, inputs: Sequence[object]) -> Place | None:
        """The index of a `where(in range, index, past the end)`: the last would fail the `take`."""
        numbers = inputs[1] if node.op is ops.where else None
        if not isinstance(numbers, Place) or numbers.stride == 0:
            return None
        condition, _, otherwise = node.inputs
        if _scalar(otherwise) != numbers.stride * self._batch:
            return None
        is_lower_bound = condition.op is ops.less_equal and _scalar(condition.inputs[0]) == 0
        checked = condition.inputs[1:] if is_lower_bound else ()
        return numbers._replace(terms=numbers.terms.difference(checked))

    def _picked_by_constant(self, axis: int, size: Dim, indices: Node) -> Place | None:
        """With a fixed batch, the numbers have been computed."""
        if not (isinstance(size, int) and isinstance(self._batch, int) and size):
            return None
        owners = indices.value % size // (size // self._batch)
        for own in (own for own, count in enumerate(owners.shape) if count == self._batch):
            rows = np.moveaxis(indices.value % size - owners * (size // self._batch), own, -1)
            in_turn = (np.moveaxis(owners, own, -1) == np.arange(self._batch)).all()
            if in_turn and (rows == rows[..., :1]).all():
                return Place(axis + own)
        return None

    def _is_nonnegative(self, term: Node) -> bool:
        known = self._nonnegative
        for node in walk([term], known):
            if node.is_const:
                known[node] = node.value.dtype.kind in "iu" and bool((node.value >= 0).all())
            elif node.op is ops.sizes:
                known[node] = all(map(dims.is_nonnegative, node.attrs["values"]))
            elif node.op in (*_MOVING, ops.add, ops.multiply):
                known[node] = all(known[x] for x in node.inputs)
            else:
                known[node] = node.op in (ops.iota, indexing.argmax, indexing.argmin)
        return known[term]


def _is_bare_number(state: object) -> bool:
    return isinstance(state, Place) and state.stride == 1 and not state.terms


def _scalar(node: Node) -> Dim | None:
    if node.op is ops.sizes and len(node.attrs["values"]) == 1:
        size: Dim = node.attrs["values"][0]
        return size
    if node.is_const and node.value.size == 1 and node.value.dtype.kind in "iu":
        return int(node.value.item())
    return None
