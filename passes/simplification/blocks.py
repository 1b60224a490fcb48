"""Weights in 4-bit blocks stay packed only for the readers that can take them so."""

from relayq import ops
from relayq.ir import Node, Uses, rule
from relayq.ops import blocks
from relayq.passes.simplification.matching import constant


def unpacked(weights: Node) -> Node:
    """As a constant, if they are such."""
    found = blocks.blocks_of(weights)
    return constant(found.values, "float32").replace(name=weights.name) if found else weights


@rule()
def unpack_for_other_readers(node: Node, uses: Uses) -> Node | None:
    """Only a layer's weights and a table of rows gain by it, and the rest can then fold."""
    is_table = node.op is ops.take and node.attrs["axis"] == 0
    if is_table or not any(x.op is blocks.dequantize for x in node.inputs):
        return None
    is_layer = node.op in (ops.dense, ops.conv)
    inputs = [x if n and is_layer else unpacked(x) for n, x in enumerate(node.inputs)]
    return None if inputs == list(node.inputs) else node.with_inputs(inputs)
