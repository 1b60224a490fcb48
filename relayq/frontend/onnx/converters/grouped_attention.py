"""ONNX Runtime's operators for decoders: grouped-query attention and rotary embeddings."""

import math

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.compose import scalar
from relayq.frontend.onnx.call import Call, converts_microsoft, supports
from relayq.frontend.onnx.converters.attention import (
    attend,
    joined_heads,
    repeat_heads,
    split_heads,
)
from relayq.frontend.onnx.converters.fused_attention import default_scale
from relayq.ir import Dim, Node, dims, fixed
from relayq.ir.types import require
from relayq.ops import indexing


@converts_microsoft("RotaryEmbedding")
def rotary_embedding(
    call: Call,
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Node:
    supports(scale == 1 and not is_packed_batching, "a scale or a packed batch")
    (half,) = fixed(cos.shape[1:])
    heads = x
    if x.rank == 3:
        heads = split_heads(x, num_heads if rotary_embedding_dim else x.shape[2] // (2 * half))
    turned = rotary_embedding_dim or heads.shape[3]
    call.require(turned, "equal", 2 * half, "takes tables with a column for each pair it turns")
    if positions.rank < 2:  # that of the first token
        positions = compose.reshape(positions, (1, 1)) + ops.iota(size=heads.shape[2])
    y = _rotated(heads, positions, cos, sin, interleaved)
    return joined_heads(y) if x.rank == 3 else y


def _rotated(x: Node, positions: Node, cos: Node, sin: Node, interleaved: int) -> Node:
    """`x` is in heads, and `positions` are (batch, tokens). Features beyond the tables' stay."""
    half = cos.shape[1]
    x, rest = compose.split(x, 3, (2 * half, x.shape[3] - 2 * half))
    cos, sin = (compose.unsqueeze(_rows(table, positions), 1) for table in (cos, sin))
    if interleaved:
        even, odd = (compose.narrow(x, 3, first, half, 2) for first in range(2))
        y = compose.flatten(compose.stack([even * cos - odd * sin, odd * cos + even * sin], 4), 3)
    else:  # in the spelling that lowering makes one kernel
        first, second = compose.split(x, 3, (half, half))
        cos, sin = (ops.concatenate(each, each, axis=3) for each in (cos, sin))
        y = x * cos + ops.concatenate(-second, first, axis=3) * sin
    return y if rest.shape[3] == 0 else ops.concatenate(y, rest, axis=3)


def _rows(table: Node, positions: Node) -> Node:
    """With an axis in front, which keeps it from being quantized as an embedding table is."""
    return compose.squeeze(ops.take(compose.unsqueeze(table, 0), positions, axis=1), 0)


@converts_microsoft("GroupQueryAttention")
def group_query_attention(
    call: Call,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_positions: Node,
    total_length: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    position_ids: Node | None = None,
    bias: Node | None = None,
    sinks: Node | None = None,
    *others: Node | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Node]:
    """Each sample's tokens lie at the start of the cache, which may have room after them."""
    supports(k_quant_type == v_quant_type == "NONE", "a quantized cache")
    supports(not others, "a scale for the cache, a norm of the heads or query_seqlens")
    supports(not sliding_window_cache, "sliding_window_cache")
    supports(not call.wants(3), "the scores as an output")
    supports(local_window_size != 0, "a window of no keys")
    require(bool(past_key) == bool(past_value), "a past needs both keys and values")
    require(kv_num_heads > 0 and num_heads % kv_num_heads == 0, "its heads do not make groups")
    counts = num_heads, kv_num_heads, kv_num_heads
    if key is None or value is None:
        query, key, value = compose.split(split_heads(query, sum(counts)), 1, counts)
    else:
        query, key, value = map(split_heads, (query, key, value), counts)
    (batch, _, tokens, _), (total,) = query.shape, call.sizes(total_length)
    call.require(key.shape[2], "equal", tokens, "takes a key for each query")
    call.require(total, "at_least", tokens, "takes a total length that includes the new tokens")
    keys = ops.iota(size=total)
    # Looking them up refuses one that is beyond the total length.
    last = ops.take(keys, compose.reshape(last_positions, (batch, 1)), axis=0)
    # A first prompt may be padded at its end, and so be longer than what it adds.
    here = ops.relu(last + compose.size_scalar(1 - tokens)) + ops.iota(size=tokens)
    if do_rotary:
        require(cos and sin, "do_rotary needs both tables")
        assert cos and sin
        at = here if position_ids is None else _given_positions(position_ids, tokens, total)
        query, key = (_rotated(x, at, cos, sin, rotary_interleaved) for x in (query, key))
    present = [_cache(call, *pair, here, total) for pair in ((past_key, key), (past_value, value))]
    key, value = (compose.narrow(x, 2, 0, total) for x in present)

    here, last = compose.unsqueeze(here, 1, 3), compose.unsqueeze(last, 1, 3)
    seen = ops.less_equal(keys, here if causal else last)
    if local_window_size > 0:
        seen = ops.bitwise_and(seen, ops.less(here - local_window_size, keys))
    bias = ops.where(seen, bias or scalar(0, query), scalar(-math.inf, query))
    if sinks or smooth_softmax == 1:  # one more key, with a fixed score and no value
        key, value = (ops.pad(x, pad_width=[(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (key, value))
        bias = _with_sinks(bias, compose.along(sinks, 1, 4) if sinks else scalar(0, query))
    key, value = repeat_heads(key, num_heads), repeat_heads(value, num_heads)
    y, *_ = attend(query, key, value, bias, scale or default_scale(query), softcap)
    return [joined_heads(y), *present]


def _given_positions(ids: Node, tokens: Dim, total: Dim) -> Node:
    """A first prompt counts on from the first of them."""
    counted = compose.window(ids, {0: (0, 1, 1), 1: (0, 1, 1)}) + ops.iota(size=tokens)
    is_first = ops.equal(compose.size_scalar(tokens), compose.size_scalar(total))
    return ops.where(is_first, counted, ids)


def _cache(call: Call, past: Node | None, new: Node, places: Node, total: Dim) -> Node:
    """The past, with room for `total` tokens, and the new ones at their places."""
    batch, heads, tokens, depth = new.shape
    held = 0 if past is None else past.shape[2]
    call.require(total, "at_most", held + tokens, "has a total length beyond its past and tokens")
    if past is None:
        return new
    for axis in 0, 1, 3:
        call.require(past.shape[axis], "equal", new.shape[axis], "takes a past like its keys")
    past = compose.reshape(past, (batch, heads, held, depth))
    room = ops.pad(past, pad_width=[(0, 0), (0, 0), (0, dims.maximum(total - held, 0)), (0, 0)])
    planes = compose.reshape(ops.iota(size=batch * heads), (batch, heads, 1))
    rows = planes * compose.size_scalar(room.shape[2]) + compose.unsqueeze(places, 1)
    written = indexing.scatter_nd(compose.flatten(room, 0, 3), compose.unsqueeze(rows, 3), new)
    return compose.reshape(written, room.shape)


def _with_sinks(bias: Node, sinks: Node) -> Node:
    column = compose.expand(sinks, (*bias.shape[:3], 1))
    return ops.concatenate(compose.expand(bias, column.shape), column, axis=3)
