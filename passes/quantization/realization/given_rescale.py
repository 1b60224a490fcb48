"""Rescales between scales that are given, and so cannot be nudged to suit a short multiplier."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, const
from relayq.ops import qnn
from relayq.ops.bounds import INT32_MAX
from relayq.passes.quantization.realization.values import Sum, Term
from relayq.passes.quantization.scales import QParams

# 32-bit lanes are used where they move no result by more than this part of a step.
_NARROW_ERROR = 2.0**-14
# In 64-bit lanes, four terms with factors of this many bits cannot overflow, nor can this shift.
_WIDE_FACTOR_BITS = 28
_WIDE_SHIFT = 48
# A ratio with no more bits than this after the point often lands a result on a tie.
_TIE_BITS = 12


def rescale(total: Sum, qparams: QParams, ties_to_even: bool) -> Node:
    """The codes of a sum. Ties go up, unless the file's format has them go to even."""
    terms, offset = _with_integer_bias(total)
    # In float32, as the runtimes that such files are made for work them out.
    ratios = [np.asarray(t.scale, np.float32) / np.float32(qparams.scale) for t in terms]
    offset = np.asarray(offset / qparams.scale)
    low, high = qparams.encode(total.limits).tolist()
    qparams = qparams._replace(bounds=(low, high))
    ordinary = all(np.abs(x).max() < 2.0**_TIE_BITS for x in (*ratios, offset))
    if ordinary and not (ties_to_even and _has_ties(ratios)):
        return _fixed_point(terms, [ratio.astype(np.float64) for ratio in ratios], offset, qparams)
    parts = [
        qnn.dequantize(term.node, const(ratio), zero_point=term.zero_point)
        for term, ratio in zip(terms, ratios, strict=True)
    ]
    parts += [const(offset, "float32")] if offset.any() else []
    return nearest_codes(functools.reduce(ops.add, parts), qparams)


def nearest_codes(steps: Node, qparams: QParams) -> Node:
    """Round, with ties to even, a float tensor that has been divided by the scale.

    `qnn.quantize` would multiply by a reciprocal, which can move a value across a tie.
    """
    scale, zero_point = const(qparams.scale, "float32"), const(qparams.zero_point, qparams.dtype)
    return qnn.quantize(ops.rint(steps) * scale, scale, zero_point, bounds=qparams.bounds)


def _with_integer_bias(total: Sum) -> tuple[Sequence[Term], Array]:
    """A bias that the file has in int32 is a whole number of steps, and joins a layer's sums."""
    first, *others = total.terms
    bias = np.rint(total.offset / first.scale)
    whole = np.isclose(bias * first.scale, total.offset, rtol=2.0**-21, atol=0)
    joins = whole & (np.abs(bias) <= INT32_MAX - first.reach)
    bias = np.where(joins, bias, 0)
    if first.node.dtype != "int32" or not bias.any():
        return total.terms, total.offset
    reach = first.reach + int(np.abs(bias).max())
    biased = first._replace(node=first.node + const(bias, "int32"), low=-reach, high=reach)
    return [biased, *others], np.where(joins, 0, total.offset)


def _has_ties(ratios: Sequence[Array]) -> bool:
    """ONNX rounds a tie to even and `qnn.requantize` rounds it up, which would bias the result."""
    short = all((ratio * 2**_TIE_BITS % 1 == 0).all() for ratio in ratios)
    return short and any((ratio % 1).any() for ratio in ratios)


def _fixed_point(
    terms: Sequence[Term], ratios: Sequence[Array], offset: Array, qparams: QParams
) -> Node:
    pairs = list(zip(terms, ratios, strict=True))
    worst = sum(term.reach * np.abs(ratio) for term, ratio in pairs) + np.abs(offset)
    shift = np.floor(np.log2(INT32_MAX / (worst * 1.001 + qparams.zero_point + 1)))
    unit = np.exp2(-shift)
    error = sum(term.reach * np.abs(np.rint(r / unit) * unit - r) for term, r in pairs)
    if np.min(shift) < _TIE_BITS or np.max(error) > _NARROW_ERROR:
        largest = functools.reduce(np.maximum, map(np.abs, ratios))
        shift = np.minimum(_WIDE_FACTOR_BITS - np.ceil(np.log2(largest)), _WIDE_SHIFT)
    operands = [x for t, r in pairs for x in (t.node, const(np.rint(r * np.exp2(shift)), "int32"))]
    zero_points = [term.zero_point for term in terms]
    if offset.any():  # as the product of two int32 numbers
        shifted = offset * np.exp2(shift)
        factor = np.maximum(np.ceil(np.abs(shifted) / 2**30), 1)
        operands += [const(np.rint(shifted / factor), "int32"), const(factor, "int32")]
        zero_points.append(0)
    return qnn.requantize(
        *operands,
        const(shift, "int32"),
        zero_points=zero_points,
        out_zero_point=qparams.zero_point,
        out_scale=qparams.scale,
        bounds=qparams.bounds,
    )
