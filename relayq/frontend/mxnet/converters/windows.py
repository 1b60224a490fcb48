"""Convolution and pooling."""

import math
from typing import Any

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.mxnet.registry import Ints, converts, supports
from relayq.frontend.relay import nn
from relayq.frontend.relay.arguments import in_order
from relayq.ir import Node, dims, fixed
from relayq.ir.types import require
from relayq.ops.windows import window_axes

_CONVOLUTIONS = {1: nn.conv1d, 2: nn.conv2d, 3: nn.conv3d}
_DECONVOLUTIONS = {1: nn.conv1d_transpose, 2: nn.conv2d_transpose, 3: nn.conv3d_transpose}
_MOST_CELLS = 2**14  # adaptive pooling can make a node for each row and column


def _channels_first(x: Node) -> str:
    require(3 <= x.rank <= 5, "the data must have a batch, channels and one to three more axes")
    return "NC" + "DHW"[2 - x.rank :]


def _with_bias(y: Node, bias: Node | None, layout: str) -> Node:
    return y if bias is None else nn.bias_add(y, bias, layout.index("C"))


@converts("Convolution", "Convolution_v1")
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: str | None = None,
) -> Node:
    layout = layout or _channels_first(x)
    y = _CONVOLUTIONS[len(_channels_first(x)) - 2](
        x,
        weight,
        strides=stride or 1,
        padding=pad or 0,
        dilation=dilate or 1,
        groups=num_group,
        channels=num_filter,
        kernel_size=kernel,
        data_layout=layout,
        kernel_layout=layout.replace("N", "O").replace("C", "I"),
    )
    return _with_bias(y, None if no_bias else bias, layout)


@converts("Deconvolution")
def deconvolution(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    adj: Ints = (),
    target_shape: Ints = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
) -> Node:
    supports(layout in (None, _channels_first(x)), f"the layout {layout}")
    if any(target_shape):
        axes = zip(window_axes(kernel, stride, (), dilate), x.shape[2:], target_shape, strict=True)
        excess = fixed(axis.transposed_size(size) - wanted for axis, size, wanted in axes)
        require(min(excess) >= 0, f"the target_shape {target_shape} is too large")
        pad, adj = tuple((n + 1) // 2 for n in excess), tuple(n % 2 for n in excess)
    y = _DECONVOLUTIONS[x.rank - 2](
        x,
        weight,
        strides=stride or 1,
        padding=pad or 0,
        dilation=dilate or 1,
        groups=num_group,
        channels=num_filter,
        kernel_size=kernel,
        output_padding=adj or 0,
    )
    return _with_bias(y, None if no_bias else bias, "NC")


@converts("Pooling_v1")
def old_pooling(
    x: Node,
    *,
    kernel: Ints = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    stride: Ints = (),
    pad: Ints = (),
) -> Node:
    """Its padding is zeros that count as data, and it divides every sum by the kernel's size."""
    supports(pool_type in ("max", "avg", "sum"), f"the pool_type {pool_type!r}")
    if global_pool:
        return pooling(x, pool_type=pool_type, global_pool=True)
    padded = ops.pad(x, pad_width=[(n, n) for n in (0, 0, *pad)]) if any(pad) else x
    kind, geometry = "max" if pool_type == "max" else "sum", {"window": kernel, "strides": stride}
    y = _slide(padded, kind, pooling_convention, True, geometry, lowest=-math.inf)
    return y / dims.product(kernel) if pool_type == "avg" else y


@converts("Pooling")
def pooling(
    x: Node,
    *,
    kernel: Ints = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    stride: Ints = (),
    pad: Ints = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Node:
    supports(pool_type in ("max", "avg", "sum", "lp"), f"the pool_type {pool_type!r}")
    order = _channels_first(x)
    y = in_order(x, layout or order, order)
    if pool_type == "lp":
        supports(p_value in (1, 2, 3), f"the p_value {p_value}")
        y = {1: y, 2: y * y, 3: y * y * y}[p_value or 0]
    if global_pool:
        reduction = {"max": ops.reduce_max, "avg": ops.mean}.get(pool_type, ops.reduce_sum)
        y = reduction(y, axes=range(2, x.rank))
    else:
        geometry = {"window": kernel, "strides": stride, "padding": [(n, n) for n in pad]}
        lowest = float(np.finfo(x.dtype if compose.is_float(x) else np.float32).min)
        count_pad = count_include_pad is not False
        y = _slide(y, pool_type, pooling_convention, count_pad, geometry, lowest)
    if pool_type == "lp" and p_value and p_value > 1:
        root = ops.power(ops.absolute(y), compose.scalar(1 / p_value, y))
        y = ops.where(ops.less(y, compose.scalar(0, y)), -root, root)
    return in_order(y, order, layout or order)


def _slide(
    x: Node, kind: str, convention: str, count_pad: bool, geometry: dict[str, Any], lowest: float
) -> Node:
    """`lowest` is the maximum of a window that holds nothing."""
    axes, full = window_axes(**geometry), convention == "full"
    if convention == "same":
        supports(kind == "max" and x.rank == 3, "the convention 'same', beyond 1-D max pooling,")
        return ops.max_pool(x, **geometry | {"padding": [(0, a.taps - 1) for a in axes]})
    supports(full or convention == "valid", f"the pooling_convention {convention!r}")
    if kind in ("sum", "lp"):  # with every window whole, a sum is an average times a constant
        whole = [(a.before, a.after + full * (a.stride - 1)) for a in axes]
        average = ops.avg_pool(x, count_include_pad=True, **geometry | {"padding": whole})
        return average * dims.product(geometry["window"])
    if kind == "max":
        y, empty = ops.max_pool(x, ceil_mode=full, **geometry), lowest
    else:
        y, empty = ops.avg_pool(x, ceil_mode=full, count_include_pad=count_pad, **geometry), 0.0
    # Unlike `ceil_mode`, "full" keeps a last window that starts beyond the data.
    beyond = [
        dims.ceildiv(size + 2 * a.before - a.taps, a.stride) + 1 - count
        if full and not dims.is_nonnegative(a.taps - a.stride - a.before)
        else 0
        for a, size, count in zip(axes, x.shape[2:], y.shape[2:], strict=True)
    ]
    if not any(beyond):
        return y
    return ops.pad(y, pad_width=[(0, n) for n in (0, 0, *beyond)], pad_value=empty)


@converts("_contrib_AdaptiveAvgPooling2D")
def adaptive_average_pooling(x: Node, *, output_size: Ints = ()) -> Node:
    supports(sum(output_size) <= _MOST_CELLS, f"the output_size {output_size}")
    return nn.adaptive_avg_pool2d(x, output_size or 1)
