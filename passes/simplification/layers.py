"""One spelling for each kind of layer."""

from relayq import ops
from relayq.ir import Node, Uses, rule
from relayq.ops import windows
from relayq.passes.simplification.matching import has_constant, transposed_weight


@rule(ops.matmul)
def matmul_by_constant_is_dense(node: Node, uses: Uses) -> Node | None:
    """One matrix for the whole batch is a dense layer's weight, transposed."""
    x, matrix = node.inputs
    if not has_constant(node, ops.matmul) or any(size != 1 for size in matrix.shape[:-2]):
        return None
    weight = transposed_weight(matrix.value.reshape(matrix.value.shape[-2:]))
    layer = ops.dense(x, weight)
    return layer if layer.rank == node.rank else ops.reshape(layer, shape=node.shape)


@rule(ops.conv)
def merge_padding(node: Node, uses: Uses) -> Node | None:
    """A convolution pads its spatial axes with zeros itself."""
    pad, weight = node.inputs
    if pad.op is not ops.pad or pad.attrs["pad_value"] != 0:
        return None
    widths = pad.attrs["pad_width"]
    space = _spatial_axes(node)
    if any(pair != (0, 0) for axis, pair in enumerate(widths) if axis not in space):
        return None
    own = node.attrs["padding"] or ((0, 0),) * len(space)
    pairs = zip(own, (widths[axis] for axis in space), strict=True)
    padding = tuple((a + c, b + d) for (a, b), (c, d) in pairs)
    return node.replace(inputs=(pad.inputs[0], weight), attrs={**node.attrs, "padding": padding})


@rule(ops.avg_pool)
def whole_window_is_mean(node: Node, uses: Uses) -> Node | None:
    """One unpadded window that covers the image averages every position once."""
    (x,) = node.inputs
    space = _spatial_axes(node)
    for axis, window in zip(space, windows.window_axes(**node.attrs), strict=True):
        if (window.taps, window.before, window.after) != (x.shape[axis], 0, 0):
            return None
    mean = ops.mean(x, axes=space)
    return mean if mean.type == node.type else None


def _spatial_axes(node: Node) -> range:
    return range(1, node.rank - 1) if node.attrs["channels_last"] else range(2, node.rank)


RULES = (matmul_by_constant_is_dense, merge_padding, whole_window_is_mean)
