"""Relay's layers, which users know as `relayq.nn`."""

from collections.abc import Sequence

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.relay import windows
from relayq.frontend.relay.arguments import (
    constructor,
    ints,
    is_shapeless,
    require_same_dtype,
    tensor,
    with_shape,
)
from relayq.frontend.relay.tensors import Tuple
from relayq.ir import Dim, Node, const, dims
from relayq.ir.types import require

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_flatten", "batch_matmul", "batch_norm",
    "bias_add", "conv1d", "conv1d_transpose", "conv2d", "conv2d_transpose", "conv3d",
    "conv3d_transpose", "dense", "dropout", "gelu", "global_avg_pool1d", "global_avg_pool2d",
    "global_avg_pool3d", "global_max_pool1d", "global_max_pool2d", "global_max_pool3d",
    "layer_norm", "leaky_relu", "log_softmax", "matmul", "max_pool1d", "max_pool2d", "max_pool3d",
    "pad", "prelu", "relu", "softmax",
]  # fmt: skip

_RANKS = (1, 2, 3)

conv1d, conv2d, conv3d = map(windows.convolution, _RANKS)
conv1d_transpose, conv2d_transpose, conv3d_transpose = map(windows.transposed_convolution, _RANKS)
max_pool1d, max_pool2d, max_pool3d = (windows.pool(ops.max_pool, rank) for rank in _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = (windows.pool(ops.avg_pool, rank) for rank in _RANKS)
global_max_pool1d, global_max_pool2d, global_max_pool3d = (
    windows.global_pool(f"global_max_pool{rank}d", ops.reduce_max, rank) for rank in _RANKS
)
global_avg_pool1d, global_avg_pool2d, global_avg_pool3d = (
    windows.global_pool(f"global_avg_pool{rank}d", ops.mean, rank) for rank in _RANKS
)
adaptive_max_pool1d, adaptive_max_pool2d = (
    windows.adaptive_pool(ops.max_pool, ops.reduce_max, rank) for rank in (1, 2)
)
adaptive_avg_pool1d, adaptive_avg_pool2d = (
    windows.adaptive_pool(ops.avg_pool, ops.mean, rank) for rank in (1, 2)
)


@constructor
def dense(data: Node, weight: Node, units: int | None = None, out_dtype: str = "") -> Node:
    """`data @ weight.T`, for a weight of (units, inputs)."""
    require_same_dtype(out_dtype, tensor(data))
    if units is None:
        require(not is_shapeless(weight), f"{tensor(weight).name!r} has no shape: give units")
        return ops.dense(data, weight)
    result = ops.dense(data, with_shape(weight, (units, data.shape[-1])))
    require(result.shape[-1] == units, f"the weight has {result.shape[-1]} units, not {units}")
    return result


def _product(a: Node, b: Node, out_dtype: str, transpose_a: bool, transpose_b: bool) -> Node:
    require_same_dtype(out_dtype, tensor(a))
    a = compose.move_axis(a, -1, -2) if transpose_a else a
    return ops.matmul(a, compose.move_axis(tensor(b), -1, -2) if transpose_b else b)


@constructor
def matmul(
    tensor_a: Node,
    tensor_b: Node,
    units: int | None = None,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Node:
    if units is not None:
        depth = tensor(tensor_a).shape[-2 if transpose_a else -1]
        with_shape(tensor_b, (units, depth) if transpose_b else (depth, units))
    result = _product(tensor_a, tensor_b, out_dtype, transpose_a, transpose_b)
    require(units in (None, result.shape[-1]), f"it has {result.shape[-1]} units, not {units}")
    return result


@constructor
def batch_matmul(
    tensor_a: Node,
    tensor_b: Node,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Node:
    """As in Relay, the right side is transposed unless told otherwise."""
    return _product(tensor_a, tensor_b, out_dtype, transpose_a, transpose_b)


def _size(data: Node, axis: int) -> Dim:
    return tensor(data).shape[compose.from_front(axis, data.rank)]


def _vector(values: Node, data: Node, axis: int) -> Node:
    """One value for each index along an axis of the data."""
    size = _size(data, axis)
    fits = with_shape(values, (size,)).rank == 1 and dims.may_equal(values.shape[0], size)
    require(fits, f"{values.label!r} is {values.type}, but axis {axis} has size {size}")
    return values


def _along(values: Node, data: Node, axis: int) -> Node:
    return compose.along(_vector(values, data, axis), axis, data.rank)


@constructor
def bias_add(data: Node, bias: Node, axis: int = 1) -> Node:
    return data + _along(bias, data, axis)


@constructor
def batch_norm(
    data: Node,
    gamma: Node,
    beta: Node,
    moving_mean: Node,
    moving_var: Node,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tuple:
    """The normalised data, the mean and the variance: pick the first with `[0]`."""
    gamma, beta, *moments = (_vector(v, data, axis) for v in (gamma, beta, moving_mean, moving_var))
    gamma = gamma if scale else compose.broadcast_to(const(1, data.dtype), gamma.shape)
    beta = beta if center else compose.zeros(beta.shape, data.dtype)
    result = ops.batch_norm(data, gamma, beta, *moments, axis=axis % data.rank, epsilon=epsilon)
    return Tuple((result, *moments))


@constructor
def layer_norm(
    data: Node,
    gamma: Node,
    beta: Node,
    axis: int = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Node:
    gamma, beta = _along(gamma, data, axis), _along(beta, data, axis)
    result = ops.layer_norm(compose.move_axis(data, axis, -1), epsilon=epsilon)
    result = compose.move_axis(result, -1, axis)
    result = result * gamma if scale else result
    return result + beta if center else result


@constructor
def relu(data: Node) -> Node:
    return ops.relu(tensor(data))


@constructor
def leaky_relu(data: Node, alpha: float = 0.01) -> Node:
    return ops.leaky_relu(tensor(data), alpha=float(alpha))


@constructor
def prelu(data: Node, alpha: Node, axis: int = 1) -> Node:
    scaled = data * _along(alpha, data, axis)
    return ops.where(ops.less(data, const(0, data.dtype)), scaled, data)


@constructor
def gelu(data: Node, approximate: bool = False) -> Node:
    """With `approximate`, the form that uses tanh."""
    require(isinstance(approximate, bool), f"approximate is True or False, not {approximate!r}")
    return ops.gelu(tensor(data), approximate=approximate)


@constructor
def softmax(data: Node, axis: int = -1) -> Node:
    return ops.softmax(data, axis=compose.from_front(axis, tensor(data).rank))


@constructor
def log_softmax(data: Node, axis: int = -1) -> Node:
    return ops.log_softmax(data, axis=compose.from_front(axis, tensor(data).rank))


@constructor
def dropout(data: Node, rate: float = 0.5) -> Node:
    """Nothing is dropped in inference."""
    return tensor(data)


@constructor
def batch_flatten(data: Node) -> Node:
    return compose.flatten(tensor(data), 1)


@constructor
def pad(
    data: Node,
    pad_width: Sequence[Sequence[int]],
    pad_value: Node | float = 0,
    pad_mode: str = "constant",
) -> Node:
    """The mode is "constant", "edge" or "reflect". A negative width cuts."""
    require(pad_mode in ("constant", "edge", "reflect"), f"the pad_mode {pad_mode!r} is unknown")
    widths = [ints(pair, 2) for pair in pad_width]
    require(len(widths) == tensor(data).rank, f"it needs {data.rank} pairs of widths")
    for axis, (before, after) in enumerate(widths):
        count = data.shape[axis] + min(before, 0) + min(after, 0)
        data = compose.narrow(data, axis, max(-before, 0), count)
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    if pad_mode != "constant":
        for axis, (before, after) in enumerate(widths):
            data = _with_borders(data, axis, before, after, pad_mode)
        return data
    value = pad_value if isinstance(pad_value, Node) else const(pad_value, data.dtype)
    require(value.is_const and value.rank == 0, "pad_value must be a constant scalar")
    return ops.pad(data, pad_width=widths, pad_value=value.value.item())


def _with_borders(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    def border(edge: Dim, mirrored_start: Dim, count: int) -> list[Node]:
        if not count:
            return []
        if mode == "reflect":
            return [compose.narrow(x, axis, mirrored_start, count, -1)]
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return [compose.broadcast_to(compose.narrow(x, axis, edge, 1), shape)]

    last = x.shape[axis] - 1
    return compose.concatenate(
        [*border(0, before, before), x, *border(last, last - 1, after)], axis
    )
