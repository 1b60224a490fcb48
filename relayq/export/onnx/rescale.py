"""A requantization as QDQ: a sum of floats, and one QuantizeLinear."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from relayq.export.onnx import codes
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.reals import Real, real_layer, real_of, scale_of, scaled, sums_of
from relayq.export.onnx.writer import Operand, Writer, emits
from relayq.ir import Array, Node
from relayq.ir.types import require
from relayq.ops import qnn
from relayq.passes.quantization.scales import QParams

# Steps that differ by more than this between channels do so on purpose, not by rounding.
_UNEVEN = 1.5

Ends = tuple[Array | float, Array | float]  # the least and the most, for all channels or for each


@emits(qnn.requantize)
def requantize(w: Writer, node: Node) -> Tensor:
    (*operands, shift), attrs = node.inputs, node.attrs
    require(all(x.is_const for x in (*operands[1::2], shift)), "its factors are not constants")
    qparams = QParams(attrs["out_scale"], attrs["out_zero_point"], attrs["bounds"])
    unit = qparams.scale * np.exp2(-shift.value.astype(np.float64))
    # Rounding down is rounding to nearest, of a value that is almost half a step lower.
    offset = np.asarray(0.0 if attrs["rounding"] else (unit - qparams.scale) / 2)
    shifts, sources, zero_points = attrs["method"] == "shift", operands[::2], attrs["zero_points"]
    factors = [np.exp2(f.value.astype(np.float64)) if shifts else f.value for f in operands[1::2]]
    gain = _evening_gain(sources, [unit * factor for factor in factors], zero_points, qparams)
    unit, offset, terms = unit / gain, offset / gain, []
    for x, factor, zero_point in zip(sources, factors, zero_points, strict=True):
        step = unit * factor
        if x.is_const:
            offset = offset + (x.value.astype(np.float64) - zero_point) * step
        else:  # the factor was rounded to a whole number
            slack = 0 if shifts else unit / 2
            layer = None if zero_point else real_layer(w, x, step, slack)
            terms.append(scaled(w, layer or real_of(w, x, zero_point, scale_of(step)), step, slack))
    kept = qparams.range[0] / gain, qparams.range[1] / gain
    parts: list[Operand] = [_rounded_apart(w, term, terms, offset, kept) for term in terms]
    parts += [offset.astype(np.float32)] if offset.any() or not terms else []
    total = functools.reduce(functools.partial(w.op, "Add"), parts)
    total = w.op("Mul", total, gain.astype(np.float32)) if gain.ndim else total
    return codes.quantized(w, w.tensor(total), qparams, node.name)


def _evening_gain(
    terms: Sequence[Node], steps: Sequence[Array], zero_points: Sequence[int], qparams: QParams
) -> Array:
    """A factor for each channel of an equalized residual sum, to leave for after the sum, or 1.

    The branch gets one scale for all channels. Without the factor, each needs as much of it.
    """
    for branch, shortcut in ((0, 1), (1, 0)) if len(terms) == 2 else ():
        sums, step = sums_of(terms[branch]), steps[shortcut]
        if sums and terms[shortcut].dtype == "uint8" and step.max() > _UNEVEN * step.min() > 0:
            own = _ends(sums.low, sums.high, steps[branch])
            other = _ends(-zero_points[shortcut], 255 - zero_points[shortcut], step)
            low, high = _needed(own, other, qparams.range)
            reach = np.maximum(np.maximum(-low, high), qparams.scale)
            return np.asarray(reach / reach.max())
    return np.ones(())


def _rounded_apart(
    w: Writer, term: Real, terms: Sequence[Real], offset: Array, kept: Ends
) -> Tensor:
    """A term of a sum, with a scale of its own if it is a layer: runtimes fuse nothing else."""
    if not term.is_layer or (len(terms) == 1 and not offset.any()):
        return term.tensor
    others = [_ends(x.low, x.high, x.step) for x in terms if x is not term]
    rest = sum((low for low, _ in others), offset), sum((high for _, high in others), offset)
    lows, highs = _needed(_ends(term.low, term.high, term.step), rest, kept)
    low, high = float(lows.min()), float(highs.max())
    if low == high:
        return term.tensor
    # One step is spare, because the zero point must be whole.
    scale = (high - low) / 254
    own = QParams(scale, int(np.ceil(-low / scale)))
    return codes.decode(w, codes.quantized(w, term.tensor, own), own)


def _needed(own: Ends, rest: Ends, kept: Ends) -> tuple[Array, Array]:
    """The values that a term can reach, and that can leave its sum with the `rest` unsaturated.

    A range that spans them clips nothing that matters, whatever the data.
    """
    low, high = np.maximum(own[0], kept[0] - rest[1]), np.minimum(own[1], kept[1] - rest[0])
    return np.minimum(low, 0), np.maximum(high, 0)


def _ends(low: Array | int, high: Array | int, step: Array) -> Ends:
    with np.errstate(invalid="ignore"):
        a, b = (np.nan_to_num(end * step, posinf=np.inf, neginf=-np.inf) for end in (low, high))
    return np.minimum(a, b), np.maximum(a, b)
