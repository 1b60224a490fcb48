"""An estimate of a file's time in ONNX Runtime, from the kernels that it will fuse."""

from __future__ import annotations

from collections import defaultdict

from relayq.errors import PerformanceWarning, warn
from relayq.export.onnx.graph import Claim, Graph, Step, Tensor
from relayq.export.onnx.layers import FLOAT_LAYERS, INTEGER_LAYERS
from relayq.export.onnx.writer import Model
from relayq.ir import Function, Sizes
from relayq.ops import qnn
from relayq.ops.formats import (
    FLOAT32,
    ROW_UINT8,
    SAMPLE_UINT8,
    STATIC_INT16,
    STATIC_UINT8,
    TENSOR_UINT8,
    Format,
)
from relayq.passes.quantization.layers import choice_name, count
from relayq.passes.quantization.traits import is_convolution
from relayq.tuning.costs import ONNX_RUNTIME

# The estimate leaves out the steps between layers, so a smaller gain is none.
_LEAST_GAIN = 0.85
_UNSIGNED_WEIGHTS = 1.6  # their kernels widen each byte first
_STEP = 2e5  # to start a conversion and its change of layout, in multiply-adds
_UNFUSED = STATIC_INT16  # any such layer runs in float, between conversions
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "ConvInteger", "MatMulInteger")


class _Kernels:
    """What ONNX Runtime's optimizer makes of each layer of a graph."""

    def __init__(self, graph: Graph, model: Model) -> None:
        self._producers = {x: step for step in graph.steps for x in step.outputs}
        self._readers: dict[Tensor | None, list[str]] = defaultdict(list)
        for step in graph.steps:
            for x in step.inputs:
                self._readers[x].append(step.op_type)
        self.steps = {
            name: found
            for reason, x, name in model.claims
            if reason is Claim.LAYER and (found := self._producers.get(x))
            if found.op_type in _PRODUCTS
        }

    def format(self, step: Step) -> Format:
        if step.op_type == "ConvInteger":
            return SAMPLE_UINT8
        if step.op_type == "MatMulInteger":
            source = self._producers.get(step.inputs[0])
            is_whole = source and source.op_type == "DynamicQuantizeLinear"
            return TENSOR_UINT8 if is_whole else ROW_UINT8
        weights = self._weights(step)
        if weights == "int4":
            return TENSOR_UINT8
        is_rounded = self._readers[step.outputs[0]] == ["QuantizeLinear"]
        fuses = step.op_type in ("Gemm", "MatMul") or (step.op_type == "Conv" and is_rounded)
        return STATIC_UINT8 if fuses and weights in ("int8", "uint8") else _UNFUSED

    def has_unsigned_weights(self, step: Step) -> bool:
        return self._weights(step) == "uint8"

    def _weights(self, step: Step) -> str | None:
        """The type in which they are stored."""
        weight = step.inputs[1]
        if (source := self._producers.get(weight)) and source.op_type == "DequantizeLinear":
            weight = source.inputs[0]
        return None if weight is None or weight.value is None else weight.value.dtype.name


def relative_time(main: Function, graph: Graph, model: Model, sizes: Sizes) -> tuple[float, bool]:
    """Over the float model's; and whether `target="onnx"` would have avoided some layer's form."""
    kernels = _Kernels(graph, model)
    own = floats = 0.0
    is_foreign = False
    has_layouts = any(map(is_convolution, main.nodes))
    for node in main.nodes:
        if node.op in (qnn.quantize, qnn.dequantize) and not node.inputs[0].is_const:
            values = count(node.tensor.size, sizes) if has_layouts and node.rank > 2 else 0
            own += _STEP + ONNX_RUNTIME.conversion * values
        elif node.op in (*FLOAT_LAYERS, *INTEGER_LAYERS):
            step = kernels.steps.get(choice_name(node)) if node.op in INTEGER_LAYERS else None
            form = kernels.format(step) if step else FLOAT32
            is_unsigned = step is not None and kernels.has_unsigned_weights(step)
            is_foreign |= is_unsigned or form in (_UNFUSED, SAMPLE_UINT8)
            own += ONNX_RUNTIME.layer([node], form, sizes) * _UNSIGNED_WEIGHTS**is_unsigned
            floats += ONNX_RUNTIME.layer([node], FLOAT32, sizes)
    return own / max(floats, 1), is_foreign


def warn_if_slow(main: Function, graph: Graph, model: Model, sizes: Sizes) -> None:
    if not any(node.op in INTEGER_LAYERS for node in main.nodes):
        return
    time, is_foreign = relative_time(main, graph, model, sizes)
    if time < _LEAST_GAIN:
        return
    advice = (
        'it has no fast kernel for some of these layers. Quantize with target="onnx" '
        "(--target onnx), which chooses among those that it has"
        if is_foreign
        else "its integer kernels gain too little on these layers. Where accuracy keeps some in "
        "float, a lower min_sqnr_db may help; relayq.build has faster kernels for them"
    )
    warn(
        f"in ONNX Runtime this file is likely to be slower than the float model: {advice}",
        PerformanceWarning,
    )
