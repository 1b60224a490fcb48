"""An ONNX graph under construction. Names are settled, and dead steps dropped, at the end."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from relayq.ir import Array, Origin, TensorType
from relayq.ir.names import Names


@dataclass(eq=False)
class Tensor:
    """A result, an input, or with a `value` an initializer. `hint` is its name by default."""

    hint: str
    value: Array | None = None


class Claim(enum.IntEnum):
    """Why a tensor should have a name. Where several want one, the first reason here wins."""

    BORDER = enum.auto()  # it is an input or an output of the model
    EXACT = enum.auto()  # it is the source model's tensor
    LAYER = enum.auto()  # it is a layer's result, by which reports know the layer
    ROUNDED = enum.auto()  # it is the source model's tensor, once quantized


@dataclass(eq=False)
class Step:
    op_type: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None


@dataclass(eq=False)
class Graph:
    """The model's graph, or a body, which may read the tensors of the graphs around it."""

    inputs: list[tuple[Tensor, TensorType]] = field(default_factory=list)
    outputs: list[tuple[Tensor, TensorType]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def prune(self) -> set[Tensor]:
        """Drop the steps that no output needs. Gives all that the others read."""
        needed = {tensor for tensor, _ in self.outputs}
        kept = []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                kept.append(step)
                needed.update(filter(None, step.inputs))
                needed.update(*(x.prune() for x in step.attrs.values() if isinstance(x, Graph)))
        self.steps = kept[::-1]
        return needed


def element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Serializer:
    """Turns the model's graph into its proto. All initializers are the outermost graph's."""

    def __init__(self, graph: Graph, claims: Iterable[tuple[Claim, Tensor, str]]) -> None:
        live = graph.prune() | {tensor for tensor, _ in graph.inputs}
        self._names: dict[Tensor, str] = {}
        taken: set[str] = set()
        for _, tensor, name in sorted(claims, key=lambda claim: claim[0]):
            if tensor in live and tensor not in self._names and name not in taken:
                self._names[tensor] = name
                taken.add(name)
        self._tensor_name, self._step_name = Names(taken).fresh, Names().fresh
        self._stored: dict[Tensor, Array] = {}
        self.proto = self._graph(graph)
        self.stored_bytes = sum(value.nbytes for value in self._stored.values())

    def initializers(self) -> Iterable[onnx.TensorProto]:
        return (numpy_helper.from_array(v, self._names[t]) for t, v in self._stored.items())

    def _name(self, tensor: Tensor | None) -> str:
        if tensor is None:
            return ""
        if tensor not in self._names:
            self._names[tensor] = self._tensor_name(tensor.hint)
        if tensor.value is not None:
            self._stored[tensor] = tensor.value
        return self._names[tensor]

    def _graph(self, graph: Graph, is_body: bool = False) -> onnx.GraphProto:
        def info(tensor: Tensor, type: TensorType) -> onnx.ValueInfoProto:
            # The sizes in a body may change from one iteration to the next.
            shape = [
                None if is_body else size if isinstance(size, int) else size.name or str(size)
                for size in type.shape
            ]
            return helper.make_tensor_value_info(
                self._name(tensor), element_type(type.dtype), shape
            )

        inputs, outputs = ([info(*pair) for pair in side] for side in (graph.inputs, graph.outputs))
        nodes = [self._node(step) for step in graph.steps]
        return helper.make_graph(nodes, "body" if is_body else "main", inputs, outputs)

    def _node(self, step: Step) -> onnx.NodeProto:
        inputs, outputs = (list(map(self._name, side)) for side in (step.inputs, step.outputs))
        while inputs and not inputs[-1]:
            inputs.pop()
        own = step.origin.alias if step.origin and step.origin.op == step.op_type else ""
        name = self._step_name(own or next(filter(None, outputs)))
        node = helper.make_node(step.op_type, inputs, outputs, name)
        for key, value in step.attrs.items():
            if isinstance(value, onnx.AttributeProto):
                node.attribute.append(value)
            elif value is not None and value not in ([], ()):
                plain = self._graph(value, is_body=True) if isinstance(value, Graph) else value
                node.attribute.append(helper.make_attribute(key, plain))
        return node
