"""The operators on tensors that we translate to ONNX ourselves."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir
from onnxscript import opset20 as onnx

OPSET = onnx.version
# Marks the value that stands for an axis which `squeeze` met, and which had no fixed size.
KEPT_AXIS = "relayq.kept_axis"
_CODES = [onnx_ir.DataType[name] for name in ("UINT8", "INT8", "INT16", "UINT16", "INT32")]


def _scalar(value: float, dtype: Any) -> Any:
    return onnx.Constant(value=onnx_ir.tensor(value, dtype=onnx_ir.DataType(dtype)))


def _linear(data: Any, weight: Any, bias: Any = None) -> Any:
    """One node, so that the layer's name is that of its result with the bias.

    ONNX's Gemm takes only matrices, but ours takes data of any rank.
    """
    if len(weight.shape) == 2:
        return onnx.Gemm(data, weight, bias, transB=1)
    product = onnx.MatMul(data, weight)
    return product if bias is None else onnx.Add(product, bias)


def _rnn(activation: str) -> Any:
    """PyTorch would unroll `nn.RNN` into a layer for each step."""

    def translate(
        data: Any,
        state: Any,
        weights: Sequence[Any],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Any, Any]:
        directions, each = 2 if bidirectional else 1, 4 if has_biases else 2
        data = onnx.Transpose(data, perm=[1, 0, 2]) if batch_first else data
        finals = []
        for first in range(0, layers * directions, directions):
            own = weights[first * each : (first + directions) * each]
            w, r, *biases = (_stack(own[kind::each]) for kind in range(each))
            steps, final = onnx.RNN(
                *(data, w, r, onnx.Concat(*biases, axis=1) if biases else None, None),
                onnx.Slice(state, [first], [first + directions], [0]),
                activations=[activation] * directions,
                direction="bidirectional" if bidirectional else "forward",
                hidden_size=state.shape[2],
            )
            data = onnx.Reshape(onnx.Transpose(steps, perm=[0, 2, 1, 3]), [0, 0, -1])
            finals.append(final)
        data = onnx.Transpose(data, perm=[1, 0, 2]) if batch_first else data
        return data, onnx.Concat(*finals, axis=0)

    return translate


def _stack(tensors: Sequence[Any]) -> Any:
    return onnx.Concat(*(onnx.Unsqueeze(tensor, [0]) for tensor in tensors), axis=0)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives zeros: its softmax is NaN, which the guard clears."""
    dtype, rank = query.dtype, len(key.shape)
    if enable_gqa:
        key, value = (_repeated_heads(x, query.shape[-3]) for x in (key, value))
    if scale is None:
        width = onnx.Squeeze(onnx.Shape(query, start=-1), [0])
        scale = onnx.Reciprocal(onnx.Sqrt(onnx.Cast(width, to=dtype)))
    key = onnx.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = onnx.Mul(onnx.MatMul(query, key), onnx.Cast(scale, to=dtype))
    zero, hidden = _scalar(0, dtype), _scalar(-math.inf, dtype)
    if is_causal:
        sizes = onnx.Concat(*(onnx.Shape(x, start=-2, end=-1) for x in (query, value)), axis=0)
        scores = onnx.Add(scores, onnx.Trilu(onnx.Expand(hidden, sizes), 1, upper=1))
    if attn_mask is None:
        return onnx.MatMul(onnx.Softmax(scores, axis=-1), value)
    is_boolean = attn_mask.dtype == onnx_ir.DataType.BOOL
    mask = onnx.Where(attn_mask, zero, hidden) if is_boolean else onnx.Cast(attn_mask, to=dtype)
    weights = onnx.Softmax(onnx.Add(scores, mask), axis=-1)
    return onnx.MatMul(onnx.Where(onnx.IsNaN(weights), zero, weights), value)


