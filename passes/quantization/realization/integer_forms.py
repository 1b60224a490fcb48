"""Realize rules: the integer form of each operator, given the forms of its inputs.

A rule that gives None leaves its node in float, on dequantized inputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, Role, const
from relayq.ops import int4, qnn, recurrent
from relayq.ops.formats import Scale
from relayq.ops.simulation import bias_correction
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_axis, channel_shape
from relayq.passes.quantization.realization.softmax import has_integer_softmax, integer_softmax
from relayq.passes.quantization.realization.values import (
    UNLIMITED,
    Accumulator,
    Codes,
    Rows,
    Sum,
    Term,
    Value,
    Wide,
)
from relayq.passes.quantization.registry import Registry
from relayq.passes.quantization.scales import QParams, power2_above
from relayq.passes.quantization.weights import Weights

_MOST_TERMS = 4
# Where every rescale is a shift, a constant factor is an integer of this many bits.
_FACTOR_BITS = 10


class Context(Protocol):
    """What a rule may ask of the pass. The nodes are those of the annotated graph."""

    config: QConfig

    def as_float(self, node: Node) -> Node: ...

    def as_codes(self, node: Node, qparams: QParams) -> Codes: ...

    def next_qparams(self, node: Node) -> QParams | None:
        """The parameters with which the node's only reader rounds it."""


RealizeRule = Callable[[Node, Sequence[Value], Context], Value | None]
realize_rule: Registry[RealizeRule] = Registry()


