"""The multipliers and shifts of a `qnn.requantize`. `docs/arithmetic.md` has the reasoning.

Kernels keep a rescale in 32-bit lanes when its worst case fits them, so each channel gets the
largest shift that fits. The multiplier then has few bits, and the weight scale is widened until
that multiplier is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq.ir import Array, Node, const
from relayq.ops import qnn
from relayq.ops.bounds import INT32_MAX
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_shape
from relayq.passes.quantization.realization.accumulators import (
    Rounded,
    by_channel,
    for_all_channels,
    integer_layer,
    round_to_fit,
)
from relayq.passes.quantization.realization.values import Accumulator, Codes, Sum, Term
from relayq.passes.quantization.scales import TOLERANCE, QParams, power2_above

_LARGEST_SHIFT = 30
# Rounding a factor moves the result by less than 2**-_GUARD_BITS of a step, even if that costs
# the 32-bit lanes.
_GUARD_BITS = 4
# The least multiplier of an accumulator whose weight scale cannot be nudged.
_INEXACT_MULTIPLIER = 2.0**9


def requantize(
    total: Sum, qparams: QParams, config: QConfig, is_shared: bool = False
) -> tuple[Node, Rounded | None]:
    """The codes of a sum, and its layer's weights as they were rounded.

    Weights that other layers share keep their scale, and so their codes.
    """
    terms, rounded = total.terms, None
    step = qparams.scale if total.gain is None else qparams.scale / total.gain
    ratios = [term.scale / step for term in terms]
    offset = total.offset / step
    if total.accumulator is None:
        offset = _within_reach(offset, _reach(terms, ratios))
        worst = _reach(terms, ratios) + np.abs(offset)
        shift = np.maximum(_largest_shift(worst, qparams), _smallest_shift(terms))
        addends = [(term.node, term.zero_point) for term in terms]
        factors = [_factor(ratio, shift, config) for ratio in ratios]
        if offset.any():
            # The offset must itself be an int32, so a huge one gets a factor.
            unit = power2_above(np.maximum(np.abs(offset) * np.exp2(shift - 30), 1))
            addends.append((const(np.rint(offset * np.exp2(shift) / unit), "int32"), 0))
            factors.append(unit)
    else:
        layer = total.accumulator
        ratios = [by_channel(layer, ratio) for ratio in ratios]
        exact = config.shifts_only or not (config.power2_weights or is_shared)
        rounded, bias, factors, shift = _fit(
            layer, terms, ratios, offset, step, qparams, config, exact
        )
        addends = [(integer_layer(layer, rounded, bias), 0)]
        addends += [(term.node, term.zero_point) for term in terms]
        shape = channel_shape(layer.layer)
        factors, shift = [factor.reshape(shape) for factor in factors], shift.reshape(shape)
    low, high = qparams.encode(total.limits).tolist()
    return _emit(addends, factors, shift, qparams._replace(bounds=(low, high)), config), rounded


def _fit(
    layer: Accumulator,
    terms: Sequence[Term],
    ratios: Sequence[Array],
    offset: Array,
    step: Array | float,
    qparams: QParams,
    config: QConfig,
    exact: bool,
) -> tuple[Rounded, Array, list[Array], Array]:
    """Weights, int32 bias, factors and shift. `ratios` and `offset` are in units of `step`."""
    assert isinstance(layer.data, Codes)
    gain = layer.data.qparams.scale / by_channel(layer, step)
    rounded = round_to_fit(layer, layer.weights.scale, config)
    ratio, others = gain * rounded.scale, _reach(terms, ratios)
    offset = by_channel(layer, offset)
    offset = _within_reach(offset, np.maximum(-rounded.low, rounded.high) * ratio + others)
    worst = np.maximum(-(rounded.low * ratio + offset), rounded.high * ratio + offset) + others

    floor = np.full(ratio.shape, _smallest_shift(terms), np.float64)
    if not exact:
        floor = np.clip(np.ceil(np.log2(_INEXACT_MULTIPLIER / ratio)), floor, _LARGEST_SHIFT)
    shift = np.maximum(for_all_channels(layer, _largest_shift(worst, qparams), np.min), floor)
    scale = rounded.scale
    while True:
        unit = gain * np.exp2(shift)  # the multiplier of a weight scale of 1
        nudged = _whole(unit * scale, config) / unit if exact else scale
        if not np.allclose(nudged, rounded.scale, rtol=1 - TOLERANCE, atol=0):
            rounded = round_to_fit(layer, nudged, config)
        multiplier = np.maximum(np.rint(unit * rounded.scale), 1)
        bias = np.rint(offset * np.exp2(shift) / multiplier)
        factors = [multiplier, *(_factor(r, shift, config) for r in ratios)]
        reach = np.maximum(-(rounded.low + bias), rounded.high + bias)
        peak = reach * multiplier + _reach(terms, factors[1:]) + _rounding_room(qparams, shift)
        lower = for_all_channels(layer, (peak > INT32_MAX) & (shift > floor), np.any)
        # Where the shift can go no lower, the accumulator must fit all the same.
        widen = for_all_channels(layer, (reach > INT32_MAX) & ~lower, np.any)
        overruled = rounded.scale * TOLERANCE > nudged
        if not (lower | widen | overruled).any():
            return rounded, bias, factors, shift
        scale = np.where(widen, 2 * rounded.scale, np.where(overruled, rounded.scale, scale))
        shift = shift - lower


def _reach(terms: Sequence[Term], factors: Sequence[Array]) -> Any:
    return sum(term.reach * np.abs(factor) for term, factor in zip(terms, factors, strict=True))


def _within_reach(offset: Array, reach: Any) -> Array:
    """An offset that saturates the result whatever the other terms are need be no larger."""
    limit = 4 * reach + 512  # rounding the weights afresh can triple their reach
    return np.asarray(np.clip(offset, -limit, limit))


def _rounding_room(qparams: QParams, shift: Any) -> Any:
    return (qparams.zero_point + 0.5) * np.exp2(shift)


def _largest_shift(worst: Any, qparams: QParams) -> Any:
    room = INT32_MAX / (worst * 1.001 + _rounding_room(qparams, 0))
    return np.minimum(np.floor(np.log2(room)), _LARGEST_SHIFT)


def _smallest_shift(terms: Sequence[Term]) -> int:
    return min(sum(term.reach for term in terms).bit_length() + _GUARD_BITS, _LARGEST_SHIFT)


def _whole(multiplier: Array, config: QConfig) -> Any:
    whole = np.maximum(np.ceil(multiplier * TOLERANCE), 1)
    return power2_above(whole) if config.shifts_only else whole


def _factor(ratio: Array, shift: Any, config: QConfig) -> Any:
    factor = np.rint(ratio * np.exp2(shift))
    return np.maximum(factor, 1) if config.shifts_only else factor


def _emit(
    addends: Sequence[tuple[Node, int]],
    factors: Sequence[Array],
    shift: Array,
    qparams: QParams,
    config: QConfig,
) -> Node:
    rounding: str | None = config.rounding
    # One step of an addend with a larger factor saturates the result either way.
    factors = [np.clip(factor, -(2.0**30), 2.0**30) for factor in factors]
    if config.shifts_only:
        factors = [np.rint(np.log2(factor)) for factor in factors]
        common = np.min(np.broadcast_arrays(shift, *factors), axis=0)
        factors, shift = [factor - common for factor in factors], shift - common
        rounding = rounding if config.round_for_shift else None
    pairs = zip(addends, factors, strict=True)
    operands = [x for (node, _), factor in pairs for x in (node, const(factor, "int32"))]
    return qnn.requantize(
        *operands,
        const(shift, "int32"),
        zero_points=[zero_point for _, zero_point in addends],
        out_zero_point=qparams.zero_point,
        out_scale=qparams.scale,
        bounds=qparams.bounds,
        method="shift" if config.shifts_only else "multiply",
        rounding=rounding,
    )
