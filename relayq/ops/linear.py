"""Matrix products and attention."""

import math
from typing import Any

import numpy as np

from relayq.ir import Array, Dim, Fusion, Node, Op, Role, TensorType, dims
from relayq.ir.types import FLOATS, broadcast_shapes, common_dtype, require, require_dtype
from relayq.ops.movement import keeps_other_axes
from relayq.ops.reductions import softmax


def _dense_type(x: TensorType, weight: TensorType) -> TensorType:
    """(..., inputs) times a weight of (outputs, inputs)."""
    require(x.rank >= 1 and weight.rank == 2, "it takes (..., inputs) and (outputs, inputs)")
    require_dtype(x, *FLOATS)
    require(dims.may_equal(x.shape[-1], weight.shape[1]), "the last axes differ")
    return TensorType((*x.shape[:-1], weight.shape[0]), common_dtype(x, weight))


def _matmul_type(a: TensorType, b: TensorType) -> TensorType:
    """(..., rows, depth) times (..., depth, columns); the leading axes broadcast."""
    require(a.rank >= 2 and b.rank >= 2, "each side needs two axes or more")
    require(dims.may_equal(a.shape[-1], b.shape[-2]), "the inner sizes differ")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return TensorType((*batch, a.shape[-2], b.shape[-1]), common_dtype(a, b))


def _product_macs(node: Node) -> Dim:
    return node.tensor.size * node.inputs[0].shape[-1]


def _attention_type(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    mask: TensorType | None = None,
    keep: TensorType | None = None,
    *,
    scale: float,
    lowest: float = -math.inf,
    clears_nan: bool = False,
    second_origin: tuple[str, ...] = (),
    coarse: bool = False,
) -> TensorType:
    """softmax(scale * query @ key.T + mask) @ value, each (..., positions, features).

    Where `keep` is false a product counts as 0, even if it is NaN. No score is less than `lowest`
    once it is masked. With `clears_nan`, weights that are NaN count as 0.

    The node's origin is that of the scores; `second_origin` is that of the weighted sum. With
    `coarse`, a kernel may round each row to 12 bits or more before it multiplies.
    """
    require_dtype(query, *FLOATS)
    scores = _matmul_type(query, key.with_shape((*key.shape[:-2], key.shape[-1], key.shape[-2])))
    require(lowest < math.inf, f"the lowest score cannot be {lowest}")
    for operand, dtype in ((mask, scores.dtype), (keep, "bool")):
        if operand is not None:
            require_dtype(operand, dtype)
            shape = broadcast_shapes(scores.shape, operand.shape)
            require(all(map(dims.may_equal, shape[-2:], scores.shape[-2:])), "the mask is larger")
            scores = scores.with_shape(shape[:-2] + scores.shape[-2:])
    return _matmul_type(scores, value)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    keep: Array | None = None,
    *,
    scale: float,
    lowest: float,
    clears_nan: bool,
    **others: Any,
) -> Any:
    scores = query @ key.swapaxes(-1, -2) * scale
    scores = scores if keep is None else np.where(keep, scores, 0)
    scores = scores if mask is None else scores + mask
    weights = softmax.evaluate(np.maximum(scores, scores.dtype.type(lowest)), axis=-1)
    return (np.where(np.isnan(weights), 0, weights) if clears_nan else weights) @ value


def attention_macs(node: Node) -> tuple[Dim, Dim]:
    """The multiply-adds of the scores, and those of the weighted sum."""
    query, key, value = node.inputs[:3]
    scores = dims.product(node.shape[:-1]) * key.shape[-2]
    return scores * query.shape[-1], scores * value.shape[-1]


dense = Op(
    "nn.dense",
    _dense_type,
    lambda x, weight: x @ weight.T,
    Fusion.ANCHOR,
    Role.LAYER,
    data_inputs=1,
    keeps_apart=keeps_other_axes,
    macs=_product_macs,
)
matmul = Op(
    "nn.matmul",
    _matmul_type,
    np.matmul,
    Fusion.ANCHOR,
    Role.LAYER,
    macs=_product_macs,
    relay_name=lambda node: "nn.batch_matmul",
)
attention = Op(
    "nn.attention",
    _attention_type,
    _attention,
    quantization=Role.LAYER,
    macs=lambda node: sum(attention_macs(node)),
)