@realize_rule(Role.LAYER)
def _layer(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    if node.op not in qnn.FORMS:
        return None
    data, weights = inputs[0], fake_quant.weights_of(node.inputs[1])
    if weights and fake_quant.run_time_scale_of(node.inputs[0]) is Scale.SAMPLE:
        return _by_samples(node, weights, context)
    if weights is None or not isinstance(data, Codes | Wide | Rows):
        return None
    return Sum(Accumulator(node, data, weights))


def _by_samples(node: Node, weights: Weights, context: Context) -> Sum:
    """A kernel pads with a zero point known in advance, so a convolution's floats are padded."""
    x, padding = context.as_float(node.inputs[0].inputs[0]), list(node.attrs["padding"])
    attrs = dict(node.attrs)
    if node.op is ops.conv and any(amount != 0 for pair in padding for amount in pair):
        padding.insert(channel_axis(node) - 1, (0, 0))
        x, attrs["padding"] = ops.pad(x, pad_width=[(0, 0), *padding]), ()
    rows = Rows(*fake_quant.quantize_at_run_time(x, Scale.SAMPLE, channel_axis(node)))
    return Sum(Accumulator(node.replace(inputs=[x, node.inputs[1]], attrs=attrs), rows, weights))


@realize_rule(*recurrent.INTEGER_FORMS)
def _recurrence(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    weights = fake_quant.weights_of(node.inputs[1])
    if weights is None:
        return None
    gates, _, *others = map(context.as_float, node.inputs)
    scale = np.broadcast_to(weights.scale.ravel(), len(weights.stored))
    form = recurrent.INTEGER_FORMS[node.op]
    return form(
        gates, weights.node(weights.codes()), *others, **node.attrs, weight_scale=scale.copy()
    )


@realize_rule(Role.SAME_SCALE)
def _move(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    data = inputs[0]
    if not isinstance(data, Codes):
        return None
    return Codes(
        node.with_inputs([data.node, *map(context.as_float, node.inputs[1:])]), data.qparams
    )


@realize_rule(ops.pad)
def _pad(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    """The border gets the code of its value, if there is one near it."""
    data, value = inputs[0], node.attrs["pad_value"]
    if not isinstance(data, Codes):
        return None
    low, high = data.qparams.range
    same_later = context.next_qparams(node) == data.qparams
    if not (same_later or low <= value <= high):
        return None
    attrs = {**node.attrs, "pad_value": int(data.qparams.encode(value))}
    return Codes(node.replace(inputs=[data.node], attrs=attrs), data.qparams)


@realize_rule(ops.take)
def _take(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    """Only the rows that are looked up are dequantized."""
    table = fake_quant.weights_of(node.inputs[0])
    if table is None or node.attrs["axis"] != 0:
        return _move(node, inputs, context)
    indices = context.as_float(node.inputs[1])
    codes, scale = table.node(table.codes()), const(table.scale)
    rows = _packed_rows(codes, indices) if table.groups else ops.take(codes, indices, axis=0)
    scale = ops.take(scale, indices, axis=0) if table.scale.ndim else scale
    return qnn.dequantize(rows, scale)


def _packed_rows(table: Node, indices: Node) -> Node:
    """Only the rows that are looked up are unpacked, too."""
    (packed, multipliers), length = table.inputs, table.attrs["shape"][1]
    factors = int4.columns_at(multipliers, indices, np.arange(length) // table.attrs["group_size"])
    weights = int4.nibbles_at(packed, indices, length) - int4.OFFSET
    return weights * ops.cast(factors, dtype="int32")


@realize_rule(Role.JOIN)
def _join(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    """Each part is rounded straight to the scale of the whole."""
    all_qparams = {part.qparams if isinstance(part, Codes) else None for part in inputs}
    qparams = next(iter(all_qparams)) if len(all_qparams) == 1 else context.next_qparams(node)
    if qparams is None:
        return None
    return Codes(
        node.with_inputs([context.as_codes(x, qparams).node for x in node.inputs]), qparams
    )


@realize_rule(Role.AVERAGE)
def _average(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    data = inputs[0]
    if not isinstance(data, Codes) or node.op not in qnn.FORMS:
        return None
    codes, finer = Term.of(data), 2**qnn.AVERAGE_BITS
    attrs = {**node.attrs, "zero_point": codes.zero_point}
    average = Node(qnn.FORMS[node.op], [codes.node], attrs, origin=node.origin)
    return Sum(
        terms=(Term(average, 0, codes.scale / finer, codes.low * finer, codes.high * finer),)
    )


@realize_rule(ops.softmax)
def _softmax(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    data = inputs[0]
    if not (
        context.config.for_microcontroller and isinstance(data, Codes) and has_integer_softmax(node)
    ):
        return None
    return Sum(terms=(integer_softmax(data.node, data.qparams.scale, node.attrs["axis"]),))


@realize_rule(Role.CLAMP)
def _clamp(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    """A clamp does to a sum's limits what it does to any value."""
    total = _as_sum(inputs[0])
    if total is None:
        return None
    low, high = node.op.evaluate(np.array(total.limits), **node.attrs).tolist()
    return dataclasses.replace(total, limits=(low, high))


@realize_rule(ops.add, ops.subtract, bias_correction)
def _sum(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    left, right = map(_as_sum, inputs)
    if right is not None and node.op is ops.subtract:
        right = _scaled(right, np.array(-1.0), context.config)
    if left is None or right is None or {left.limits, right.limits} != {UNLIMITED}:
        return None
    if left.accumulator and right.accumulator:
        return None
    layer, terms = left.accumulator or right.accumulator, left.terms + right.terms
    total = Sum(layer, terms, left.offset + right.offset)
    return total if _is_one_rescale(total, node) else None


@realize_rule(ops.multiply)
def _product(node: Node, inputs: Sequence[Value], context: Context) -> Value | None:
    left, right = inputs
    if isinstance(left, Codes) and isinstance(right, Codes):
        a, b = Term.of(left), Term.of(right)
        reach = a.reach * b.reach
        return Sum(terms=(Term(a.centred() * b.centred(), 0, a.scale * b.scale, -reach, reach),))
    total = None if isinstance(left, Node) else _as_sum(left)
    if total is None or not (isinstance(right, Node) and right.is_const):
        return None
    finite = np.isfinite(right.value).all()
    qparams = context.next_qparams(node)
    if finite and context.config.adaptive and qparams and total.accumulator:
        return _with_gain(total, right.value.astype(np.float64), node, qparams)
    total = _scaled(total, right.value.astype(np.float64), context.config) if finite else None
    return total if total and _is_one_rescale(total, node) else None


def _with_gain(total: Sum, gain: Array, node: Node, qparams: QParams) -> Sum | None:
    """A positive gain commutes with a ReLU, so it can join each channel's multiplier."""
    assert total.accumulator is not None
    _, data, weights = total.accumulator
    low, high = total.limits
    if low == 0 and high * gain.min() > qparams.range[1] - qparams.scale / 2:  # the codes end there
        total = dataclasses.replace(total, limits=(0, np.inf))
    commutes = total.limits in (UNLIMITED, (0, np.inf)) and (gain > 0).all()
    if not (commutes and isinstance(data, Codes) and weights.scale.ndim):
        return None
    by_channel = _is_one_rescale(dataclasses.replace(total, offset=gain), node)
    return dataclasses.replace(total, gain=gain) if by_channel else None


def _as_sum(value: Value) -> Sum | None:
    if isinstance(value, Codes):
        return Sum(terms=(Term.of(value),))
    if isinstance(value, Node) and value.is_const and value.dtype == "float32":
        return Sum(offset=value.value.astype(np.float64))
    return value if isinstance(value, Sum) else None


def _scaled(total: Sum, factor: Array, config: QConfig) -> Sum | None:
    if total.accumulator or total.limits != UNLIMITED:
        return None
    terms = [term._replace(scale=term.scale * factor) for term in total.terms]
    if config.shifts_only and not (np.frexp(factor)[0] == 0.5).all():
        if any(term.reach > 255 for term in total.terms):
            return None
        terms = [_multiplied(term, factor) for term in total.terms]
    return Sum(terms=tuple(terms), offset=total.offset * factor)


def _multiplied(term: Term, factor: Array) -> Term:
    """The product as integers, with a scale that is still a power of two."""
    step = power2_above(np.where(factor == 0, 1, np.abs(factor))) / 2**_FACTOR_BITS
    product = term.centred() * const(np.rint(factor / step), "int32")
    reach = term.reach << _FACTOR_BITS
    return Term(product, 0, term.scale * step, -reach, reach)


def _is_one_rescale(total: Sum, node: Node) -> bool:
    """Whether the sum is short, and its constants vary with nothing but a layer's channels."""
    if len(total.terms) > _MOST_TERMS or np.isnan(total.offset).any():
        return False
    if total.accumulator is None:
        return any(term.node.shape == node.shape for term in total.terms)
    layer = total.accumulator.layer
    trailing = len(channel_shape(layer))
    constants = (total.offset, *(term.scale for term in total.terms))
    by_channel = all(c.size == 1 or c.shape[-trailing:][:1] == (c.size,) for c in constants)
    aligned = all(c.size == 1 or c.ndim >= trailing for c in constants)
    return by_channel and aligned and layer.shape == node.shape