def _repeated_heads(x: Any, heads: int) -> Any:
    if x.shape[-3] == heads:
        return x
    repeated = onnx.Expand(onnx.Unsqueeze(x, [-3]), [heads // x.shape[-3], 1, 1])
    sizes = onnx.Shape(x, end=-3), onnx.Constant(value_ints=[heads]), onnx.Shape(x, start=-2)
    return onnx.Reshape(repeated, onnx.Concat(*sizes, axis=0))


def _squeeze(data: Any, dims: Any = None) -> Any:
    """The trace kept each dynamic axis, so the graph must refuse a size of 1 there."""
    rank = len(data.shape)
    named = range(rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = sorted({axis % rank for axis in named}) if rank else []
    ones = [axis for axis in axes if data.shape[axis] == 1]
    free = [axis for axis in axes if not isinstance(data.shape[axis], int)]
    if free:
        sizes = [onnx.Shape(data, start=axis, end=axis + 1) for axis in range(rank)]
        for axis in free:
            # ONNX's Squeeze with no axes has that condition. Only its result's size is used.
            line = onnx.Squeeze(onnx.ConstantOfShape(sizes[axis]))
            line.meta[KEPT_AXIS] = axis
            sizes[axis] = onnx.Shape(line)
        data = onnx.Reshape(data, onnx.Concat(*sizes, axis=0), allowzero=1)
    return onnx.Squeeze(data, ones) if ones else onnx.Identity(data)


def _quantize(
    data: Any, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: int
) -> Any:
    codes = onnx.QuantizeLinear(data, scale, _scalar(zero_point, dtype))
    kind = onnx_ir.DataType(dtype)
    if (quant_min, quant_max) == (kind.min, kind.max):
        return codes
    return onnx.Clip(codes, _scalar(quant_min, dtype), _scalar(quant_max, dtype))


def _fake_quantize(
    data: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int, axis: int = 1
) -> Any:
    """On the narrowest codes that hold the range, which may be any, as that of 4 bits."""
    kind = next(k for k in _CODES if k.min <= quant_min and quant_max <= k.max)
    scale, zero_point = onnx.Cast(scale, to=onnx_ir.DataType.FLOAT), onnx.Cast(zero_point, to=kind)
    codes = onnx.QuantizeLinear(data, scale, zero_point, axis=axis)
    if (quant_min, quant_max) != (kind.min, kind.max):
        codes = onnx.Clip(codes, _scalar(quant_min, kind), _scalar(quant_max, kind))
    return onnx.Cast(onnx.DequantizeLinear(codes, scale, zero_point, axis=axis), to=data.dtype)


def _fake_quantize_channels(
    data: Any, scale: Any, zero_point: Any, axis: int, quant_min: int, quant_max: int
) -> Any:
    return _fake_quantize(data, scale, zero_point, quant_min, quant_max, axis)


def _batch_norm(
    data: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    """In evaluation, the two statistics that follow the result are empty."""
    weight, bias = (
        onnx.Expand(_scalar(neutral, mean.dtype), onnx.Shape(mean)) if given is None else given
        for given, neutral in ((weight, 1), (bias, 0))
    )
    result = onnx.BatchNormalization(data, weight, bias, mean, variance, epsilon=eps)
    return result, *(onnx.Slice(mean, [0], [0]) for _ in range(2))


def _isinf(data: Any) -> Any:
    if not data.dtype.is_floating_point():
        return onnx.Expand(_scalar(False, onnx_ir.DataType.BOOL), onnx.Shape(data))
    return onnx.IsInf(data)


TRANSLATIONS = {
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::fake_quantize_per_channel_affine": _fake_quantize_channels,
    "aten::fake_quantize_per_tensor_affine": _fake_quantize,
    "aten::fake_quantize_per_tensor_affine.tensor_qparams": _fake_quantize,
    "aten::isinf": _isinf,
    "aten::linear": _linear,
    "aten::rnn_relu.input": _rnn("Relu"),
    "aten::rnn_tanh.input": _rnn("Tanh"),
    "aten::scaled_dot_product_attention": _attention,
    "aten::squeeze": _squeeze,
    "aten::squeeze.dim": _squeeze,
    "aten::squeeze.dims": _squeeze,
    "quantized_decomposed::quantize_per_tensor": _quantize,
}
