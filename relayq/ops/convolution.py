"""Convolution and transposed convolution, with any number of spatial axes.

A weight is (outputs, inputs / groups, *window) in every layout. That holds for the transposed
form too, so that output channels are always axis 0; a front end rearranges its weights.
"""

from typing import Any

import numpy as np

from relayq.ir import Array, Dim, Fusion, Node, Op, Role, TensorType, dims, fixed
from relayq.ir.types import FLOATS, common_dtype, require, require_dtype
from relayq.ops import windows
from relayq.ops.movement import Padding
from relayq.ops.windows import Ints


def is_1x1(conv: Node) -> bool:
    """Whether a convolution multiplies each pixel by one matrix, as a dense layer does each row."""
    attrs = conv.attrs
    ones = (*conv.inputs[1].shape[2:], *attrs["strides"], attrs["groups"])
    return all(size == 1 for size in ones) and all(pair == (0, 0) for pair in attrs["padding"])


def _outputs(x: TensorType, weight: TensorType, channels: Dim, groups: int) -> int:
    require(weight.rank == x.rank, "the data and the weight must have the same rank")
    common_dtype(x, weight)
    require_dtype(x, *FLOATS)
    outputs, inputs = fixed(weight.shape[:2])
    require(groups > 0 and outputs % groups == 0, f"{outputs} filters do not make {groups} groups")
    require(
        dims.may_equal(channels, inputs * groups),
        f"the data has {channels} channels but the weight takes {inputs * groups}",
    )
    return outputs


def _conv_type(
    x: TensorType,
    weight: TensorType,
    *,
    strides: Ints = (),
    padding: Padding = (),
    dilation: Ints = (),
    groups: int = 1,
    channels_last: bool = False,
) -> TensorType:
    batch, channels, space = windows.split_shape(x, channels_last)
    outputs = _outputs(x, weight, channels, groups)
    axes = windows.window_axes(weight.shape[2:], strides, padding, dilation)
    windows.require_padding(axes)
    counts = [axis.positions(size) for axis, size in zip(axes, space, strict=True)]
    return x.with_shape(windows.join_shape(batch, outputs, counts, channels_last))


def _conv_transpose_type(
    x: TensorType, weight: TensorType, *, groups: int, channels_last: bool, **window: Any
) -> TensorType:
    """`padding` is cut from the full result; a negative amount adds zeros to it."""
    batch, channels, space = windows.split_shape(x, channels_last)
    outputs = _outputs(x, weight, channels, groups)
    axes = windows.window_axes(weight.shape[2:], **window)
    sizes = [axis.transposed_size(size) for axis, size in zip(axes, space, strict=True)]
    return x.with_shape(windows.join_shape(batch, outputs, sizes, channels_last))


def _mix_channels(x: Array, weight: Array, groups: int) -> Any:
    """Channels-last data times one tap's (outputs, inputs / groups) matrix."""
    outputs, inputs = weight.shape
    if inputs == 1:
        return np.repeat(x, outputs // groups, -1) * weight[:, 0]
    rows = x.reshape(-1, groups, inputs).swapaxes(0, 1)
    matrices = np.ascontiguousarray(weight.reshape(groups, -1, inputs).swapaxes(1, 2))
    return (rows @ matrices).swapaxes(0, 1).reshape(*x.shape[:-1], outputs)


def _conv(x: Array, weight: Array, *, groups: int, **window: Any) -> Any:
    taps = windows.slide(x, windows.window_axes(weight.shape[2:], **window), 0)
    return sum(_mix_channels(values, weight[tap], groups) for tap, values in taps)


def _conv_transpose(x: Array, weight: Array, *, groups: int, **window: Any) -> Array:
    axes = windows.window_axes(weight.shape[2:], **window)
    space = x.shape[1:-1]
    sizes = [(n - 1) * axis.stride + axis.span for axis, n in zip(axes, space, strict=True)]
    full = np.zeros((len(x), *sizes, len(weight)), x.dtype)
    for tap, index in windows.tap_slices(axes, space):
        full[index] += _mix_channels(x, weight[tap], groups)
    cuts = [(0, 0), *(fixed((axis.before, axis.after)) for axis in axes), (0, 0)]
    full = np.pad(full, np.maximum(np.negative(cuts), 0))
    kept = zip(np.maximum(cuts, 0), full.shape, strict=True)
    return full[tuple(slice(before, size - after) for (before, after), size in kept)]


def _conv_macs(node: Node) -> Dim:
    return node.tensor.size * dims.product(node.inputs[1].shape[1:])


def _conv_transpose_macs(node: Node) -> Dim:
    x, weight = node.inputs[:2]
    batch, _, space = windows.split_shape(x.tensor, node.attrs["channels_last"])
    return batch * dims.product(space) * weight.tensor.size


conv = Op(
    "nn.conv",
    _conv_type,
    windows.in_either_layout(_conv),
    Fusion.ANCHOR,
    Role.LAYER,
    permute=windows.permute_window,
    keeps_apart=windows.keeps_samples,
    data_inputs=1,
    macs=_conv_macs,
    relay_name=windows.named_by_rank("nn.conv{}d"),
)
conv_transpose = Op(
    "nn.conv_transpose",
    _conv_transpose_type,
    windows.in_either_layout(_conv_transpose),
    Fusion.ANCHOR,
    Role.LAYER,
    permute=windows.permute_window,
    keeps_apart=windows.keeps_samples,
    data_inputs=1,
    macs=_conv_transpose_macs,
    relay_name=windows.named_by_rank("nn.conv{}d_transpose"),
    extends=conv,
)
