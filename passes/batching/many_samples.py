"""A first axis of any other size is a batch if each sample's results depend on it alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.ir import Dim, Node, Symbolic, dims, fixed
from relayq.passes.batching.axes import follow, in_result, result_types
from relayq.passes.batching.indices import Place, SampleNumbers
from relayq.passes.batching.tracing import Mixed, State, Tracer, everywhere, first_mixed


class ManySamples(Tracer[Place]):
    """`batch` is a bare symbol, or a number above 1."""

    def __init__(self, batch: Dim) -> None:
        super().__init__()
        self._batch = batch
        self._numbers = SampleNumbers(batch)

    def step(self, node: Node, inputs: Sequence[State[Place]]) -> Sequence[State[Place]]:
        if (chosen := self._numbers.chosen_operand(node)) is not None:
            return self._as_operand(node, chosen, inputs[chosen])
        if (index := self._numbers.guarded(node, inputs)) is not None:
            return self._as_operand(node, 1, index)
        if self._numbers.is_settled(node, inputs):
            return [Mixed(node)]  # but the `where` that reads it will not look
        places = [None if isinstance(state, Mixed) else state for state in inputs]
        return everywhere(node, mixed) if (mixed := first_mixed(inputs)) else self._of(node, places)

    def either(self, node: Node, a: Place | None, b: Place | None) -> State[Place]:
        return a if a == b else Mixed(node)

    def may_steer(self, condition: Place) -> bool:
        return False

    def _as_operand(self, node: Node, index: int, state: State[Place]) -> Sequence[State[Place]]:
        return self.step(ops.broadcast_to(node.inputs[index], shape=node.shape), [state])

    def _of(self, node: Node, inputs: Sequence[Place | None]) -> Sequence[State[Place]]:
        kinds = result_types(node)
        sized = [axis for axis, size in enumerate(kinds[0].shape) if self._mentions(size)]
        told = self._mentions(tuple(value for key, value in node.attrs.items() if key != "shape"))
        if not (any(inputs) or sized or told):
            return everywhere(node, None)
        inputs = self._with_constants(node, inputs)
        place = self._numbers.place(node, inputs)
        if place is None and not told and (place := self._place(node, inputs, sized)):
            place = self._numbers.numbered(node, inputs, place)
        if place is None or sized not in ([], [place.axis]):
            return everywhere(node, Mixed(node))
        if not _divides(place.outer * self._batch, kinds[0].shape[place.axis]):
            return everywhere(node, Mixed(node))
        return [place._replace(axis=in_result(node, n, place.axis)) for n in range(len(kinds))]

    def _with_constants(self, node: Node, inputs: Sequence[Place | None]) -> Sequence[Place | None]:
        """With a fixed batch, the samples' numbers and the tables that they index are constants."""
        if len(inputs) != 2 or all(inputs) or not (held := inputs[0] or inputs[1]):
            return inputs
        operand = inputs.index(None)
        constant, other = node.inputs[operand], node.inputs[1 - operand]
        found = None
        if node.op is ops.add:
            found = self._numbers.in_constant(constant, held.axis + constant.rank - other.rank)
        elif node.op is ops.take and operand == 0 and held.stride != 0:
            axis = node.attrs["axis"]
            found = Place(axis) if self._is_the_same_for_all(constant, axis, 1) else None
        return [place or found for place in inputs]

    def _place(self, node: Node, inputs: Sequence[Place | None], sized: list[int]) -> Place | None:
        if node.op is ops.reshape and inputs[0]:
            return self._reshaped(node, inputs[0])
        found = {(follow(node, n, x.axis), x.outer) for n, x in enumerate(inputs) if x}
        if not found and node.op is ops.broadcast_to:
            found = {(sized[0], 1)}
        if len(found) != 1:
            return None
        ((axis, outer),) = found
        if axis is None:
            return None
        size = result_types(node)[0].shape[axis]
        for n, (x, held) in enumerate(zip(node.inputs, inputs, strict=True)):
            for own in (own for own in range(x.rank) if follow(node, n, own) == axis):
                if held and x.shape[own] != size:
                    return None
                if not held and not self._is_the_same_for_all(x, own, outer):
                    return None
        return Place(axis, outer)

    def _reshaped(self, node: Node, place: Place) -> Place | None:
        before = dims.product(node.inputs[0].shape[: place.axis]) * place.outer
        for axis, size in enumerate(node.shape):
            others = dims.product(node.shape[:axis])
            if _divides(others, before) and _divides(before // others * self._batch, size):
                return Place(axis, before // others)
        return None

    def _is_the_same_for_all(self, x: Node, axis: int, outer: Dim) -> bool:
        """A graph with a fixed batch may hold a first state, say, once for each sample."""
        if x.op is ops.broadcast_to:
            own = axis - (x.rank - x.inputs[0].rank)
            return own < 0 or x.inputs[0].shape[own] == 1
        if x.shape[axis] == 1 or not x.is_const:
            return x.shape[axis] == 1
        if isinstance(outer, Symbolic) or not _divides(outer * self._batch, x.shape[axis]):
            return False
        copies = np.moveaxis(x.value, axis, 0).reshape(outer, *fixed([self._batch]), -1)
        return bool((copies == copies[:, :1]).all())

    def _mentions(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(self._mentions, value))
        return isinstance(value, Symbolic) and bool(dims.symbols(value) & dims.symbols(self._batch))


def _divides(factor: Dim, size: Dim) -> bool:
    """Whatever the symbols are. A quotient that is rounded down does not multiply back."""
    return factor != 0 and size != 0 and size // factor * factor == size
