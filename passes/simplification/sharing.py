"""Common subexpressions."""

import hashlib
from collections.abc import Hashable, Sequence

from relayq.ir import Array, Function, Node, Role, attr_key, map_functions, transform
from relayq.passes.simplification.matching import is_pure

_SAMPLE = 256


def merge_equal_nodes(function: Function) -> Function:
    """Keep the first of the nodes that apply one pure operator to the same inputs."""
    first: dict[Hashable, Node] = {}

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if old.is_const:
            return _first_constant(old, first)
        node = map_functions(old.with_inputs(inputs), merge_equal_nodes)
        return first.setdefault(_key(node), node) if is_pure(node) else node

    return transform(function, visit)


def _key(node: Node) -> Hashable:
    attrs = tuple((key, attr_key(value)) for key, value in sorted(node.attrs.items()))
    # Each layer of the source model needs its own row in `relayq.layers`.
    origin = node.origin if node.op.quantization is Role.LAYER else None
    return node.op, node.inputs, attrs, origin


def _first_constant(node: Node, first: dict[Hashable, Node]) -> Node:
    """A large constant is read whole only when a sample of it matches another's."""
    value = node.value
    sample = node.type, value.flat[:: value.size // _SAMPLE | 1].tobytes()
    earlier = first.setdefault(sample, node)
    if earlier is node or value.size <= _SAMPLE or earlier.value is value:
        return earlier
    if first.setdefault(earlier, node) is node:  # the earlier one has no digest yet
        first[sample, _digest(earlier.value)] = earlier
    return first.setdefault((sample, _digest(value)), node)


def _digest(value: Array) -> bytes:
    return hashlib.sha256(value.ravel().data).digest()
