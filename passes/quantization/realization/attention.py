"""Attention stays a float operator, but beside int8 layers it need not be an exact one."""

from collections.abc import Sequence

from relayq import ops
from relayq.ir import IRModule, Node, transform
from relayq.ops import qnn
from relayq.passes.quantization.recipe import choices_of


def with_coarse_attention(mod: IRModule) -> IRModule:
    """What follows an int8 layer loses nothing more to 12 bits. The recipe says where it may."""
    allowed = {name for name, choice in choices_of(mod).items() if choice.input.is_integer}
    after_int8: set[Node] = set()

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        node = old.with_inputs(inputs)
        if old.op in qnn.FORMS.values() or not after_int8.isdisjoint(old.inputs):
            after_int8.add(old)
            if old.op is ops.attention and old.origin and old.origin.layer in allowed:
                return node.with_attrs(coarse=True)
        return node

    return mod.with_main(transform(mod.main, visit))
