"""Packed weights, for the layers whose kernels read whole bytes."""

from __future__ import annotations

from dataclasses import dataclass

from relayq.ir import Function, Node, Uses, rewrite, rule
from relayq.ops import int4
from relayq.passes.base import FunctionPass
from relayq.passes.simplification.matching import constant


@dataclass(frozen=True, repr=False)
class UnpackWeights(FunctionPass):
    """Dense layers, which memory bounds, keep theirs packed unless it is told `all`."""

    all: bool = False

    def run(self, function: Function) -> Function:
        @rule()
        def unpack_operands(node: Node, uses: Uses) -> Node | None:
            if not any(map(int4.is_packed, node.inputs)) or (
                not self.all and int4.stays_packed(node)
            ):
                return None
            return node.with_inputs([_unpacked(x) if int4.is_packed(x) else x for x in node.inputs])

        return rewrite(function, [unpack_operands])


def _unpacked(weights: Node) -> Node:
    return constant(int4.codes_of(weights), "int8").replace(name=weights.name)
