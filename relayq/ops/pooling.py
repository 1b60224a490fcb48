"""Max and average pooling."""

import functools
from typing import Any

import numpy as np

from relayq.ir import Array, Fusion, Op, Role, TensorType, fixed
from relayq.ir.types import FLOATS, require_dtype
from relayq.ops import windows
from relayq.ops.movement import Padding
from relayq.ops.reductions import lowest
from relayq.ops.windows import Ints


def _pooled_type(
    x: TensorType,
    *,
    window: Ints,
    strides: Ints = (),
    padding: Padding = (),
    dilation: Ints = (),
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> TensorType:
    batch, channels, space = windows.split_shape(x, channels_last)
    axes = windows.window_axes(window, strides, padding, dilation)
    windows.require_padding(axes)
    counts = [axis.positions(size, ceil_mode) for axis, size in zip(axes, space, strict=True)]
    return x.with_shape(windows.join_shape(batch, channels, counts, channels_last))


def _avg_pool_type(x: TensorType, *, count_include_pad: bool = False, **pool: Any) -> TensorType:
    require_dtype(x, *FLOATS)
    return _pooled_type(x, **pool)


def _max_pool(x: Array, *, ceil_mode: bool, **window: Any) -> Array:
    taps = windows.slide(x, windows.window_axes(**window), lowest(x.dtype), ceil_mode)
    return functools.reduce(np.maximum, (values for _, values in taps))


def window_sums(x: Array, *, ceil_mode: bool, **window: Any) -> Array:
    taps = windows.slide(x, windows.window_axes(**window), 0, ceil_mode)
    return functools.reduce(np.add, (values for _, values in taps))


def window_counts(space: Ints, *, ceil_mode: bool, count_include_pad: bool, **window: Any) -> Array:
    """The divisor of each window, shaped (*positions, 1). An overhang never counts."""
    counts = np.ones((), np.int32)
    for axis, size in zip(windows.window_axes(**window), space, strict=True):
        before, after, positions = fixed((axis.before, axis.after, axis.positions(size, ceil_mode)))
        taps = np.arange(positions)[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation
        first, end = (0, before + size + after) if count_include_pad else (before, before + size)
        counts = np.multiply.outer(counts, ((taps >= first) & (taps < end)).sum(1, np.int32))
    return np.maximum(counts, 1)[..., None]


def _avg_pool(x: Array, **pool: Any) -> Array:
    return window_sums(x.astype(np.float64), **pool) / window_counts(x.shape[1:-1], **pool)


max_pool = Op(
    "nn.max_pool",
    _pooled_type,
    windows.in_either_layout(_max_pool),
    Fusion.ANCHOR,
    Role.SAME_SCALE,
    permute=windows.permute_window,
    keeps_apart=windows.keeps_samples,
    relay_name=windows.named_by_rank("nn.max_pool{}d"),
)
avg_pool = Op(
    "nn.avg_pool",
    _avg_pool_type,
    windows.in_either_layout(_avg_pool),
    Fusion.ANCHOR,
    Role.AVERAGE,
    permute=windows.permute_window,
    keeps_apart=windows.keeps_samples,
    relay_name=windows.named_by_rank("nn.avg_pool{}d"),
    extends=max_pool,
)
