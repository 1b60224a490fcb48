"""The floats that an integer tensor stands for."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.export.onnx import codes, layers, pools
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Writer, ints
from relayq.ir import Array, Node
from relayq.ops import qnn
from relayq.ops.bounds import accumulator_bounds
from relayq.ops.formats import PRECISIONS, code_range
from relayq.passes.quantization.layers import channel_shape
from relayq.passes.quantization.scales import QParams

# What float32 may lose of a scale on its way into a multiplier.
_SCALE_ERROR = 2.0**-18


class Real(NamedTuple):
    """A float tensor that is an integer one times `step`. The integers lie within the bounds."""

    tensor: Tensor
    step: Array
    low: Array
    high: Array
    is_layer: bool = False


class Sums(NamedTuple):
    """A layer with static scales, and the bounds of each channel of its result."""

    layer: Node
    bias: Array | None
    low: Array
    high: Array


def real_of(w: Writer, node: Node, zero_point: int = 0, step: float = 1.0) -> Real:
    """`node - zero_point` in float. `step` serves for codes whose own scale is not known."""
    if node.dtype in PRECISIONS:
        qparams = codes.whole_qparams(
            node, (codes.qparams_of(w, node) or QParams(step, 0)).scale, zero_point
        )
        bounds = np.array(qparams.bounds) - zero_point
        return Real(
            codes.dequantized(w, node, qparams), np.array(qparams.scale, np.float32), *bounds
        )
    if zero_point == 0 and (found := real_layer(w, node) or _average(w, node) or _product(w, node)):
        return found
    floats = w.cast(node, "float32")
    floats = w.op("Sub", floats, np.float32(zero_point)) if zero_point else floats
    return Real(floats, np.ones(()), np.array(-np.inf), np.array(np.inf))


def sums_of(node: Node) -> Sums | None:
    bias = layers.channel_bias(node, layers.INTEGER_LAYERS)
    layer = node if bias is None else node.inputs[0]
    if layer.op not in layers.INTEGER_LAYERS or not layers.has_static_scales(layer):
        return None
    if not layer.inputs[1].is_const:
        return None
    data, weights = layer.inputs
    bounds = accumulator_bounds(weights.value, layer.attrs["zero_point"], code_range(data.dtype))
    shape, offset = channel_shape(layer), 0 if bias is None else bias
    return Sums(layer, bias, *((bound + offset).reshape(shape) for bound in bounds))


def real_layer(w: Writer, node: Node, wanted: Array | None = None, slack: Any = 0) -> Real | None:
    """A `wanted` step that is not the layer's own, as after equalization, goes into its weights."""
    if (sums := sums_of(node)) is None:
        return None
    layer, bias, low, high = sums
    if wanted is not None and w.uses[node] == 1 and wanted.size == len(low) and (wanted > 0).all():
        scale = np.float32(wanted.ravel() / layer.attrs["input_scale"])
        own = np.broadcast_to(layer.attrs["weight_scale"], scale.shape).reshape(low.shape)
        if not _is_near(own * layer.attrs["input_scale"], wanted, slack):
            layer = layer.with_attrs(weight_scale=scale)
    tensor, step = w.once(("layer", node), lambda: layers.dequantized_layer(w, layer, bias))
    return Real(tensor, step, low, high, is_layer=True)


def _average(w: Writer, node: Node) -> Real | None:
    if node.op not in (qnn.avg_pool, qnn.mean):
        return None
    x, finer = real_of(w, node.inputs[0], node.attrs["zero_point"]), 2**qnn.AVERAGE_BITS
    if node.op is qnn.avg_pool:
        tensor = pools.pool(w, node, x.tensor)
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
            factors.append(real_of(w, wide.inputs[0], zero_point))
    if len(factors) != 2:
        return None
    (a, b), reach = factors, np.array(255**2)
    return Real(w.op("Mul", a.tensor, b.tensor), a.step * b.step, -reach, reach)


def scaled(w: Writer, x: Real, step: Array, slack: Array | float = 0) -> Real:
    """The same integers at another step. One that is within `slack` of theirs needs no product."""
    if _is_near(x.step, step, slack):
        return x
    ratio = np.asarray(step / x.step, np.float32)
    return Real(w.op("Mul", x.tensor, ratio), step, x.low, x.high)


def _is_near(step: Array, wanted: Array, slack: Array | float) -> bool:
    return bool((np.abs(wanted - step) <= slack + _SCALE_ERROR * np.abs(wanted)).all())


def scale_of(step: Array) -> float:
    return float(step.item()) if step.size == 1 and step.item() > 0 else 1.0
