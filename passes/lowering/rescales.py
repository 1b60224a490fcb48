"""Spell rescales as plain arithmetic, with every constant an operand."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, Role, Uses, const, rule
from relayq.ops import int4, qnn
from relayq.ops.bounds import INT32_MAX, accumulator_bounds
from relayq.ops.formats import PRECISIONS, code_range
from relayq.passes.base import RulePass

_LONGEST_SHIFT = 52  # at which a zero point still fits int64


class _Term(NamedTuple):
    """One summand of a requantize: `(x + offset) * factor`, where `low <= x <= high`."""

    x: Node
    offset: Any
    factor: Array
    low: Any
    high: Any


@rule(qnn.dequantize)
def lower_dequantize(node: Node, uses: Uses) -> Node:
    """As an operand, the zero point does not make each tensor need a kernel of its own."""
    code, scale = node.inputs
    zero_point = node.attrs["zero_point"]
    steps = _as(code, "int32") - zero_point if zero_point or code.dtype in PRECISIONS else code
    return _as(steps, "float32") * scale


@rule(qnn.requantize)
def lower_requantize(node: Node, uses: Uses) -> Node | None:
    """A multiplication for each term, one addition and one shift.

    Biases, zero points and the rounding all fold into the one addend. Products may wrap on the
    way, which is harmless where the total is proved to fit 32 bits; otherwise it takes 64.
    """
    *operands, shift_node = node.inputs
    if not all(constant.is_const for constant in (*operands[1::2], shift_node)):
        return None
    attrs, shift = node.attrs, shift_node.value.astype(np.int64)
    shifts_only = attrs["method"] == "shift"
    counts, terms = [factor.value for factor in operands[1::2]], _terms(node)
    half = (1 << shift) >> 1 if attrs["rounding"] else 0
    final = half + (attrs["out_zero_point"] << shift)
    dtype = "int32" if _fits_int32(terms, final) and shift.max() < 32 else "int64"

    def constant(value: Any) -> Node:
        return const(np.asarray(value).astype(dtype))

    def scaled(x: Node, count: Array) -> Node:
        if not shifts_only:
            return _as(x, dtype) * constant(count)
        return ops.left_shift(_as(x, dtype), constant(count))

    total = functools.reduce(operator.add, map(scaled, (term.x for term in terms), counts))
    addend = sum(term.offset * term.factor for term in terms)
    if attrs["rounding"] == "TONEAREST":
        total, addend = total + constant(addend), 0
        # -1 where the total is negative and some bits are dropped, else 0.
        total += ops.bitwise_and(ops.right_shift(total, constant(63)), constant(-1 * (shift > 0)))
    total = ops.right_shift(total + constant(addend + final), constant(shift))
    return _saturated(total, attrs["bounds"])


@rule(qnn.requantize)
def lower_to_high_word(node: Node, uses: Uses) -> Node | None:
    """A 32-bit core has long products, and no long shift.

    So a total that needs 64 bits is moved up until the shift would drop its whole low word.
    """
    attrs, (*operands, shift_node) = node.attrs, node.inputs
    is_plain = attrs["method"] == "multiply" and attrs["rounding"] != "TONEAREST"
    if not is_plain or not all(x.is_const for x in (*operands[1::2], shift_node)):
        return None
    terms, shift = _terms(node), shift_node.value.astype(np.int64)
    final = ((1 << shift) >> 1 if attrs["rounding"] else 0) + (attrs["out_zero_point"] << shift)
    if shift.max() > _LONGEST_SHIFT or (_fits_int32(terms, final) and shift.max() < 32):
        return None
    raised = np.maximum(33 - shift, 0)
    products = []
    for x, zero_point, term in zip(operands[::2], attrs["zero_points"], terms, strict=False):
        if x.is_const:
            final = final + (x.value.astype(np.int64) - zero_point) * term.factor
            continue
        # The factor takes what it can of the move, and the tensor takes the rest.
        rest = int(np.maximum(raised - _spare_bits(term.factor), 0).max())
        ends = (np.add(end, term.offset + zero_point) for end in (term.low, term.high))
        if rest > min(min(_spare_bits(end).min() for end in ends), raised.min()):
            return None
        wide = _as(ops.left_shift(_as(x, "int32"), const(rest)) if rest else x, "int64")
        products.append(wide * const(term.factor << raised - rest, "int64"))
        final = final - zero_point * term.factor
    reach = sum(
        np.maximum(-t.low - t.offset, t.high + t.offset) * np.abs(t.factor * 1.0) for t in terms
    )
    if not products or np.any((reach + np.abs(final)) * np.exp2(raised) > 2.0**62):
        return None
    total, final = functools.reduce(operator.add, products), np.asarray(final << raised)
    if (final & 0xFFFFFFFF).any():
        total, final = total + const(final, "int64"), final * 0
    high = _as(ops.right_shift(total, const(32, "int64")), "int32") + const(final >> 32, "int32")
    return _saturated(ops.right_shift(high, const(shift + raised - 32, "int32")), attrs["bounds"])


def _spare_bits(x: Any) -> Array:
    """How far each number can move left within int32."""
    return np.asarray(31 - np.frexp(np.abs(x))[1])


def _saturated(total: Node, bounds: tuple[int, int]) -> Node:
    codes = ops.saturate(total, dtype="uint8")
    if bounds == (0, 255):
        return codes
    low, high = (const(bound, "uint8") for bound in bounds)
    return ops.minimum(ops.maximum(codes, low), high)


def total_fits_int32(requantize: Node) -> bool:
    """Whether the sum that a requantize rounds is proved to be an int32."""
    is_steady = all(
        constant.is_const for constant in (*requantize.inputs[1::2], requantize.inputs[-1])
    )
    return is_steady and _fits_int32(_terms(requantize), np.zeros(()))


def _terms(requantize: Node) -> list[_Term]:
    counts = [factor.value.astype(np.int64) for factor in requantize.inputs[1::2]]
    factors = [1 << count for count in counts] if requantize.attrs["method"] == "shift" else counts
    return list(map(_term, requantize.inputs[:-1:2], requantize.attrs["zero_points"], factors))


def _term(x: Node, zero_point: int, factor: Array) -> _Term:
    if x.op is ops.add and x.inputs[1].is_const and x.inputs[0].shape == x.shape:
        sums, bias = x.inputs[0], x.inputs[1].value.astype(np.int64)
        low, high = _bounds(sums)
        limits = np.iinfo(x.dtype)
        if (low + bias >= limits.min).all() and (high + bias <= limits.max).all():
            return _Term(sums, bias - zero_point, factor, low, high)
    return _Term(x, -zero_point, factor, *_bounds(x))


def _bounds(x: Node) -> tuple[Any, Any]:
    """The least and greatest values of an integer tensor, by channel where they differ."""
    if x.is_const:
        return x.value.astype(np.int64), x.value.astype(np.int64)
    if x.op in qnn.FORMS.values() and x.op.quantization is Role.AVERAGE:
        zero_point = x.attrs["zero_point"]
        return -zero_point << qnn.AVERAGE_BITS, 255 - zero_point << qnn.AVERAGE_BITS
    is_layer = x.op in (qnn.conv, qnn.conv_transpose, qnn.dense)
    if is_layer and (x.inputs[1].is_const or int4.is_packed(x.inputs[1])):
        data, weights = x.inputs
        codes = weights.value if weights.is_const else int4.codes_of(weights)
        low, high = accumulator_bounds(codes, x.attrs["zero_point"], code_range(data.dtype))
        trailing = (1,) * (0 if x.attrs.get("channels_last", True) else x.rank - 2)
        return low.reshape(-1, *trailing), high.reshape(-1, *trailing)
    return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max


def _fits_int32(terms: list[_Term], final: Array) -> bool:
    # In float64, which cannot wrap, and is exact wherever the answer is in doubt.
    ends = [[(end + t.offset) * t.factor.astype(float) for end in (t.low, t.high)] for t in terms]
    least, greatest = (sum(pick(*pair) for pair in ends) for pick in (np.minimum, np.maximum))
    return bool(np.all(least >= -INT32_MAX) and np.all(greatest + final <= INT32_MAX))


def _as(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


class LowerRescales(RulePass):
    """Turn `qnn.requantize` and `qnn.dequantize` into multiplications, additions and shifts."""

    rules = (lower_requantize, lower_dequantize)


class LowerRescalesInWords(RulePass):
    """For a 32-bit core. `LowerRescales` takes those that this leaves."""

    rules = (lower_to_high_word,)
