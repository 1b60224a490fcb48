"""Convolutions, products, pools and the LSTM. Images are channels-last, and stay so."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.tflite.call import Call, converts
from relayq.ir import Dim, Node, const, dims, fixed
from relayq.ir.types import require
from relayq.ops import recurrent

_VALID, _TANH = 1, 4
_MOST_CLIPPED_STEPS = 1024


def _window(call: Call, sizes: Sequence[Dim], window: Sequence[Dim]) -> dict[str, Any]:
    strides = (call.option("StrideH"), call.option("StrideW"))
    dilation = (call.option("DilationHFactor", 1), call.option("DilationWFactor", 1))
    require(min(strides) > 0, "its strides must be positive")
    padding = []
    for size, taps, stride, gap in zip(sizes, window, strides, dilation, strict=True):
        covered = (dims.ceildiv(size, stride) - 1) * stride + (taps - 1) * gap + 1
        total = 0 if call.option("Padding") == _VALID else dims.maximum(covered - size, 0)
        padding.append((total // 2, total - total // 2))
    return {"strides": strides, "dilation": dilation, "padding": padding, "channels_last": True}


def _finished(call: Call, y: Node, bias: Node | None) -> Node:
    return call.activated(y if bias is None else y + bias)


@converts("CONV_2D", "DEPTHWISE_CONV_2D")
def conv(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    order = (0, 3, 1, 2) if call.operator.kind == "CONV_2D" else (3, 0, 1, 2)
    weight = ops.transpose(weight, axes=order)
    channels, each = fixed([x.shape[3], weight.shape[1]])
    window = _window(call, x.shape[1:3], weight.shape[2:])
    return _finished(call, ops.conv(x, weight, groups=channels // each, **window), bias)


@converts("TRANSPOSE_CONV")
def conv_transpose(
    call: Call, shape: Node, weight: Node, x: Node, bias: Node | None = None
) -> Node:
    weight, sizes = ops.transpose(weight, axes=(0, 3, 1, 2)), call.sizes(shape)[1:3]
    window = _window(call, sizes, weight.shape[2:])
    axes = zip(x.shape[1:3], window["strides"], weight.shape[2:], sizes, strict=True)
    spare = ((count - 1) * stride + taps - size for count, stride, taps, size in axes)
    window["padding"] = [(a, n - a) for (a, _), n in zip(window["padding"], spare, strict=True)]
    return _finished(call, ops.conv_transpose(x, weight, **window), bias)


@converts("the custom 'Convolution2DTransposeBias'")
def conv_transpose_with_bias(
    call: Call, x: Node, weight: Node, bias: Node
) -> Node | Sequence[Node]:
    """MediaPipe's. Its options are a C structure, in which paddings count from 1."""
    padding, across, down = np.frombuffer(call.option("Custom"), "<i4", 3).tolist()
    call.operator.options.update(Padding=padding - 1, StrideH=down, StrideW=across)
    axes = zip(x.shape[1:3], (down, across), weight.shape[1:3], strict=True)
    sizes = [n * step + (taps - step) * (padding - 1 == _VALID) for n, step, taps in axes]
    return conv_transpose(call, compose.size_tensor([1, *sizes, 1]), weight, x, bias)


@converts("FULLY_CONNECTED")
def fully_connected(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    require(not call.option("WeightsFormat"), "its weights are shuffled")
    if not call.option("KeepNumDims"):
        x = compose.reshape(x, (x.tensor.size // weight.shape[1], weight.shape[1]))
    return _finished(call, ops.dense(x, weight), bias)


@converts("BATCH_MATMUL")
def batch_matmul(call: Call, a: Node, b: Node) -> Node:
    a = compose.move_axis(a, -1, -2) if call.option("AdjX") else a
    weights = call.operator.inputs[1]
    if b.rank == 2 and weights and weights.value is not None:
        return ops.dense(a, b if call.option("AdjY") else compose.move_axis(b, 0, 1))
    return ops.matmul(a, compose.move_axis(b, -1, -2) if call.option("AdjY") else b)


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(call: Call, x: Node) -> Node:
    op = ops.max_pool if call.operator.kind == "MAX_POOL_2D" else ops.avg_pool
    window = (call.option("FilterHeight"), call.option("FilterWidth"))
    return call.activated(op(x, window=window, **_window(call, x.shape[1:3], window)))


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(call: Call, x: Node, *operands: Node | None) -> Node:
    """The file's gates are input, forget, candidate and output."""
    extras = (*operands[8:11], *operands[15:17], *operands[19:])
    require(not any(extras), "peepholes, projections and layer norms are not supported")
    is_plain = call.option("FusedActivationFunction") == _TANH
    require(is_plain and not call.option("DiagonalRecurrentTensors"), "its cell is not the usual")

    def gates(first: int) -> Node:
        parts = [operands[first + index] for index in (0, 3, 1, 2)]
        require(all(parts), "a coupled input gate is not supported")
        return ops.concatenate(*filter(None, parts), axis=0)

    time_axis = 0 if call.option("TimeMajor") else 1
    projected = ops.dense(compose.move_axis(x, time_axis, 0), gates(0)) + gates(11)
    (steps, batch, _), weight = projected.shape, gates(4)
    # Each step adds less than 1 to a cell, so a limit that the steps cannot reach changes nothing.
    limit = call.option("CellClip")
    if limit > 0 and not dims.is_nonnegative(int(limit) - steps):
        return compose.move_axis(_clipped_steps(projected, weight, limit), 0, time_axis)
    zeros = compose.zeros((batch, weight.shape[1]), "float32")
    lengths = compose.broadcast_to(compose.size_scalar(steps, "int32"), (batch,))
    states = recurrent.lstm(projected, weight, lengths, zeros, zeros)
    return compose.move_axis(states[0], 0, time_axis)


def _clipped_steps(projected: Node, weight: Node, limit: float) -> Node:
    """One step after another, since our recurrence has no limit on its cell."""
    (steps,), size = fixed(projected.shape[:1]), weight.shape[1]
    require(
        steps <= _MOST_CLIPPED_STEPS, f"it has over {_MOST_CLIPPED_STEPS} steps and a cell clip"
    )
    hidden: list[Node] = []
    cell = const(0.0)
    for step in range(steps):
        total = compose.pick(projected, 0, step)
        total = total + ops.dense(hidden[-1], weight) if hidden else total
        admit, show, keep, new = compose.split(total, 1, [size] * 4)
        cell = ops.sigmoid(keep) * cell + ops.sigmoid(admit) * ops.tanh(new)
        cell = ops.clip(cell, a_min=-limit, a_max=limit)
        hidden.append(ops.sigmoid(show) * ops.tanh(cell))
    return compose.stack(hidden, 0)
