"""Converting a symbol, node by node."""

from typing import Any

import numpy as np

from relayq.errors import Error
from relayq.frontend import compose
from relayq.frontend.builder import CONVERSION_FAULTS, Builder
from relayq.frontend.mxnet import converters  # noqa: F401 - fills CONVERTERS
from relayq.frontend.mxnet.graph import Graph, Operation, Result
from relayq.frontend.mxnet.inputs import checked_shapes, input_types
from relayq.frontend.mxnet.registry import CONVERTERS, computed_as, convert
from relayq.frontend.mxnet.sources import Parameters, load
from relayq.frontend.narrowing import with_float32_layers
from relayq.frontend.unsupported import refuse_operators
from relayq.ir import Array, IRModule, Node, Origin, verify
from relayq.ir.names import Names
from relayq.ir.types import require


def import_model(
    model: Any, shape: Any, dtype: Any, *parameters: Parameters
) -> tuple[IRModule, dict[str, Array]]:
    shapes = checked_shapes(shape)
    source, builder = load(model, list(shapes), *parameters), Builder()
    _require_known_operators(source.graph)
    types = input_types(source, shapes, dtype, builder)
    inputs = [builder.variable(*entry) for entry in types.items()]
    made = (operation.attrs.get("dtype") for operation in source.graph.operations)
    has_float64 = "float64" in (*(node.dtype for node in inputs), *made)
    tensors = _Tensors(builder)
    for node in inputs:
        tensors.add_input(node)
    for operation in source.graph.operations:
        if not operation.is_variable:
            tensors.add_operation(operation)
        elif operation.name not in tensors.variables:
            tensors.add_weight(operation.name, source.weights[operation.name], has_float64)
    names, outputs = zip(*map(tensors.find, source.graph.outputs), strict=True)
    function, params = builder.finish(inputs, outputs, map(Names().fresh, names))
    function = with_float32_layers(function, params) if has_float64 else function
    return verify(IRModule.from_expr(function)), params


def _require_known_operators(graph: Graph) -> None:
    """List them all, so that one attempt shows everything that stands in the way."""
    unknown = (
        operation.op + (f"[{kind}]" if (kind := operation.attrs.get("op_type")) else "")
        for operation in graph.operations
        if not operation.is_variable and operation.op not in CONVERTERS
    )
    advice = "Import the part before them, which symbol.get_internals()['NAME_output'] gives"
    refuse_operators(unknown, advice)


class _Tensors:
    """What the nodes converted so far have become."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        # MXNet lets nodes share a name, as when a block is called twice. Reports cannot.
        self._layers = Names()
        self._results: dict[Operation, list[tuple[str, Node]]] = {}
        self.variables: dict[str, Node] = {}

    def add_input(self, node: Node) -> None:
        inside, origin = compose.cast(node, computed_as(node.dtype)), Origin(node.label, "Cast")
        (self.variables[node.label],) = self._builder.accept([inside], (), origin)

    def add_weight(self, name: str, value: Array, has_float64: bool) -> None:
        """Weights alone do not make a model float64."""
        try:
            narrows = value.dtype == np.float64 and not has_float64
            value = np.asarray(value, "float32" if narrows else computed_as(value.dtype))
            self.variables[name] = self._builder.weight(name, value)
        except Error as problem:
            raise Error(f"the parameter {name!r}: {problem}") from None

    def add_operation(self, operation: Operation) -> None:
        inputs = [self.find(value)[1] for value in operation.inputs]
        if any(x.dtype == "float64" for x in inputs):  # the weights may be float32
            inputs = [compose.cast(x, "float64") if compose.is_float(x) else x for x in inputs]
        try:
            results = convert(operation, inputs, self._builder)
        except CONVERSION_FAULTS as problem:
            raise self._failure(operation, inputs, problem) from problem
        layer = self._layers.fresh(operation.name)
        names = [f"{layer}_{end}" for end in results]
        nodes = self._builder.accept(list(results.values()), names, Origin(layer, operation.op))
        self._results[operation] = list(zip(names, nodes, strict=True))

    def find(self, result: Result) -> tuple[str, Node]:
        """A tensor, and what MXNet calls it."""
        operation, position = result
        name = operation.name
        known = (
            [(name, self.variables[name])] if operation.is_variable else self._results[operation]
        )
        missing = f"result {position} of the {operation.op} node {name!r}"
        require(position < len(known), f"the model reads {missing}, which inference does not give")
        return known[position]

    def _failure(self, operation: Operation, inputs: list[Node], problem: Exception) -> Error:
        message = f"cannot import the {operation.op} node {operation.name!r}: {problem}"
        if inputs:
            message += ". It reads " + ", ".join(f"{x.label!r} of {x.type}" for x in inputs)
        if any(node in self._builder.weights for node in inputs):
            message += "; check `shape`, and that the parameters belong to this symbol"
        return Error(message)
