"""Integer operators as QDQ: each int32 tensor becomes the floats that it stands for."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.export.onnx import codes, layers, windows
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Operand, Writer, emits, ints
from relayq.ir import Array, Node
from relayq.ir.types import require
from relayq.ops import qnn
from relayq.ops.bounds import accumulator_bounds
from relayq.passes.quantization.layers import channel_shape
from relayq.passes.quantization.scales import Grid, Range

# What float32 may lose of a scale on its way into a multiplier.
_SCALE_ERROR = 2.0**-18


class Real(NamedTuple):
    """A float tensor that is an integer one times `step`. The integers lie within the bounds."""

    tensor: Tensor
    step: Array
    low: Array
    high: Array
    is_layer: bool = False


def _real(w: Writer, node: Node, zero_point: int = 0, step: float = 1.0) -> Real:
    """`node - zero_point` in float. `step` serves for codes whose own scale is not known."""
    if node.dtype == "uint8":
        grid = Grid((codes.grid_of(w, node) or Grid(step, 0)).scale, zero_point)
        bounds = np.array([0, 255]) - zero_point
        return Real(codes.dequantized(w, node, grid), np.array(grid.scale, np.float32), *bounds)
    if zero_point == 0 and (found := _layer(w, node) or _average(w, node) or _product(w, node)):
        return found
    floats = w.cast(node, "float32")
    floats = w.op("Sub", floats, np.float32(zero_point)) if zero_point else floats
    return Real(floats, np.ones(()), np.array(-np.inf), np.array(np.inf))


def _layer(w: Writer, node: Node, wanted: Array | None = None, slack: Any = 0) -> Real | None:
    """A `wanted` step that is not the layer's own, as after equalization, goes into its weights."""
    bias = layers.channel_bias(node, layers.INTEGER_LAYERS)
    layer = node if bias is None else node.inputs[0]
    if layer.op not in layers.INTEGER_LAYERS or not layers.has_static_scales(layer):
        return None
    if not layer.inputs[1].is_const:
        return None
    bounds = accumulator_bounds(layer.inputs[1].value, layer.attrs["zero_point"])
    shape, offset = channel_shape(layer), 0 if bias is None else bias
    low, high = ((bound + offset).reshape(shape) for bound in bounds)
    if wanted is not None and w.uses[node] == 1 and wanted.size == len(low) and (wanted > 0).all():
        scale = np.float32(wanted.ravel() / layer.attrs["input_scale"])
        own = np.broadcast_to(layer.attrs["weight_scale"], scale.shape).reshape(shape)
        if not _is_near(own * layer.attrs["input_scale"], wanted, slack):
            layer = layer.with_attrs(weight_scale=scale)
    tensor, step = w.once(("layer", node), lambda: layers.dequantized_layer(w, layer, bias))
    return Real(tensor, step, low, high, is_layer=True)


def _average(w: Writer, node: Node) -> Real | None:
    if node.op not in (qnn.avg_pool, qnn.mean):
        return None
    x, finer = _real(w, node.inputs[0], node.attrs["zero_point"]), 2**qnn.AVERAGE_BITS
    if node.op is qnn.avg_pool:
        tensor = windows.pool(w, node, x.tensor)
    elif node.rank > 2 and node.attrs["axes"] == tuple(range(2, node.rank)):
        tensor = w.op("GlobalAveragePool", x.tensor)
    else:
        tensor = w.op("ReduceMean", x.tensor, ints(*node.attrs["axes"]), noop_with_empty_axes=1)
    return Real(tensor, x.step / finer, x.low * finer, x.high * finer)


def _product(w: Writer, node: Node) -> Real | None:
    """Of two tensors of codes, each widened and with its zero point taken off."""
    factors = []
    for x in node.inputs if node.op is ops.multiply else ():
        offset = x.op is ops.subtract and x.inputs[1].is_const and x.inputs[1].rank == 0
        wide, zero_point = (x.inputs[0], int(x.inputs[1].value)) if offset else (x, 0)
        if wide.op is ops.cast and wide.inputs[0].dtype == "uint8" and 0 <= zero_point <= 255:
            factors.append(_real(w, wide.inputs[0], zero_point))
    if len(factors) != 2:
        return None
    (a, b), reach = factors, np.array(255**2)
    return Real(w.op("Mul", a.tensor, b.tensor), a.step * b.step, -reach, reach)


def _scaled(w: Writer, x: Real, step: Array, slack: Array | float = 0) -> Real:
    """The same integers at another step. One that is within `slack` of theirs needs no product."""
    if _is_near(x.step, step, slack):
        return x
    ratio = np.asarray(step / x.step, np.float32)
    return Real(w.op("Mul", x.tensor, ratio), step, x.low, x.high)


def _is_near(step: Array, wanted: Array, slack: Array | float) -> bool:
    return bool((np.abs(wanted - step) <= slack + _SCALE_ERROR * np.abs(wanted)).all())


def _scale_of(step: Array) -> float:
    return float(step.item()) if step.size == 1 and step.item() > 0 else 1.0


@emits(qnn.avg_pool, qnn.mean)
def average(w: Writer, node: Node) -> Tensor:
    x = _real(w, node)
    return w.cast(w.op("Round", w.op("Div", x.tensor, np.float32(x.step))), "int32")


