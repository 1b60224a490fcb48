"""Resource variables, in which a streaming model remembers. They become a module's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from relayq.errors import Error
from relayq.frontend.builder import Builder
from relayq.frontend.tflite.graph import Graph, Operator, Tensor
from relayq.ir import Node, TensorType
from relayq.ir.names import Names
from relayq.ir.types import require

VARIABLE_OPERATORS = _HANDLE, _READ, _ASSIGN = "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"


class Read(NamedTuple):
    """A variable that is read before it is assigned."""

    tensor: Tensor
    first: Node


class Variables:
    def __init__(self, graph: Graph, builder: Builder) -> None:
        self._builder, self._names = builder, Names()
        self.read: dict[str, Read] = {}
        self._handles: dict[str, str] = {}  # the variable that each resource tensor stands for
        self._values: dict[str, Node] = {}
        for tensor in graph.inputs:
            self._names.fresh(tensor.name)
        self._check_set_up(graph)

    def _check_set_up(self, graph: Graph) -> None:
        """A stream starts from zeros."""
        zeros: set[str] = set()
        for operator in graph.set_up:
            zeros.update(x.name for x in operator.inputs if x and _is_zero(x))
            given = operator.inputs[-1] if operator.inputs else None
            is_plain = operator.kind in (_ASSIGN, "QUANTIZE", "DEQUANTIZE")
            if operator.kind != _HANDLE and not (is_plain and given and given.name in zeros):
                raise Error("the model's variables start from other values than zeros")
            zeros.update(x.name for x in operator.outputs)

    def apply(self, operator: Operator, stored: Callable[[Tensor], Node]) -> dict[str, Node]:
        """The tensors that it gives."""
        inputs, outputs = list(filter(None, operator.inputs)), operator.outputs
        counts = {_HANDLE: (0, 1), _READ: (1, 1), _ASSIGN: (2, 0)}[operator.kind]
        require((len(inputs), len(outputs)) == counts, f"a {operator.kind} is damaged")
        if operator.kind == _HANDLE:
            parts = filter(None, map(operator.options.get, ("Container", "SharedName")))
            self._handles[outputs[0].name] = b"/".join(parts).decode(errors="replace") or "state"
            return {}
        require(inputs[0].name in self._handles, f"{inputs[0].name!r} is not a variable")
        key = self._handles[inputs[0].name]
        if operator.kind == _ASSIGN:
            self._values[key] = stored(inputs[1])
            return {}
        if key not in self._values:
            tensor = outputs[0]._replace(name=self._names.fresh(key))
            first = self._builder.variable(tensor.name, TensorType(tensor.shape, tensor.dtype))
            self.read[key], self._values[key] = Read(tensor, first), first
        return {outputs[0].name: self._values[key]}

    def last(self) -> list[Node]:
        return [self._values[key] for key in self.read]


def _is_zero(x: Tensor) -> bool:
    return x.value is not None and bool((x.value == (x.scales.zero_point if x.scales else 0)).all())
