"""Convolutions and matrix products: in float, between conversions, and as ONNX's integer forms."""

from __future__ import annotations

import functools

import numpy as np

from relayq import ops
from relayq.export.onnx import codes, weights, windows
from relayq.export.onnx.graph import Claim, Tensor
from relayq.export.onnx.writer import Writer, emits, ints, like
from relayq.ir import Array, Node, fixed
from relayq.ops import qnn
from relayq.passes.quantization.layers import channel_axis, channel_shape
from relayq.passes.quantization.weights import adds_pairs

FLOAT_LAYERS = (ops.conv, ops.conv_transpose, ops.dense)
INTEGER_LAYERS = tuple(qnn.FORMS[op] for op in FLOAT_LAYERS)
_DENSE = (ops.dense, qnn.dense)


def channel_bias(total: Node, kinds: tuple[object, ...]) -> Array | None:
    """The vector that a node adds to a layer of one of these kinds, one value for each channel."""
    if total.op is not ops.add:
        return None
    layer, bias = total.inputs
    if layer.op not in kinds or not bias.is_const or layer.shape != total.shape:
        return None
    axis = channel_axis(layer)
    sizes = (1,) * (layer.rank - bias.rank) + bias.value.shape
    fits = sizes[axis] == bias.value.size and isinstance(layer.shape[axis], int)
    return (
        np.broadcast_to(bias.value.ravel(), fixed(layer.shape[axis : axis + 1])) if fits else None
    )


def has_static_scales(layer: Node) -> bool:
    return layer.attrs["input_scale"] is not None and layer.attrs["weight_scale"] is not None


def dequantized_layer(w: Writer, layer: Node, bias: Array | None) -> tuple[Tensor, Array]:
    """An integer layer on dequantized operands, and what one step of its sums is worth."""
    attrs = layer.attrs
    scale = np.asarray(1 if attrs["weight_scale"] is None else attrs["weight_scale"], np.float32)
    qparams = codes.whole_qparams(layer.inputs[0], attrs["input_scale"] or 1.0, attrs["zero_point"])
    step = np.asarray(scale * np.float32(qparams.scale))
    offset = None
    if bias is not None:
        offset = codes.stored(w, w.constant(bias, hint="bias"), np.int32(0), step, axis=0)
    x = codes.dequantized(w, layer.inputs[0], qparams)
    return _layer(w, layer, x, offset, scale), step.reshape(
        channel_shape(layer)
    ) if step.ndim else step


def _layer(w: Writer, layer: Node, x: Tensor, bias: Tensor | None, scale: Array | None) -> Tensor:
    """With a `scale`, the layer's weight is int8."""

    def weight(transposed: bool) -> Tensor:
        tensor = swapped(w, layer.inputs[1]) if transposed else w.tensor(layer.inputs[1])
        if scale is None:
            return tensor
        if layer.inputs[0].dtype == "int16":
            # Given 8-bit weights, ONNX Runtime rounds a MatMul's input again, to 8 bits, and
            # OpenVINO can drop the strides and padding of a 1x1 convolution.
            return codes.stored(w, *weights.widened(w, tensor), scale, int(transposed))
        # OpenVINO misreads the uint8 weights of a transposed convolution.
        widen = layer.op is qnn.conv_transpose
        encoded = weights.encoded(w, tensor, widen, adds_pairs(layer))
        return codes.stored(w, *encoded, scale, int(transposed))

    named = functools.partial(w.as_result_of, layer)
    if layer.op in _DENSE:
        if layer.rank == 2:
            return named(w.op("Gemm", x, weight(False), bias, transB=1))
        y = named(w.op("MatMul", x, weight(True)))
        return w.op("Add", y, bias) if bias else y
    x, groups = windows.channels_first(w, layer, x), layer.attrs["groups"]
    if layer.op in (ops.conv, qnn.conv):
        x, attrs = windows.conv_input(w, layer, x)
        return windows.own_layout(
            w, layer, named(w.op("Conv", x, weight(False), bias, group=groups, **attrs))
        )
    attrs, widths = windows.transposed_geometry(layer)
    filters = weight(True) if groups == 1 else _swapped_in_groups(w, layer, weight(False))
    y = named(w.op("ConvTranspose", x, filters, None if widths else bias, group=groups, **attrs))
    y = windows.padded(w, y, widths) if widths else y
    if widths and bias:
        y = w.op("Add", y, w.op("Reshape", bias, ints(-1, *(1,) * (layer.rank - 2))))
    return windows.own_layout(w, layer, y)


