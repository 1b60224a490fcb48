"""The state of one import, whatever the format: weights, symbols and provenance."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.errors import Error
from relayq.frontend import compose
from relayq.frontend.shape_arithmetic import ShapeArithmetic, is_small, is_unwieldy
from relayq.ir import (
    VAR,
    Array,
    Condition,
    Dim,
    Function,
    Node,
    Origin,
    Shape,
    Symbolic,
    TensorType,
    check_conditions,
    const,
    dims,
    fixed,
    substitute,
    variable,
    walk,
)
from relayq.ir.names import Names
from relayq.ir.types import require, symbols_in
from relayq.ops import dynamic

# Larger than any axis. Bounds beyond it, such as INT64_MAX, all mean "the end".
FAR = 2**31 - 1

# A damaged file can hold anything where a converter expects a number or a tensor.
CONVERSION_FAULTS = (Error, ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class Builder:
    """Takes in the nodes that converters make, and answers their questions about values."""

    def __init__(self) -> None:
        self.arithmetic = ShapeArithmetic()
        self.weights: dict[Node, Array] = {}
        # Each accepted node's place in time, which tells a body's nodes from those around it.
        self._accepted: dict[Node, int] = {}
        self._symbols = Names()
        self._conditions: list[Condition] = []
        # For each size that depends on data, the node that reveals it; None until it is accepted.
        self._sources: dict[str, Node | None] = {}

    def fresh_symbol(self, stem: str) -> Symbolic:
        return dims.symbol(self._symbols.fresh(re.sub(r"\W+", "_", stem, flags=re.ASCII)))

    def input_shapes(self, shapes: Mapping[str, Sequence[int | str | None]]) -> dict[str, Shape]:
        """A string is one symbol in all the inputs, and None is a symbol of its own."""
        for sizes in shapes.values():
            for size in sizes:
                if isinstance(size, str):
                    self._symbols.take(size)

        def dim(name: str, axis: int, size: int | str | None) -> Dim:
            if size is None:
                return self.fresh_symbol(f"{name}_{axis}")
            return dims.symbol(size) if isinstance(size, str) else size

        return {
            name: tuple(dim(name, *entry) for entry in enumerate(sizes))
            for name, sizes in shapes.items()
        }

    def data_symbol(self, stem: str) -> Symbolic:
        """A size that the first node to have it in its shape reveals when it runs."""
        symbol = self.fresh_symbol(stem)
        self._sources[str(symbol.name)] = None
        return symbol

    def variable(self, name: str | None, type: TensorType) -> Node:
        node = variable(name, type)
        self._register(node)
        return node

    def weight(self, name: str, value: Array) -> Node:
        node = self.variable(name, TensorType.of(value))
        self.weights[node] = value
        self.arithmetic.assume(node, value)
        return node

    def require(self, condition: Condition) -> None:
        """Have the graph that is being built check a condition whenever it runs."""
        self._conditions.append(condition)

    @contextlib.contextmanager
    def conditions_apart(self) -> Iterator[list[Condition]]:
        """Collect the conditions of a branch or a loop's body, which hold only if it runs."""
        outer, self._conditions = self._conditions, []
        try:
            yield self._conditions
        finally:
            self._conditions = outer

    def is_static(self, node: Node) -> bool:
        """Whether the node's value depends on nothing but weights, constants and sizes."""
        static = self.arithmetic.static
        fresh = walk([node], self._accepted)
        edge = {node, *(value for step in fresh for value in step.inputs)}.difference(fresh)
        return all(step.op.pure for step in fresh) and edge <= static

    def number(self, node: Node) -> Array | None:
        """The node's value, if it is known to the last element."""
        value = self.arithmetic.value(node)
        return None if value is None or value.dtype == object else value

    def elements(self, node: Node) -> list[Dim | None]:
        """The elements of a tensor of integers; None for those that depend on data."""
        value = self.arithmetic.value(node)
        if value is None:
            return [None] * fixed([node.tensor.size])[0]
        return [n if n is None or isinstance(n, Symbolic) else int(n) for n in value.flat]

    def measure(self, node: Node, *, signed: bool = False) -> Shape:
        """The elements of a tensor of integers as sizes, with fresh symbols where needed."""
        node = compose.flatten(compose.cast(node, "int64"))
        elements = self.elements(node)
        unknown = [index for index, element in enumerate(elements) if element is None]
        found: Iterator[Dim] = iter(())
        if unknown:
            values = ops.take(node, const(unknown, "int64"), axis=0)
            if signed:  # a symbol is never negative, so a signed value is a difference of two
                values = compose.clamp(values, const(-FAR, "int64"), const(FAR, "int64"))
                pairs = zip(*(self._reveal(ops.relu(v)) for v in (values, -values)), strict=True)
                found = (above - below for above, below in pairs)
            else:
                found = iter(self._reveal(values))
        return tuple(next(found) if element is None else element for element in elements)

    def shortened(self, size: Dim) -> Dim:
        """The size, or a fresh symbol for it if its expression has grown too long."""
        return self._reveal(compose.size_tensor([size]))[0] if is_unwieldy(size) else size

    def _reveal(self, values: Node) -> Shape:
        symbols = tuple(self.data_symbol("size") for _ in range(fixed(values.shape)[0]))
        self.accept(list(dynamic.measure(values, symbols=symbols)))  # type: ignore[call-overload]
        return symbols

    def accept(
        self, results: Sequence[Node], names: Sequence[str] = (), origin: Origin | None = None
    ) -> list[Node]:
        """Name the results, and give an origin to the nodes that were made for them."""
        results = [self._resolved(node) for node in results]
        named = {node: name for node, name in zip(results, names, strict=False) if name}
        new: dict[Node, Node] = {}
        for node in walk(results, self._accepted):
            inputs = [new.get(value, value) for value in node.inputs]
            source = None if node.is_const else origin
            stamped = node.replace(inputs=inputs, name=named.get(node), origin=source)
            new[node] = self._after_sources(stamped)
            self._register(new[node])
        return [new.get(node, node) for node in results]

    def _resolved(self, node: Node) -> Node:
        """Shape arithmetic leaves only its result in the graph."""
        if not node.inputs or node in self._accepted or compose.is_float(node):
            return node
        value = self.arithmetic.value(node) if is_small(node) else None
        if value is None or any(element is None for element in value.flat):
            return node
        if value.dtype != object:
            return const(value)
        values = [n if isinstance(n, Symbolic) else int(n) for n in value.flat]
        return compose.cast(compose.size_tensor(values, value.shape), node.dtype)

    def _after_sources(self, node: Node) -> Node:
        """Make the node descend from whatever reveals the sizes that it mentions."""
        if not self._sources:
            return node
        wanted = symbols_in(tuple(node.attrs.values()))
        wanted -= symbols_in(tuple(value.type for value in node.inputs))
        sources = [source for name in sorted(wanted) if (source := self._sources.get(name))]
        if not sources:
            return node
        if node.op in dynamic.WAITING:
            waiting = node.replace(op=dynamic.WAITING[node.op], inputs=sources)
            self.arithmetic.share(node, waiting)
            return waiting
        first = dynamic.after(node.inputs[0], *sources).replace(origin=node.origin)
        self._register(first)
        return node.with_inputs([first, *node.inputs[1:]])

    def _register(self, node: Node) -> None:
        self._accepted[node] = len(self._accepted)
        static = self.arithmetic.static
        if node.op.pure and all(value in static for value in node.inputs):
            static.add(node)
        if isinstance(node.type, TensorType):
            self.arithmetic.assume_lengths(node.shape)
            for size in node.shape:
                name = size.name if isinstance(size, Symbolic) else None
                if name is not None and self._sources.get(name, node) is None:
                    self._sources[name] = node

    @property
    def now(self) -> int:
        """A mark to give `close`, taken before a body's first node is made."""
        return len(self._accepted)

    def is_inner(self, size: Dim, start: int) -> bool:
        """Whether a size depends on one that is revealed inside the body that began at `start`."""
        sources = (self._sources.get(name) for name in dims.symbols(size))
        return any(node is not None and self._accepted[node] >= start for node in sources)

    def close(
        self, start: int, params: Sequence[Node], *bodies: Sequence[Node]
    ) -> tuple[list[Function], list[Node]]:
        """A function for each list of outputs, and the outer tensors that they all take last.

        What depends on no input is copied in, with weights as constants, so that the layers of
        a body can be quantized.
        """
        outer = _Outer(self._accepted, self.arithmetic.static, start)
        roots = [node for body in bodies for node in body]
        inside = walk(roots, outer)
        reached = (*roots, *(value for node in inside for value in node.inputs))
        captured = list(dict.fromkeys(node for node in reached if node in outer))
        new = {node: variable(node.name, node.tensor) for node in captured}
        extra = list(new.values())
        for node in inside:
            if node in self.weights:
                new[node] = const(self.weights[node]).replace(name=node.name)
        return [Function([*params, *extra], substitute(body, new)) for body in bodies], captured

    def finish(
        self, inputs: Sequence[Node], outputs: Sequence[Node], names: Iterable[str]
    ) -> tuple[Function, dict[str, Array]]:
        """The model's function, which takes the inputs and then the weights that it reads."""
        read = {node for node in walk(outputs) if node.op is VAR}
        weights = {node: value for node, value in self.weights.items() if node in read}
        require(outputs, "the model has no output")
        params = {node.label: np.array(value) for node, value in weights.items()}
        check_conditions(self._conditions, {})
        return Function([*inputs, *weights], outputs, names, self._conditions), params


class _Outer:
    """The nodes that were made before a body began and that depend on the model's inputs."""

    def __init__(self, accepted: dict[Node, int], static: set[Node], start: int) -> None:
        self._accepted, self._static, self._start = accepted, static, start

    def __contains__(self, node: Any) -> bool:
        return self._accepted.get(node, self._start) < self._start and node not in self._static
