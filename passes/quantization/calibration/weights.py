"""Weights in a calibrated graph: their final scales, and the bias that their rounding causes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from relayq.ir import Array, Function, Node, const, transform
from relayq.ops.simulation import bias_correction
from relayq.passes.quantization import markers
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_shape
from relayq.passes.quantization.markers import Weights
from relayq.passes.quantization.realization.realize import Realization


def settle_weights(
    function: Function, config: QConfig, input_means: Callable[[Node], Array | None]
) -> Function:
    """Widen each weight scale as `Realize` will, so that the simulation rounds the same way.

    Where `input_means` gives a layer the mean of each input channel, its mean error is taken off.
    """
    final_scales = Realization(function, config).weight_scales

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if old not in final_scales or (weights := markers.weights_of(old.inputs[1])) is None:
            return old.with_inputs(inputs)
        scale = final_scales[old][: weights.scale.size].reshape(weights.scale.shape)
        marker = markers.mark_weights(inputs[1].inputs[0], scale, weights.limit)
        layer = old.with_inputs([inputs[0], marker, *inputs[2:]])
        means = input_means(old)
        if means is None:
            return layer
        error = mean_error(old, weights._replace(scale=scale), means)
        correction = const(-error.reshape(channel_shape(old)), "float32")
        return bias_correction(layer, correction).replace(name=old.name, origin=old.origin)

    return transform(function, visit)


def mean_error(layer: Node, weights: Weights, means: Array) -> Array:
    """How much rounding the weights adds to each output channel, on average."""
    values = weights.values
    outputs, inputs = values.shape[:2]
    codes = weights.codes().reshape(outputs, inputs, -1)
    # A transposed convolution meets each tap at only one in every `strides` positions.
    spread = np.prod(layer.attrs["strides"]) if layer.op.extends else 1
    groups = len(means) // inputs

    def response(filters: Array) -> Array:
        by_group = filters.reshape(groups, outputs // groups, -1)
        taps = np.repeat(means.reshape(groups, inputs), codes.shape[2], 1)
        return np.asarray(np.einsum("goi,gi->go", by_group, taps), np.float64).ravel()

    rounded = response(codes) * weights.scale.astype(np.float32).ravel()
    return np.asarray(np.nan_to_num(rounded - response(values)) / spread)
