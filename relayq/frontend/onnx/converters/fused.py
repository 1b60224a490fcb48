"""The layers, norms and activations that ONNX Runtime's optimizers fuse, taken apart again."""

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import CONVERTERS, Call, converts_microsoft, supports
from relayq.frontend.onnx.converters import activations, linear, norms, windows
from relayq.frontend.onnx.converters.quantized import dequantize_linear
from relayq.ir import Node
from relayq.ir.types import require

# The standard operators that may follow a fused layer, with their attributes in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}


def plus(x: Node, *others: Node | None) -> Node:
    """The sum of those that are given."""
    return sum(filter(None, others), x)


def _activated(call: Call, x: Node, kind: str, attrs: dict[str, float]) -> Node:
    if not kind:
        return x
    supports(kind in _ACTIVATIONS, f"the activation {kind!r}")
    supports(attrs.keys() <= {*_ACTIVATIONS[kind]}, f"{kind} with {', '.join(attrs)}")
    y = CONVERTERS[kind](Call(call.scope, NodeProto(op_type=kind), call.origin), x, **attrs)
    assert isinstance(y, Node)
    return y


@converts_microsoft("FusedConv")
def fused_conv(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    shortcut: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Node:
    y = plus(windows.conv(call, x, weight, bias, **geometry), shortcut)
    if activation == "Clip":
        low, high = activation_params
        return ops.clip(y, a_min=low, a_max=high)
    names = _ACTIVATIONS.get(activation, ())
    require(len(activation_params) >= len(names), f"{activation} takes {' and '.join(names)}")
    return _activated(call, y, activation, dict(zip(names, activation_params, strict=False)))


@converts_microsoft("NhwcConv")
def channels_last_conv(
    call: Call, x: Node, weight: Node, bias: Node | None = None, **geometry: Any
) -> Node:
    x, weight = (compose.move_axis(each, -1, 1) for each in (x, weight))
    return compose.move_axis(windows.conv(call, x, weight, bias, **geometry), 1, -1)


@converts_microsoft("FusedGemm")
def fused_gemm(
    call: Call, a: Node, b: Node, c: Node | None = None, *, activation: str = "", **attrs: Any
) -> Node:
    prefix = "activation_"
    own = {key.removeprefix(prefix): attrs.pop(key) for key in [*attrs] if key.startswith(prefix)}
    return _activated(call, linear.gemm(call, a, b, c, **attrs), activation, own)


@converts_microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    call: Call,
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, rows_first: int, transposed: int) -> Node:
        x = compose.move_axis(x, 0, -2) if rows_first else x
        return compose.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return compose.scaled(linear.matmul(call, a, b), alpha)


@converts_microsoft("Gelu", "BiasGelu", "FastGelu")
def gelu(call: Call, x: Node, bias: Node | None = None) -> Node:
    return ops.gelu(plus(x, bias), approximate=call.op_type == "FastGelu")


@converts_microsoft("GemmFastGelu")
def gemm_gelu(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    return ops.gelu(plus(linear.matmul(call, x, weight), bias), approximate=True)


@converts_microsoft("QuickGelu")
def quick_gelu(call: Call, x: Node, *, alpha: float = 1.702) -> Node:
    return activations.swish(call, x, alpha=alpha)


@converts_microsoft("BiasSplitGelu")
def split_gelu(call: Call, x: Node, bias: Node) -> Node:
    values, gates = compose.split(x + bias, -1, [x.shape[-1] // 2] * 2)
    return values * ops.gelu(gates)


@converts_microsoft("BiasAdd")
def bias_add(call: Call, x: Node, bias: Node, skip: Node) -> Node:
    return x + bias + skip


@converts_microsoft("SkipLayerNormalization")
def skip_layer_norm(
    call: Call,
    x: Node,
    skip: Node,
    gain: Node,
    offset: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = plus(x, bias, skip)
    return [*norms.layer_norm(call, total, gain, offset, epsilon=epsilon), total]


@converts_microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    call: Call, x: Node, skip: Node, gain: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node | None]:
    supports(not call.wants(1), "the mean of a norm that takes none")
    total = plus(x, bias, skip)
    y, inverse = norms.rms_norm(call, total, gain, epsilon=epsilon)
    return [y, None, inverse, total]


@converts_microsoft("GroupNorm", "SkipGroupNorm")
def group_norm(
    call: Call,
    x: Node,
    gain: Node,
    offset: Node,
    skip: Node | None = None,
    bias: Node | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Node]:
    require(activation in (0, 1), f"the activation {activation} is unknown")
    supports(channels_last or not (skip or bias), "a sum with channels first")
    if skip is not None and skip.rank == 2:
        skip = compose.unsqueeze(skip, 1, 2)
    total, axis = plus(x, bias, skip), -1 if channels_last else 1
    planes = compose.move_axis(total, axis, 1)
    y = norms.group_norm(call, planes, gain, offset, num_groups=groups, epsilon=epsilon)
    return [compose.move_axis(activations.swish(call, y) if activation else y, 1, axis), total]


@converts_microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    call: Call,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    places: Node,
    segments: Node | None,
    gain: Node,
    offset: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    """The result, each sample's length by its mask, and the sum before the norm."""
    require(bool(segment_ids) == bool(segments), "segments need both their ids and their table")
    total = ops.take(words, ids, axis=0)
    total += ops.take(places, position_ids or ops.iota(size=ids.shape[1]), axis=0)
    if segments and segment_ids:
        total += ops.take(segments, segment_ids, axis=0)
    lengths = compose.zeros(ids.shape[:1], "int32")
    if mask is not None:
        ones = compose.cast(ops.equal(mask, compose.scalar(1, mask)), "int32")
        lengths = compose.flatten(ops.reduce_sum(ones, axes=[1]))
    return [norms.layer_norm(call, total, gain, offset, epsilon=epsilon)[0], lengths, total]


@converts_microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    call: Call, ids: Node, segment_ids: Node | None, *operands: Any, epsilon: float = 1e-12
) -> list[Node]:
    """The codes of three tables, a gain and an offset; the mask; their scales and zero points."""
    require(len(operands) == 16, "it takes 18 inputs")
    triples = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    words, places, segments, gain, offset = (t[0] and dequantize_linear(call, *t) for t in triples)
    tables = words, places, segments
    return embed_layer_norm(
        call, ids, segment_ids, *tables, gain, offset, operands[5], epsilon=epsilon
    )
