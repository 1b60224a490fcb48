"""Operators that work element by element, with NumPy's broadcasting.

Each has one formula. `m` offers NumPy's functions: on arrays for the interpreter, and on vector
registers for kernels. Integer arithmetic wraps.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relayq.ir import Array, Fusion, Op, Role, TensorType
from relayq.ir.types import (
    DTYPES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    broadcast_shapes,
    common_dtype,
    require,
    require_dtype,
)

Formula = Callable[..., Any]
TypeRule = Callable[..., TensorType]


class ArrayMath:
    """NumPy, and the few functions of formulas that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def erf(self, x: Array) -> Array:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)

    def sigmoid(self, x: Array) -> Any:
        return 1 / (1 + np.exp(-x))

    def normal_tail(self, x: Array) -> Array:
        """The chance that a standard normal variable exceeds `x`, for `x` from 0 to 12."""
        return np.asarray(np.frompyfunc(math.erfc, 1, 1)(x * math.sqrt(0.5)) / 2, x.dtype)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def divide(self, a: Array, b: Array) -> Any:
        """Integers round towards zero, as in C and ONNX; dividing one by zero gives zero."""
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def power(self, a: Array, b: Array) -> Any:
        if a.dtype.kind == "f":
            return np.power(a, b)
        return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.abs(b)))

    def saturate(self, x: Array, dtype: str) -> Any:
        source, target = np.iinfo(x.dtype), np.iinfo(dtype)
        return np.clip(x, max(source.min, target.min), min(source.max, target.max)).astype(dtype)

    def round_to_bytes(self, x: Array, offset: Array) -> Any:
        """The nearest integer plus `offset`, saturated to uint8. NaN counts as 0."""
        return np.clip(np.rint(np.where(np.isnan(x), 0, x)) + offset, 0, 255).astype(np.uint8)

    def round_to_int16(self, x: Array, offset: Array, bounds: tuple[int, int]) -> Any:
        """The same for int16, within `bounds`."""
        return np.clip(np.rint(np.where(np.isnan(x), 0, x)) + offset, *bounds).astype(np.int16)


def elementwise(
    name: str, formula: Formula, infer: TypeRule, quantization: Role = Role.FLOAT
) -> Op:
    def evaluate(*arrays: Array, **attrs: Any) -> Any:
        # NumPy 1 picks the type of a result by value when an operand has no axes.
        result = formula(ArrayMath(), *map(np.atleast_1d, arrays), **attrs)
        return np.reshape(result, np.broadcast_shapes(*(a.shape for a in arrays)))

    return Op(
        name, infer, evaluate, Fusion.ELEMENTWISE, quantization, formula, lambda node, axes: {}
    )


def same_type(*operands: TensorType, allowed: tuple[str, ...] = NUMBERS) -> TensorType:
    result = TensorType(broadcast_shapes(*(t.shape for t in operands)), common_dtype(*operands))
    require_dtype(result, *allowed)
    return result


def unary(
    name: str, formula: Formula, allowed: tuple[str, ...] = FLOATS, role: Role = Role.POINTWISE
) -> Op:
    def infer(x: TensorType) -> TensorType:
        return same_type(x, allowed=allowed)

    return elementwise(name, formula, infer, role)


def binary(
    name: str, formula: Formula, allowed: tuple[str, ...] = NUMBERS, role: Role = Role.FLOAT
) -> Op:
    def infer(a: TensorType, b: TensorType) -> TensorType:
        return same_type(a, b, allowed=allowed)

    return elementwise(name, formula, infer, role)


def comparison(name: str, formula: Formula) -> Op:
    def infer(a: TensorType, b: TensorType) -> TensorType:
        return same_type(a, b, allowed=DTYPES).with_dtype("bool")

    return elementwise(name, formula, infer)


def _clip_type(x: TensorType, *, a_min: float = -math.inf, a_max: float = math.inf) -> TensorType:
    require(not (math.isnan(a_min) or math.isnan(a_max)), "a bound is NaN")
    return same_type(x, allowed=FLOATS)


def _leaky_relu_type(x: TensorType, *, alpha: float = 0.01) -> TensorType:
    return same_type(x, allowed=FLOATS)


