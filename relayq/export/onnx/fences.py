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
    sources, steps, exposed = dict(outer), [], _moved_outputs(graph)
    for step in graph.steps:
        for body in step.attrs.values():
            if isinstance(body, Graph):
                add_fences(body, sources)
        source = sources.get(step.inputs[0]) if step.inputs else None
        if step.op_type == "DequantizeLinear":
            sources[step.outputs[0]] = step
        elif source and step.op_type in _TRANSPARENT:
            sources[step.outputs[0]] = source
        elif (source and _would_change(step, source, sources)) or (
            step.op_type == "QuantizeLinear" and step.inputs[0] in exposed
        ):
            data, *others = step.inputs
            assert data is not None
            fenced = Tensor(f"{data.hint}/fence")
            steps.append(Step("Sum", [data], [fenced]))
            step.inputs = [fenced, *others]
        steps.append(step)
    graph.steps = steps


def _moved_outputs(graph: Graph) -> set[Tensor | None]:
    """The tensors whose rounding an optimizer would move to before one of the graph's outputs."""
    outputs = {tensor for tensor, _ in graph.outputs}
    found: set[Tensor | None] = set()
    for step in graph.steps:
        if step.op_type in _TRANSPARENT and (step.outputs[0] in outputs or step.inputs[0] in found):
            found.add(step.outputs[0])
    return found


def _would_change(step: Step, source: Step, sources: Sources) -> bool:
    if step.op_type in _LAYERS:  # float weights would be rounded to int8, with one scale
        return step.inputs[1] not in sources
    if step.op_type == "QuantizeLinear":  # two scales would become a third
        all_qparams = ([x and x.value for x in side.inputs[1:]] for side in (step, source))
        return not all(map(np.array_equal, *all_qparams))
    return step.op_type == "Softmax"  # QLinearSoftmax is right for one scale of its result only
