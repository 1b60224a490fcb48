"""Compute only the rows that somebody reads.

A classifier reads one token of its last block. Most operators work row by row, so that slice can
move up through them, and the other rows are never computed. No result changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from relayq import ops
from relayq.ir import ITEM, Dim, Function, Fusion, Node, Shape, dims, transform
from relayq.ops import qnn
from relayq.passes.base import FunctionPass


class Rows(NamedTuple):
    """Some positions along one axis of a tensor."""

    axis: int
    begin: Dim
    size: Dim

    def shape(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], self.size, *whole[self.axis + 1 :])


# For each input of a node, the rows that it must supply; None for all.
Needs = Sequence[Rows | None]


class ComputeUsedRows(FunctionPass):
    """Narrow each node whose readers all want the same rows of it."""

    def run(self, function: Function) -> Function:
        asked: dict[Node, set[Rows | None]] = {node: set() for node in function.nodes}
        for output in function.outputs:
            asked[output].add(None)
        narrowed: dict[Node, Rows] = {}
        needs: dict[Node, Needs] = {}
        for node in reversed(function.nodes):
            rows, *others = asked[node] or {None}
            if rows and not others and (passed_on := _needs(node, rows)):
                narrowed[node], needs[node] = rows, passed_on
            else:
                needs[node] = [_sliced_rows(node)] * len(node.inputs)
            for x, need in zip(node.inputs, needs[node], strict=True):
                asked[x].add(need)

        def visit(node: Node, inputs: Sequence[Node]) -> Node:
            if node not in narrowed:
                is_done = node.op is ops.strided_slice and node.inputs[0] in narrowed
                return inputs[0] if is_done else node.with_inputs(inputs)
            if node.op is ITEM and node.inputs[0] not in narrowed:
                return _slice(node.with_inputs(inputs), narrowed[node])
            operands = [
                new if need is None or old in narrowed else _slice(new, need)
                for old, new, need in zip(node.inputs, inputs, needs[node], strict=True)
            ]
            shape = {"shape": narrowed[node].shape(node.shape)} if node.op is ops.reshape else {}
            return node.replace(inputs=operands, attrs={**node.attrs, **shape})

        return transform(function, visit)


def _sliced_rows(node: Node) -> Rows | None:
    if node.op is not ops.strided_slice or set(node.attrs["steps"]) != {1}:
        return None
    spans = zip(node.attrs["begin"], node.shape, node.inputs[0].shape, strict=True)
    cuts = [
        Rows(axis, first, n)
        for axis, (first, n, size) in enumerate(spans)
        if (first, n) != (0, size)
    ]
    return cuts[0] if len(cuts) == 1 else None


def _slice(x: Node, rows: Rows) -> Node:
    begin = rows._replace(size=rows.begin).shape((0,) * x.rank)
    return ops.strided_slice(x, begin=begin, shape=rows.shape(x.shape), steps=(1,) * x.rank)


def _needs(node: Node, rows: Rows) -> Needs | None:
    """What the inputs must supply for those rows of the node; None if it cannot be narrowed."""
    op = node.op
    if op is ITEM:
        (source,) = node.inputs
        return [rows] if source.op is qnn.quantize_rows and rows.axis < node.rank - 1 else None
    if op is qnn.quantize_rows:
        return [rows]
    if op is ops.transpose:
        return [rows._replace(axis=node.attrs["axes"][rows.axis])]
    if op is ops.reshape:
        return _before_reshape(node, rows)
    if op.fusion is Fusion.ELEMENTWISE and op.pure:
        return _broadcast_needs(node, rows, node.inputs[: op.data_inputs])
    if rows.axis == node.rank - 1:
        return None
    if op in (ops.dense, qnn.dense, ops.layer_norm, ops.rms_norm, ops.hadamard):
        return _broadcast_needs(node, rows, node.inputs[:1])
    if op is ops.attention and rows.axis == node.rank - 2:
        return _broadcast_needs(node, rows, node.inputs, unread=(1, 2))
    return None


def _broadcast_needs(
    node: Node, rows: Rows, data: Sequence[Node], unread: Sequence[int] = ()
) -> Needs | None:
    needs: list[Rows | None] = [None] * len(node.inputs)
    for position, x in enumerate(data):
        axis = rows.axis - (node.rank - x.rank)
        if position not in unread and axis >= 0 and x.shape[axis] != 1:
            if x.shape[axis] != node.shape[rows.axis]:  # it may turn out to broadcast
                return None
            needs[position] = rows._replace(axis=axis)
    return needs if any(needs) else None


def _before_reshape(node: Node, rows: Rows) -> Needs | None:
    """The axis must come through the reshape as it is."""
    shape, outer = node.inputs[0].shape, dims.product(node.shape[: rows.axis])
    for axis, size in enumerate(shape):
        if size == node.shape[rows.axis] and dims.product(shape[:axis]) == outer:
            return [rows._replace(axis=axis)]
    return None
