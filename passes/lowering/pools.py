"""Wide pooling windows, an axis at a time."""

from __future__ import annotations

import math

from relayq import ops
from relayq.ir import Node, Uses, rule
from relayq.passes.base import RulePass

_UNTOUCHED = {"window": 1, "strides": 1, "dilation": 1, "padding": (0, 0)}


@rule(ops.max_pool)
def separate_max_pool(node: Node, uses: Uses) -> Node | None:
    """The greatest in a box is the greatest of its rows' greatest."""
    attrs, window = node.attrs, node.attrs["window"]
    # A pass also costs its stores, and takes lines that a stride along later axes would skip.
    if math.prod(window) <= 2 * sum(window) * math.prod(attrs["strides"][1:]):
        return None
    (x,) = node.inputs
    for axis in range(len(window)):
        along = {
            key: tuple(own if n == axis else other for n, own in enumerate(attrs[key]))
            for key, other in _UNTOUCHED.items()
        }
        x = node.replace(inputs=(x,), attrs={**attrs, **along}, name=None)
    return x


class SeparateMaxPools(RulePass):
    """A 13 by 13 window takes 26 comparisons, not 169."""

    rules = (separate_max_pool,)
