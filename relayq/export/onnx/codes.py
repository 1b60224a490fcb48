"""The two conversions that QDQ is made of."""

from __future__ import annotations

import numpy as np

from relayq.export.onnx.graph import Claim, Tensor
from relayq.export.onnx.writer import Writer
from relayq.ir import Array, Node
from relayq.ops.formats import PRECISIONS, code_range
from relayq.passes.quantization.scales import QParams


def qparams_of(w: Writer, node: Node) -> QParams | None:
    """What a tensor's codes mean, if they have one scale that is known in advance."""
    scale, zero_point = w.encodings.get(node, (None, None))
    if node.dtype not in PRECISIONS or scale is None or zero_point is None or scale.size != 1:
        return None
    return (
        whole_qparams(node, float(np.float32(scale.item())), zero_point)
        if scale.item() > 0
        else None
    )


def whole_qparams(codes: Node, scale: float, zero_point: int) -> QParams:
    return QParams(scale, zero_point, code_range(codes.dtype), codes.dtype)


def _parameters(w: Writer, qparams: QParams) -> tuple[Tensor, Tensor]:
    """Runtimes can tell that two conversions agree when they share their initializers."""
    scale, zero_point = np.float32(qparams.scale), qparams.zero_point
    result: tuple[Tensor, Tensor] = w.once(
        ("qparams", scale, zero_point, qparams.dtype),
        lambda: (
            w.constant(scale, hint="scale"),
            w.constant(zero_point, qparams.dtype, "zero_point"),
        ),
    )
    return result


def decode(w: Writer, codes: Tensor, qparams: QParams) -> Tensor:
    result: Tensor = w.once(
        ("decoded", codes, np.float32(qparams.scale), qparams.zero_point),
        lambda: w.op("DequantizeLinear", codes, *_parameters(w, qparams)),
    )
    return result


def dequantized(w: Writer, node: Node, qparams: QParams) -> Tensor:
    return decode(w, w.tensor(node), qparams)


def quantized(w: Writer, x: Tensor, qparams: QParams, name: str | None = None) -> Tensor:
    """The codes of `x`. `name` goes to the floats that they stand for.

    A clamp comes after a first rounding, because one before it would part a layer from its
    QuantizeLinear, and runtimes would then run that layer in float. They do so anyway for int16.
    """
    if qparams.dtype == "int16":
        x = w.op("Clip", x, *map(np.float32, qparams.range))
    codes = w.op("QuantizeLinear", x, *_parameters(w, qparams))
    if qparams.dtype == "uint8" and qparams.bounds != (0, 255):
        x, (low, high) = decode(w, codes, qparams), qparams.range
        is_relu = qparams.bounds == (qparams.zero_point, 255)
        x = w.op("Relu", x) if is_relu else w.op("Clip", x, np.float32(low), np.float32(high))
        codes = w.op("QuantizeLinear", x, *_parameters(w, qparams))
    w.claim(Claim.ROUNDED, decode(w, codes, qparams), name)
    w.claim(Claim.ROUNDED, codes, name and f"{name}_quantized")
    return codes


def stored(w: Writer, codes: Tensor, zero_point: np.integer, scale: Array, axis: int) -> Tensor:
    """Weights or a bias, with one scale or with one for each index of `axis`."""
    scale, dtype = np.asarray(scale, np.float32), zero_point.dtype.name
    parameters = (
        w.constant(scale, hint=f"{dtype}_scale"),
        w.constant(np.full(scale.shape, zero_point), dtype, f"{dtype}_zero_point"),
    )
    return w.op("DequantizeLinear", codes, *parameters, axis=axis if scale.ndim else None)
