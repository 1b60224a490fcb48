"""The conversions, averages and tables of an integer module, as QDQ."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relayq.export.onnx import codes
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.reals import real_of, scale_of, scaled
from relayq.export.onnx.writer import Operand, Writer, emits, ints
from relayq.ir import Node
from relayq.ops import qnn
from relayq.passes.quantization.scales import QParams, Range


@emits(qnn.avg_pool, qnn.mean)
def average(w: Writer, node: Node) -> Tensor:
    x = real_of(w, node)
    return w.cast(w.op("Round", w.op("Div", x.tensor, np.float32(x.step))), "int32")


@emits(qnn.dequantize)
def dequantize(w: Writer, node: Node) -> Tensor:
    (x, scale), zero_point = node.inputs, node.attrs["zero_point"]
    if scale.is_const and scale.rank <= x.rank and node.shape == x.shape:
        step = scale.value
        return scaled(w, real_of(w, x, zero_point, scale_of(step)), step).tensor
    return w.op("Mul", scaled(w, real_of(w, x, zero_point), np.ones(())).tensor, scale)


def _rounded(w: Writer, x: Operand, scale: Operand, zero_point: Operand, bounds: Range) -> Tensor:
    """Codes as floats, for scales that QuantizeLinear cannot take."""
    steps = w.op("Add", w.op("Round", w.op("Div", x, scale)), zero_point)
    return w.op("Clip", steps, *np.array(bounds, np.float32))


def _static_qparams(node: Node) -> QParams | None:
    _, scale, zero_point = node.inputs
    if not all(x.is_const and x.rank == 0 for x in (scale, zero_point)):
        return None
    return QParams(float(scale.value), int(zero_point.value), node.attrs["bounds"], node.dtype)


@emits(qnn.quantize)
def quantize(w: Writer, node: Node) -> Tensor:
    x, scale, zero_point = node.inputs
    if qparams := _static_qparams(node):
        return codes.quantized(w, w.tensor(x), qparams, node.name)
    return w.cast(
        _rounded(w, x, scale, w.cast(zero_point, "float32"), node.attrs["bounds"]), node.dtype
    )


@emits(qnn.quantize_rows)
def quantize_rows(w: Writer, node: Node) -> Sequence[Tensor]:
    (x,), zero, share = node.inputs, np.float32(0), np.float32(1 / 255)
    low = w.op("Min", w.op("ReduceMin", x, ints(-1)), zero)
    high = w.op("Max", w.op("ReduceMax", x, ints(-1)), zero)
    extent = w.op("Sub", w.op("Mul", high, share), w.op("Mul", low, share))
    scale = w.op("Max", extent, np.finfo(np.float32).tiny)
    zero_point = w.op("Round", w.op("Div", w.op("Neg", low), scale))
    # OpenVINO's QuantizeLinear takes no vector of scales that is found at run time.
    steps = w.op("Add", w.op("Mul", x, w.op("Reciprocal", scale)), zero_point)
    rounded = w.op("QuantizeLinear", steps, np.float32(1), np.uint8(0))
    return rounded, scale, w.cast(zero_point, "uint8")


@emits(qnn.lookup)
def lookup(w: Writer, node: Node) -> Tensor:
    x, table = node.inputs
    indices, qparams = w.cast(x, "int32"), codes.qparams_of(w, node)
    if qparams is None or not table.is_const:
        return w.op("Gather", table, indices)
    values = (table.value.astype(np.float32) - qparams.zero_point) * np.float32(qparams.scale)
    return codes.quantized(w, w.op("Gather", values, indices), qparams, node.name)
