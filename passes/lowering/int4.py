"""Packed weights, for the layers whose kernels read whole bytes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from relayq import ops
from relayq.ir import Function, Node, Uses, rewrite, rule
from relayq.ops import blocks, int4
from relayq.passes.base import FunctionPass
from relayq.passes.simplification.blocks import unpacked
from relayq.passes.simplification.matching import constant


@dataclass(frozen=True, repr=False)
class UnpackWeights(FunctionPass):
    """Dense layers, which memory bounds, keep theirs packed unless it is told `all`."""

    all: bool = False
    has_kernel: Callable[[Node], object] = lambda layer: True

    def run(self, function: Function) -> Function:
        @rule()
        def unpack_operands(node: Node, uses: Uses) -> Node | None:
            if not any(int4.is_packed(x) or blocks.blocks_of(x) for x in node.inputs):
                return None
            is_read = int4.stays_packed(node) or (
                blocks.stays_packed(node) and self.has_kernel(node)
            )
            if is_read and not self.all:
                return None
            return node.with_inputs(
                [_unpacked(x) if int4.is_packed(x) else unpacked(x) for x in node.inputs]
            )

        return rewrite(function, [unpack_rows_looked_up, unpack_operands])


@rule(ops.take)
def unpack_rows_looked_up(node: Node, uses: Uses) -> Node | None:
    """The other rows of a table stay packed."""
    table, indices = node.inputs
    if node.attrs["axis"] != 0 or table.rank != 2 or (found := blocks.blocks_of(table)) is None:
        return None
    packed, *parameters = table.inputs
    owners = np.arange(found.depth) // found.size
    scales, zeros = (int4.columns_at(x, indices, owners) if x.rank else x for x in parameters)
    codes = int4.nibbles_at(packed, indices, found.depth)
    return (ops.cast(codes, dtype="float32") - ops.cast(zeros, dtype="float32")) * scales


def _unpacked(weights: Node) -> Node:
    return constant(int4.codes_of(weights), "int8").replace(name=weights.name)