def _gelu_type(x: TensorType, *, approximate: bool = False) -> TensorType:
    return same_type(x, allowed=FLOATS)


def _gelu(m: Any, x: Any, *, approximate: bool) -> Any:
    if approximate:
        return 0.5 * x * (1 + m.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    # 1 + erf would cancel for negative x. Beyond 12 the tail is nothing, even of infinity.
    distance = m.minimum(m.abs(x), 12)
    return m.maximum(x, 0) - distance * m.normal_tail(distance)


def _where_type(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    require_dtype(condition, "bool")
    return same_type(condition.with_dtype(a.dtype), a, b, allowed=DTYPES)


def _cast_type(x: TensorType, *, dtype: str) -> TensorType:
    return x.with_dtype(dtype)


def _saturate_type(x: TensorType, *, dtype: str) -> TensorType:
    require_dtype(x, *INTEGERS)
    require(dtype in INTEGERS, f"it gives an integer type, not {dtype}")
    return x.with_dtype(dtype)


_BITS = (*INTEGERS, "bool")

add = binary("add", lambda m, a, b: a + b, role=Role.SUM)
subtract = binary("subtract", lambda m, a, b: a - b, role=Role.SUM)
multiply = binary("multiply", lambda m, a, b: a * b, role=Role.PRODUCT)
divide = binary("divide", lambda m, a, b: m.divide(a, b))
power = binary("power", lambda m, a, b: m.power(a, b))
maximum = binary("maximum", lambda m, a, b: m.maximum(a, b))
minimum = binary("minimum", lambda m, a, b: m.minimum(a, b))
left_shift = binary("left_shift", lambda m, a, b: a << b, INTEGERS)
right_shift = binary("right_shift", lambda m, a, b: a >> b, INTEGERS)
bitwise_and = binary("bitwise_and", lambda m, a, b: a & b, _BITS)
bitwise_or = binary("bitwise_or", lambda m, a, b: a | b, _BITS)
bitwise_xor = binary("bitwise_xor", lambda m, a, b: a ^ b, _BITS)
bitwise_not = unary("bitwise_not", lambda m, x: ~x, _BITS, Role.FLOAT)

equal = comparison("equal", lambda m, a, b: m.equal(a, b))
less = comparison("less", lambda m, a, b: a < b)
less_equal = comparison("less_equal", lambda m, a, b: a <= b)
where = elementwise("where", lambda m, condition, a, b: m.where(condition, a, b), _where_type)

negative = unary("negative", lambda m, x: -x, NUMBERS)
absolute = unary("abs", lambda m, x: m.abs(x), NUMBERS)
sqrt = unary("sqrt", lambda m, x: m.sqrt(x))
exp = unary("exp", lambda m, x: m.exp(x))
log = unary("log", lambda m, x: m.log(x))
erf = unary("erf", lambda m, x: m.erf(x))
tanh = unary("tanh", lambda m, x: m.tanh(x))
sin = unary("sin", lambda m, x: m.sin(x))
cos = unary("cos", lambda m, x: m.cos(x))
floor = unary("floor", lambda m, x: m.floor(x), role=Role.FLOAT)
ceil = unary("ceil", lambda m, x: m.ceil(x), role=Role.FLOAT)
rint = unary("rint", lambda m, x: m.rint(x), role=Role.FLOAT)

relu = unary("nn.relu", lambda m, x: m.maximum(x, 0), NUMBERS, Role.CLAMP)
clip = elementwise(
    "clip",
    lambda m, x, *, a_min, a_max: m.minimum(m.maximum(x, a_min), a_max),
    _clip_type,
    Role.CLAMP,
)
leaky_relu = elementwise(
    "nn.leaky_relu",
    lambda m, x, *, alpha: m.where(x < 0, x * alpha, x),
    _leaky_relu_type,
    Role.POINTWISE,
)
sigmoid = unary("sigmoid", lambda m, x: m.sigmoid(x))
gelu = elementwise("nn.gelu", _gelu, _gelu_type, Role.POINTWISE)

cast = elementwise("cast", lambda m, x, *, dtype: m.cast(x, dtype), _cast_type)
saturate = elementwise("saturate", lambda m, x, *, dtype: m.saturate(x, dtype), _saturate_type)
