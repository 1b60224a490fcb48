"""The geometry of convolution and pooling, in ONNX's attributes where they can hold it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Operand, Writer, ints
from relayq.ir import Array, Dim, Node, Shape, dims
from relayq.ops.windows import Axis, split_shape, window_axes

Pairs = Sequence[tuple[Dim, Dim]]
_END = 2**63 - 1  # of any axis, in a Slice


def channels_first(w: Writer, node: Node, x: Operand) -> Tensor:
    order = (0, node.rank - 1, *range(1, node.rank - 1))
    return w.op("Transpose", x, perm=order) if node.attrs["channels_last"] else w.tensor(x)


def own_layout(w: Writer, node: Node, y: Tensor) -> Tensor:
    order = (0, *range(2, node.rank), 1)
    return w.op("Transpose", y, perm=order) if node.attrs["channels_last"] else y


def padded(w: Writer, x: Tensor, widths: Pairs, value: Array | None = None) -> Tensor:
    return w.op("Pad", x, w.sizes.vector(_flat(widths)), value)


def _flat(pairs: Pairs) -> list[Dim]:
    return [pair[side] for side in (0, 1) for pair in pairs]


def space_of(node: Node) -> Shape:
    return split_shape(node.inputs[0].tensor, node.attrs["channels_last"])[2]


def geometry(axes: Sequence[Axis], space: Shape) -> tuple[dict[str, Any], Pairs | None]:
    """A sliding window's attributes, and any padding of the data that they cannot express."""
    attrs, pairs = _steps(axes), [(axis.before, axis.after) for axis in axes]
    if all(isinstance(amount, int) for amount in _flat(pairs)):
        return {**attrs, "pads": _flat(pairs)}, None
    upper = list(map(_same_padding, axes, space))
    # Runtimes get auto_pad wrong for a dilated window, and crop where it comes to less than -1.
    misread = any(axis.dilation > 1 or axis.stride > axis.taps + 1 for axis in axes)
    for mode, same in (("SAME_UPPER", upper), ("SAME_LOWER", [pair[::-1] for pair in upper])):
        if pairs == same and not misread:
            return {**attrs, "auto_pad": mode}, None
    return attrs, [(0, 0), (0, 0), *pairs]


def conv_geometry(node: Node) -> tuple[dict[str, Any], Pairs | None]:
    return geometry(_axes(node), space_of(node))


def conv_input(w: Writer, node: Node, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """What a Conv is to read, and its attributes."""
    axes = _axes(node)
    attrs, widths = geometry(axes, space_of(node))
    pairs, strides = [(a.before, a.after) for a in axes], [a.stride for a in axes]
    is_padded = "auto_pad" not in attrs and set(_flat(pairs)) != {0}  # one tap needs none for SAME
    if max(strides) > 1 and all(a.taps == 1 for a in axes) and is_padded:
        # OpenVINO can take the strides of such a window before its padding.
        x, count = padded(w, x, [(0, 0), (0, 0), *pairs]), len(axes)
        ends = ints(*[0] * count), ints(*[_END] * count)
        return w.op("Slice", x, *ends, ints(*range(2, node.rank)), ints(*strides)), {}
    return padded(w, x, widths) if widths else x, attrs


def _axes(node: Node) -> tuple[Axis, ...]:
    return window_axes(node.inputs[1].shape[2:], **node.attrs)


def _steps(axes: Sequence[Axis]) -> dict[str, Any]:
    dilations = [axis.dilation for axis in axes]
    return {
        "kernel_shape": [axis.taps for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": dilations if max(dilations) > 1 else None,
    }


def _same_padding(axis: Axis, size: Dim) -> tuple[Dim, Dim]:
    total = dims.maximum((dims.ceildiv(size, axis.stride) - 1) * axis.stride + axis.span - size, 0)
    return total // 2, total - total // 2


def transposed_geometry(node: Node) -> tuple[dict[str, Any], Pairs | None]:
    """The same for a transposed convolution, where the padding left over is of the result."""
    axes = _axes(node)
    pairs = [(axis.before, axis.after) for axis in axes]
    if all(
        isinstance(a.before, int)
        and isinstance(a.after, int)
        and a.before >= 0 > -a.after - a.stride
        for a in axes
    ):
        cuts = [dims.maximum(amount, 0) for amount in _flat(pairs)]
        added = [dims.maximum(-after, 0) for _, after in pairs]
        return {**_steps(axes), "pads": cuts, "output_padding": added}, None
    return _steps(axes), [(0, 0), (0, 0), *((-before, -after) for before, after in pairs)]
