"""Rounding weights so that each one makes up for the errors of those before it (GPTQ).

If the inputs' second moments are `L @ L.T`, errors `e` in a filter cost `|e @ L|**2`. `L` is
triangular, so from the last weight to the first, each rounding can cancel one term of that sum.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, Function, Node, const, transform
from relayq.ops.simulation import bias_correction
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.layers import channel_shape, choice_name
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.traits import has_rows
from relayq.passes.quantization.weights import Weights
from relayq.tuning.methods.layer_rows import LayerRows, draw_rows, row_length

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
_CHECKED_FILTERS = 512


class Rounding(NamedTuple):
    """New codes for a layer's weights, and the bias correction that goes with them."""

    codes: Array
    correction: Array


class ErrorFeedback:
    """Finds roundings for the layers of one float function, and remembers them.

    A layer that is asked for again, at the same scales, costs nothing.
    """

    def __init__(self, function: Function, samples: Sequence[Sample]) -> None:
        self._function, self._samples = function, samples
        self._known: dict[tuple[Node, bytes, bool], Rounding | None] = {}

    def roundings(
        self, calibrated: Function, layers: Container[str] | None = None
    ) -> dict[Node, Rounding]:
        """For each layer that gains by one, by its node in the float function."""
        plain = fake_quant.correspondence(calibrated, self._function)
        weights, keys = {}, {}
        for node in filter(has_rows, calibrated.nodes):
            rounded = fake_quant.weights_of(node.inputs[1])
            if (
                rounded
                and _filter_length(node) > 1
                and (layers is None or choice_name(node) in layers)
            ):
                layer = plain[node]
                corrected = any(reader.op is bias_correction for reader in calibrated.readers[node])
                weights[layer], keys[layer] = rounded, (layer, rounded.scale.tobytes(), corrected)
        wanted = {
            layer: int(np.clip(_ROWS_PER_WEIGHT * _filter_length(layer), _FEWEST_ROWS, _MOST_ROWS))
            for layer, key in keys.items()
            if key not in self._known
        }
        self._known |= dict.fromkeys(keys[layer] for layer in wanted)
        for layer, rows in draw_rows(self._function, wanted, self._samples):
            self._known[keys[layer]] = _improved(weights[layer], rows, corrected=keys[layer][2])
        return {layer: found for layer, key in keys.items() if (found := self._known[key])}

    def applied(self, calibrated: Function, roundings: Mapping[Node, Rounding]) -> Function:
        """The scales do not change."""
        plain = fake_quant.correspondence(calibrated, self._function)

        def visit(old: Node, inputs: Sequence[Node]) -> Node:
            if old.op is bias_correction:
                if rounding := roundings.get(plain[old]):
                    correction = rounding.correction.reshape(channel_shape(plain[old]))
                    inputs = [inputs[0], const(correction, "float32")]
            elif has_rows(old) and (rounding := roundings.get(plain[old])):
                inputs = [inputs[0], fake_quant.with_codes(inputs[1], rounding.codes)]
            return old.with_inputs(inputs)

        return transform(calibrated, visit)


def _filter_length(layer: Node) -> int:
    return row_length(layer) // int(layer.attrs.get("groups", 1))


