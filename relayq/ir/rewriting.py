"""Drivers that make a new function from an old one, without recursion."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from relayq.ir import dims
from relayq.ir.conditions import check_conditions
from relayq.ir.dims import Sizes, Symbolic
from relayq.ir.function import Function, walk
from relayq.ir.node import Node, Op
from relayq.ir.types import TensorType

# How often each node is read, kept true while rules fire. Being an output counts.
Uses: TypeAlias = Counter[Node]
Rewrite: TypeAlias = Callable[[Node, Uses], Node | None]
Selection: TypeAlias = Callable[[Function], Container[Node]]


@dataclass(frozen=True)
class Rule:
    """A rewrite that gives a node of equal value, or None. With no `ops` it sees every node.

    `avoid` picks the nodes of a function that the rule must leave alone.
    """

    apply: Rewrite
    ops: tuple[Op, ...]
    avoid: Selection | None = None


def rule(*ops: Op, avoid: Selection | None = None) -> Callable[[Rewrite], Rule]:
    return lambda apply: Rule(apply, ops, avoid)


def rewrite(function: Function, rules: Sequence[Rule]) -> Function:
    """Apply the rules, inputs first and inside nested functions too, until none fires."""
    while (result := _rewrite_once(function, rules)) is not function:
        function = result
    return function


def _rewrite_once(function: Function, rules: Sequence[Rule]) -> Function:
    uses = function.uses()
    seen = set(function.params)
    avoided = {select: select(function) for select in {r.avoid for r in rules} if select}

    @functools.cache
    def rules_for(op: Op) -> list[Rule]:
        return [candidate for candidate in rules if not candidate.ops or op in candidate.ops]

    def first_result(node: Node, old: Node) -> Node | None:
        for candidate in rules_for(node.op):
            if candidate.avoid is None or old not in avoided[candidate.avoid]:
                result = candidate.apply(node, uses)
                if result is not None and result is not node:
                    return result
        return None

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node = map_functions(old.with_inputs(inputs), lambda inner: rewrite(inner, rules))
        seen.add(node)
        uses[node] = uses[old]
        while (result := first_result(node, old)) is not None:
            made = _stamp(result, node, seen)
            result = made.get(result, result)
            uses.update(value for new in made.values() for value in new.inputs)
            _hand_over_readers(node, result, uses)
            node = result
        return node

    return transform(function, visit)


def _hand_over_readers(node: Node, successor: Node, uses: Uses) -> None:
    uses[successor] += uses.pop(node, 0)
    dead = [node]
    while dead:
        for value in dead.pop().inputs:
            uses[value] -= 1
            if not uses[value]:
                dead.append(value)


def inherit(result: Node, source: Node, seen: set[Node]) -> Node:
    """Give the new nodes of `result` the origin of `source`, and the last one its name.

    New means not in `seen`, which is brought up to date.
    """
    return _stamp(result, source, seen).get(result, result)


def _stamp(result: Node, source: Node, seen: set[Node]) -> dict[Node, Node]:
    stamped: dict[Node, Node] = {}
    for node in walk([result], seen):
        name = source.name if node is result and source.name else node.name
        origin = node.origin or (None if node.is_const else source.origin)
        inputs = tuple(stamped.get(value, value) for value in node.inputs)
        same = (name, origin, inputs) == (node.name, node.origin, node.inputs)
        stamped[node] = node if same else node.with_inputs(inputs).replace(name=name, origin=origin)
    seen.update(stamped.values())
    return stamped


def transform(function: Function, visit: Callable[[Node, Sequence[Node]], Node]) -> Function:
    """Rebuild every node once, as `visit(old node, its new inputs)`. Parameters stay."""
    new = {param: param for param in function.params}
    for node in function.nodes:
        if node not in new:
            new[node] = visit(node, [new[value] for value in node.inputs])
    return function.with_outputs([new[node] for node in function.outputs])


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The expressions `roots`, reading each replacement where they read its key."""
    new = dict(replacements)
    for node in walk(roots, replacements):
        new[node] = node.with_inputs([new[value] for value in node.inputs])
    return [new[root] for root in roots]


def map_functions(node: Node, change: Callable[[Function], Function]) -> Node:
    """The node with each function among its attributes changed."""
    changed = {
        key: new
        for key, old in node.attrs.items()
        if isinstance(old, Function) and (new := change(old)) is not old
    }
    return node.with_attrs(**changed) if changed else node


def specialize(function: Function, sizes: Sizes) -> Function:
    """Give symbols their values. Every type rule runs again, so sizes that clash are errors."""
    check_conditions(function.conditions, sizes)
    return _specialized(function, sizes)


def _specialized(function: Function, sizes: Sizes) -> Function:
    """A condition that fails stays, since a branch or a loop's body may never run."""
    new = specialize_nodes(function.nodes, sizes)
    params, outputs = ([new[n] for n in side] for side in (function.params, function.outputs))
    conditions = (condition.at(sizes) for condition in function.conditions)
    return Function(params, outputs, function.output_names, conditions)


def specialize_nodes(nodes: Sequence[Node], sizes: Sizes) -> dict[Node, Node]:
    new: dict[Node, Node] = {}
    for node in nodes:
        inputs = tuple(new[value] for value in node.inputs)
        attrs = {key: specialize_attr(value, sizes) for key, value in node.attrs.items()}
        same = inputs == node.inputs and all(attrs[k] is v for k, v in node.attrs.items())
        new[node] = node if same else node.replace(inputs=inputs, attrs=attrs)
    return new


def specialize_attr(value: Any, sizes: Sizes) -> Any:
    if isinstance(value, Symbolic):
        return dims.substitute(value, sizes)
    if isinstance(value, TensorType):
        return value.with_shape(specialize_attr(value.shape, sizes))
    if isinstance(value, Function):
        return _specialized(value, sizes)
    if isinstance(value, tuple):
        items = tuple(specialize_attr(item, sizes) for item in value)
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    return value
