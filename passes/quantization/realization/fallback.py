"""The fallback: a calibrated graph on its int8 weights, with no activation rounded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, Node, const, map_functions, transform
from relayq.ops import qnn
from relayq.ops.simulation import SIMULATED_OPS, bias_correction
from relayq.passes.quantization import fake_quant


def fallback(annotated: Function, weight_scales: Mapping[Node, Array]) -> Function:
    """`weight_scales` are by quantizer. They give the integer graph's codes, stored once."""

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if weights := fake_quant.weights_of(old):
            scale = weight_scales.get(old, weights.scale)
            # As a layer's attribute has them.
            scales = const(scale.ravel() if weights.scale.ndim else scale.flat[0], "float32")
            shape = (scales.value.size, *[1] * (old.rank - 1))
            return qnn.dequantize(
                weights.node(weights.codes(scale)), ops.reshape(scales, shape=shape)
            )
        if old.op is bias_correction:
            return ops.add(*inputs).replace(name=old.name, origin=old.origin)
        if old.op in SIMULATED_OPS:
            return inputs[0]
        if old.op is ops.add and old.inputs[0].op is bias_correction and inputs[1].is_const:
            layer, correction = inputs[0].inputs
            inputs = [layer, const(np.add(correction.value, inputs[1].value))]
        return map_functions(old.with_inputs(inputs), lambda body: transform(body, visit))

    return transform(annotated, visit)
