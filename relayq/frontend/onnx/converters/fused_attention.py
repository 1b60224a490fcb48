"""Attention as ONNX Runtime's optimizers write it for encoders, and for decoders with a mask."""

import math
from collections.abc import Sequence
from typing import Any

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.compose import scalar
from relayq.frontend.onnx.call import Call, converts_microsoft, supports
from relayq.frontend.onnx.converters.attention import attend, joined_heads, split_heads
from relayq.frontend.onnx.converters.fused import plus
from relayq.frontend.onnx.converters.linear import matmul
from relayq.frontend.onnx.converters.microsoft import matmul_to_float
from relayq.ir import Node, dims, fixed
from relayq.ir.types import require

_SHARED_BUFFER = "a cache that shares one buffer with its past"


@converts_microsoft("MultiHeadAttention")
def multi_head_attention(
    call: Call,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    scores_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *shared_buffer: Node | None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Node]:
    supports(not shared_buffer, _SHARED_BUFFER)
    supports(not call.wants(3), "the scores as an output")
    query, key, value = _unpacked(query, key, value)
    if bias is not None:
        width = query.shape[2]
        biases = compose.split(bias, 0, (width, width, bias.shape[0] - 2 * width))
        query += biases[0]
        if key.rank == 3:  # keys that come in heads have had their bias
            key, value = key + biases[1], value + biases[2]
    query = split_heads(query, num_heads)
    if key.rank == 3:
        key, value = split_heads(key, num_heads), split_heads(value, num_heads)
    require(bool(past_key) == bool(past_value), "a past needs both keys and values")
    tokens, new_keys = query.shape[2], key.shape[2]
    if past_key and past_value:
        key = ops.concatenate(past_key, key, axis=2)
        value = ops.concatenate(past_value, value, axis=2)
    keys = ops.iota(size=key.shape[2])
    if mask is not None:
        hidden = scalar(mask_filter_value, query)
        padding = ops.where(_unpadded(call, mask, keys, query), scalar(0, query), hidden)
        scores_bias = plus(padding, scores_bias)
    if unidirectional:
        problem = "is unidirectional, and so takes one query, or one for each new key"
        call.require((tokens - 1) * (new_keys - tokens), "equal", 0, problem)
        here = compose.positions(query, 2) + compose.size_scalar(key.shape[2] - tokens)
        seen = ops.less_equal(keys, here)
        scores_bias = ops.where(seen, scores_bias or scalar(0, query), scalar(-math.inf, query))
    y, *_ = attend(query, key, value, scores_bias, scale or default_scale(query))
    return [joined_heads(y), key, value]


def default_scale(query: Node) -> float:
    return 1 / math.sqrt(*fixed(query.shape[3:]))


def _unpacked(query: Node, key: Node | None, value: Node | None) -> list[Node]:
    """A packed tensor is (batch, positions, heads, parts, features)."""
    if key and value:
        return [query, key, value]
    packed, parts = (key, 2) if key else (query, 3)
    require(packed.rank == 5 and packed.shape[3] == parts, "it has no keys or no values")
    return [query, *(compose.flatten(compose.pick(packed, 3, n), 2) for n in range(parts))][-3:]


def _unpadded(call: Call, mask: Node, keys: Node, query: Node) -> Node:
    """From flags for each key, from each sample's end, or from the ends and then the starts."""
    batch = query.shape[0]
    supports(mask.rank in (1, 2, 3), f"a mask with {mask.rank} axes")
    if mask.rank > 1:
        return compose.unsqueeze(ops.less(scalar(0, mask), mask), *range(1, 5 - mask.rank))
    bounds = compose.along(compose.cast(mask, "int64"), 0, 4)
    if mask.shape[0] == 2 * batch:
        ends, starts = compose.split(bounds, 0, (batch, batch))
        return ops.bitwise_and(ops.less(keys, ends), ops.less_equal(starts, keys))
    supports(dims.may_equal(mask.shape[0], batch), f"a mask of {mask.shape[0]} for {batch} samples")
    call.require(mask.shape[0], "equal", batch, "takes a mask with one length for each sample")
    return ops.less(keys, bounds)


@converts_microsoft("Attention")
def attention(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    scores_bias: Node | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attrs: Any,
) -> list[Node]:
    projected = plus(matmul(call, x, weight), bias)
    return _self_attention(call, projected, qkv_hidden_sizes, mask, past, scores_bias, **attrs)


@converts_microsoft("QAttention")
def quantized_attention(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    **attrs: Any,
) -> list[Node]:
    projected = matmul_to_float(call, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(call, projected, (), mask, past, None, **attrs)


def _self_attention(
    call: Call,
    projected: Node,
    widths: Sequence[int],
    mask: Node | None,
    past: Node | None,
    scores_bias: Node | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attrs: Any,
) -> list[Node]:
    """The cache has the keys and the values on its first axis."""
    supports(not do_rotary, "do_rotary")
    supports(not past_present_share_buffer, _SHARED_BUFFER)
    layer = call.origin._replace(layer=f"{call.origin.layer}/qkv")  # apart from the attention
    (projected,) = call.builder.accept([projected], [layer.layer], layer)
    query, key, value = compose.split(projected, 2, widths or [projected.shape[2] // 3] * 3)
    pasts = [compose.pick(past, 0, index) for index in range(2)] if past else []
    y, *present = multi_head_attention(
        call, query, key, value, None, mask, scores_bias, *pasts, **attrs
    )
    return [y, compose.stack(present, 0)] if call.wants(1) else [y]
