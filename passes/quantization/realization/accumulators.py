"""Rounding a layer's weights so that its sums are proved to fit int32."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, const
from relayq.ir.node import freeze
from relayq.ops import qnn
from relayq.ops.bounds import INT32_MAX, accumulator_bounds
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_shape
from relayq.passes.quantization.realization.values import Accumulator, Codes, Rows, Wide
from relayq.passes.quantization.scales import power2_above


class Rounded(NamedTuple):
    """int8 weights. The other arrays have one entry for each output channel."""

    codes: Array
    scale: Array  # float32 numbers, held as float64
    low: Array  # the bounds of the sums
    high: Array


def by_channel(accumulator: Accumulator, values: Any) -> Array:
    return np.broadcast_to(np.ravel(values), len(accumulator.weights.stored)).astype(np.float64)


def for_all_channels(accumulator: Accumulator, values: Array, combine: Any) -> Array:
    """The values, made equal where the layer has one weight scale."""
    shared = accumulator.weights.scale.ndim == 0
    return np.full_like(values, combine(values)) if shared else values


def channel_constant(accumulator: Accumulator, values: Array, dtype: str) -> Node:
    return const(np.reshape(values, channel_shape(accumulator.layer)), dtype)


def round_to_fit(accumulator: Accumulator, scale: Any, config: QConfig) -> Rounded:
    """Round at `scale`, or at a wider one in channels whose sums could overflow."""
    weights, data = accumulator.weights, accumulator.data
    scale = by_channel(accumulator, scale)
    while True:
        scale = power2_above(scale) if config.power2_weights else scale
        scale = scale.astype(np.float32).astype(np.float64)
        codes = weights.codes(scale)
        if isinstance(data, Codes):
            low, high = accumulator_bounds(codes, data.qparams.zero_point)
        elif isinstance(data, Wide):
            low, high = accumulator_bounds(codes, 0, data.qparams.bounds)
        else:  # any zero point may come
            low, high = accumulator_bounds(codes, 0)
            low, high = low - high, high - low
        excess = for_all_channels(accumulator, np.maximum(-low, high) / INT32_MAX, np.max)
        if (excess <= 1).all():
            return Rounded(codes, scale, low, high)
        scale = scale * np.where(excess > 1, excess * 1.05, 1)


def integer_layer(accumulator: Accumulator, rounded: Rounded, bias: Array | None = None) -> Node:
    """The int32 result of the layer, with its zero points taken out and `bias` added."""
    layer, data, weights = accumulator
    scale = np.asarray(rounded.scale if weights.scale.ndim else rounded.scale[0], np.float32)
    attrs = {**layer.attrs, "weight_scale": freeze(scale), "zero_point": 0}
    if not isinstance(data, Rows):
        attrs.update(zero_point=data.qparams.zero_point, input_scale=data.qparams.scale)
        codes = data.node
    elif layer.op is ops.conv_transpose:  # its results meet different weights, so none share a sum
        codes = ops.cast(data.codes, dtype="int16") - ops.cast(data.zero_point, dtype="int16")
    else:
        codes = data.codes
    operands = (codes, weights.node(rounded.codes))
    total = Node(qnn.FORMS[layer.op], operands, attrs, origin=layer.origin)
    if isinstance(data, Rows) and codes is data.codes:
        column_sums = channel_constant(
            accumulator, rounded.codes.reshape(len(rounded.codes), -1).sum(1), "int32"
        )
        total = total - ops.cast(data.zero_point, dtype="int32") * column_sums
    if bias is not None and bias.any():
        total = total + channel_constant(accumulator, bias, "int32")
    return total


def float_layer(accumulator: Accumulator, rounded: Rounded, offset: Array) -> Node:
    """The layer plus `offset`, dequantized straight from the accumulator."""
    data, offset = accumulator.data, by_channel(accumulator, offset)
    if isinstance(data, Rows):
        scale = channel_constant(accumulator, rounded.scale, "float32")
        result = qnn.dequantize(integer_layer(accumulator, rounded), scale) * data.scale
    else:
        step = rounded.scale * data.qparams.scale
        bias = np.rint(offset / step)
        fits = (np.maximum(-(rounded.low + bias), rounded.high + bias) <= INT32_MAX).all()
        total = integer_layer(accumulator, rounded, bias if fits else None)
        result = qnn.dequantize(total, channel_constant(accumulator, step, "float32"))
        offset = np.zeros(()) if fits else offset
    return result + channel_constant(accumulator, offset, "float32") if offset.any() else result
