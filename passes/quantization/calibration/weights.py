"""The final scales of the weights in a calibrated graph."""

from __future__ import annotations

from collections.abc import Sequence

from relayq.ir import Function, Node, transform
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.realization.realize import Realization


def settle_weights(function: Function, config: QConfig) -> Function:
    """Widen each weight scale as `Realize` will, so that the simulation rounds the same way."""
    final_scales = Realization(function, config).weight_scales

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if old not in final_scales or (weights := fake_quant.weights_of(old.inputs[1])) is None:
            return old.with_inputs(inputs)
        scale = final_scales[old][: weights.scale.size].reshape(weights.scale.shape)
        quantizer = fake_quant.on_weights(inputs[1].inputs[0], weights._replace(scale=scale))
        return old.with_inputs([inputs[0], quantizer, *inputs[2:]])

    return transform(function, visit)
