"""Heads of attention that share their keys and values read them where they lie."""

from __future__ import annotations

from relayq import ops
from relayq.ir import Node, Shape, Uses, rule
from relayq.passes.base import RulePass
from relayq.passes.simplification.matching import reshaped

_HEADS = -3  # the axis, in (..., heads, positions, features)


@rule(ops.attention)
def group_queries(node: Node, uses: Uses) -> Node | None:
    """Repeating each head of the keys is broadcasting it against a group of the queries' heads."""
    query, key, value, *masks = node.inputs
    keys, values = _before_repeat(key), _before_repeat(value)
    if keys is None or values is None or keys.shape[:-2] != values.shape[:-2]:
        return None
    heads, groups = key.shape[_HEADS], key.inputs[0].shape[_HEADS - 1 : _HEADS + 1]
    if any(x.rank != key.rank or x.shape[_HEADS] not in (1, heads) for x in (query, *masks)):
        return None
    if value.shape[_HEADS] != heads:
        return None

    def grouped(x: Node) -> Node:
        return reshaped(x, _with_heads(x.shape, (1, 1) if x.shape[_HEADS] == 1 else groups))

    return reshaped(
        node.with_inputs([grouped(query), keys, values, *map(grouped, masks)]), node.shape
    )


def _with_heads(shape: Shape, heads: Shape) -> Shape:
    return (*shape[:_HEADS], *heads, *shape[_HEADS + 1 :])


def _before_repeat(x: Node) -> Node | None:
    """(..., groups, 1, positions, features), if `x` has each of those heads several times."""
    if x.op is not ops.reshape or x.inputs[0].op is not ops.broadcast_to or x.rank < 3:
        return None
    wide = x.inputs[0]
    heads = wide.shape[_HEADS - 1 : _HEADS + 1]
    if wide.rank != x.rank + 1 or wide.shape != _with_heads(x.shape, heads):
        return None
    (source,) = wide.inputs
    is_repeat = source.shape == _with_heads(x.shape, (heads[0], 1))
    return source if is_repeat and heads[0] * heads[1] == x.shape[_HEADS] else None


class GroupQueries(RulePass):
    """Grouped-query attention copies no keys, so a token costs less with a long cache."""

    rules = (group_queries,)