def _improved(weights: Weights, rows: LayerRows, corrected: bool) -> Rounding | None:
    """New codes, if they beat the nearest on the held-out rows."""
    shape, scale = weights.stored.shape, weights.scale.reshape(-1, 1)
    length = weights.stored[0].size
    groups = rows.fitting.shape[1] // length
    mean = rows.fitting.mean(0) if corrected else np.zeros(groups * length, np.float32)
    parts = rows.fitting, rows.held_out
    for part in parts if corrected else ():
        part -= mean
    fitting, held_out = (x.reshape(len(x), groups, length).swapaxes(0, 1) for x in parts)
    steps = (weights.values.reshape(shape[0], length) * (1 / scale)).reshape(groups, -1, length)
    multipliers = weights.groups and weights.groups.spread(shape).reshape(steps.shape)
    codes = round_with_feedback(steps, fitting, weights.bounds, multipliers)
    # Some hundreds of filters show the gain as well as thousands do.
    checked = slice(None, None, -(-steps.shape[1] // _CHECKED_FILTERS))
    units = np.broadcast_to(scale, (shape[0], 1)).reshape(groups, -1, 1).astype(np.float64)

    def response(x: Array, rounded: Array, filters: slice) -> Array:
        """The error of each output channel, for each row."""
        errors = (rounded[:, filters] - steps[:, filters]) @ x.swapaxes(1, 2)
        return np.asarray(errors * units[:, filters])

    nearest = weights.codes().reshape(steps.shape)
    new, old = (np.square(response(held_out, q, checked)).sum() for q in (codes, nearest))
    if not new < _WORTHWHILE * old:
        return None
    correction = -response(mean.reshape(groups, 1, length), codes, slice(None))
    return Rounding(codes.astype(np.int8, order="C").reshape(shape), correction)


def round_with_feedback(
    steps: Array, rows: Array, bounds: tuple[int, int], multipliers: Array | None = None
) -> Array:
    """Whole numbers near `steps`, (groups, filters, length), for `rows`, (groups, rows, length).

    Each is its multiplier, if there are any, times a number within the bounds.
    """
    length = steps.shape[2]
    size = -(-length // -(-length // _LONGEST_PART))
    codes = np.empty_like(steps)
    for start in range(0, length, size):
        part = slice(start, start + size)
        order, feedback = _feedback(rows[..., part])
        by_weight = _reordered(steps[..., part].swapaxes(1, 2), order)
        units = np.ones_like(by_weight[..., :1])
        if multipliers is not None:
            units = _reordered(multipliers[..., part].swapaxes(1, 2), order)
        rounded = _round_in_turn(by_weight, units, feedback, bounds)
        codes[..., part] = _reordered(rounded, np.argsort(order)).swapaxes(1, 2)
    return codes


def _reordered(matrices: Array, order: Array) -> Array:
    return np.asarray(matrices[np.arange(len(matrices))[:, None], order])


def _feedback(rows: Array) -> tuple[Array, Array]:
    """Inputs from weakest to strongest, and how much each takes of each stronger one's error."""
    _, count, length = rows.shape
    moments = rows.swapaxes(1, 2) @ rows
    diagonal = np.einsum("gii->gi", moments)  # a view
    diagonal *= 1 + _SHRINKAGE * length / count
    diagonal += _DAMPING * diagonal.mean(1, keepdims=True) + np.finfo(np.float32).tiny
    order = np.argsort(diagonal, kind="stable")
    ordered = [each.take(by, 0).take(by, 1) for each, by in zip(moments, order, strict=True)]
    lower = np.linalg.cholesky(np.array(ordered, np.float64))
    feedback = lower.astype(np.float32) / np.einsum("gii->gi", lower).astype(np.float32)[:, None]
    return order, np.ascontiguousarray(feedback.swapaxes(1, 2))


def _round_in_turn(steps: Array, units: Array, feedback: Array, bounds: tuple[int, int]) -> Array:
    """`steps` is (groups, length, filters), so that each turn works on contiguous memory."""
    codes, errors = np.empty_like(steps), np.empty_like(steps)
    for end in range(steps.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        codes[:, start:end] = steps[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for index in range(end - 1, start - 1, -1):
            this, done = slice(index, index + 1), slice(index + 1, end)
            wanted = codes[:, this] + feedback[:, this, done] @ errors[:, done]
            nearest = np.rint(wanted / units[:, this])
            codes[:, this] = np.maximum(np.minimum(nearest, bounds[1]), bounds[0]) * units[:, this]
            errors[:, this] = steps[:, this] - codes[:, this]
    return codes
