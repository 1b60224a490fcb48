"""The operators of models that are quantized already, computed as ONNX defines them.

A QLinear operator is the float one between conversions, and `realize_given_scales` then makes
both spellings integer.
"""

from typing import Any

import numpy as np
from onnx import TensorProto

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.frontend.onnx.converters import four_bits
from relayq.frontend.onnx.converters.linear import matmul
from relayq.frontend.onnx.converters.windows import conv
from relayq.frontend.onnx.loading import dtype_name
from relayq.frontend.onnx.precision import FOUR_BITS, computed_dtype
from relayq.ir import Array, Node, const
from relayq.ir.types import require
from relayq.passes.quantization.imported import integer_layers, operators

_FOUR_BIT_TYPES: dict[int, str] = {TensorProto.INT4: "int4", TensorProto.UINT4: "uint4"}


def _spread(parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.tensor.size == 1:
        return compose.reshape(parameter, ())
    if block_size:
        axis = compose.from_front(axis, x.rank)
        return ops.take(parameter, ops.iota(size=x.shape[axis]) / block_size, axis=axis)
    return compose.along(parameter, axis, x.rank) if parameter.rank == 1 else parameter


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(
    call: Call,
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Node:
    kind = _FOUR_BIT_TYPES.get(output_dtype) or dtype_name(output_dtype or TensorProto.UINT8)
    if zero_point and call.op_type == "QuantizeLinear":
        kind = call.scope.declared.get(call.proto.input[2], kind)
    zero_point = zero_point or const(0, computed_dtype(kind))
    parameters = (_spread(p, x, axis, block_size) for p in (scale, zero_point))
    codes = operators.quantize_linear(compose.cast(x, scale.dtype), *parameters)
    if kind not in FOUR_BITS:
        return codes
    return compose.clamp(codes, *(const(end, call.computed_as(kind)) for end in FOUR_BITS[kind]))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(
    call: Call,
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    zero_point = zero_point or const(0, x.dtype)
    require(zero_point.dtype == x.dtype, f"its zero point is {zero_point.dtype}, not {x.dtype}")
    y = four_bits.dequantized(call, x, scale, zero_point, axis, block_size)
    y = y or operators.dequantize_linear(
        x, *(_spread(p, x, axis, block_size) for p in (scale, zero_point))
    )
    return compose.cast(y, call.computed_as(dtype_name(output_dtype))) if output_dtype else y


def integer_bias(bias: Node, input_scale: Node, weight_scale: Node) -> Node:
    """The floats that an int32 bias stands for. Its last axis is that of the channels."""
    return compose.cast(bias, input_scale.dtype) * (input_scale * weight_scale)


@converts("QLinearConv")
def qlinear_conv(call: Call, *operands: Node, **attrs: Any) -> Node:
    """The operands are data and weight, each with a scale and a zero point; those of the result;
    and perhaps a bias."""
    require(len(operands) in (8, 9), "it takes 8 or 9 inputs")
    x = dequantize_linear(call, *operands[:3])
    weight = dequantize_linear(call, *operands[3:6], axis=0)
    bias = [integer_bias(b, operands[1], operands[4]) for b in operands[8:]]
    return quantize_linear(call, conv(call, x, weight, *bias, **attrs), *operands[6:8])


@converts("QLinearMatMul")
def qlinear_matmul(call: Call, *operands: Node) -> Node:
    require(len(operands) == 8, "it takes 8 inputs")
    a = dequantize_linear(call, *operands[:3], axis=-2)
    b = dequantize_linear(call, *operands[3:6], axis=-1)
    return quantize_linear(call, matmul(call, a, b), *operands[6:], axis=-2)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(call: Call, x: Node) -> list[Node]:
    """One scale for the whole tensor. That of a tensor of zeros is 1, as in ONNX Runtime."""
    zero, everything = compose.scalar(0, x), range(x.rank)
    low = ops.minimum(compose.reshape(compose.reduce(ops.reduce_min, x, everything), ()), zero)
    high = ops.maximum(compose.reshape(compose.reduce(ops.reduce_max, x, everything), ()), zero)
    scale = ops.where(ops.equal(low, high), compose.scalar(1, x), (high - low) / 255)
    scale, low = call.accept(scale, low)
    (zero_point,) = call.accept(quantize_linear(call, -low, scale))
    return [quantize_linear(call, x, scale, zero_point), scale, zero_point]


def _centred(codes: Node, zero_point: Node | None) -> Node:
    wide = compose.cast(codes, "int32")
    return wide if zero_point is None else wide - compose.cast(zero_point, "int32")


def _known_steps(call: Call, weight: Node, zero_point: Node | None) -> Array | None:
    codes, offset = map(call.builder.number, (weight, zero_point or const(0)))
    return None if codes is None or offset is None else np.subtract(codes, offset, dtype=np.int32)


def _integer_layer(call: Call, layer: Node, x: Node, zero_point: Node | None, steps: Array) -> Node:
    require(x.dtype in ("int8", "uint8"), f"it takes 8-bit codes, not {x.dtype}")
    codes, zero_point = operators.unsigned(x), operators.unsigned(zero_point or const(0, x.dtype))
    known = call.builder.number(zero_point)
    if known is not None and known.size == 1:
        return integer_layers.integer_layer(layer, codes, known.item(), steps)
    return integer_layers.integer_layer_at_run_time(layer, codes, zero_point, steps)


@converts("MatMulInteger")
def matmul_integer(
    call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    a_zero = a_zero and _spread(a_zero, a, -2)
    steps = _known_steps(call, b, b_zero) if b.rank == 2 else None
    if steps is None or not integer_layers.fits_eight_bits(steps.T):
        return matmul(call, _centred(a, a_zero), _centred(b, b_zero))
    layer = ops.dense(compose.cast(a, "float32"), compose.zeros(steps.T.shape, "float32"))
    return _integer_layer(call, layer, a, a_zero, np.ascontiguousarray(steps.T))


@converts("ConvInteger")
def conv_integer(
    call: Call,
    x: Node,
    weight: Node,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    **attrs: Any,
) -> Node:
    steps = _known_steps(call, weight, weight_zero and _spread(weight_zero, weight, 0))
    supports(steps is not None, "a weight that is computed at run time")
    assert steps is not None
    require(integer_layers.fits_eight_bits(steps), "it takes 8-bit weights")
    layer = conv(call, compose.cast(x, "float32"), compose.cast(weight, "float32"), **attrs)
    return _integer_layer(call, layer, x, x_zero and compose.reshape(x_zero, ()), steps)
