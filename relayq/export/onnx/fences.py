"""Keeping a runtime's optimizer from fusions that change the result.

ONNX Runtime takes what lies between a DequantizeLinear and a QuantizeLinear as leave to compute it
more coarsely. A Sum of one operand, which is exact, hides the pattern.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from relayq.export.onnx.graph import Graph, Step, Tensor

# Optimizers move a conversion across these operators, or remove them.
_TRANSPARENT = {
    "Cast", "Clip", "Expand", "Gather", "Identity", "MaxPool", "Pad", "Relu", "Reshape", "Slice",
    "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}

# For each tensor that holds dequantized codes, the step that dequantized them.
Sources = Mapping[Tensor | None, Step]


def add_fences(graph: Graph, outer: Sources) -> None:
    sources, steps = dict(outer), []
    for step in graph.steps:
        for body in step.attrs.values():
            if isinstance(body, Graph):
                add_fences(body, sources)
        source = sources.get(step.inputs[0]) if step.inputs else None
        if step.op_type == "DequantizeLinear":
            sources[step.outputs[0]] = step
        elif source and step.op_type in _TRANSPARENT:
            sources[step.outputs[0]] = source
        elif source and _would_change(step, source, sources):
            data, *others = step.inputs
            assert data is not None
            fenced = Tensor(f"{data.hint}/fence")
            steps.append(Step("Sum", [data], [fenced]))
            step.inputs = [fenced, *others]
        steps.append(step)
    graph.steps = steps


def _would_change(step: Step, source: Step, sources: Sources) -> bool:
    if step.op_type in _LAYERS:  # float weights would be rounded to int8, with one scale
        return step.inputs[1] not in sources
    if step.op_type == "QuantizeLinear":  # two grids would become a third
        grids = ([x and x.value for x in side.inputs[1:]] for side in (step, source))
        return not all(map(np.array_equal, *grids))
    return step.op_type == "Softmax"  # QLinearSoftmax is right for one grid of its result only
