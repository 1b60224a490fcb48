"""Converting a graph, operator by operator. A quantized one is float between conversions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relayq.errors import Error, listed
from relayq.frontend import compose
from relayq.frontend.builder import CONVERSION_FAULTS, Builder
from relayq.frontend.tflite import arithmetic, layers, movement  # noqa: F401 - fill CONVERTERS
from relayq.frontend.tflite.call import CONVERTERS, Call
from relayq.frontend.tflite.graph import Graph, Operator, Tensor, load
from relayq.frontend.tflite.variables import VARIABLE_OPERATORS, Variables
from relayq.frontend.unsupported import refuse_operators
from relayq.host.limits import require_memory
from relayq.ir import Array, IRModule, Node, Origin, TensorType, const, verify
from relayq.ir.names import Names
from relayq.ir.types import DTYPES, require
from relayq.passes.quantization.attributes import BORDER
from relayq.passes.quantization.imported import realize_given_scales
from relayq.passes.quantization.imported.operators import dequantize_linear, quantize_linear
from relayq.runtime.state import with_state


def import_model(model: object, shapes: Mapping[str, Any]) -> tuple[IRModule, dict[str, Array]]:
    graph, builder = load(model), Builder()
    _require_supported(graph)
    tensors = _Tensors(builder)
    inputs = [builder.variable(*entry) for entry in _input_types(graph, shapes, builder).items()]
    tensors.values.update((node.label, node) for node in inputs)
    variables = Variables(graph, builder)
    for operator in graph.operators:
        if operator.kind in VARIABLE_OPERATORS:
            tensors.values.update(variables.apply(operator, tensors.stored))
        else:
            tensors.add(operator)
    kept = list(variables.read.values())
    outputs = [compose.cast(tensors.stored(x), x.dtype) for x in graph.outputs]
    names = [*(x.name for x in graph.outputs), *(f"{x.tensor.name}_next" for x in kept)]
    names = list(map(Names().fresh, names))
    function, params = builder.finish(
        [*inputs, *(x.first for x in kept)], [*outputs, *variables.last()], names
    )
    mod = verify(IRModule.from_expr(function))
    mod, params = realize_given_scales(mod, params, ties_to_even=False)
    state = dict(zip(names[len(outputs) :], (x.tensor for x in kept), strict=True))
    ends = {x.name: x for x in (*graph.inputs, *graph.outputs, *state.values())} | state
    scaled = ((name, x.scales) for name, x in ends.items() if x.scales and not x.scales.scale.ndim)
    if border := [(name, scale, int(zero_point)) for name, (scale, zero_point) in scaled]:
        mod = mod.with_attrs(**{BORDER: border})
    return with_state(mod, {name: x.name for name, x in state.items()} or None), params


def _require_supported(graph: Graph) -> None:
    """List all that stands in the way, so that one attempt shows it."""
    known = {*CONVERTERS, *VARIABLE_OPERATORS}
    kinds = (*(x.kind for x in graph.operators), *graph.nested_kinds)
    advice = "Convert it without them, or export the source model to ONNX"
    refuse_operators((kind for kind in kinds if kind not in known), advice)
    used = (x for operator in graph.operators for x in (*operator.inputs, *operator.outputs) if x)
    for tensor in (*graph.inputs, *graph.outputs, *used):
        is_known = tensor.dtype in (*DTYPES, "resource")
        require(is_known, f"the tensor {tensor.name!r} is {tensor.dtype}, which is not supported")


def _input_types(graph: Graph, given: Mapping[str, Any], builder: Builder) -> dict[str, TensorType]:
    require(isinstance(given, Mapping), "shape must map the names of inputs to their shapes")
    own = {x.name: x for x in graph.inputs}
    for name, sizes in given.items():
        require(name in own, f"shape names {name!r}, but the inputs are {listed(own)}")
        rank = len(own[name].shape)
        is_shape = isinstance(sizes, Sequence) and not isinstance(sizes, str) and len(sizes) == rank
        require(is_shape, f"the shape of {name!r} must have {rank} sizes, and is {sizes!r}")
    shapes = builder.input_shapes({name: given.get(name, x.shape) for name, x in own.items()})
    return {name: TensorType(shapes[name], x.dtype) for name, x in own.items()}


class _Tensors:
    """What the file's tensors have become."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.values: dict[str, Node] = {}  # in the file's types, but for float16
        self._unpacked: dict[str, Array] = {}  # weights that an operator only converts
        self._floats: dict[str, Node] = {}  # weights, dequantized for a layer that stays float

    def add(self, operator: Operator) -> None:
        first = operator.inputs[0] if operator.inputs else None
        name = operator.outputs[0].name if operator.outputs else ""
        try:
            require(bool(name), "it has no result")
            if operator.kind == "DEQUANTIZE" and first and first.value is not None:
                self._unpacked[name] = _dequantized(first, first.value)
            else:
                self._convert(operator, Origin(name, operator.kind))
        except CONVERSION_FAULTS as cause:
            raise Error(
                f"cannot import the {operator.kind} that gives {name!r}: {cause}"
            ) from cause

    def _convert(self, operator: Operator, origin: Origin) -> None:
        convert, takes_codes = CONVERTERS[operator.kind]
        is_raw, is_integer = takes_codes(operator), any(x.scales for x in operator.outputs)
        inputs = [
            x and (self.stored(x) if is_raw else self._real(x, is_integer)) for x in operator.inputs
        ]
        results = convert(Call(operator, self._builder), *inputs)
        nodes = [results] if isinstance(results, Node) else list(results)
        require(len(nodes) == len(operator.outputs), f"it has {len(nodes)} results")
        for index, tensor in enumerate(operator.outputs):
            if tensor.scales and compose.is_float(nodes[index]):
                nodes[index] = quantize_linear(nodes[index], *map(const, tensor.scales))
            nodes[index] = compose.cast(nodes[index], _computed(tensor.dtype))
        names = [tensor.name for tensor in operator.outputs]
        self.values.update(zip(names, self._builder.accept(nodes, names, origin), strict=True))

    def stored(self, tensor: Tensor) -> Node:
        name, value = tensor.name, self._unpacked.get(tensor.name, tensor.value)
        if name not in self.values:
            if tensor.is_state:  # each call starts afresh
                require_memory(4 * int(np.prod(tensor.shape, dtype=float)), f"the state {name!r}")
                zero = tensor.scales.zero_point if tensor.scales else 0
                value = np.full(tensor.shape, zero, tensor.dtype)
            if value is None:
                raise Error(f"nothing gives the tensor {name!r} before it is read")
            self.values[name] = self._constant(name, value, is_weight=not tensor.is_state)
        return compose.cast(self.values[name], _computed(self.values[name].dtype))

    def _real(self, tensor: Tensor, is_integer: bool) -> Node:
        """The numbers that it stands for. Weights keep their codes only for an integer operator."""
        if tensor.scales is None:
            return self.stored(tensor)
        if tensor.value is None or (is_integer and tensor.dtype != "int64"):
            return dequantize_linear(self.stored(tensor), *map(const, tensor.scales))
        if tensor.name not in self._floats:
            value = _dequantized(tensor, tensor.value)
            self._floats[tensor.name] = self._constant(tensor.name, value, is_weight=True)
        return self._floats[tensor.name]

    def _constant(self, name: str, value: Array, is_weight: bool) -> Node:
        value = np.asarray(value, _computed(value.dtype.name))
        if is_weight and value.dtype.kind == "f" and value.ndim:
            return self._builder.weight(name, value)
        return self._builder.accept([const(value)], [name])[0]


def _computed(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def _dequantized(tensor: Tensor, codes: Array) -> Array:
    scale, zero_point = tensor.scales or (1, 0)
    return np.asarray((codes.astype(np.float64) - zero_point) * scale, np.float32)
