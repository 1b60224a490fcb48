"""Operators that combine the values along some axes: reductions, softmax and norms."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from relayq.ir import Array, Attrs, Fusion, Node, Op, Permutation, Role, TensorType, dims
from relayq.ir.types import FLOATS, NUMBERS, common_dtype, require, require_axes, require_dtype
from relayq.ops.movement import keeps_other_axes, permute_axis

Axes = tuple[int, ...]


def lowest(dtype: Any) -> Any:
    return -np.inf if np.dtype(dtype).kind == "f" else np.iinfo(dtype).min


def highest(dtype: Any) -> Any:
    return np.inf if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max


def reduced_type(x: TensorType, *, axes: Axes) -> TensorType:
    """Reduced axes stay, with size 1: a reshape drops them."""
    require_axes(x, *axes)
    require_dtype(x, *NUMBERS)
    return x.with_shape(1 if axis in axes else size for axis, size in enumerate(x.shape))


def are_neighbours(axes: Axes) -> bool:
    return bool(axes) and max(axes) - min(axes) + 1 == len(axes)


def permute_axes(node: Node, order: Permutation) -> Attrs:
    return {"axes": tuple(sorted(map(order.index, node.attrs["axes"])))}


def _reduction(name: str, reduce: Callable[[Array, Axes], Any], role: Role = Role.FLOAT) -> Op:
    def evaluate(x: Array, *, axes: Axes) -> Any:
        return np.expand_dims(reduce(x, axes), axes)

    return Op(
        name,
        reduced_type,
        evaluate,
        Fusion.ANCHOR,
        role,
        permute=permute_axes,
        keeps_apart=keeps_other_axes,
    )


def _total(x: Array, axes: Axes) -> Any:
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else x.dtype)


def _softmax_type(x: TensorType, *, axis: int) -> TensorType:
    require_axes(x, axis)
    require_dtype(x, *FLOATS)
    return x


def _log_softmax(x: Array, *, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax(x: Array, *, axis: int) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _layer_norm_type(x: TensorType, *, epsilon: float = 1e-5) -> TensorType:
    """Zero mean and unit variance along the last axis. A gain and a bias are separate nodes."""
    return _softmax_type(x, axis=x.rank - 1)


def _layer_norm(x: Array, *, epsilon: float) -> Any:
    centred = x - x.sum(-1, np.float64, keepdims=True) / x.shape[-1]
    return centred / np.sqrt(np.square(centred).sum(-1, keepdims=True) / x.shape[-1] + epsilon)


def _rms_norm_type(x: TensorType, *, epsilon: float = 1e-5) -> TensorType:
    """A mean square of 1 along the last axis. A gain is a separate node."""
    return _layer_norm_type(x)


def _rms_norm(x: Array, *, epsilon: float) -> Any:
    squares = np.square(x, dtype=np.float64).sum(-1, keepdims=True)
    return x / np.sqrt(squares / x.shape[-1] + epsilon)


def _batch_norm_type(
    x: TensorType, *statistics: TensorType, axis: int = 1, epsilon: float = 1e-5
) -> TensorType:
    require(len(statistics) == 4, "it takes data, gamma, beta, mean and variance")
    common_dtype(_softmax_type(x, axis=axis), *statistics)
    fits = all(s.rank == 1 and dims.may_equal(s.shape[0], x.shape[axis]) for s in statistics)
    require(fits, f"each statistic must have shape [{x.shape[axis]}]")
    return x


def _batch_norm(x: Array, *statistics: Array, axis: int, epsilon: float) -> Any:
    trailing = (1,) * (x.ndim - axis - 1)
    gamma, beta, mean, variance = (s.reshape(-1, *trailing) for s in statistics)
    return (x - mean) / np.sqrt(variance + epsilon) * gamma + beta


reduce_sum = _reduction("sum", _total)
reduce_prod = _reduction("prod", lambda x, axes: x.prod(axes, x.dtype))
reduce_max = _reduction("max", lambda x, axes: x.max(axes, initial=lowest(x.dtype)))
reduce_min = _reduction("min", lambda x, axes: x.min(axes, initial=highest(x.dtype)))
mean = _reduction(
    "mean", lambda x, axes: _total(x, axes) / np.prod([x.shape[a] for a in axes]), Role.AVERAGE
)

_along = functools.partial(Op, keeps_apart=keeps_other_axes)
softmax = _along("nn.softmax", _softmax_type, _softmax, Fusion.ANCHOR, permute=permute_axis)
log_softmax = _along(
    "nn.log_softmax", _softmax_type, _log_softmax, Fusion.ANCHOR, permute=permute_axis
)
layer_norm = _along("nn.layer_norm", _layer_norm_type, _layer_norm, Fusion.ANCHOR)
rms_norm = _along("nn.rms_norm", _rms_norm_type, _rms_norm, Fusion.ANCHOR)
batch_norm = _along("nn.batch_norm", _batch_norm_type, _batch_norm)
