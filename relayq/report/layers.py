"""One row for each layer of the source model: its precision, the reason, and its scales."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from relayq import ops
from relayq.ir import Array, IRModule, Origin, Sizes, require_module
from relayq.ops import int4
from relayq.ops.formats import PRECISIONS
from relayq.ops.linear import attention_macs
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.attributes import SIZES
from relayq.passes.quantization.layers import Layer, count, find_layers, name_layers, node_macs
from relayq.passes.quantization.recipe import choices_of
from relayq.passes.quantization.source_units import SourceUnits
from relayq.report.text import noted_table, scale_text


@dataclass(frozen=True, eq=False)
class LayerRow:
    """A convolution, matrix product or recurrent layer. Attention has two rows.

    Attributes:
        name: As in the source model.
        op: Relay's name for its operator.
        precision: What its kernel multiplies: `"int8"`, `"int16"` or `"float32"`.
        reason: Why, in a sentence.
        macs: Multiply-adds, with each symbolic size at its largest in the data, or else 1.
        weight_scale: None for a float layer. It leaves out the gains of equalized inputs.
        input_scale: None for a float layer, and where it is found at run time. An equalized input
            has one for each channel.
        input_zero_point: None in the same cases.
        weight_bits: Of each stored weight; None if it has no weights.
    """

    name: str
    op: str
    precision: str
    reason: str
    macs: int
    weight_scale: Array | None = field(default=None, repr=False)
    input_scale: float | Array | None = None
    input_zero_point: int | None = None
    weight_bits: int | None = None

    @property
    def is_integer(self) -> bool:
        return self.precision in PRECISIONS.values()

    @property
    def input_scale_text(self) -> str | None:
        if self.input_scale is None:
            return "at run time" if self.is_integer else None
        return scale_text(self.input_scale)


class LayerTable(list[LayerRow]):
    """A list of rows that prints as a table."""

    def __repr__(self) -> str:
        heading = ("layer", "operator", "precision", "multiply-adds")
        cells = [(row.name, row.op, row.precision, row.macs) for row in self]
        return noted_table(heading, cells, ([row.reason] for row in self)) or "no layers"


def layers(qmod: IRModule) -> LayerTable:
    """The layers of a module, quantized or not, in order of execution."""
    mod = name_layers(require_module(qmod))
    reasons = {name: choice.reason for name, choice in choices_of(mod).items()}
    sizes = dict(mod.attrs.get(SIZES, ()))
    rows = (row for layer in find_layers(mod.main) for row in _rows(layer, reasons, sizes))
    units = SourceUnits(mod)
    return LayerTable(_in_source_units(row, units) for row in rows)


def _in_source_units(row: LayerRow, units: SourceUnits) -> LayerRow:
    if row.weight_scale is None or row.input_scale is None:
        return row
    return replace(
        row,
        weight_scale=units.weight_scale(row.name, row.weight_scale),
        input_scale=units.input_scale(row.name, float(row.input_scale)),
    )


def _rows(layer: Layer, reasons: Mapping[str, str], sizes: Sizes) -> Iterator[LayerRow]:
    node = layer.nodes[-1]
    macs = sum(node_macs(part, sizes) for part in layer.nodes)
    if all("weight_scale" in part.attrs for part in layer.nodes):
        yield _integer_row(layer, macs, reasons.get(layer.name, ""))
        return
    reason = reasons.get(layer.name) or "The module is not quantized."
    if any(map(fake_quant.weights_of, node.inputs)):
        reason = "Its rounding to int8 is only simulated."
    if node.op is not ops.attention:
        bits = next((8 * x.value.itemsize for x in node.inputs[1:2] if x.is_const), None)
        bits = 4 if any(x.op is ops.blocks.dequantize for x in node.inputs[1:2]) else bits
        yield LayerRow(layer.name, layer.kind, "float32", reason, macs, weight_bits=bits)
        return
    precision = "int16" if node.attrs["coarse"] else "float32"
    second = node.attrs.get("second_origin")
    names = (layer.name, Origin(*second).layer if second else f"{layer.name}/values")
    for name, product in zip(names, attention_macs(node), strict=True):
        yield LayerRow(name, "nn.batch_matmul", precision, reason, count(product, sizes))


def _integer_row(layer: Layer, macs: int, chosen_because: str) -> LayerRow:
    attrs = layer.nodes[0].attrs
    scale = attrs.get("input_scale")
    zero_point = None if scale is None else attrs["zero_point"]
    reason = "Its input has one scale, fixed in advance."
    if scale is None:
        reason = "Its input is scaled at run time, from the range of each row, pixel or sample."
    weight_scale = None if attrs["weight_scale"] is None else np.array(attrs["weight_scale"])
    # A recurrence takes floats, and rounds them itself.
    precision = PRECISIONS.get(layer.nodes[0].inputs[0].dtype, "int8")
    weights, bits = layer.nodes[0].inputs[1], 8
    if weights.op is int4.unpack:
        bits = 4
        reason += f" Its weights have 4 bits, in groups of {weights.attrs['group_size']}."
    reason = f"{reason} {chosen_because}".rstrip()
    return LayerRow(
        layer.name, layer.kind, precision, reason, macs, weight_scale, scale, zero_point, bits
    )
