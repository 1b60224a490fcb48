"""Normalization layers."""

from collections.abc import Sequence

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts
from relayq.ir import Node, dims
from relayq.ir.types import require


def _moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    mean = compose.reduce(ops.mean, x, axes)
    centred = x - mean
    return mean, compose.reduce(ops.mean, centred * centred, axes)


def _per_channel(x: Node, gain: Node, bias: Node) -> Node:
    return x * compose.along(gain, 1, x.rank) + compose.along(bias, 1, x.rank)


@converts("BatchNormalization")
def batch_norm(
    call: Call,
    x: Node,
    *parameters: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
) -> list[Node]:
    gain, bias, *running = (compose.flatten(compose.cast(p, x.dtype)) for p in parameters)
    data = x if spatial and x.rank > 1 else compose.flatten(x, 1)
    call.require(data.shape[1], "equal", gain.shape[0], "takes a channel for each of its gains")
    statistics = running
    if training_mode:
        axes = [axis for axis in range(data.rank) if axis != 1]
        statistics = [compose.flatten(moment) for moment in _moments(data, axes)]
    y = compose.reshape(ops.batch_norm(data, gain, bias, *statistics, epsilon=epsilon), x.shape)
    pairs = zip(running, statistics, strict=True) if training_mode else ()
    return [y, *(old * momentum + new * (1 - momentum) for old, new in pairs)]


@converts("LayerNormalization")
def layer_norm(
    call: Call,
    x: Node,
    gain: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Node, Node, Node]:
    axis = compose.from_front(axis, x.rank)
    flat = ops.layer_norm(compose.flatten(x, axis), epsilon=epsilon)
    y = compose.reshape(flat, x.shape) * gain
    mean, variance = _moments(x, range(axis, x.rank))
    return y if bias is None else y + bias, mean, 1 / ops.sqrt(variance + epsilon)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    call: Call, x: Node, gain: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Node, Node]:
    axes = range(compose.from_front(axis, x.rank), x.rank)
    inverse = 1 / ops.sqrt(compose.reduce(ops.mean, x * x, axes) + epsilon)
    return compose.cast(x * inverse, gain.dtype) * gain, inverse


@converts("InstanceNormalization")
def instance_norm(call: Call, x: Node, gain: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    flat = ops.layer_norm(compose.flatten(x, 2), epsilon=epsilon)
    return _per_channel(compose.reshape(flat, x.shape), gain, bias)


@converts("GroupNormalization")
def group_norm(
    call: Call,
    x: Node,
    gain: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    each = x.shape[1] // num_groups * dims.product(x.shape[2:])
    y = ops.layer_norm(compose.reshape(x, (x.shape[0], num_groups, each)), epsilon=epsilon)
    if gain.shape == (num_groups,):  # opset 18 has one gain for each group
        return compose.reshape(_per_channel(y, gain, bias), x.shape)
    return _per_channel(compose.reshape(y, x.shape), gain, bias)


@converts("MeanVarianceNormalization")
def mean_variance_norm(
    call: Call,
    x: Node,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Node:
    mean, variance = _moments(x, range(x.rank) if across_channels else axes)
    return (x - mean) / (ops.sqrt(variance) + epsilon) if normalize_variance else x - mean


@converts("LpNormalization")
def lp_norm(call: Call, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    require(p in (1, 2), f"p is {p}, not 1 or 2")
    total = compose.reduce(ops.reduce_sum, ops.absolute(x) if p == 1 else x * x, [axis])
    norm = total if p == 1 else ops.sqrt(total)
    return x / ops.where(ops.equal(norm, compose.scalar(0, x)), compose.scalar(1, x), norm)


@converts("LRN")
def local_response_norm(
    call: Call, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    squares = compose.unsqueeze(compose.flatten(x * x, 2), 1)
    padding = [((size - 1) // 2, size // 2), (0, 0)]
    average = ops.avg_pool(squares, window=(size, 1), padding=padding, count_include_pad=True)
    return x * ops.exp(ops.log(compose.reshape(average, x.shape) * alpha + bias) * -beta)
