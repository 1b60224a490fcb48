"""Integer operators. Every back end gives exactly the bytes that these definitions give.

A code `q` stands for `(q - zero_point) * scale`. Weights are int8, and have no zero point; nor have
int16 codes.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relayq.ir import Array, Fusion, Op, TensorType
from relayq.ir.types import broadcast_shapes, require, require_dtype
from relayq.ops import convolution, linear, pooling, reductions, windows
from relayq.ops.elementwise import ArrayMath, elementwise
from relayq.ops.formats import PRECISIONS, code_range
from relayq.ops.movement import keeps_other_axes

Bounds = tuple[int, int]
ROUNDINGS = ("UPWARD", "TONEAREST")
# An integer average keeps this many bits below its input's step, so that it loses nothing.
AVERAGE_BITS = 8


def _require_bounds(bounds: Bounds, *zero_points: int, dtype: str = "uint8") -> None:
    low, high = code_range(dtype)
    require(
        low <= bounds[0] <= bounds[1] <= high, f"the bounds {list(bounds)} are not within {dtype}"
    )
    require(all(low <= z <= high for z in zero_points), f"a zero point is not within {dtype}")


def _broadcast_type(dtype: str, *operands: TensorType) -> TensorType:
    return TensorType(broadcast_shapes(*(t.shape for t in operands)), dtype)


def _quantize_type(
    x: TensorType, scale: TensorType, zero_point: TensorType, *, bounds: Bounds = (0, 255)
) -> TensorType:
    require_dtype(x, "float32")
    require_dtype(scale, "float32")
    require_dtype(zero_point, *PRECISIONS)
    _require_bounds(bounds, dtype=zero_point.dtype)
    return _broadcast_type(zero_point.dtype, x, scale, zero_point)


def _quantize(m: Any, x: Any, scale: Any, zero_point: Any, *, bounds: Bounds) -> Any:
    """Multiply by the reciprocal and round, ties to even. NaN counts as 0."""
    if zero_point.dtype == "int16":
        return m.round_to_int16(x * (1 / scale), zero_point, bounds)
    code = m.round_to_bytes(x * (1 / scale), zero_point)
    return m.minimum(m.maximum(code, bounds[0]), bounds[1])


def _dequantize_type(code: TensorType, scale: TensorType, *, zero_point: int = 0) -> TensorType:
    require_dtype(code, *PRECISIONS, "int8", "int32")
    require_dtype(scale, "float32")
    return _broadcast_type("float32", code, scale)


def _dequantize(m: Any, code: Any, scale: Any, *, zero_point: int) -> Any:
    return m.cast(m.cast(code, "int32") - zero_point, "float32") * scale


def _requantize_type(
    *operands: TensorType,
    zero_points: tuple[int, ...],
    out_zero_point: int,
    out_scale: float,
    bounds: Bounds = (0, 255),
    method: str = "multiply",
    rounding: str | None = "UPWARD",
) -> TensorType:
    """Rescale a sum of integer tensors to uint8, and round once.

    The operands are `x0, factor0, x1, factor1, ..., shift`, and they broadcast. The result is
    `clip(round(sum((x - zero_point) * factor) / 2**shift) + out_zero_point, *bounds)`. With the
    method "shift", a factor counts the bits of a left shift. Ties go up ("UPWARD") or away from
    zero ("TONEAREST"); None rounds everything down. `out_scale` only says what the codes mean.
    """
    require(len(operands) == 2 * len(zero_points) + 1 > 1, "it takes x, factor, ..., shift")
    for value in operands[:-1:2]:
        require_dtype(value, "uint8", "int8", "int32")
    for constant in (*operands[1::2], operands[-1]):
        require_dtype(constant, "int32")
    require(method in ("multiply", "shift"), f"the method {method!r} is unknown")
    require(rounding in (*ROUNDINGS, None), f"the rounding {rounding!r} is unknown")
    _require_bounds(bounds, out_zero_point)
    return _broadcast_type("uint8", *operands)


def _requantize(
    *operands: Array,
    zero_points: tuple[int, ...],
    out_zero_point: int,
    out_scale: float,
    bounds: Bounds,
    method: str,
    rounding: str | None,
) -> Any:
    *terms, shift = (operand.astype(np.int64) for operand in operands)
    scale_up = np.left_shift if method == "shift" else np.multiply
    triples = zip(terms[::2], zero_points, terms[1::2], strict=True)
    total = sum(scale_up(x - zero_point, factor) for x, zero_point, factor in triples)
    if rounding is not None:
        half = (1 << shift) >> 1
        total = total + half - (rounding == "TONEAREST") * ((total < 0) & (shift > 0))
    return np.clip((total >> shift) + out_zero_point, *bounds)


def _lookup_type(code: TensorType, table: TensorType) -> TensorType:
    require_dtype(code, "uint8")
    require(table == TensorType((256,), "uint8"), "the table must be uint8[256]")
    return code


def _quantize_rows_type(x: TensorType) -> tuple[TensorType, ...]:
    """Codes, with a scale and a zero point for each row along the last axis, found from it."""
    require_dtype(x, "float32")
    require(x.rank >= 1, "it needs an axis")
    row = (*x.shape[:-1], 1)
    return x.with_dtype("uint8"), TensorType(row, "float32"), TensorType(row, "uint8")


def row_parameters(m: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """The scale and zero point of a range that holds 0. NaN or infinity spreads to the scale."""
    scale = m.maximum(high * (1 / 255) - low * (1 / 255), float(np.finfo(np.float32).tiny))
    return scale, _quantize(m, -low, scale, m.zeros_like(low), bounds=(0, 255))


def _quantize_rows(x: Array) -> tuple[Array, ...]:
    m = ArrayMath()
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    scale, zero_point = row_parameters(m, low, high)
    return _quantize(m, x, scale, zero_point, bounds=(0, 255)), scale, zero_point


def _integer_layer(name: str, layer: Op) -> Op:
    """Codes times int8 weights, in int32. The scales only say what the operands mean."""

    def infer(
        x: TensorType,
        weight: TensorType,
        *,
        zero_point: int,
        input_scale: float | None = None,
        weight_scale: Array | None = None,
        **attrs: Any,
    ) -> TensorType:
        require_dtype(x, *PRECISIONS)
        require_dtype(weight, "int8")
        require(x.dtype == "uint8" or zero_point == 0, f"{x.dtype} codes have no zero point")
        _require_bounds((0, 255), zero_point)
        result = layer.infer(x.with_dtype("float32"), weight.with_dtype("float32"), **attrs)
        assert isinstance(result, TensorType)
        return result.with_dtype("int32")

    def evaluate(
        x: Array, weight: Array, *, zero_point: int, input_scale: Any, weight_scale: Any, **at: Any
    ) -> Any:
        # float64 is exact for these sums, and far faster than NumPy's integer products.
        centred = x.astype(np.float64) - zero_point
        return layer.evaluate(centred, weight.astype(np.float64), **at).astype(np.int64)

    return _integer_form(name, layer, infer, evaluate)


def _integer_average(name: str, average: Op, evaluate: Callable[..., Any]) -> Op:
    """uint8 codes to int32 in steps of `2**-AVERAGE_BITS` of theirs, with ties going up."""

    def infer(x: TensorType, *, zero_point: int, **attrs: Any) -> TensorType:
        require_dtype(x, "uint8")
        _require_bounds((0, 255), zero_point)
        result = average.infer(x.with_dtype("float32"), **attrs)
        assert isinstance(result, TensorType)
        return result.with_dtype("int32")

    return _integer_form(name, average, infer, evaluate)


def _integer_form(name: str, op: Op, infer: Callable[..., Any], evaluate: Callable[..., Any]) -> Op:
    return dataclasses.replace(op, name=name, infer=infer, evaluate=evaluate, extends=op)


def _divide_rounding(sums: Array, counts: Any) -> Any:
    return ((sums << (AVERAGE_BITS + 1)) + counts) // (2 * counts)


def _avg_pool(x: Array, *, zero_point: int, **pool: Any) -> Any:
    sums = pooling.window_sums(x.astype(np.int64) - zero_point, **pool)
    return _divide_rounding(sums, pooling.window_counts(x.shape[1:-1], **pool))


def _mean(x: Array, *, zero_point: int, axes: tuple[int, ...]) -> Any:
    sums = (x.astype(np.int64) - zero_point).sum(axes, keepdims=True)
    return _divide_rounding(sums, max(math.prod(x.shape[axis] for axis in axes), 1))


quantize = elementwise("qnn.quantize", _quantize, _quantize_type)
dequantize = elementwise("qnn.dequantize", _dequantize, _dequantize_type)
requantize = Op(
    "qnn.requantize", _requantize_type, _requantize, Fusion.ELEMENTWISE, permute=lambda n, axes: {}
)
lookup = Op(
    "qnn.lookup",
    _lookup_type,
    lambda code, table: table[code],
    Fusion.ELEMENTWISE,
    formula=lambda m, code, table: m.take(table, code),
    permute=lambda node, axes: {},
    data_inputs=1,
)
quantize_rows = Op(
    "qnn.quantize_rows", _quantize_rows_type, _quantize_rows, keeps_apart=keeps_other_axes
)

conv = _integer_layer("qnn.conv", convolution.conv)
conv_transpose = _integer_layer("qnn.conv_transpose", convolution.conv_transpose)
dense = _integer_layer("qnn.dense", linear.dense)
avg_pool = _integer_average("qnn.avg_pool", pooling.avg_pool, windows.in_either_layout(_avg_pool))
mean = _integer_average("qnn.mean", reductions.mean, _mean)

# The integer form of each float operator that has one.
FORMS: dict[Op, Op] = {
    form.extends: form for form in (conv, conv_transpose, dense, avg_pool, mean) if form.extends
}
