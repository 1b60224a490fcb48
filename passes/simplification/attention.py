"""Recognise attention."""

import math

from relayq import ops
from relayq.ir import Node, Shape, Uses, dims
from relayq.passes.simplification.masks import Step, as_masking
from relayq.passes.simplification.matching import (
    REACH,
    VIEWS,
    rebuilt,
    reshaped,
    scalar,
    scalar_operand,
)
from relayq.passes.simplification.rounding import rounding_rule

# For each operator that may lie between the scores and the softmax, where the scores can enter.
_ENTRIES = {
    ops.reshape: (0,),
    ops.multiply: (0,),
    ops.subtract: (0,),
    ops.clip: (0,),
    ops.add: (0, 1),
    ops.where: (1, 2),
}


@rounding_rule(ops.matmul)
def recognise_attention(node: Node, uses: Uses) -> Node | None:
    """softmax(scale * q @ k.T + mask) @ v is the definition, when nothing else reads its parts."""
    weights, value = node.inputs
    softmax, guarded = _softmax_behind(weights, uses)
    found = None if softmax is None else _path_from_scores(softmax.inputs[0], uses, REACH + 2)
    if found is None:
        return None
    scores, steps = found
    frame = _frame(scores, steps, weights)
    masking = as_masking(steps)
    if frame is None or masking is None:
        return None
    query, query_scale = _unscaled(scores.inputs[0], uses)
    key, key_scale = _unscaled(scores.inputs[1], uses)
    scale = masking.scale * query_scale * key_scale

    regrouped = any(step.node.op is ops.reshape for step in steps)
    before = scores.shape if regrouped else frame
    sides = ((query, before), (_swapped(key), before), (value, weights.shape))
    operands = [x for side in sides if (x := _rebatched(*side, frame)) is not None]
    if len(operands) < 3 or not 0 < scale < math.inf:
        return None
    for mask in filter(None, (masking.mask, masking.keep)):
        operands.append(reshaped(mask, (1,) * (len(frame) - mask.rank) + mask.shape))
    result = ops.attention(
        *operands,
        scale=scale,
        lowest=masking.lowest,
        clears_nan=guarded,
        second_origin=tuple(node.origin or ()),
    )
    return reshaped(result.replace(origin=scores.origin), node.shape)


def _softmax_behind(weights: Node, uses: Uses) -> tuple[Node | None, bool]:
    """The softmax that made the weights, and whether its NaNs become 0."""
    node, readers, guarded = weights, 1, False
    for _ in range(REACH):
        if uses[node] != readers or node.shape[-1:] != weights.shape[-1:]:
            break
        if node.op is ops.softmax:
            return (node if node.attrs["axis"] == node.rank - 1 else None), guarded
        if node.op is ops.reshape:
            node, readers = node.inputs[0], 1
        elif _is_nan_guard(node, uses):
            node, readers, guarded = node.inputs[1], 3, True
        else:
            break
    return None, False


def _is_nan_guard(node: Node, uses: Uses) -> bool:
    if node.op is not ops.where:
        return False
    test, x, otherwise = node.inputs
    is_number = test.op is ops.equal and test.inputs == (x, x) and uses[test] == 1
    return is_number and scalar(otherwise) == 0 and x.shape == node.shape


def _path_from_scores(node: Node, uses: Uses, reach: int) -> tuple[Node, list[Step]] | None:
    """The product that `node` comes from, and the steps from there, each with one reader."""
    if uses[node] != 1 or not reach:
        return None
    if node.op is ops.matmul:
        return node, []
    for index in _ENTRIES.get(node.op, ()):
        if _keeps_rows(node, node.inputs[index]):
            found = _path_from_scores(node.inputs[index], uses, reach - 1)
            if found is not None:
                return found[0], [*found[1], Step(node, index)]
    return None


def _keeps_rows(node: Node, source: Node) -> bool:
    if node.op is ops.reshape:
        return node.rank > 0 and node.shape[-1:] == source.shape[-1:]
    pairs = zip(source.shape, node.shape, strict=False)
    return node.rank == source.rank and all(a == b or a != 1 for a, b in pairs)


def _frame(scores: Node, steps: list[Step], weights: Node) -> Shape | None:
    """The shape that the masks see the scores in; reshapes may regroup the leading axes."""
    last = steps[-1].node if steps else scores
    if not any(step.node.op is ops.reshape for step in steps):
        return last.shape if last.shape[-2:] == weights.shape[-2:] else None
    shapes = {s.node.shape for s in steps if s.node.op not in (ops.reshape, ops.multiply)}
    frame = shapes.pop() if shapes else scores.shape
    fits = frame[-2:] == scores.shape[-2:] == weights.shape[-2:]
    return frame if fits and not shapes and dims.product(frame) == scores.tensor.size else None


def _rebatched(x: Node, product: Shape, frame: Shape) -> Node | None:
    """An operand for the leading axes of `frame`; None if it is broadcast along the old ones."""
    if product == frame:
        return x
    return reshaped(x, frame[:-2] + x.shape[-2:]) if x.shape[:-2] == product[:-2] else None


def _unscaled(node: Node, uses: Uses) -> tuple[Node, float]:
    """An operand without the scalar factor that it was given, and that factor."""
    views: list[Node] = []
    source = node
    while source.op in VIEWS and uses[source] == 1 and len(views) < REACH:
        views.append(source)
        source = source.inputs[0]
    factor = scalar_operand(source) if source.op is ops.multiply and uses[source] == 1 else None
    if factor is None or not 2.0**-16 < factor < 2.0**16:
        return node, 1.0
    result = source.inputs[0]
    for view in reversed(views):
        result = rebuilt(view, result)
    return result, factor


def _swapped(x: Node) -> Node:
    """The last two axes exchanged, before a reshape of the others, where it may cancel."""
    regrouped = x.op is ops.reshape and x.inputs[0].shape[-2:] == x.shape[-2:]
    source = x.inputs[0] if regrouped else x
    swapped = ops.transpose(
        source, axes=(*range(source.rank - 2), source.rank - 1, source.rank - 2)
    )
    return reshaped(swapped, x.shape[:-2] + swapped.shape[-2:])
