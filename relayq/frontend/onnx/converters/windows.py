"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.ir import Dim, Node, dims, fixed
from relayq.ir.types import require
from relayq.ops import indexing
from relayq.ops.windows import window_axes

Ints = Sequence[int]


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _geometry(
    x: Node,
    window: Ints,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
) -> dict[str, Any]:
    """The `strides`, `dilation` and `padding` of a sliding window."""
    rank = len(window)
    require(x.rank == rank + 2, f"a window of {rank} axes does not fit data of type {x.type}")
    strides, dilations = tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank
    padding: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        axes = window_axes(tuple(window), strides, (), dilations)
        for index, (axis, size) in enumerate(zip(axes, x.shape[2:], strict=True)):
            reach = (dims.ceildiv(size, axis.stride) - 1) * axis.stride + axis.span
            padding[index] = _halves(dims.maximum(reach - size, 0), auto_pad)
    else:
        require(auto_pad in ("NOTSET", "VALID", ""), f"auto_pad={auto_pad!r} is unknown")
        if pads and auto_pad != "VALID":
            require(len(pads) == 2 * rank, f"it needs {2 * rank} amounts of padding")
            padding = list(zip(pads[:rank], pads[rank:], strict=True))
    return {"strides": strides, "dilation": dilations, "padding": padding}


def _with_bias(y: Node, bias: Node | None) -> Node:
    return y if bias is None else y + compose.along(bias, 1, y.rank)


def _window_of(weight: Node) -> Ints:
    supports(all(isinstance(n, int) for n in weight.shape), "a weight with a symbolic shape")
    return fixed(weight.shape[2:])


@converts("Conv")
def conv(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **geometry: Any,
) -> Node:
    attrs = _geometry(x, _window_of(weight), **geometry)
    return _with_bias(ops.conv(x, weight, groups=group, **attrs), bias)


@converts("ConvTranspose")
def conv_transpose(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    auto_pad: str = "NOTSET",
    output_padding: Ints = (),
    output_shape: Ints = (),
    **geometry: Any,
) -> Node:
    window = _window_of(weight)
    attrs = _geometry(x, window, auto_pad="VALID" if auto_pad == "VALID" else "NOTSET", **geometry)
    for index, axis in enumerate(
        window_axes(tuple(window), attrs["strides"], (), attrs["dilation"])
    ):
        size, extra = x.shape[2 + index], output_padding[index] if output_padding else 0
        before, after = attrs["padding"][index]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[index - len(window)] if output_shape else size * axis.stride
            total = axis.transposed_size(size) + extra - wanted
            before = _halves(dims.maximum(total, 0), auto_pad)[0]
            after = total - before if output_shape else dims.maximum(total, 0) - before
        attrs["padding"][index] = before, after - extra
    weight = compose.outputs_first(weight, group)
    return _with_bias(ops.conv_transpose(x, weight, groups=group, **attrs), bias)


def _pool(x: Node, *, kernel_shape: Ints, ceil_mode: int = 0, **geometry: Any) -> dict[str, Any]:
    explicit = not geometry.get("auto_pad", "").startswith("SAME")
    attrs = _geometry(x, kernel_shape, **geometry)
    return {"window": kernel_shape, "ceil_mode": bool(ceil_mode) and explicit, **attrs}


@converts("MaxPool")
def max_pool(call: Call, x: Node, *, storage_order: int = 0, **pool: Any) -> list[Node]:
    attrs = _pool(x, **pool)
    y = ops.max_pool(x, **attrs)
    if not call.wants(1):
        return [y]
    every = ops.iota(size=x.tensor.size)
    values, places = (_windows(v, y, attrs) for v in (x, compose.reshape(every + 1, x.shape)))
    smaller = ops.less(values, compose.unsqueeze(y, *range(3, values.rank, 2)))
    losers = ops.bitwise_or(smaller, ops.equal(places, compose.scalar(0, places)))
    winners = ops.where(losers, compose.size_scalar(x.tensor.size), places - 1)
    first = compose.reshape(ops.reduce_min(winners, axes=range(3, values.rank, 2)), y.shape)
    if storage_order:  # the first spatial axis counts fastest
        order = (0, 1, *range(x.rank - 1, 1, -1))
        by_column = compose.transpose(compose.reshape(every, [x.shape[a] for a in order]), order)
        first = ops.take(compose.flatten(by_column), first, axis=0)
    return [y, first]


def _windows(x: Node, pooled: Node, attrs: dict[str, Any]) -> Node:
    """Each spatial axis as two, of positions and of taps, with zeros beyond the edges."""
    axes = window_axes(**attrs)
    x = ops.pad(x, pad_width=[(0, 0), (0, 0), *((a.before, a.after + a.stride) for a in axes)])
    for index, axis in reversed(list(enumerate(axes, 2))):
        starts = compose.unsqueeze(ops.iota(size=pooled.shape[index]) * axis.stride, 1)
        x = ops.take(x, starts + ops.iota(size=axis.taps) * axis.dilation, axis=index)
    return x


@converts("MaxUnpool")
def max_unpool(
    call: Call,
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: Ints,
    **geometry: Any,
) -> Node:
    axes = window_axes(tuple(kernel_shape), **_geometry(x, kernel_shape, **geometry))
    space = (axis.transposed_size(size) for axis, size in zip(axes, x.shape[2:], strict=True))
    shape = (*x.shape[:2], *space) if output_shape is None else call.sizes(output_shape)
    blank = compose.zeros([dims.product(shape)], x.dtype)
    filled = indexing.scatter(blank, compose.flatten(indices), compose.flatten(x), axis=0)
    return compose.reshape(filled, shape)


@converts("AveragePool")
def average_pool(call: Call, x: Node, *, count_include_pad: int = 0, **pool: Any) -> Node:
    attrs = _pool(x, **pool)
    y = ops.avg_pool(x, count_include_pad=bool(count_include_pad), **attrs)
    if count_include_pad and max(attrs["dilation"]) > 1 and not any(map(any, attrs["padding"])):
        require(
            y.shape == y.with_attrs(ceil_mode=False).shape,
            "ONNX's tests and ONNX Runtime disagree on whether the overhang of a dilated window "
            "counts as padding; set count_include_pad=0, or write the padding out",
        )
    return y


@converts("LpPool")
def lp_pool(call: Call, x: Node, *, p: float = 2, **pool: Any) -> Node:
    attrs = _pool(x, **pool)
    # Pad until every window is whole: its sum is then its average times its size.
    for n, (axis, size) in enumerate(zip(window_axes(**attrs), x.shape[2:], strict=True)):
        reach = (axis.positions(size, attrs["ceil_mode"]) - 1) * axis.stride + axis.span
        attrs["padding"][n] = axis.before, dims.maximum(reach - size - axis.before, 0)
    powers = ops.power(ops.absolute(x), compose.scalar(p, x))
    average = ops.avg_pool(powers, count_include_pad=True, **{**attrs, "ceil_mode": False})
    return ops.power(average * dims.product(attrs["window"]), compose.scalar(1 / p, x))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call, x: Node) -> Node:
    op = ops.mean if call.op_type == "GlobalAveragePool" else ops.reduce_max
    return compose.reduce(op, x, range(2, x.rank))


@converts("GlobalLpPool")
def global_lp_pool(call: Call, x: Node, *, p: float = 2) -> Node:
    powers = ops.power(ops.absolute(x), compose.scalar(p, x))
    total = compose.reduce(ops.reduce_sum, powers, range(2, x.rank))
    return ops.power(total, compose.scalar(1 / p, x))
