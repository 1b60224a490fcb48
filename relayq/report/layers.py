"""One row for each layer of the source model: its precision, the reason, and its scales."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from relayq import ops
from relayq.ir import Array, IRModule, Origin, Sizes, require_module
from relayq.ops.linear import attention_macs
from relayq.passes.quantization import markers
from relayq.passes.quantization.attributes import REASONS, SIZES
from relayq.passes.quantization.layers import Layer, count, find_layers, name_layers, node_macs
from relayq.passes.quantization.source_units import SourceUnits
from relayq.report.text import printable


@dataclass(frozen=True, eq=False)
class LayerRow:
    """A convolution, matrix product or recurrent layer. A float layer has no scales."""

    name: str
    op: str
    precision: str  # "int8" when an integer kernel does the multiplications, else "float32"
    reason: str
    macs: int
    weight_scale: Array | None = field(default=None, repr=False)
    # One for each channel where the input was equalized; None where it is found at run time.
    input_scale: float | Array | None = None
    input_zero_point: int | None = None


class LayerTable(list[LayerRow]):
    """A list of rows that prints as a table."""

    def __repr__(self) -> str:
        cells = [("layer", "operator", "precision", "multiply-adds", "reason")]
        cells += [
            (printable(row.name), row.op, row.precision, f"{row.macs:,}", printable(row.reason))
            for row in self
        ]
        a, b, c, d = (max(len(line[column]) for line in cells) for column in range(4))
        return "\n".join(
            f"{name:<{a}}  {op:<{b}}  {precision:<{c}}  {macs:>{d}}  {reason}"
            for name, op, precision, macs, reason in cells
        )


def layers(qmod: IRModule) -> LayerTable:
    """The layers of a module, quantized or not, in order of execution."""
    mod = name_layers(require_module(qmod))
    reasons, sizes = dict(mod.attrs.get(REASONS, ())), dict(mod.attrs.get(SIZES, ()))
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
        yield _integer_row(layer, macs)
        return
    reason = reasons.get(layer.name, "The module is not quantized.")
    if any(map(markers.weights_of, node.inputs)):
        reason = "Its rounding to int8 is only simulated."
    if node.op is not ops.attention:
        yield LayerRow(layer.name, layer.kind, "float32", reason, macs)
        return
    if node.attrs["coarse"]:
        reason += " On the CPU they are rounded to int16 for it."
    second = node.attrs.get("second_origin")
    names = (layer.name, Origin(*second).layer if second else f"{layer.name}/values")
    for name, product in zip(names, attention_macs(node), strict=True):
        yield LayerRow(name, "nn.batch_matmul", "float32", reason, count(product, sizes))


def _integer_row(layer: Layer, macs: int) -> LayerRow:
    attrs = layer.nodes[0].attrs
    scale = attrs.get("input_scale")
    zero_point = None if scale is None else attrs["zero_point"]
    reason = "Its input has one scale, fixed in advance."
    if scale is None:
        reason = "Its input is scaled at run time, from the range of each row, sample or batch."
    weight_scale = None if attrs["weight_scale"] is None else np.array(attrs["weight_scale"])
    return LayerRow(layer.name, layer.kind, "int8", reason, macs, weight_scale, scale, zero_point)
