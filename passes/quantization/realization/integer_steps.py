"""The float steps around int16 layers in int64 fixed point, for a core that may have no float.

Sums, products, clamps and averages are enough for hard-swish and squeeze-and-excite. Each tensor is
held to its worst case, so nothing overflows, and 46 bits leave the usual case precise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Function, Node, const, dims, fixed, transform
from relayq.ops import qnn
from relayq.passes.quantization.layers import is_layer

# A value times a factor fits int64.
_BITS, _FACTOR_BITS = 46, 16
_MOVES = (ops.reshape, ops.transpose)
_OPERATORS = (ops.add, ops.subtract, ops.multiply, ops.relu, ops.clip, ops.mean, *_MOVES)


class _Fixed(NamedTuple):
    node: Node  # in units of `step`
    reach: float  # no value is larger
    is_tight: bool = False  # usual values come near that

    @property
    def step(self) -> float:
        return _step(self.reach)


def has_integer_steps(function: Function) -> bool:
    """Whether all that a float function does between its layers has a form here."""
    return all(is_layer(node) or _has_form(node) for node in function.nodes if node.inputs)


def _has_form(node: Node) -> bool:
    if node.op is ops.mean and not isinstance(_count(node), int):
        return False
    is_finite = all(np.isfinite(x.value).all() for x in node.inputs if x.is_const)
    return node.op in _OPERATORS and node.dtype == "float32" and is_finite


def with_integer_steps(function: Function) -> Function:
    """A way from a dequantize to a quantize becomes integer if all its operators can."""
    values: dict[Node, _Fixed] = {}

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node = old.with_inputs(inputs)
        is_static = all(x.is_const for x in inputs[1:])
        if old.op is qnn.dequantize and is_static:
            values[old] = _dequantized(node)
        elif old.op is qnn.quantize and is_static and old.inputs[0] in values:
            return _quantized(values[old.inputs[0]], old).replace(name=old.name, origin=old.origin)
        elif _has_form(old) and all(x in values or x.is_const for x in old.inputs):
            values[old] = _computed(old, [values.get(x) or _constant(x) for x in old.inputs])
        return node

    return transform(function, visit)


def _dequantized(node: Node) -> _Fixed:
    codes, scale = node.inputs[0], node.inputs[1].value.astype(np.float64)
    reach = 2.0 ** (8 * np.dtype(codes.dtype).itemsize) * float(np.abs(scale).max())
    centred = ops.cast(codes, dtype="int64") - node.attrs["zero_point"]
    return _Fixed(_times(centred, scale / _step(reach)), reach, codes.dtype != "int32")


def _constant(node: Node) -> _Fixed:
    value = node.value.astype(np.float64)
    reach = float(np.abs(value).max(initial=0))
    return _Fixed(const(np.rint(value / _step(reach)), "int64"), reach, True)


def _computed(node: Node, operands: Sequence[_Fixed]) -> _Fixed:
    x = operands[0]
    if node.op in (ops.add, ops.subtract):
        reach = x.reach + operands[1].reach
        return _Fixed(node.op(*(_in_steps(each, _step(reach)) for each in operands)), reach)
    if node.op is ops.multiply:
        return _product(node, operands)
    if node.op is ops.clip:
        return _clipped(x, node.attrs["a_min"], node.attrs["a_max"])
    if node.op is ops.mean:
        shares = _times(x.node, 1 / max(fixed([_count(node)])[0], 1))
        return _Fixed(ops.reduce_sum(shares, **node.attrs), x.reach)
    return x._replace(node=node.op(x.node, **node.attrs))


def _product(node: Node, operands: Sequence[_Fixed]) -> _Fixed:
    reach = operands[0].reach * operands[1].reach
    for factor, x in zip(node.inputs, reversed(operands), strict=True):
        if factor.is_const:
            ratio = factor.value.astype(np.float64) * x.step / _step(reach)
            return _Fixed(_times(x.node, ratio), reach, x.is_tight)
    # A gate uses all of its range, so it needs few of the product's bits.
    a, b = sorted(operands, key=lambda each: each.is_tight)
    bits = _FACTOR_BITS if b.is_tight else (_BITS + _FACTOR_BITS) // 2
    steps = a.step * 2.0 ** (bits - _FACTOR_BITS), b.step * 2.0 ** (_BITS - bits)
    product = _in_steps(a, steps[0]) * _in_steps(b, steps[1])
    return _Fixed(_shifted(product, math.prod(steps) / _step(reach)), reach)


def _clipped(x: _Fixed, low: float, high: float) -> _Fixed:
    ends = [min(max(end, low), high) for end in (-x.reach, x.reach)]
    reach = max(map(abs, ends))
    x = _Fixed(_in_steps(x, _step(max(reach, x.reach))), max(reach, x.reach))
    least, most = (const(round(end / x.step), "int64") for end in ends)
    inside = x._replace(node=ops.minimum(ops.maximum(x.node, least), most))
    return _Fixed(_in_steps(inside, _step(reach)), reach, reach < x.reach)


def _quantized(x: _Fixed, quantize: Node) -> Node:
    scale, zero_point = (operand.value for operand in quantize.inputs[1:])
    far = 2.0**16 * float(scale.max())
    x = _clipped(x, -far, far)
    halves = _times(x.node, 2 * x.step / scale.astype(np.float64))
    codes = ops.right_shift(halves + const(2 * zero_point.astype(np.int64) + 1), const(1, "int64"))
    low, high = (const(end, "int64") for end in quantize.attrs["bounds"])
    return ops.cast(ops.minimum(ops.maximum(codes, low), high), dtype=quantize.dtype)


def _count(mean: Node) -> Any:
    return dims.product([mean.inputs[0].shape[axis] for axis in mean.attrs["axes"]])


def _step(reach: float) -> float:
    return 2.0 ** (math.frexp(reach)[1] - _BITS)


def _in_steps(x: _Fixed, step: float) -> Node:
    return _shifted(x.node, x.step / step)


def _shifted(x: Node, power_of_two: float) -> Node:
    bits = round(math.log2(power_of_two))
    shift = ops.left_shift if bits > 0 else ops.right_shift
    return shift(x, const(min(abs(bits), 62), "int64")) if bits else x


def _times(x: Node, ratio: Any) -> Node:
    shift = np.clip(_FACTOR_BITS - np.frexp(ratio)[1], 0, 62)
    product = x * const(np.rint(ratio * np.exp2(shift.astype(np.float64))), "int64")
    return ops.right_shift(product, const(shift, "int64"))
