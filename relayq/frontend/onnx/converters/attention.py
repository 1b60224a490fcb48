"""Attention, with its masks and its cache."""

import functools
import math

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.compose import scalar
from relayq.frontend.onnx.call import Call, converts
from relayq.ir import Node, const, dims
from relayq.ir.types import require


@converts("Attention")
def attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Node]:
    packed = query.rank == 3
    if packed:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    offset = const(0, "int64")
    if past_key is not None and past_value is not None:
        offset = compose.size_scalar(past_key.shape[2])
        key, value = (
            ops.concatenate(past_key, key, axis=2),
            ops.concatenate(past_value, value, axis=2),
        )
    keys, allowed = ops.iota(size=key.shape[2]), []
    if lengths is not None:
        lengths = compose.along(lengths, 0, 4)
        offset = lengths - compose.size_scalar(query.shape[2])
        allowed.append(ops.less(keys, lengths))
    here = compose.positions(query, 2) + offset
    if is_causal or right_window_size >= 0:
        allowed.append(ops.less_equal(keys, here if is_causal else here + right_window_size))
    if left_window_size >= 0:
        allowed.append(ops.less_equal(here - left_window_size, keys))
    bias = _bias(mask, allowed, key, pads=call.opset >= 24)
    may_be_empty = mask is not None or lengths is not None or left_window_size >= 0
    if scale is None and isinstance(depth := query.shape[3], int):
        scale = depth**-0.5
    elif scale is None:
        query, scale = query / ops.sqrt(compose.size_scalar(query.shape[3], query.dtype)), 1.0
    k, v = (repeat_heads(compose.cast(x, query.dtype), query.shape[1]) for x in (key, value))
    y, *stages = attend(query, k, v, bias, scale, softcap, may_be_empty, whole=not call.wants(3))
    y = joined_heads(y) if packed else y
    return [y, key, value, stages[qk_matmul_output_mode]]


def split_heads(x: Node, heads: dims.Dim) -> Node:
    require(heads != 0, "inputs with three axes need the numbers of their heads")
    return compose.move_axis(compose.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def joined_heads(x: Node) -> Node:
    return compose.flatten(compose.move_axis(x, 1, 2), 2)


def repeat_heads(x: Node, heads: dims.Dim) -> Node:
    if x.shape[1] == heads:
        return x
    groups = (*x.shape[:2], heads // x.shape[1], *x.shape[2:])
    return compose.flatten(compose.broadcast_to(compose.unsqueeze(x, 2), groups), 1, 3)


def _bias(mask: Node | None, allowed: list[Node], key: Node, *, pads: bool) -> Node | None:
    """All the masks, as one that is added to the scores. Opset 24 `pads` a short one."""
    bias = None
    if mask is not None:
        boolean = mask.dtype == "bool"
        mask = mask if boolean else compose.cast(mask, key.dtype)
        if pads and (missing := dims.maximum(key.shape[2] - mask.shape[-1], 0)):
            widths = [(0, 0)] * (mask.rank - 1) + [(0, missing)]
            mask = ops.pad(mask, pad_width=widths, pad_value=0 if boolean else -math.inf)
        allowed, bias = ([*allowed, mask], None) if boolean else (allowed, mask)
    if not allowed:
        return bias
    visible = functools.reduce(ops.bitwise_and, allowed)
    return ops.where(visible, bias or scalar(0, key), scalar(-math.inf, key))


def attend(
    query: Node,
    key: Node,
    value: Node,
    bias: Node | None,
    scale: float,
    softcap: float = 0.0,
    may_be_empty: bool = False,
    *,
    whole: bool = True,
) -> list[Node]:
    """The result, then the scores as multiplied, capped, masked and normalized."""
    scores = ops.matmul(query, compose.move_axis(key, 2, 3)) * scale
    capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    masked, empty, zero = capped if bias is None else capped + bias, None, scalar(0, query)
    if bias is not None and may_be_empty:  # a query that sees no key gives zeros, not NaN
        empty = ops.equal(compose.reduce(ops.reduce_max, bias, [-1]), scalar(-math.inf, bias))
        bias = ops.where(empty, zero, bias)
    weights = ops.softmax(capped if bias is None else capped + bias, axis=3)
    if whole and softcap <= 0:
        y = ops.attention(query, key, value, *filter(None, [bias]), scale=scale)
    else:
        y = ops.matmul(weights, value)
    if empty is not None:
        y, weights = ops.where(empty, zero, y), ops.where(empty, zero, weights)
    return [y, scores, capped, masked, weights]
