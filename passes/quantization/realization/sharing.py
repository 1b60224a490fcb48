"""One array for equal weights, wherever a module reads them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from relayq.ir import Array, Function, IRModule, Node, map_functions, transform
from relayq.ir.equality import array_key


def with_shared_weights(mod: IRModule) -> IRModule:
    arrays: dict[Hashable, Array] = {}

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if old.is_const and old.dtype == "int8":
            first = arrays.setdefault(array_key(old.value), old.value)
            return old if first is old.value else old.replace(attrs={"value": first})
        return map_functions(old.with_inputs(inputs), shared)

    def shared(function: Function) -> Function:
        return transform(function, visit)

    return mod.map_main(shared)
