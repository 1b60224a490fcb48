"""A module's inputs, outputs and layers, as tables and as facts."""

from __future__ import annotations

import dataclasses
from typing import Any

import relayq
from relayq import ops
from relayq.cli.output import Result
from relayq.ir import IRModule
from relayq.model import TensorInfo
from relayq.report.layers import LayerRow
from relayq.report.text import printable, scale_text, table

_NOTABLE_TABLE_BYTES = 1 << 20


def summarize(mod: IRModule) -> Result:
    model = relayq.build(mod, target="reference")  # which compiles nothing
    inputs, outputs, layers = model.inputs, model.outputs, relayq.layers(mod)
    ends = [_end("input", t) for t in inputs] + [_end("output", t) for t in outputs]
    heading = ("layer", "operator", "precision", "multiply-adds", "input scale", "zero point")
    blocks = [
        table(("", "name", "type", "scale", "zero point"), ends),
        table((*heading, "weight scale"), list(map(_layer, layers))),
        "\n".join([coverage(layers), *_float_reasons(layers), *_float_tables(mod, layers)]),
    ]
    sections: dict[str, list[Any]] = {"inputs": inputs, "outputs": outputs, "layers": layers}
    facts = {key: list(map(dataclasses.asdict, rows)) for key, rows in sections.items()}
    return Result("\n\n".join(filter(None, blocks)), facts)


def coverage(layers: list[LayerRow]) -> str:
    integer = [row for row in layers if row.precision == "int8"]
    share = sum(row.macs for row in integer) / max(sum(row.macs for row in layers), 1)
    return f"{len(integer)} of {len(layers)} layers are int8: {share:.1%} of the multiply-adds."


def _end(side: str, tensor: TensorInfo) -> tuple[object, ...]:
    kind = f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"
    scale = None if tensor.scale is None else scale_text(tensor.scale)
    return side, tensor.name, kind, scale, tensor.zero_point


def _layer(row: LayerRow) -> tuple[object, ...]:
    unfixed = "per row" if row.precision == "int8" else None
    scale = unfixed if row.input_scale is None else scale_text(row.input_scale)
    weights = None if row.weight_scale is None else scale_text(row.weight_scale)
    return row.name, row.op, row.precision, row.macs, scale, row.input_zero_point, weights


def _float_reasons(layers: list[LayerRow]) -> list[str]:
    names: dict[str, list[str]] = {}
    for row in layers:
        if row.precision != "int8":
            names.setdefault(row.reason, []).append(row.name)
    return [
        printable(f"{same[0]}{f' and {len(same) - 1} more' * (len(same) > 1)}: {reason}")
        for reason, same in names.items()
    ]


def _float_tables(mod: IRModule, layers: list[LayerRow]) -> list[str]:
    """An embedding is no layer, but one that stays float can be most of an int8 model's file."""
    if not any(row.precision == "int8" for row in layers):
        return []
    tables = {n.label: n.inputs[0] for n in mod.main.nodes if n.op is ops.take}
    return [
        printable(f"{name}: Its table of {x.value.nbytes:,} bytes stays float.")
        for name, x in tables.items()
        if x.is_const and x.dtype == "float32" and x.value.nbytes >= _NOTABLE_TABLE_BYTES
    ]
