"""Prove that a function treats each sample of a batch on its own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from relayq import ops
from relayq.ir import ITEM, VAR, Function, Fusion, Node, Symbolic, dims
from relayq.ops import qnn
from relayq.ops.fusion import fused, fused_quantize_rows

_WINDOWS = (ops.conv, ops.conv_transpose, ops.max_pool, ops.avg_pool)
_ALONG_LAST_AXIS = (ops.dense, ops.layer_norm, qnn.quantize_rows)
_ALONG_AXES = (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min, ops.mean)
_ALONG_AXIS = (ops.softmax, ops.log_softmax)


def batch_symbol(function: Function) -> str | None:
    """The size of the first axis of all inputs and outputs, if any run of samples can go alone."""
    firsts = {node.shape[:1] for node in (*function.params, *function.outputs)}
    batch = next(iter(firsts.pop()), None) if len(firsts) == 1 else None
    if not isinstance(batch, Symbolic) or batch.name is None:
        return None
    return batch.name if _Proof(batch).covers(function) else None


class _Proof:
    """A tensor either owes nothing to the batch, or has one axis that holds the samples in turn."""

    def __init__(self, batch: Symbolic) -> None:
        self.batch = batch

    def covers(self, function: Function) -> bool:
        return all(map(self._keeps_samples_apart, function.nodes))

    def _mentions(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(self._mentions, value))
        return isinstance(value, Symbolic) and self.batch.name in dims.symbols(value)

    def _axes(self, node: Node) -> list[int]:
        kind = node.type[0] if isinstance(node.type, tuple) else node.type
        return [axis for axis, size in enumerate(kind.shape) if self._mentions(size)]

    def _keeps_samples_apart(self, node: Node) -> bool:
        axes, held = self._axes(node), [x for x in node.inputs if self._axes(x)]
        if not (node.op.pure or node.op is VAR) or len(axes) > 1:
            return False
        if node.op in (fused, fused_quantize_rows):
            body = node.attrs["body"]
            mixes_rows = node.op is fused_quantize_rows and axes == [body.outputs[0].rank - 1]
            return self.covers(body) and not mixes_rows
        if any(isinstance(attr, Function) for attr in node.attrs.values()):
            return False
        if not axes:
            return not held and not self._mentions(tuple(node.attrs.values()))
        if node.op is ITEM:
            return True
        if isinstance(node.type, tuple):
            return node.op is qnn.quantize_rows and axes[0] < node.inputs[0].rank - 1
        size = node.shape[axes[0]]
        each = dims.substitute(size, {str(self.batch): 1})
        return size == each * self.batch and self._passes(node, axes[0], held)

    def _passes(self, node: Node, axis: int, held: list[Node]) -> bool:
        """`axis` holds the node's samples, and `held` are the inputs that have any."""
        op, attrs = node.op.extends or node.op, node.attrs
        if not node.inputs:
            return op is VAR
        x, last = node.inputs[0], node.rank - 1
        if op.fusion is Fusion.ELEMENTWISE or op is ops.broadcast_to:
            data = node.inputs[: op.data_inputs]
            return set(held) <= set(data) and self._broadcast(data, node, axis)
        if op in (ops.matmul, ops.attention):
            return axis < last - 1 and self._broadcast(node.inputs, node, axis)
        if op is ops.concatenate:
            return axis != attrs["axis"] and all(self._same(y, node, axis) for y in node.inputs)
        if op is ops.take:
            return held == [node.inputs[1]] or (held == [x] and attrs["axis"] not in self._axes(x))
        if held != [x]:
            return False
        if op is ops.reshape:
            return dims.product(x.shape[: self._axes(x)[0]]) == dims.product(node.shape[:axis])
        if op is ops.transpose:
            return True
        if not self._same(x, node, axis):
            return False
        if op is ops.strided_slice:
            whole = (attrs["begin"][axis], attrs["steps"][axis]) == (0, 1)
            return whole and not self._mentions(attrs["begin"])
        if op is ops.pad:
            return attrs["pad_width"][axis] == (0, 0) and not self._mentions(attrs["pad_width"])
        return (
            (op in _WINDOWS and axis == 0)
            or (op in _ALONG_LAST_AXIS and axis != last)
            or (op in _ALONG_AXES and axis not in attrs["axes"])
            or (op in _ALONG_AXIS and axis != attrs["axis"])
        )

    def _same(self, x: Node, node: Node, axis: int) -> bool:
        return self._axes(x) == [axis] and x.shape[axis] == node.shape[axis]

    def _broadcast(self, inputs: Iterable[Node], node: Node, axis: int) -> bool:
        """Each input has the samples on the node's axis, or one value for them all."""
        for x in inputs:
            own = axis - (node.rank - x.rank)
            size = x.shape[own] if own >= 0 else 1
            if (size, self._axes(x)) not in ((1, []), (node.shape[axis], [own])):
                return False
        return True
