"""Taking off each output channel the error that its rounded weights make on average."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from relayq.ir import Array, Function, Node, const, transform
from relayq.ops import qnn
from relayq.ops.simulation import bias_correction
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.layers import channel_axis, channel_shape, choice_name
from relayq.passes.quantization.profiling.profile import Profile


def with_bias_corrections(
    calibrated: Function, profile: Profile, layers: Container[str] | None = None
) -> Function:
    """For the named layers, or for all."""
    function, plain = fake_quant.strip(calibrated)
    statistics = profile.by_node(function)

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node = old.with_inputs(inputs)
        if not _wants_correction(old, calibrated) or not (
            layers is None or choice_name(old) in layers
        ):
            return node
        seen = statistics.get(plain[old].inputs[0])
        if seen is None or (means := seen.channel_means(channel_axis(old))) is None:
            return node
        correction = const(-_mean_error(old, means).reshape(channel_shape(old)), "float32")
        return bias_correction(node, correction).replace(name=old.name, origin=old.origin)

    return transform(calibrated, visit)


def _wants_correction(node: Node, function: Function) -> bool:
    """A row with a scale of its own may be far smaller than the mean, so such layers get none."""
    is_weighted = node.op in qnn.FORMS and any(map(fake_quant.weights_of, node.inputs[1:2]))
    if not (is_weighted and fake_quant.static_qparams_of(node.inputs[0])):
        return False
    return not any(reader.op is bias_correction for reader in function.readers[node])


def _mean_error(layer: Node, means: Array) -> Array:
    weights = fake_quant.weights_of(layer.inputs[1])
    exact = fake_quant.unrounded(layer.inputs[1]).value
    assert weights is not None
    outputs, inputs = exact.shape[:2]
    codes = weights.codes().reshape(outputs, inputs, -1)
    # A transposed convolution meets each tap at only one in every `strides` positions.
    spread = np.prod(layer.attrs["strides"]) if layer.op.extends else 1
    groups = len(means) // inputs

    def response(filters: Array) -> Array:
        by_group = filters.reshape(groups, outputs // groups, -1)
        taps = np.repeat(means.reshape(groups, inputs), codes.shape[2], 1)
        return np.asarray(np.einsum("goi,gi->go", by_group, taps), np.float64).ravel()

    rounded = response(codes) * weights.scale.astype(np.float32).ravel()
    return np.asarray(np.nan_to_num(rounded - response(exact)) / spread)
