"""Resizing images, one axis at a time. The indices and weights depend on sizes alone."""

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.builder import Builder
from relayq.frontend.mxnet.converters.windows import deconvolution
from relayq.frontend.mxnet.registry import converts, supports
from relayq.ir import Dim, Node, const, dims
from relayq.ir.types import require


@converts("UpSampling")
def upsampling(
    x: Node,
    *others: Node,
    scale: int,
    sample_type: str,
    num_filter: int = 0,
    multi_input_mode: str = "concat",
) -> Node:
    require(x.rank == 4 and scale > 0, "it takes images, and a positive scale")
    if sample_type == "bilinear":  # whatever its weight holds, which training may have changed
        return deconvolution(
            x,
            *others,
            kernel=(2 * scale - scale % 2,) * 2,
            stride=(scale, scale),
            pad=(scale // 2,) * 2,
            num_filter=num_filter,
            num_group=num_filter,
        )
    supports(sample_type == "nearest", f"the sample_type {sample_type!r}")
    supports(multi_input_mode in ("concat", "sum"), f"the mode {multi_input_mode!r}")
    height, width = (size * scale for size in x.shape[2:])
    parts = [_nearest(_nearest(part, 3, width), 2, height) for part in (x, *others)]
    return sum(parts[1:], parts[0]) if multi_input_mode == "sum" else compose.concatenate(parts, 1)


def _nearest(x: Node, axis: int, size: Dim) -> Node:
    if size == x.shape[axis]:
        return x
    require(dims.may_equal(size % x.shape[axis], 0), f"{x.shape[axis]} does not divide {size}")
    return ops.take(x, ops.iota(size=size) / compose.size_scalar(size // x.shape[axis]), axis=axis)


@converts("_contrib_BilinearResize2D")
def bilinear_resize(
    x: Node,
    like: Node | None = None,
    *,
    builder: Builder,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Node:
    require(x.rank == 4, "it takes images")
    supports(mode == "size" or (mode == "like" and like is not None), f"the mode {mode!r}")
    scaled = like is None and scale_height is not None  # MXNet ignores a `scale_width` on its own
    require(not scaled or scale_width is not None, "it has a scale_height but no scale_width")
    wanted = (height, width) if like is None else like.shape[2:]
    for axis, size, scale in ((3, wanted[1], scale_width), (2, wanted[0], scale_height)):
        if scaled and scale is not None:
            (size,) = builder.measure(compose.size_scalar(x.shape[axis], "float32") * scale)
        x = x if size == x.shape[axis] else _linear(x, axis, size, align_corners)
    return x


def _linear(x: Node, axis: int, size: Dim, align_corners: bool) -> Node:
    old, new = (compose.size_scalar(n, "float32") for n in (x.shape[axis], size))
    index = compose.cast(ops.iota(size=size), "float32")
    if align_corners:
        at = index * ((old - 1) / ops.maximum(new - 1, const(1.0)))
    else:
        step = ops.where(ops.less(const(1.0), new), old / new, const(0.0))  # one pixel is the first
        at = ops.relu((index + 0.5) * step - 0.5)
    before = ops.floor(at)
    first, second = (
        ops.take(x, compose.cast(ops.minimum(pixel, old - 1), "int64"), axis=axis)
        for pixel in (before, before + 1)
    )
    share = compose.along(compose.cast(at - before, x.dtype), axis, x.rank)
    return first * (1 - share) + second * share
