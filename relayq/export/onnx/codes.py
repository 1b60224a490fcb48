"""The two conversions that QDQ is made of."""

from __future__ import annotations

import numpy as np

from relayq.export.onnx.graph import Claim, Tensor
from relayq.export.onnx.writer import Writer
from relayq.ir import Array, Node
from relayq.ops.formats import PRECISIONS, code_range
from relayq.passes.quantization.scales import Grid


def grid_of(w: Writer, node: Node) -> Grid | None:
    """What a tensor's codes mean, if they have one scale that is known in advance."""
    scale, zero_point = w.meanings.get(node, (None, None))
    if node.dtype not in PRECISIONS or scale is None or zero_point is None or scale.size != 1:
        return None
    return (
        whole_grid(node, float(np.float32(scale.item())), zero_point) if scale.item() > 0 else None
    )


def whole_grid(codes: Node, scale: float, zero_point: int) -> Grid:
    return Grid(scale, zero_point, code_range(codes.dtype), codes.dtype)


def _parameters(w: Writer, grid: Grid) -> tuple[Tensor, Tensor]:
    """Runtimes can tell that two conversions agree when they share their initializers."""
    scale, zero_point = np.float32(grid.scale), grid.zero_point
    result: tuple[Tensor, Tensor] = w.once(
        ("grid", scale, zero_point, grid.dtype),
        lambda: (w.constant(scale, hint="scale"), w.constant(zero_point, grid.dtype, "zero_point")),
    )
    return result


def decode(w: Writer, codes: Tensor, grid: Grid) -> Tensor:
    result: Tensor = w.once(
        ("decoded", codes, np.float32(grid.scale), grid.zero_point),
        lambda: w.op("DequantizeLinear", codes, *_parameters(w, grid)),
    )
    return result


def dequantized(w: Writer, node: Node, grid: Grid) -> Tensor:
    return decode(w, w.tensor(node), grid)


def quantized(w: Writer, x: Tensor, grid: Grid, name: str | None = None) -> Tensor:
    """The codes of `x`. `name` goes to the floats that they stand for.

    A clamp comes after a first rounding, because one before it would part a layer from its
    QuantizeLinear, and runtimes would then run that layer in float. They do so anyway for int16.
    """
    if grid.dtype == "int16":
        x = w.op("Clip", x, *map(np.float32, grid.range))
    codes = w.op("QuantizeLinear", x, *_parameters(w, grid))
    if grid.dtype == "uint8" and grid.bounds != (0, 255):
        x, (low, high) = decode(w, codes, grid), grid.range
        is_relu = grid.bounds == (grid.zero_point, 255)
        x = w.op("Relu", x) if is_relu else w.op("Clip", x, np.float32(low), np.float32(high))
        codes = w.op("QuantizeLinear", x, *_parameters(w, grid))
    w.claim(Claim.ROUNDED, decode(w, codes, grid), name)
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