@emits(qnn.dequantize)
def dequantize(w: Writer, node: Node) -> Tensor:
    (x, scale), zero_point = node.inputs, node.attrs["zero_point"]
    if scale.is_const and scale.rank <= x.rank and node.shape == x.shape:
        step = scale.value
        return _scaled(w, _real(w, x, zero_point, _scale_of(step)), step).tensor
    return w.op("Mul", _scaled(w, _real(w, x, zero_point), np.ones(())).tensor, scale)


@emits(qnn.requantize)
def requantize(w: Writer, node: Node) -> Tensor:
    (*operands, shift), attrs = node.inputs, node.attrs
    require(all(x.is_const for x in (*operands[1::2], shift)), "its factors are not constants")
    grid = Grid(attrs["out_scale"], attrs["out_zero_point"], attrs["bounds"])
    unit = grid.scale * np.exp2(-shift.value.astype(np.float64))
    # Rounding down is rounding to nearest, of a value that is almost half a step lower.
    offset = np.asarray(0.0 if attrs["rounding"] else (unit - grid.scale) / 2)
    terms = []
    for x, factor, zero_point in zip(
        operands[::2], operands[1::2], attrs["zero_points"], strict=True
    ):
        shifts = attrs["method"] == "shift"
        step = unit * (np.exp2(factor.value.astype(np.float64)) if shifts else factor.value)
        if x.is_const:
            offset = offset + (x.value.astype(np.float64) - zero_point) * step
        else:  # the factor was rounded to a whole number
            slack = 0 if shifts else unit / 2
            layer = None if zero_point else _layer(w, x, step, slack)
            terms.append(_scaled(w, layer or _real(w, x, zero_point, _scale_of(step)), step, slack))
    parts: list[Operand] = [_rounded_apart(w, term, terms, offset, grid) for term in terms]
    parts += [offset.astype(np.float32)] if offset.any() or not terms else []
    total = functools.reduce(functools.partial(w.op, "Add"), parts)
    return codes.quantized(w, w.tensor(total), grid, node.name)


def _rounded_apart(
    w: Writer, term: Real, terms: Sequence[Real], offset: Array, grid: Grid
) -> Tensor:
    """A term of a sum, with a grid of its own if it is a layer: runtimes fuse no other pattern.

    The grid spans the values that the layer can reach and that can leave the sum unsaturated, so
    it clips nothing that matters, whatever the data.
    """
    if not term.is_layer or (len(terms) == 1 and not offset.any()):
        return term.tensor
    others = [_range(other) for other in terms if other is not term]
    (low, high), (least, most) = _range(term), grid.range
    low = min(max(low, least - sum(other[1] for other in others) - float(offset.max())), 0)
    high = max(min(high, most - sum(other[0] for other in others) - float(offset.min())), 0)
    if low == high:
        return term.tensor
    # One step is spare, because the zero point must be whole.
    scale = (high - low) / 254
    own = Grid(scale, int(np.ceil(-low / scale)))
    return codes.decode(w, codes.quantized(w, term.tensor, own), own)


def _range(x: Real) -> Range:
    with np.errstate(invalid="ignore"):
        ends = np.nan_to_num([x.low * x.step, x.high * x.step], posinf=np.inf, neginf=-np.inf)
    return float(ends.min()), float(ends.max())


def _rounded(w: Writer, x: Operand, scale: Operand, zero_point: Operand, bounds: Range) -> Tensor:
    """Codes as floats, for scales that QuantizeLinear cannot take."""
    steps = w.op("Add", w.op("Round", w.op("Div", x, scale)), zero_point)
    return w.op("Clip", steps, *np.array(bounds, np.float32))


def _static_grid(node: Node) -> Grid | None:
    _, scale, zero_point = node.inputs
    if not all(x.is_const and x.rank == 0 for x in (scale, zero_point)):
        return None
    return Grid(float(scale.value), int(zero_point.value), node.attrs["bounds"])


@emits(qnn.quantize)
def quantize(w: Writer, node: Node) -> Tensor:
    x, scale, zero_point = node.inputs
    if grid := _static_grid(node):
        return codes.quantized(w, w.tensor(x), grid, node.name)
    return w.cast(
        _rounded(w, x, scale, w.cast(zero_point, "float32"), node.attrs["bounds"]), "uint8"
    )


@emits(qnn.quantize_rows)
def quantize_rows(w: Writer, node: Node) -> Sequence[Tensor]:
    (x,), zero, share = node.inputs, np.float32(0), np.float32(1 / 255)
    low = w.op("Min", w.op("ReduceMin", x, ints(-1)), zero)
    high = w.op("Max", w.op("ReduceMax", x, ints(-1)), zero)
    extent = w.op("Sub", w.op("Mul", high, share), w.op("Mul", low, share))
    scale = w.op("Max", extent, np.finfo(np.float32).tiny)
    zero_point = w.op("Round", w.op("Div", w.op("Neg", low), scale))
    rounded = _rounded(w, x, scale, zero_point, (0, 255))
    return w.cast(rounded, "uint8"), scale, w.cast(zero_point, "uint8")


@emits(qnn.lookup)
def lookup(w: Writer, node: Node) -> Tensor:
    x, table = node.inputs
    indices, grid = w.cast(x, "int32"), codes.grid_of(w, node)
    if grid is None or not table.is_const:
        return w.op("Gather", table, indices)
    values = (table.value.astype(np.float32) - grid.zero_point) * np.float32(grid.scale)
    return codes.quantized(w, w.op("Gather", values, indices), grid, node.name)
