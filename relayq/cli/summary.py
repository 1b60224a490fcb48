"""A module's inputs, outputs and layers, as tables and as facts."""

from __future__ import annotations

import dataclasses
from typing import Any

import relayq
from relayq import ops
from relayq.api.model import TensorInfo
from relayq.cli.output import Result
from relayq.ir import IRModule
from relayq.report.layers import LayerRow
from relayq.report.text import noted_table, printable, scale_text, table
from relayq.report.verdict import Verdict
from relayq.runtime.state import pairs_of

_NOTABLE_TABLE_BYTES = 1 << 20


def summarize(mod: IRModule) -> Result:
    model = relayq.build(mod, target="reference")  # which compiles nothing
    inputs, outputs, layers = model.inputs, model.outputs, relayq.layers(mod)
    ends = [_end("input", t) for t in inputs] + [_end("output", t) for t in outputs]
    heading = ("layer", "operator", "precision", "multiply-adds", "input scale", "zero point")
    verdict = Verdict.of(mod, layers)
    state = {pair.output: pair.input for pair in pairs_of(mod)}
    blocks = [
        table(("", "name", "type", "scale", "zero point"), ends),
        "\n".join(printable(f"state: {output} feeds {input}") for output, input in state.items()),
        noted_table(
            (*heading, "weight scale"), list(map(_layer, layers)), ([x.reason] for x in layers)
        ),
        "\n".join([*map(printable, verdict.lines()), *_float_tables(mod, layers)]),
    ]
    sections: dict[str, list[Any]] = {"inputs": inputs, "outputs": outputs, "layers": layers}
    facts = {key: list(map(dataclasses.asdict, rows)) for key, rows in sections.items()}
    totals = {"accuracy": relayq.accuracy(mod), "shares": verdict.shares, "state": state}
    return Result("\n\n".join(filter(None, blocks)), facts | totals)


def _end(side: str, tensor: TensorInfo) -> tuple[object, ...]:
    kind = f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"
    scale = None if tensor.scale is None else scale_text(tensor.scale)
    return side, tensor.name, kind, scale, tensor.zero_point


def _layer(row: LayerRow) -> tuple[object, ...]:
    scale = row.input_scale_text
    weights = None if row.weight_scale is None else scale_text(row.weight_scale)
    return row.name, row.op, row.precision, row.macs, scale, row.input_zero_point, weights


def _float_tables(mod: IRModule, layers: list[LayerRow]) -> list[str]:
    """An embedding is no layer, but one that stays float can be most of an int8 model's file."""
    if not any(row.is_integer for row in layers):
        return []
    tables = {n.label: n.inputs[0] for n in mod.main.nodes if n.op is ops.take}
    return [
        printable(f"{name}: Its table of {x.value.nbytes:,} bytes stays float.")
        for name, x in tables.items()
        if x.is_const and x.dtype == "float32" and x.value.nbytes >= _NOTABLE_TABLE_BYTES
    ]
