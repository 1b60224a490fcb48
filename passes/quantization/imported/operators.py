"""ONNX's conversions between floats and codes. They last only until the import is finished.

Each takes data, a scale and a zero point, which broadcast. The zero point has the codes' type.
"""

from __future__ import annotations

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, Op, TensorType, const
from relayq.ir.types import FLOATS, INTEGERS, broadcast_shapes, require_dtype
from relayq.ops import qnn
from relayq.ops.formats import code_range
from relayq.passes.quantization.scales import QParams

# Kernels take uint8. An int8 code is the same number as the uint8 one that is this much larger.
SIGNED_OFFSET = 128
# Within these, a scale's reciprocal and the product of two scales are normal float32 numbers.
_SCALES = (2.0**-60, 2.0**60)


def _quantize_type(x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
    require_dtype(zero_point, *INTEGERS)
    require_dtype(scale, *FLOATS)
    return TensorType(broadcast_shapes(x.shape, scale.shape, zero_point.shape), zero_point.dtype)


def _quantize(x: Array, scale: Array, zero_point: Array) -> Array:
    limits = np.iinfo(zero_point.dtype)
    codes = np.rint(x / scale) + zero_point.astype(scale.dtype)
    return np.asarray(np.clip(codes, limits.min, limits.max), zero_point.dtype)


def _dequantize_type(codes: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
    require_dtype(codes, *INTEGERS)
    return _quantize_type(codes, scale, zero_point).with_dtype(scale.dtype)


def _dequantize(codes: Array, scale: Array, zero_point: Array) -> Array:
    return np.asarray(np.subtract(codes, zero_point, dtype=np.int32).astype(scale.dtype) * scale)


quantize_linear = Op("onnx.quantize_linear", _quantize_type, _quantize)
dequantize_linear = Op("onnx.dequantize_linear", _dequantize_type, _dequantize)


def as_arithmetic(node: Node) -> Node:
    """Either conversion in ordinary operators, which is right for any operands."""
    x, scale, zero_point = node.inputs
    if node.op is dequantize_linear:
        steps = ops.cast(x, dtype="int32") - ops.cast(zero_point, dtype="int32")
        return ops.cast(steps, dtype=scale.dtype) * scale
    if (x.dtype, node.dtype) == ("float32", "uint8"):
        return qnn.quantize(x / scale, const(1.0), zero_point)
    limits = np.iinfo(node.dtype)
    codes = ops.rint(x / scale) + ops.cast(zero_point, dtype=scale.dtype)
    codes = ops.clip(codes, a_min=float(limits.min), a_max=float(limits.max))
    return ops.cast(codes, dtype=node.dtype)


def qparams_of(node: Node) -> QParams | None:
    """As uint8, those of a conversion that has 8 bits and one ordinary scale, known in advance."""
    qparams = _fixed_qparams(node)
    if qparams is None or qparams.dtype not in ("int8", "uint8"):
        return None
    return QParams(qparams.scale, qparams.zero_point + SIGNED_OFFSET * (qparams.dtype == "int8"))


def wide_qparams_of(node: Node) -> QParams | None:
    """The same for int16, which layers take only with a zero point of 0."""
    qparams = _fixed_qparams(node)
    return qparams if qparams and (qparams.dtype, qparams.zero_point) == ("int16", 0) else None


def _fixed_qparams(node: Node) -> QParams | None:
    if node.op not in (quantize_linear, dequantize_linear):
        return None
    _, scale, zero_point = node.inputs
    if not all(operand.is_const and operand.rank == 0 for operand in (scale, zero_point)):
        return None
    if scale.dtype != "float32" or not _SCALES[0] <= scale.value <= _SCALES[1]:
        return None
    dtype = zero_point.dtype
    return QParams(float(scale.value), int(zero_point.value), code_range(dtype), dtype)


def unsigned(codes: Node) -> Node:
    """The uint8 codes for 8-bit ones."""
    if codes.dtype == "uint8":
        return codes
    return ops.cast(ops.cast(codes, dtype="int32") + SIGNED_OFFSET, dtype="uint8")


def signed(codes: Node) -> Node:
    return ops.cast(ops.cast(codes, dtype="int32") - SIGNED_OFFSET, dtype="int8")
