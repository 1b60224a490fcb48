"""What a converter is, and what it may ask about the node that it converts.

A converter takes a `Call`, then the node's inputs, then its attributes as keywords. Its
signature is its contract: a node with an input or an attribute that it does not name is handed
to the fallback, never converted wrongly. An attribute that later opsets made an input arrives
as that input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from onnx import NodeProto

from relayq.errors import Error
from relayq.frontend.builder import Builder
from relayq.frontend.onnx.precision import computed_dtype
from relayq.ir import (
    Array,
    Condition,
    Dim,
    Node,
    Origin,
    Shape,
    Symbolic,
    TensorType,
    const,
    free_vars,
)

if TYPE_CHECKING:
    from relayq.frontend.onnx.scope import Scope


@dataclass(frozen=True)
class Tensors:
    """An ONNX sequence whose length is known at import."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class Stacked:
    """An ONNX sequence of any length whose tensors have one shape: the rows of one tensor."""

    rows: Node


@dataclass(frozen=True)
class Chunks:
    """An ONNX sequence of any length: a tensor cut into parts of `each`, and then what is left."""

    whole: Node
    axis: int
    each: Dim


Value: TypeAlias = Node | Tensors | Stacked | Chunks
# What an If goes by: a size that is 0 or 1, or a tensor where the data decide.
Flag: TypeAlias = Symbolic | Node
Converter: TypeAlias = Callable[..., Value | Sequence[Value | None]]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


class Unsupported(Error):
    """A valid node that its converter cannot express."""


class NodeError(Error):
    """An error whose message names the node already."""


class RanksDiffer(Error):
    """ONNX allows what no one type here can describe. With the flag known, one can."""

    def __init__(self, a: TensorType, b: TensorType, flag: Flag) -> None:
        super().__init__(
            f"a result is either {a} or {b}, and must have one rank; "
            "if that depends on the inputs' shapes, fix them with `shape=`"
        )
        self.flag = flag


class NeedsValues(Exception):
    """Asks a caller who has the values of these inputs to import again with them as constants."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


def converts(*op_types: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def converts_microsoft(*op_types: str) -> Callable[[C], C]:
    """For the operators of ONNX Runtime's own domain."""
    return converts(*(f"com.microsoft.{op_type}" for op_type in op_types))


def supports(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"{what} is not supported")


@dataclass
class Call:
    """One ONNX node on its way into the module."""

    scope: Scope
    proto: NodeProto
    origin: Origin
    # The element type that the file gives the float results, where the converter sets it.
    declared: str | None = field(default=None, init=False)

    @property
    def op_type(self) -> str:
        return str(self.proto.op_type)

    @property
    def opset(self) -> int:
        return self.scope.opset

    @property
    def builder(self) -> Builder:
        return self.scope.model.builder

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def accept(self, *nodes: Node) -> list[Node]:
        """Settle nodes early, as those around a body and inside it must be."""
        return self.builder.accept(nodes, (), self.origin)

    def require(self, size: Dim, relation: str, other: Dim, problem: str) -> None:
        """Refuse the sizes at which the node has no meaning, or another than the one we give it."""
        self.builder.require(self.condition(size, relation, other, problem))

    def condition(self, size: Dim, relation: str, other: Dim, problem: str) -> Condition:
        layer, kind = self.origin.layer, self.origin.op
        return Condition(size, relation, other, f"the {kind} at {layer!r} {problem}", layer)

    def computed_as(self, declared: str) -> str:
        """Declare the results' element type, and get the one to compute them in."""
        self.declared = declared
        return computed_dtype(declared)

    def array(self, node: Node) -> Array:
        """The value of an input that must be known at import."""
        value = self.builder.number(node)
        if value is None:
            self.request(node)
            raise Unsupported(f"{node.label!r} must be a constant, not computed at run time")
        return value

    def request(self, node: Node) -> None:
        """Start the import again if its caller can supply all that the node depends on."""
        if self.scope.model.bindable:
            read = set(free_vars(node)).difference(self.builder.weights)
            if read and read <= self.scope.model.bindable:
                raise NeedsValues({var.label for var in read})

    def frozen(self, node: Node) -> Node:
        """A constant if the value is known: what sets a shape must not stay a weight."""
        value = self.builder.number(node)
        return node if value is None else const(value)

    def number(self, node: Node) -> Any:
        return self.array(node).item()

    def ints(self, node: Node) -> list[int]:
        return [int(value) for value in self.array(node).flat]

    def sizes(self, node: Node, *, signed: bool = False) -> Shape:
        """The elements of an integer input, which may be symbolic or depend on data."""
        return self.builder.measure(node, signed=signed)
