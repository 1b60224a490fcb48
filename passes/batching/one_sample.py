"""A first axis that is fixed at 1 is a batch if no operator works along it.

One sample cannot be mixed with another, so the question is what a longer axis would mean: more
samples, or more steps of one sequence.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from relayq import ops
from relayq.ir import VAR, Node, dims
from relayq.ops import detection, dynamic, indexing, recurrent
from relayq.ops.windows import keeps_samples
from relayq.passes.batching.axes import follow, in_result, result_types
from relayq.passes.batching.tracing import Mixed, State, Tracer, everywhere, first_mixed

# The axes of size 1 that may be the one: a reshape does not say which. Empty once it is dropped.
Candidates: TypeAlias = frozenset[int]

_DROPPED: Candidates = frozenset()
# These pick the one sample, or list what they find in it, as a graph for one sample often ends.
_DROPPING = (
    ops.take, indexing.scatter_nd, indexing.nonzero, dynamic.measure, dynamic.after,
    *dynamic.WAITING.values(), detection.non_max_suppression, detection.roi_align,
)  # fmt: skip
_ALONG_A_SEQUENCE = (ops.softmax, ops.log_softmax, indexing.cumsum, indexing.cumprod)


class OneSample(Tracer[Candidates]):
    def step(self, node: Node, inputs: Sequence[State[Candidates]]) -> Sequence[State[Candidates]]:
        held = {n: axes for n, axes in enumerate(inputs) if isinstance(axes, frozenset)}
        if (mixed := first_mixed(inputs)) or not held:
            return everywhere(node, mixed)
        if _has_one_step(node, held):
            return everywhere(node, Mixed(node))
        if node.op is ops.reshape:
            return [_reshaped(node, held[0])]
        found: set[int] = set()
        for operand, axes in held.items():
            kept = {to for axis in axes if (to := follow(node, operand, axis)) is not None}
            if axes and not kept and node.op not in _DROPPING:
                return everywhere(node, Mixed(node))
            found |= {axis for axis in kept if result_types(node)[0].shape[axis] == 1}
        count = len(result_types(node))
        return [frozenset(in_result(node, n, axis) for axis in found) for n in range(count)]

    def either(self, node: Node, a: Candidates | None, b: Candidates | None) -> State[Candidates]:
        return b if a is None else a | (b or _DROPPED)

    def may_steer(self, condition: Candidates) -> bool:
        return True


def _reshaped(node: Node, axes: Candidates) -> Candidates:
    """A reshape keeps the order, so the axis is one that has as much before it."""
    before = {dims.product(node.inputs[0].shape[:axis]) for axis in axes}
    ones = (axis for axis, size in enumerate(node.shape) if size == 1)
    return frozenset(axis for axis in ones if dims.product(node.shape[:axis]) in before)


def _has_one_step(node: Node, held: dict[int, Candidates]) -> bool:
    """Work along a sequence whose length is 1, which may be the axis wherever that has been."""
    op, x = node.op.extends or node.op, node.inputs[0]
    if op in recurrent.CELLS:
        return x.shape[0] == 1
    if op is ops.attention:
        return node.inputs[1].shape[-2] == 1
    if op in _ALONG_A_SEQUENCE:
        return bool(x.shape[node.attrs["axis"]] == 1)
    if op is ops.take:  # by a loop's counter
        return node.attrs["axis"] in held.get(0, ()) and node.inputs[1].op is VAR and 1 not in held
    if node.op.keeps_apart is keeps_samples:
        first = 1 if node.attrs["channels_last"] else 2
        padded = (first + n for n, pair in enumerate(node.attrs["padding"]) if any(pair))
        return not held.get(0, _DROPPED).isdisjoint(padded)
    return False
