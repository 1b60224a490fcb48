"""Rounding weights so that each one makes up for the errors of those before it (GPTQ).

If the inputs' second moments are `L @ L.T`, errors `e` in a filter cost `|e @ L|**2`. `L` is
triangular, so from the last weight to the first, each rounding can cancel one term of that sum.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relayq.ir import Array, Function, Node, const, transform
from relayq.ops.simulation import bias_correction, chosen_rounding
from relayq.passes.quantization import markers
from relayq.passes.quantization.layers import channel_shape
from relayq.passes.quantization.markers import Weights
from relayq.passes.quantization.methods.layer_rows import LayerRows, draw_rows, has_rows, row_length
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.running import Compiler
from relayq.passes.quantization.scales import round_weights

# A long filter is rounded in parts of at most this length, so the work is linear in its length.
_LONGEST_PART = 1152
# Errors reach the rest of a part in one matrix product for each panel of this many weights.
_PANEL = 48
_ROWS_PER_WEIGHT = 6
_FEWEST_ROWS, _MOST_ROWS = 1024, 3584
# Directions that few rows left unseen are not free: the diagonal grows by this share of its mean,
# and by this share of itself for each weight that one row has to account for.
_DAMPING = 0.003
_SHRINKAGE = 0.3
# The share of the held-out error that may remain, for new codes to be kept.
_WORTHWHILE = 0.95


def with_error_feedback(
    calibrated: Function, samples: Sequence[Sample], compiler: Compiler
) -> Function:
    """Round again the weights of each layer that gains by it. Their scales do not change."""
    function, plain = markers.strip(calibrated)
    layers = {
        plain[node]: node
        for node in calibrated.nodes
        if has_rows(node) and markers.weights_of(node.inputs[1]) and _filter_length(node) > 1
    }
    wanted = {
        layer: int(np.clip(_ROWS_PER_WEIGHT * _filter_length(layer), _FEWEST_ROWS, _MOST_ROWS))
        for layer in layers
    }
    chosen: dict[Node, Node] = {}
    corrections: dict[Node, Node] = {}
    for layer, rows in draw_rows(function, wanted, samples, compiler):
        node = layers[layer]
        weights = markers.weights_of(node.inputs[1])
        assert weights is not None
        corrected = any(reader.op is bias_correction for reader in calibrated.readers[node])
        if better := _improved(weights, rows, corrected):
            chosen[node] = const(better[0], "float32")
            corrections[node] = const(better[1].reshape(channel_shape(node)), "float32")

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if old in chosen:
            data, marker = inputs
            weight = chosen_rounding(markers.unmarked(marker), chosen[old])
            inputs = [data, marker.with_inputs([weight, *marker.inputs[1:]])]
        elif old.op is bias_correction and old.inputs[0] in corrections:
            inputs = [inputs[0], corrections[old.inputs[0]]]
        return old.with_inputs(inputs)

    return transform(calibrated, visit)


def _filter_length(layer: Node) -> int:
    return row_length(layer) // int(layer.attrs.get("groups", 1))


def _improved(weights: Weights, rows: LayerRows, corrected: bool) -> tuple[Array, Array] | None:
    """Rounded weights and their bias correction, if they beat the nearest on the held-out rows."""
    shape, scale = weights.values.shape, weights.scale.reshape(-1, 1)
    length = weights.values[0].size
    groups = rows.fitting.shape[1] // length
    mean = rows.fitting.mean(0) if corrected else np.zeros(groups * length, np.float32)
    fitting, held_out = ((x - mean).reshape(len(x), groups, length).swapaxes(0, 1) for x in rows)
    steps = (weights.values.reshape(shape[0], length) * (1 / scale)).reshape(groups, -1, length)
    codes = round_with_feedback(steps, fitting, weights.limit)

    def response(x: Array, rounded: Array) -> Array:
        """The error of each output channel, for each row."""
        errors = (rounded.reshape(steps.shape) - steps) @ x.swapaxes(1, 2)
        return np.asarray(errors.reshape(shape[0], -1) * scale.astype(np.float64))

    new, old = (np.square(response(held_out, q)).sum() for q in (codes, round_weights(*weights)))
    if not new < _WORTHWHILE * old:
        return None
    rounded = (codes.reshape(shape[0], length) * scale).reshape(shape)
    return rounded, -response(mean.reshape(groups, 1, length), codes)


def round_with_feedback(steps: Array, rows: Array, limit: int) -> Array:
    """Whole numbers near `steps`, (groups, filters, length), for `rows`, (groups, rows, length)."""
    length = steps.shape[2]
    size = -(-length // -(-length // _LONGEST_PART))
    codes = np.empty_like(steps)
    for start in range(0, length, size):
        part = slice(start, start + size)
        order, feedback = _feedback(rows[..., part])
        by_weight = _reordered(steps[..., part].swapaxes(1, 2), order)
        rounded = _round_in_turn(by_weight, feedback, limit)
        codes[..., part] = _reordered(rounded, np.argsort(order)).swapaxes(1, 2)
    return codes


def _reordered(matrices: Array, order: Array) -> Array:
    return np.asarray(matrices[np.arange(len(matrices))[:, None], order])


def _feedback(rows: Array) -> tuple[Array, Array]:
    """Inputs from weakest to strongest, and how much each takes of each stronger one's error."""
    _, count, length = rows.shape
    moments = _second_moments(rows)
    diagonal = np.einsum("gii->gi", moments)  # a view
    diagonal *= 1 + _SHRINKAGE * length / count
    diagonal += _DAMPING * diagonal.mean(1, keepdims=True) + np.finfo(np.float32).tiny
    order = np.argsort(diagonal, kind="stable")
    lower = np.linalg.cholesky(_reordered(_reordered(moments, order).swapaxes(1, 2), order))
    feedback = lower.swapaxes(1, 2) / np.einsum("gii->gi", lower)[..., None]
    return order, np.ascontiguousarray(feedback, np.float32)


def _second_moments(rows: Array) -> Array:
    return np.asarray(rows.swapaxes(1, 2) @ rows, np.float64)


def _round_in_turn(steps: Array, feedback: Array, limit: int) -> Array:
    """`steps` is (groups, length, filters), so that each turn works on contiguous memory."""
    codes, errors = np.empty_like(steps), np.empty_like(steps)
    for end in range(steps.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        codes[:, start:end] = steps[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for index in range(end - 1, start - 1, -1):
            this, done = slice(index, index + 1), slice(index + 1, end)
            wanted = codes[:, this] + feedback[:, this, done] @ errors[:, done]
            codes[:, this] = np.maximum(np.minimum(np.rint(wanted), limit), -limit)
            errors[:, this] = steps[:, this] - codes[:, this]
    return codes
