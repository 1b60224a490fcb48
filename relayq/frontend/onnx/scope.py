"""Converting a graph, node by node."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from relayq.errors import Error
from relayq.frontend.builder import CONVERSION_FAULTS, Builder
from relayq.frontend.onnx import fallback, functions
from relayq.frontend.onnx.call import (
    CONVERTERS,
    Call,
    Chunks,
    Converter,
    Flag,
    NodeError,
    RanksDiffer,
    Stacked,
    Tensors,
    Unsupported,
    Value,
    supports,
)
from relayq.frontend.onnx.converters.branches import either
from relayq.frontend.onnx.limits import MAX_FORKS
from relayq.frontend.onnx.loading import Source, reads, schedule
from relayq.frontend.onnx.precision import FOUR_BITS, computed_array, declared_dtype
from relayq.frontend.onnx.state import ExposedState
from relayq.ir import Array, Condition, Node, Origin, const
from relayq.ir.types import FLOATS, require

_MOVE_FOUR_BITS = ("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")
_READ_FOUR_BITS = ("DequantizeLinear", "QuantizeLinear", "Cast", "GatherBlockQuantized", "Shape")


@dataclass
class Model:
    """What all the graphs of one model share."""

    source: Source
    builder: Builder
    functions: Mapping[functions.Key, FunctionProto]
    state: ExposedState | None
    # The inputs whose values the caller can supply, should a converter need them.
    bindable: set[Node] = field(default_factory=set)
    # For each loop, the (state, axis) pairs whose size its body changes. A loop around it converts
    # it again, and would take exponential time if it had to find them again.
    varying: dict[tuple[Origin, int], set[tuple[int, int]]] = field(default_factory=dict)
    forks: int = 0


def default_opset(imports: Iterable[OperatorSetIdProto], otherwise: int) -> int:
    versions = (entry.version for entry in imports if entry.domain in functions.DEFAULT_DOMAINS)
    return max(versions, default=otherwise)


@dataclass
class Scope:
    """The tensors that one graph, or one call of a function, can name."""

    model: Model
    opset: int
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    # The file's element type of each float tensor, which may be wider or narrower than ours.
    declared: ChainMap[str, str] = field(default_factory=ChainMap)
    # What tells the tensors of one call of a function from those of another.
    prefix: str = ""
    # What the caller names the function's outputs.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # Inside the definition of a standard operator, every node is a part of that operator.
    origin: Origin | None = None
    in_body: bool = False
    depth: int = 0
    # How many times the graph is unrolled.
    copies: int = 1
    # The values that flags have wherever this graph runs.
    taken: Mapping[Flag, bool] = field(default_factory=dict)
    nodes: Sequence[NodeProto] = field(default=(), init=False)
    outputs: Sequence[str] = field(default=(), init=False)
    # What must hold for a tensor to have the rank that we gave it, where only Reshapes read it.
    rank_conditions: dict[str, list[Condition]] = field(default_factory=dict, init=False)

    def source_name(self, name: str) -> str:
        """What users call a tensor; nothing, for one inside a standard operator."""
        return self.renamed.get(name, self.prefix + name if name and not self.origin else "")

    def is_only_reshaped(self, name: str) -> bool:
        readers = (node for node in self.nodes if name in reads(node))
        return name not in self.outputs and all(
            functions.qualified_name(node) == "Reshape" and name not in node.input[1:]
            for node in readers
        )

    def constant(self, name: str, value: Array, *, weight: bool = False) -> None:
        try:
            self.declared[name] = declared_dtype(value)
        except Error as problem:
            raise Error(f"the tensor {name!r}: {problem}") from None
        value = computed_array(value)
        builder = self.model.builder
        if weight and value.dtype.kind == "f" and value.ndim:
            self.values[name] = builder.weight(name, value)
        else:
            self.values[name] = builder.accept([const(value)], [self.source_name(name)])[0]

    def run_graph(self, graph: GraphProto) -> list[Value]:
        """Convert a graph whose inputs have their values."""
        outputs = [output.name for output in graph.output]
        stored: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        for name, tensor in stored.items():
            if name not in self.values.maps[0]:
                self.constant(name, self.model.source.array(tensor), weight=not self.depth)
        return self._run(graph.node, outputs)

    def subgraph(self, graph: GraphProto, arguments: Sequence[Value], *, body: bool) -> list[Value]:
        """Convert a nested graph, which is the `body` of a control-flow node or is inlined."""
        names = [value.name for value in graph.input]
        require(len(names) == len(arguments), f"its graph must take {len(arguments)} inputs")
        inner = replace(
            self,
            values=self.values.new_child(dict(zip(names, arguments, strict=True))),
            declared=self.declared.new_child(),
            in_body=self.in_body or body,
            depth=self.depth + 1,
        )
        with self.model.builder.arithmetic.conditionally():
            return inner.run_graph(graph)

    def assuming(self, flag: Flag, value: bool) -> Scope:
        opposite = {} if isinstance(flag, Node) else {1 - flag: not value}
        return replace(self, taken={**self.taken, flag: value, **opposite})  # type: ignore[dict-item]

    def _run(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        self.nodes, self.outputs = schedule(nodes, outputs, self.values), outputs
        for index, node in enumerate(self.nodes):
            start = self.model.builder.now
            try:
                with self._naming_faults(node):
                    self._convert(node)
            except NodeError as problem:
                cause = problem.__cause__
                if not isinstance(cause, RanksDiffer) or not self._may_fork(cause.flag, start):
                    raise
                with self._naming_faults(node):
                    return self._fork(cause.flag, self.nodes[index:])
        return [self.values[name] for name in outputs]

    @contextlib.contextmanager
    def _naming_faults(self, node: NodeProto) -> Iterator[None]:
        try:
            yield
        except NodeError:
            raise
        except CONVERSION_FAULTS as e:
            if self.origin is not None:
                raise
            name = node.name or next(filter(None, node.output))
            raise NodeError(f"cannot import the {node.op_type} node {name!r}: {e}") from e

    def _may_fork(self, flag: Flag, start: int) -> bool:
        """Whether the flag has its value before the node that began at `start` runs."""
        if flag in self.taken or self.model.forks >= MAX_FORKS:
            return False
        if isinstance(flag, Node):
            return any(flag is value for value in self.values.values())
        return not self.model.builder.is_inner(flag, start)

    def _fork(self, flag: Flag, rest: Sequence[NodeProto]) -> list[Value]:
        """Convert the rest of the graph once for each value of a flag that decides a rank."""
        self.model.forks += 1

        def side(value: bool) -> list[Value]:
            inner = replace(self.assuming(flag, value), values=self.values.new_child())
            inner.in_body, inner.rank_conditions = True, dict(self.rank_conditions)
            with self.model.builder.arithmetic.conditionally():
                return inner._run(rest, self.outputs)

        call = self._call(rest[0])
        results = either(call, flag, side)
        self._define(dict(zip(self.outputs, results, strict=True)), call.origin)
        return [self.values[name] for name in self.outputs]

    def _call(self, node: NodeProto) -> Call:
        layer, alias = self.source_name(next(filter(None, node.output))), node.name
        origin = self.origin or Origin(layer, node.op_type, alias and self.prefix + alias)
        return Call(self, node, origin)

    def _convert(self, node: NodeProto) -> None:
        first, call = next(filter(None, node.output)), self._call(node)
        inputs = [self.values[name] if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results: Sequence[Value | None]
        self._follow_four_bits(call)
        if local := self.model.functions.get(functions.key(node)):
            results = self._inline(local, node, f"{self.prefix}{node.name or first}/", self.origin)
        else:
            results = self._standard(call, inputs)
        wanted = [(index, name) for index, name in enumerate(node.output) if name]
        given = {name: v for i, name in wanted if i < len(results) and (v := results[i])}
        require(len(given) == len(wanted), f"it has {len(results)} outputs, not {len(node.output)}")
        self._define(given, call.origin)
        floats = (self.declared.get(name) for name in node.input)
        if declared := call.declared or next((name for name in floats if name in FLOATS), None):
            self.declared.update(
                (name, declared)
                for name, value in given.items()
                if isinstance(value, Node) and (value.dtype in FLOATS) != (declared in FOUR_BITS)
            )

    def _follow_four_bits(self, call: Call) -> None:
        """Arithmetic on the bytes that hold them would not wrap or saturate as theirs does."""
        kinds = (self.declared.get(name) for name in call.proto.input)
        if kind := next((kind for kind in kinds if kind in FOUR_BITS), None):
            if call.op_type in _MOVE_FOUR_BITS:
                call.declared = kind
            else:
                supports(call.op_type in _READ_FOUR_BITS, f"an input of {kind}")

    def _define(self, results: Mapping[str, Value], origin: Origin) -> None:
        accept = self.model.builder.accept
        tensors = {name: value for name, value in results.items() if isinstance(value, Node)}
        names = [self.source_name(name) for name in tensors]
        self.values.update(zip(tensors, accept(list(tensors.values()), names, origin), strict=True))
        for name, value in results.items():
            if isinstance(value, Tensors):
                self.values[name] = Tensors(tuple(accept(value.items, (), origin)))
            elif isinstance(value, Stacked):
                self.values[name] = Stacked(*accept([value.rows], (), origin))
            elif isinstance(value, Chunks):
                self.values[name] = value

    def _standard(self, call: Call, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        """By our converter, else by the operator's definition in ONNX, else by the fallback."""
        reason = None
        if converter := CONVERTERS.get(functions.qualified_name(call.proto)):
            try:
                results = self._apply(converter, call, inputs)
                return [results] if isinstance(results, Value) else results
            except Unsupported as problem:
                if call.proto.domain not in functions.DEFAULT_DOMAINS:
                    raise
                reason = problem
        if definition := functions.definition(call.proto, inputs, self.opset):
            try:
                return self._inline(definition, call.proto, self.prefix, call.origin)
            except Error as problem:
                reason = reason or Unsupported(problem)
        try:
            return fallback.convert(call, inputs)
        except Error as problem:
            raise reason or problem from None

    def _apply(self, converter: Converter, call: Call, inputs: Sequence[Value | None]) -> Any:
        signature = _signature(converter)
        attrs = {attr.name: self._attribute(attr) for attr in call.proto.attribute}
        attrs.pop("consumed_inputs", None)  # a hint about memory, in the oldest files
        for name, value in attrs.items():
            parameter = signature.parameters.get(name)
            if parameter and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                array = np.asarray(value, None if value != [] else np.int64)
                attrs[name] = const(array, "float32" if array.dtype.kind == "f" else None)
        try:
            signature.bind(call, *inputs, **attrs)
        except TypeError as problem:
            raise Unsupported(f"its inputs or attributes are not as expected: {problem}") from None
        return converter(call, *inputs, **attrs)

    def _attribute(self, attr: AttributeProto) -> Any:
        require(attr.type != AttributeProto.UNDEFINED, f"its attribute {attr.name!r} has no type")
        value = onnx.helper.get_attribute_value(attr)
        if attr.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return self.model.source.array(value)
        if attr.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if attr.type == AttributeProto.STRING else value

    def _inline(
        self, function: FunctionProto, node: NodeProto, prefix: str, origin: Origin | None
    ) -> list[Value]:
        given = {a: b for a, b in zip(function.input, node.input, strict=False) if b}
        inner = replace(
            self,
            opset=default_opset(function.opset_import, self.opset),
            values=ChainMap({a: self.values[b] for a, b in given.items()}),
            declared=ChainMap(
                {a: self.declared[b] for a, b in given.items() if b in self.declared}
            ),
            prefix=prefix,
            renamed=dict(zip(function.output, map(self.source_name, node.output), strict=False)),
            origin=origin,
            depth=self.depth + 1,
        )
        nodes = functions.instantiate(function, node)
        return inner._run(nodes, function.output[: len(node.output)])


_signature = functools.cache(inspect.signature)