def swapped(w: Writer, weight: Node) -> Tensor:
    """A weight with its inputs on axis 0."""
    if not weight.is_const:
        return w.op("Transpose", weight, perm=(1, 0, *range(2, weight.rank)))
    result: Tensor = w.once(
        ("swapped", weight), lambda: w.constant(weight.value.swapaxes(0, 1), hint="weight")
    )
    return result


def _swapped_in_groups(w: Writer, layer: Node, weight: Tensor) -> Tensor:
    (outputs, inputs, *window), groups = fixed(layer.inputs[1].shape), layer.attrs["groups"]
    if outputs // groups == inputs == 1:
        return weight
    grouped = w.op("Reshape", weight, ints(groups, outputs // groups, inputs, -1))
    swapped = w.op("Transpose", grouped, perm=(0, 2, 1, 3))
    return w.op("Reshape", swapped, ints(groups * inputs, outputs // groups, *window))


@emits(*FLOAT_LAYERS)
def float_layer(w: Writer, node: Node) -> Tensor:
    return _layer(w, node, w.tensor(node.inputs[0]), None, None)


@emits(ops.add)
def add(w: Writer, node: Node) -> Tensor:
    layer, bias = node.inputs[0], channel_bias(node, FLOAT_LAYERS)
    if bias is None or w.uses[layer] > 1:
        return w.op("Add", *node.inputs)
    return _layer(w, layer, w.tensor(layer.inputs[0]), w.constant(bias, hint="bias"), None)


@emits(*INTEGER_LAYERS)
def integer_sums(w: Writer, node: Node) -> Tensor:
    """The int32 sums themselves. Only a layer with run-time scales has readers for them."""
    (x, weight), zero_point = node.inputs, np.uint8(node.attrs["zero_point"])
    if x.dtype == "uint8" and node.op is qnn.dense:
        matrix, middle = weights.encoded(w, swapped(w, weight))
        return w.op("MatMulInteger", x, matrix, zero_point, middle)
    if x.dtype == "uint8" and node.op is qnn.conv and weight.is_const:
        attrs, widths = windows.conv_geometry(node)
        data = windows.channels_first(w, node, x)
        data = windows.padded(w, data, widths, np.asarray(zero_point)) if widths else data
        # Most versions of ONNX Runtime have this operator for uint8 weights alone.
        operands = (data, weights.unsigned(w, w.tensor(weight)), zero_point, weights.MIDDLE)
        y = w.op("ConvInteger", *operands, group=node.attrs["groups"], **attrs)
        return windows.own_layout(w, node, y)
    y, step = dequantized_layer(w, node, None)
    return w.cast(w.op("Round", w.op("Div", y, step)), "int32")


@emits(ops.attention)
def attention(w: Writer, node: Node) -> Tensor:
    query, key, value, *masks = node.inputs
    keys = w.op("Transpose", key, perm=(*range(key.rank - 2), key.rank - 1, key.rank - 2))
    scores, second = w.op("MatMul", query, keys), node.attrs["second_origin"]
    w.as_result_of(node, scores)
    scores = w.op("Mul", scores, like(node, node.attrs["scale"]))
    scores = w.op("Where", masks[1], scores, like(node, 0)) if masks[1:] else scores
    scores = w.op("Add", scores, masks[0]) if masks else scores
    if node.attrs["lowest"] > -np.inf:
        scores = w.op("Max", scores, like(node, node.attrs["lowest"]))
    weights = w.op("Softmax", scores, axis=-1)
    if node.attrs["clears_nan"]:
        weights = w.op("Where", w.op("IsNaN", weights), like(node, 0), weights)
    result = w.op("MatMul", weights, value)
    w.claim(Claim.LAYER, result, second[0] if second else None)
    return result
