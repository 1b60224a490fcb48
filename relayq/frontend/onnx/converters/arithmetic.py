"""Arithmetic, comparisons, logic and casts."""

import functools
import math

import numpy as np
from onnx import TensorProto

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.compose import scalar
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.frontend.onnx.loading import dtype_name
from relayq.frontend.onnx.precision import rounded_to_bfloat16
from relayq.ir import Node, const
from relayq.ops import special

UNARY = {
    "Abs": ops.absolute,
    "Acos": special.acos,
    "Acosh": special.acosh,
    "Asin": special.asin,
    "Asinh": special.asinh,
    "Atan": special.atan,
    "Atanh": special.atanh,
    "BitwiseNot": ops.bitwise_not,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": special.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": special.expm1,
    "Floor": ops.floor,
    "Log": ops.log,
    "Log1p": special.log1p,
    "Neg": ops.negative,
    "Not": ops.bitwise_not,
    "Relu": ops.relu,
    "Round": ops.rint,
    "Sigmoid": ops.sigmoid,
    "Sin": ops.sin,
    "Sinh": special.sinh,
    "Softplus": special.softplus,
    "Sqrt": ops.sqrt,
    "Tan": special.tan,
    "Tanh": ops.tanh,
}
_BINARY = {
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": ops.divide,
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}
_REVERSED = {"Greater": ops.less, "GreaterOrEqual": ops.less_equal}
_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@converts(*UNARY)
def unary(call: Call, x: Node) -> Node:
    return UNARY[call.op_type](x)


@converts(*_BINARY, *_REVERSED)
def binary(call: Call, a: Node, b: Node, *, broadcast: int = 0, axis: int | None = None) -> Node:
    if broadcast and axis is not None:  # before opset 7, `b` lines up from this axis
        b = compose.reshape(b, b.shape + (1,) * (a.rank - b.rank - axis % a.rank))
    return _BINARY[call.op_type](a, b) if call.op_type in _BINARY else _REVERSED[call.op_type](b, a)


@converts(*_VARIADIC)
def variadic(call: Call, *operands: Node) -> Node:
    return functools.reduce(_VARIADIC[call.op_type], operands)


@converts("Mean")
def mean(call: Call, *operands: Node) -> Node:
    return functools.reduce(ops.add, operands) / len(operands)


@converts("Pow")
def power(call: Call, base: Node, exponent: Node) -> Node:
    if compose.is_float(base) or not compose.is_float(exponent):
        return ops.power(base, compose.cast(exponent, base.dtype))
    wide = (compose.cast(x, "float64") for x in (base, exponent))
    return compose.cast(ops.power(*wide), base.dtype)


@converts("Mod")
def mod(call: Call, a: Node, b: Node, *, fmod: int = 0) -> Node:
    sizes = call.builder.is_static(a) and call.builder.is_static(b)
    if compose.is_float(a) or (sizes and not fmod):
        return (special.fmod if fmod else special.mod)(a, b)
    return a - a / b * b if fmod else compose.modulo(a, b)  # these have kernels


@converts("BitShift")
def bit_shift(call: Call, x: Node, bits: Node, *, direction: str) -> Node:
    return {"LEFT": ops.left_shift, "RIGHT": ops.right_shift}[direction](x, bits)


@converts("Reciprocal")
def reciprocal(call: Call, x: Node) -> Node:
    return 1 / x


@converts("Sign")
def sign(call: Call, x: Node) -> Node:
    zero, one = scalar(0, x), scalar(1, x)
    return ops.where(ops.less(zero, x), one, ops.where(ops.less(x, zero), -one, x))


@converts("IsNaN")
def is_nan(call: Call, x: Node) -> Node:
    return ops.bitwise_not(ops.equal(x, x))


@converts("IsInf")
def is_inf(call: Call, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    if detect_negative and detect_positive:
        return ops.equal(ops.absolute(x), scalar(math.inf, x))
    sought = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return ops.equal(x, scalar(sought, x))


@converts("Where")
def where(call: Call, condition: Node, a: Node, b: Node) -> Node:
    return ops.where(condition, a, b)


@converts("Clip")
def clip(call: Call, x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if 6 <= call.opset < 11 and compose.is_float(
        x
    ):  # the bounds were attributes, with these defaults
        min, max = min or const(-_LARGEST_FLOAT32), max or const(_LARGEST_FLOAT32)
    bounds = {"a_min": min, "a_max": max}
    known = {key: call.builder.number(bound) for key, bound in bounds.items() if bound is not None}
    numbers = {key: value.item() for key, value in known.items() if value is not None}
    if compose.is_float(x) and len(numbers) == len(known):
        return ops.clip(x, **{key: n for key, n in numbers.items() if not math.isnan(n)})
    for op, bound in ((ops.maximum, min), (ops.minimum, max)):
        x = x if bound is None else op(x, compose.cast(compose.reshape(bound, ()), x.dtype))
    return x


@converts("Identity")
def identity(call: Call, x: Node) -> Node:
    return x


@converts("Dropout")
def dropout(
    call: Call,
    x: Node,
    ratio: Node | None = None,
    training_mode: Node | None = None,
    *,
    seed: int = 0,
    is_test: int = 1,
) -> tuple[Node, Node]:
    training = training_mode is not None and call.number(training_mode)
    supports(not training or (ratio is not None and call.number(ratio) == 0), "training mode")
    return x, compose.broadcast_to(const(True, "bool" if call.opset >= 10 else x.dtype), x.shape)


def _cast(call: Call, x: Node, declared: str) -> Node:
    source = call.scope.declared.get(call.proto.input[0])
    dtype = call.computed_as(declared)
    if declared == "float16" != source:  # the rounding is part of the meaning
        x = compose.cast(x, declared)
    return compose.cast(x, dtype)


@converts("Cast")
def cast(call: Call, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    y = _cast(call, x, dtype_name(to))
    return rounded_to_bfloat16(y) if to == TensorProto.BFLOAT16 else y


@converts("CastLike")
def cast_like(
    call: Call, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up"
) -> Node:
    declared = call.scope.declared.get(call.proto.input[1], like.dtype)
    return _cast(call, x, declared if np.dtype(declared).kind == "f" else like.dtype)


@converts("Affine")
def affine(call: Call, x: Node, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return x * alpha + beta


@converts("Scale")
def scale(call: Call, x: Node, *, scale: float = 1.0) -> Node:
    return x * scale


@converts("ImageScaler")
def image_scaler(call: Call, x: Node, bias: Node | None = None, *, scale: float = 1.0) -> Node:
    y = x * scale
    return y if bias is None else y + compose.along(compose.cast(bias, x.dtype), 1, x.rank)
