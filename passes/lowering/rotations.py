"""Hadamard transforms, for a device that has no kernel of their own."""

from relayq import ops
from relayq.ir import Node, Uses, const, rule
from relayq.ops import rotation
from relayq.passes.base import RulePass


@rule(ops.hadamard)
def as_dense_layer(node: Node, uses: Uses) -> Node:
    (x,), size = node.inputs, node.attrs["size"]
    blocks = ops.reshape(x, shape=(*x.shape[:-1], x.shape[-1] // size, size))
    return ops.reshape(ops.dense(blocks, const(rotation.matrix(size))), shape=x.shape)


class LowerRotations(RulePass):
    rules = (as_dense_layer,)
