"""The layers of the source model, found again in a graph that passes have changed."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relayq.ir import (
    Dim,
    Function,
    IRModule,
    Node,
    Origin,
    Role,
    Sizes,
    dims,
    fixed,
    map_functions,
    transform,
)


@dataclass(frozen=True, eq=False)
class Layer:
    """One operation of the source model that multiplies and accumulates."""

    origin: Origin
    nodes: tuple[Node, ...]  # a recurrent layer has several; the last one says what it is
    function: Function  # the model, or the body of a branch or a loop

    @property
    def name(self) -> str:
        return self.origin.layer

    @property
    def kind(self) -> str:
        return relay_name(self.nodes[-1])


def is_layer(node: Node) -> bool:
    return node.op.quantization is Role.LAYER


def choice_name(node: Node) -> str:
    """What a recipe calls the layer that a node is part of, or the table that it reads."""
    return node.origin.layer if node.origin else node.label


def relay_name(node: Node) -> str:
    """Relay's name for the float operator that a node is, or is the integer form of."""
    op = node.op
    if op.relay_name:
        return op.relay_name(node)
    return op.extends.name if op.extends and op.name.startswith("qnn.") else op.name


def channel_axis(layer: Node) -> int:
    """The axis of channels, in a layer's data and in its result."""
    return layer.rank - 1 if layer.attrs.get("channels_last", True) else 1


def channel_shape(layer: Node) -> tuple[int, ...]:
    """How to reshape one value for each channel so that it broadcasts against the result."""
    return (-1, *(1,) * (layer.rank - 1 - channel_axis(layer)))


def count(macs: Dim, sizes: Sizes) -> int:
    """A number of multiply-adds at the given sizes. A size that is not given counts as 1."""
    known = dims.substitute(macs, {name: sizes.get(name, 1) for name in dims.symbols(macs)})
    return max(fixed([known])[0], 0)


def node_macs(node: Node, sizes: Sizes) -> int:
    return count(node.op.macs(node), sizes) if node.op.macs else 0


def bodies(node: Node) -> list[Function]:
    return [value for value in node.attrs.values() if isinstance(value, Function)]


def nested_nodes(function: Function) -> Iterator[tuple[Node, Function]]:
    """Each node with the function that it is in; a body comes before the node that holds it."""
    for node in function.nodes:
        for body in bodies(node):
            yield from nested_nodes(body)
        yield node, function


def find_layers(function: Function) -> list[Layer]:
    """The layers in order of execution. `name_layers` has given each one an origin."""
    groups: dict[tuple[Origin, Function], list[Node]] = {}
    for node, owner in nested_nodes(function):
        if is_layer(node) and node.origin is not None:
            groups.setdefault((node.origin, owner), []).append(node)
    return [Layer(origin, tuple(nodes), owner) for (origin, owner), nodes in groups.items()]


def name_layers(mod: IRModule) -> IRModule:
    """Give every layer a name of its own: `conv2d_0`, `conv2d_1`, ... where it has none."""
    taken = {layer.name for layer in find_layers(mod.main)}
    owners: dict[str, tuple[Origin, object]] = {}
    counts: Counter[str] = Counter()

    def fresh(stem: str) -> str:
        names = (f"{stem}_{index}" for index in itertools.count(counts[stem]))
        name = next(name for name in names if name not in taken)
        counts[stem] += 1
        taken.add(name)
        return name

    def rename(function: Function) -> Function:
        scope = object()
        renamed: dict[Origin, Origin] = {}

        def visit(old: Node, inputs: Sequence[Node]) -> Node:
            node = map_functions(old.with_inputs(inputs), rename)
            if not is_layer(node):
                return node
            origin = node.origin
            if origin is None or not origin.layer:
                kind = relay_name(node)
                named = node.name and node.name not in taken
                name = node.label if named else fresh(kind.rpartition(".")[2])
                taken.add(name)
                return node.replace(origin=Origin(name, kind))
            if owners.setdefault(origin.layer, (origin, scope)) == (origin, scope):
                return node
            if origin not in renamed:  # two branches may use one name
                renamed[origin] = origin._replace(layer=fresh(origin.layer))
            return node.replace(origin=renamed[origin])

        return transform(function, visit)

    return mod.with_main(rename(mod.main))
