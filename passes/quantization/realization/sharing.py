"""One array for equal weights, wherever a module reads them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from relayq import ops
from relayq.ir import Array, Function, IRModule, Node, map_functions, transform
from relayq.ir.equality import array_key
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.layers import choice_name, is_layer, nested_nodes

# Smaller weights are better off fitted to each of their layers.
_SMALLEST_SHARED = 4096


def sharing_weights(function: Function) -> set[str]:
    """The layers and tables whose float weights are another's too."""
    alike: dict[Hashable, list[tuple[str, Array]]] = {}  # a few values tell most apart
    for node, _ in nested_nodes(function):
        operands = node.inputs[:1] if node.op is ops.take else node.inputs[1:2] * is_layer(node)
        for x in map(fake_quant.unrounded, operands):
            if x.is_const and x.value.size >= _SMALLEST_SHARED:
                glimpse = x.shape, x.value.flat[:: x.value.size // 64].tobytes()
                alike.setdefault(glimpse, []).append((choice_name(node), x.value))
    readers: dict[Hashable, set[str]] = {}
    for name, weights in (pair for group in alike.values() if len(group) > 1 for pair in group):
        readers.setdefault(array_key(weights), set()).add(name)
    return {name for names in readers.values() if len(names) > 1 for name in names}


def with_shared_weights(mod: IRModule) -> IRModule:
    arrays: dict[Hashable, Array] = {}

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if old.is_const and old.dtype in ("int8", "uint8"):
            first = arrays.setdefault(array_key(old.value), old.value)
            return old if first is old.value else old.replace(attrs={"value": first})
        return map_functions(old.with_inputs(inputs), shared)

    def shared(function: Function) -> Function:
        return transform(function, visit)

    return mod.map_main(shared)
