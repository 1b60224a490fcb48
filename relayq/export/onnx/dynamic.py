"""Dense layers with run-time scales, in the forms that ONNX Runtime has one kernel for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.export.onnx import layers, weights
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Writer, fuses
from relayq.ir import ITEM, Array, Node
from relayq.ops import int4, qnn


class DynamicLayer(NamedTuple):
    layer: Node
    data: Node  # in float
    weight_scale: Array
    parts: tuple[Node, ...]  # its codes, scales and zero points


def dynamic_layer(node: Node) -> DynamicLayer | None:
    """Recognises `dequantize(dense(codes, w) - zero_point * sums, weight_scale) * scale`."""
    if node.op is not ops.multiply or node.inputs[0].op is not qnn.dequantize:
        return None
    (centred, weight_scale), scale = node.inputs[0].inputs, node.inputs[1]
    if centred.op is not ops.subtract or node.inputs[0].attrs["zero_point"]:
        return None
    layer, offset = centred.inputs
    if layer.op is not qnn.dense or layer.attrs["zero_point"] or offset.op is not ops.multiply:
        return None
    (codes, weight), (zero_point, sums) = layer.inputs, offset.inputs
    if zero_point.op is not ops.cast or not (sums.is_const and weight_scale.is_const):
        return None
    parts = [x.inputs[0] if x.op is ops.reshape else x for x in (codes, scale, *zero_point.inputs)]
    if [x.op is ITEM and x.attrs["index"] for x in parts] != [0, 1, 2] or parts[0].op is not ITEM:
        return None
    rows, *others = {x.inputs[0] for x in parts}
    if others or rows.op is not qnn.quantize_rows or weight_scale.shape != layer.shape[-1:]:
        return None
    if not (weight.is_const or int4.is_packed(weight)):
        return None
    values = weight.value if weight.is_const else int4.codes_of(weight)
    [data] = rows.inputs
    data = data if codes.op is ITEM or data.op is not ops.reshape else data.inputs[0]
    if data.shape != codes.shape or not np.array_equal(sums.value, values.sum(1)):
        return None
    return DynamicLayer(layer, data, weight_scale.value, (codes, scale, *zero_point.inputs))


@fuses(ops.multiply)
def dynamic_product(w: Writer, node: Node) -> Tensor | None:
    if (found := dynamic_layer(node)) is None:
        return None
    layer, data, weight_scale, parts = found
    if int4.is_packed(layer.inputs[1]):  # the runtime rounds the input itself, a block at a time
        matrix = weights.blocked(w, layer.inputs[1], weight_scale)
        return w.as_result_of(layer, w.op("MatMul", data, matrix))
    if parts[1].rank == 0:
        codes, scale, zero_point = w.once(
            ("dynamic", data), lambda: w.op_with_results("DynamicQuantizeLinear", 3, data)
        )
        return _product(w, found, codes, scale, zero_point)
    # MatMulInteger takes no zero point for each row, so its share is subtracted afterwards.
    codes, scale, zero_point = map(w.tensor, parts)
    offset = w.once(("offset", scale), lambda: w.op("Mul", w.cast(zero_point, "float32"), scale))
    sums = np.float32(layer.inputs[1].value.sum(1) * weight_scale)
    return w.op("Sub", _product(w, found, codes, scale, None), w.op("Mul", offset, sums))


def _product(
    w: Writer, found: DynamicLayer, codes: Tensor, scale: Tensor, zero_point: Tensor | None
) -> Tensor:
    layer = found.layer
    matrix, middle = weights.encoded(w, layers.swapped(w, layer.inputs[1]))
    sums = w.op("MatMulInteger", codes, matrix, zero_point or np.uint8(0), middle)
    w.as_result_of(layer, sums)
    return w.op("Mul", w.cast(sums, "float32"), w.op("Mul", scale, found.weight_scale))
