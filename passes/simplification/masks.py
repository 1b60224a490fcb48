"""The steps between attention's scores and its softmax, in the form that `nn.attention` takes."""

import math
from typing import NamedTuple

from relayq import ops
from relayq.ir import Node, const
from relayq.passes.simplification.matching import scalar, scalar_operand


class Step(NamedTuple):
    """An operation on the scores, and which of its inputs they are."""

    node: Node
    entry: int


class Masking(NamedTuple):
    """`max(where(keep, scale * scores, 0) + mask, lowest)`. There is no `keep` without a `mask`."""

    scale: float
    mask: Node | None
    keep: Node | None
    lowest: float


def as_masking(steps: list[Step]) -> Masking | None:
    """A `where` is never spelled as a sum alone: the scores that it hides may be NaN."""
    scale, lowest = 1.0, -math.inf
    mask: Node | None = None
    keep: Node | None = None
    for node, entry in steps:
        if node.op is ops.reshape:
            continue
        if lowest > -math.inf:
            return None
        if node.op is ops.multiply:
            factor = scalar_operand(node)
            if factor is None or not 0 < factor < math.inf:
                return None
            scale, mask = scale * factor, None if mask is None else mask * factor
        elif node.op is ops.where:
            condition, fill = node.inputs[0], scalar(node.inputs[3 - entry])
            if fill is None:
                return None
            shown = condition if entry == 1 else ops.bitwise_not(condition)
            keep = shown if keep is None else ops.bitwise_and(keep, shown)
            mask = ops.where(shown, mask or const(0, node.dtype), const(fill, node.dtype))
        elif node.op is ops.clip:
            if node.attrs["a_max"] < math.inf:
                return None
            lowest = float(node.attrs["a_min"])
        else:
            other = node.inputs[1 - entry]
            other = other if node.op is ops.add else -other
            mask = other if mask is None else mask + other
    return Masking(scale, mask, keep, lowest)
