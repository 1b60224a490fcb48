"""Modules that take a camera's pixels, and prepare them themselves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.errors import Error
from relayq.ir import (
    Array,
    Function,
    IRModule,
    Node,
    TensorType,
    const,
    substitute,
    transform,
    variable,
)
from relayq.ops import qnn
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.attributes import BOUNDS
from relayq.passes.quantization.preparations import (
    CAMERA,
    Preparation,
    preparations_of,
    with_preparations,
)
from relayq.passes.quantization.realization.given_rescale import rescale
from relayq.passes.quantization.realization.values import Sum, Term
from relayq.passes.quantization.scales import QParams

_CODES = (0, 255)
# The most, in steps of a pixel, that taking pixels as codes may move a value. So does any rounding.
_HALF_STEP = 0.501


def foldable(mod: IRModule) -> list[Preparation]:
    """Those of its float inputs, as they will be once folded. There must be one."""
    floats = {param.label for param in mod.main.params if param.dtype == "float32"}
    chosen = [
        x._replace(is_folded=True) for x in preparations_of(mod).values() if x.input in floats
    ]
    if not chosen:
        raise Error(
            "fold_preprocessing needs pictures for a float input: calibrate on relayq.data.load's "
            "dataset of them, or on --data"
        )
    return chosen


def taking_pixels(mod: IRModule) -> IRModule:
    """Each float input of pictures becomes uint8, in RGB, with the channels last."""
    chosen = foldable(mod)
    main = _with_exact_codes(with_prefixes(mod.main, chosen))
    # No pixel is out of range.
    bounds = [row for row in mod.attrs.get(BOUNDS, ()) if row[0] not in {x.input for x in chosen}]
    attrs = {key: value for key, value in mod.attrs.items() if key != BOUNDS}
    attrs |= {BOUNDS: tuple(bounds)} if bounds else {}
    return with_preparations(IRModule({"main": main}, attrs), chosen)


def with_prefixes(function: Function, preparations: Iterable[Preparation]) -> Function:
    """It prepares the pixels itself, in float."""
    folded = {each.input: each for each in preparations if each.is_folded}
    params, prepared = list(function.params), {}
    for index, param in enumerate(function.params):
        if (each := folded.get(param.label)) is None:
            continue
        own = list(each.layout)
        order = [axis for axis in CAMERA if axis in own] if "F" not in own else own
        shape = tuple(param.shape[own.index(axis)] for axis in order)
        x = params[index] = variable(param.name, TensorType(shape, "uint8"))
        if list(each.channels) != sorted(each.channels):
            x = ops.take(x, const(each.channels, "int64"), axis=x.rank - 1)
        x = ops.cast(x, dtype="float32") * const(each.gain, "float32") + const(
            each.offset, "float32"
        )
        prepared[param] = ops.transpose(x, axes=list(map(order.index, own))) if own != order else x
    outputs = substitute(function.outputs, prepared)
    return Function(params, outputs, function.output_names, function.conditions)


class _Affine(NamedTuple):
    """A float tensor that is `pixels * gain + offset`. The two arrays have its rank."""

    pixels: Node
    gain: Array
    offset: Array

    @property
    def qparams(self) -> QParams | None:
        """One on which the pixels are the codes."""
        if np.ptp(self.gain) or np.ptp(self.offset) or not self.gain.flat[0] > 0:
            return None
        zero = float(-self.offset.flat[0] / self.gain.flat[0])
        zero_point = int(np.clip(round(zero), *_CODES))
        is_near = abs(zero - zero_point) < _HALF_STEP
        return QParams(float(np.float32(self.gain.flat[0])), zero_point) if is_near else None


def _affines(function: Function) -> dict[Node, _Affine]:
    found: dict[Node, _Affine] = {}
    pixels = {param for param in function.params if param.dtype == "uint8"}
    for node in (x for x in function.nodes if x.inputs):
        x, *others = node.inputs
        if x in pixels and node.op is ops.take:
            pixels.add(node)
        elif x in pixels and node.op is ops.cast and node.dtype == "float32":
            found[node] = _Affine(x, np.ones([1] * x.rank), np.zeros([1] * x.rank))
        elif x in found and all(y.is_const for y in others) and (new := _next(node, found[x])):
            found[node] = new
    return found


def _next(node: Node, x: _Affine) -> _Affine | None:
    pixels, gain, offset = x
    if node.op in (ops.add, ops.subtract, ops.multiply) and node.shape == pixels.shape:
        value = node.inputs[1].value
        if not np.isfinite(value).all():
            return None
        gain = gain * value if node.op is ops.multiply else gain
        return _Affine(pixels, gain, node.op.evaluate(offset, value.astype(np.float64)))
    if node.op is ops.transpose:
        axes = node.attrs["axes"]
        return _Affine(node.with_inputs([pixels]), gain.transpose(axes), offset.transpose(axes))
    if node.op in (ops.reshape, ops.strided_slice) and not (np.ptp(gain) or np.ptp(offset)):
        ones = np.ones([1] * node.rank)
        return _Affine(node.with_inputs([pixels]), gain.flat[0] * ones, offset.flat[0] * ones)
    return None


def _with_exact_codes(calibrated: Function) -> Function:
    """Where all channels are scaled alike, the first layer's scale becomes that of a pixel."""
    affines = _affines(calibrated)

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        found = fake_quant.qparams_of(old)
        is_free = found is not None and found.bounds == _CODES and old.inputs[0] in affines
        qparams = affines[old.inputs[0]].qparams if is_free else None
        constants = fake_quant.on_activation(inputs[0], qparams).inputs if qparams else inputs
        return old.with_inputs(constants)

    return transform(calibrated, visit)


def with_integer_prefixes(realized: Function) -> Function:
    """The first codes are made from the pixels with no float, or are the pixels themselves."""
    affines = _affines(realized)

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node = old.with_inputs(inputs)
        if old.op is qnn.conv:
            return _reading_in_order(node)
        is_static = old.op is qnn.quantize and all(x.is_const and not x.rank for x in inputs[1:])
        if not (is_static and old.dtype == "uint8" and (x := affines.get(old.inputs[0]))):
            return node
        qparams = QParams(float(inputs[1].value), int(inputs[2].value), old.attrs["bounds"])
        if qparams == x.qparams:
            return x.pixels
        total = Sum(terms=(Term(x.pixels, 0, x.gain, *_CODES),), offset=x.offset)
        return rescale(total, qparams, ties_to_even=False)

    return transform(realized, visit)


def _reading_in_order(conv: Node) -> Node:
    """The weights take on the order of the channels."""
    moved, weights = conv.inputs
    taken = moved.inputs[0] if moved.op is ops.transpose else moved
    is_plain = weights.is_const and conv.attrs["groups"] == 1 and not conv.attrs["channels_last"]
    if not (is_plain and taken.op is ops.take and taken is not moved and taken.inputs[1].is_const):
        return conv
    pixels, channels = taken.inputs[0], taken.inputs[1].value
    length = pixels.shape[taken.attrs["axis"]]
    is_permutation = channels.shape == (length,) and set(channels) == set(range(len(channels)))
    if taken.attrs["axis"] != moved.attrs["axes"][1] or not is_permutation:
        return conv
    reordered = const(weights.value[:, np.argsort(channels)]).replace(name=weights.name)
    return conv.with_inputs([moved.with_inputs([pixels]), reordered])
