"""Matrix products, embeddings and normalization."""

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.mxnet.registry import converts, supports
from relayq.frontend.relay import nn, tensors
from relayq.ir import Node, fixed
from relayq.ir.types import require


@converts("FullyConnected")
def fully_connected(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Node:
    y = nn.dense(compose.flatten(x, 1) if flatten else x, weight, num_hidden)
    return y if bias is None or no_bias else nn.bias_add(y, compose.flatten(bias), -1)


@converts("dot")
def dot(a: Node, b: Node, *, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    """Sums over the last axis of `a` and the first of `b`; a transposed one uses its other end."""
    a = compose.move_axis(a, 0, -1) if transpose_a else a
    b = compose.move_axis(b, -1, 0) if transpose_b else b
    product = ops.matmul(compose.flatten(a, 0, a.rank - 1), compose.flatten(b, 1))
    return compose.reshape(product, (*a.shape[:-1], *b.shape[1:]) or (1,))


@converts("batch_dot")
def batch_dot(a: Node, b: Node, *, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    return nn.batch_matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


@converts("_linalg_gemm2")
def gemm2(
    a: Node, b: Node, *, transpose_a: bool = False, transpose_b: bool = False, alpha: float = 1.0
) -> Node:
    return compose.scaled(batch_dot(a, b, transpose_a=transpose_a, transpose_b=transpose_b), alpha)


@converts("Embedding")
def embedding(
    indices: Node, weight: Node, *, input_dim: int, output_dim: int, dtype: str = "float32"
) -> Node:
    shape = (input_dim, output_dim)
    require(weight.shape == shape, f"the table must have the shape {shape}")
    return tensors.take(weight, compose.cast(indices, "int64"), axis=0)


@converts("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(
    x: Node,
    gamma: Node,
    beta: Node,
    moving_mean: Node,
    moving_var: Node,
    *,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    axis: int = 1,
    use_global_stats: bool = False,  # inference always does
    output_mean_var: bool = False,
    ndev: int = 1,
    key: str = "",
) -> Node:
    statistics = moving_mean, moving_var
    return nn.batch_norm(x, gamma, beta, *statistics, axis, eps, scale=not fix_gamma)[0]


@converts("LayerNorm")
def layer_norm(x: Node, gamma: Node, beta: Node, *, axis: int = -1, eps: float = 1e-5) -> Node:
    return nn.layer_norm(x, gamma, beta, axis, eps)


def _normalize_groups(x: Node, gamma: Node, beta: Node, eps: float) -> Node:
    """For data of (batch, groups, the rest)."""
    require(gamma.shape == x.shape[1:2], f"gamma must have the shape {x.shape[1:2]}")
    return nn.bias_add(ops.layer_norm(x, epsilon=eps) * compose.along(gamma, 1, 3), beta)


@converts("InstanceNorm")
def instance_norm(x: Node, gamma: Node, beta: Node, *, eps: float = 1e-3) -> Node:
    return compose.reshape(_normalize_groups(compose.flatten(x, 2), gamma, beta, eps), x.shape)


@converts("GroupNorm")
def group_norm(x: Node, gamma: Node, beta: Node, *, num_groups: int = 1, eps: float = 1e-5) -> Node:
    groups = compose.flatten(tensors.reshape(x, (0, -4, num_groups, -1, -2)), 2)
    return compose.reshape(_normalize_groups(groups, gamma, beta, eps), x.shape)


@converts("L2Normalization")
def l2_normalization(x: Node, *, eps: float = 1e-10, mode: str = "instance") -> Node:
    axes = {"instance": range(1, x.rank), "channel": range(1, 2), "spatial": range(2, x.rank)}
    supports(mode in axes, f"the mode {mode!r}")
    return x / ops.sqrt(compose.reduce(ops.reduce_sum, x * x, axes[mode]) + eps)


@converts("LRN")
def local_response_norm(
    x: Node, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2.0
) -> Node:
    require(x.rank == 4 and nsize > 0 and nsize % 2, "it takes images, and an odd nsize")
    (channels,) = fixed(x.shape[1:2])
    reach = min(nsize // 2, channels)
    # Shifted views of the channels suit either layout, where a pool across them suits neither.
    padded = ops.pad(x, pad_width=[(0, 0), (reach, reach), (0, 0), (0, 0)])
    views = (compose.narrow(padded, 1, shift, channels) for shift in range(2 * reach + 1))
    first, *others = (view * view for view in views)
    return x * ops.exp(ops.log(sum(others, first) * (alpha / nsize) + knorm) * -beta)
