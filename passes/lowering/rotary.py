"""A rotary embedding as one elementwise kernel."""

from __future__ import annotations

from relayq import ops
from relayq.ir import Node, Uses, const, rule
from relayq.passes.base import RulePass


@rule(ops.add)
def swap_halves_in_place(node: Node, uses: Uses) -> Node | None:
    """`x * cos + concatenate(-x2, x1) * sin`, where the halves become an axis to read backwards."""
    plain, turned = node.inputs
    if plain.op is not ops.multiply or turned.op is not ops.multiply:
        return None
    (x, cos), (swapped, sin) = plain.inputs, turned.inputs
    is_whole = x.shape == node.shape and cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]
    if not (is_whole and _is_turned(swapped, x)):
        return None
    x, cos, sin = (
        ops.reshape(y, shape=(*y.shape[:-1], 2, y.shape[-1] // 2)) for y in (x, cos, sin)
    )
    outer = x.rank - 2
    begin, steps = (*[0] * outer, 1, 0), (*[1] * outer, -1, 1)
    backwards = ops.strided_slice(x, begin=begin, shape=x.shape, steps=steps)
    signed = sin * const([[-1], [1]], node.dtype)  # which all layers share
    return ops.reshape(x * cos + backwards * signed, shape=node.shape)


def _is_turned(swapped: Node, x: Node) -> bool:
    if swapped.op is not ops.concatenate or swapped.shape != x.shape or len(swapped.inputs) != 2:
        return False
    (negated, first), half = swapped.inputs, x.shape[-1] // 2

    def is_half(part: Node, start: object) -> bool:
        whole = {"begin": (*[0] * (x.rank - 1), start), "steps": (1,) * x.rank}
        wanted = {**whole, "shape": (*x.shape[:-1], half)}
        return part.op is ops.strided_slice and part.inputs[0] is x and dict(part.attrs) == wanted

    return negated.op is ops.negative and is_half(negated.inputs[0], half) and is_half(first, 0)


class FuseRotary(RulePass):
    rules = (swap_halves_in_place,)
