"""Max and average pooling: ONNX's operators where runtimes agree on them, else spelled out.

No file has `ceil_mode`. Opsets differ on which windows it keeps, and kernels on their divisors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.export.onnx import windows
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Writer, emits, ints
from relayq.ir import Dim, Node, dims
from relayq.ops.reductions import lowest
from relayq.ops.windows import Axis, window_axes


@emits(ops.avg_pool)
def pool(w: Writer, node: Node, x: Tensor | None = None) -> Tensor:
    """Max or average pooling, of `x` if it stands in for the node's input."""
    dtype = node.dtype if x in (None, w.tensor(node.inputs[0])) else "float32"
    x, axes = windows.channels_first(w, node, x or node.inputs[0]), window_axes(**node.attrs)
    if node.attrs["ceil_mode"]:
        axes = tuple(map(_with_overhang, axes, windows.space_of(node)))
    if attrs := _attributes(node, axes, dtype):
        y = w.op("MaxPool" if node.op is ops.max_pool else "AveragePool", x, **attrs)
    else:
        y = _spelled_out(w, node, axes, x, dtype)
    return windows.own_layout(w, node, y)


def _with_overhang(axis: Axis, size: Dim) -> Axis:
    """The axis that, rounding down, has the windows which this one has rounding up."""
    most = dataclasses.replace(
        axis, after=dims.minimum(axis.after + axis.stride - 1, axis.span - 1)
    )
    if not isinstance(size, int):
        return most
    reach = (most.positions(size) - 1) * axis.stride + axis.span - size - axis.before
    return dataclasses.replace(
        axis, after=dims.maximum(reach, dims.minimum(axis.after, most.after))
    )


def _attributes(node: Node, axes: Sequence[Axis], dtype: str) -> dict[str, Any] | None:
    """Those of ONNX's operator, if the runtimes' float and integer kernels all get them right."""
    attrs, widths = windows.geometry(axes, windows.space_of(node))
    too_wide = any(pad >= axes[n % len(axes)].taps for n, pad in enumerate(attrs.get("pads", ())))
    negative = "auto_pad" in attrs and any(axis.stride > axis.taps for axis in axes)
    if widths or too_wide or negative or len(axes) > 3 or dtype not in ("float32", "uint8", "int8"):
        return None
    if node.op is ops.max_pool:  # a dilated window may miss the data altogether
        return None if attrs["dilations"] and any(attrs["pads"]) else attrs
    own = window_axes(**node.attrs)
    counts_padding = node.attrs["count_include_pad"] and any(a.before or a.after for a in own)
    # An overhang must not count with the padding, and OpenVINO pads codes with 0, not their zero.
    miscounts = counts_padding and (tuple(axes) != own or node.attrs.get("zero_point"))
    if attrs["dilations"] or miscounts:
        return None
    return {**attrs, "count_include_pad": int(counts_padding)}


def _spelled_out(w: Writer, node: Node, axes: Sequence[Axis], x: Tensor, dtype: str) -> Tensor:
    """One axis at a time: gather the taps of each window, and reduce them."""
    is_max, space = node.op is ops.max_pool, windows.space_of(node)
    widths = [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)]
    x = windows.padded(w, x, widths, np.array(lowest(dtype) if is_max else 0, dtype))
    for n, (axis, size) in enumerate(zip(axes, space, strict=True)):
        end = axis.positions(size) * axis.stride
        starts = w.op("Range", *map(w.sizes.scalar, (0, end, axis.stride)))
        steps = ints(*range(0, axis.span, axis.dilation))
        places = w.op("Add", w.op("Unsqueeze", starts, ints(1)), steps)
        taps = w.op("Gather", x, places, axis=2 + n)
        x = w.op("ReduceMax" if is_max else "ReduceSum", taps, ints(3 + n), keepdims=0)
        if not is_max:
            divisors = w.cast(_divisors(w, node, n, places), dtype)
            x = w.op("Div", x, w.op("Reshape", divisors, ints(-1, *(1,) * (len(axes) - 1 - n))))
    return x


def _divisors(w: Writer, node: Node, index: int, places: Tensor) -> Tensor:
    """How many taps of each window count, along one axis. An overhang never does."""
    axis, size = window_axes(**node.attrs)[index], windows.space_of(node)[index]
    first, end = axis.before, axis.before + size
    if node.attrs["count_include_pad"]:
        first, end = 0, end + axis.after
    late_enough = w.op("GreaterOrEqual", places, w.sizes.scalar(first))
    counted = w.op("And", late_enough, w.op("Less", places, w.sizes.scalar(end)))
    return w.op("Max", w.op("ReduceSum", w.cast(counted, "int64"), ints(1)), np.int64(1))
