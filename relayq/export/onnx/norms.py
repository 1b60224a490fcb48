"""Normalizations."""

from __future__ import annotations

import numpy as np

from relayq import ops
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Writer, emits, fuses, ints, like
from relayq.ir import Node

_AFFINE = (ops.add, ops.subtract, ops.multiply)


@fuses(*_AFFINE)
def layer_norm_with_gain_and_bias(w: Writer, node: Node) -> Tensor | None:
    """Each step that is left outside is one more pass over the tensor."""
    steps, x = [], node
    while x.op in _AFFINE and _is_by_feature(x) and w.uses[x.inputs[0]] == 1:
        steps.append(x)
        x = x.inputs[0]
    if not steps or x.op is not ops.layer_norm or not isinstance(size := x.shape[-1], int):
        return None
    gain, bias = np.ones(size), np.zeros(size)
    for step in reversed(steps):
        operand = step.inputs[1].value.ravel()
        gain = gain * operand if step.op is ops.multiply else gain
        bias = step.op.evaluate(bias, operand)
    operands = like(x, gain), like(x, bias)
    return w.op("LayerNormalization", *x.inputs, *operands, epsilon=float(x.attrs["epsilon"]))


def _is_by_feature(node: Node) -> bool:
    x, operand = node.inputs
    if not operand.is_const or x.shape != node.shape:
        return False
    return set(operand.shape[:-1]) <= {1} and bool(np.isfinite(operand.value).all())


@emits(ops.layer_norm)
def layer_norm(w: Writer, node: Node) -> Tensor:
    size = node.shape[-1]
    gain = w.constant(np.ones(size if isinstance(size, int) else 1), node.dtype)
    gain = gain if isinstance(size, int) else w.op("Expand", gain, w.sizes.vector([size]))
    return w.op("LayerNormalization", *node.inputs, gain, epsilon=float(node.attrs["epsilon"]))


@emits(ops.rms_norm)
def rms_norm(w: Writer, node: Node) -> Tensor:
    (x,) = node.inputs
    mean = w.op("ReduceMean", w.op("Mul", x, x), ints(x.rank - 1))
    return w.op("Div", x, w.op("Sqrt", w.op("Add", mean, like(x, node.attrs["epsilon"]))))


@emits(ops.batch_norm)
def batch_norm(w: Writer, node: Node) -> Tensor:
    (x, *statistics), axis, epsilon = node.inputs, node.attrs["axis"], node.attrs["epsilon"]
    if axis == 1:
        return w.op("BatchNormalization", *node.inputs, epsilon=float(epsilon))
    shape = ints(-1, *(1,) * (x.rank - axis - 1))
    gain, bias, mean, variance = (w.op("Reshape", vector, shape) for vector in statistics)
    deviation = w.op("Sqrt", w.op("Add", variance, like(x, epsilon)))
    return w.op("Add", w.op("Mul", w.op("Div", w.op("Sub", x, mean), deviation), gain), bias)
