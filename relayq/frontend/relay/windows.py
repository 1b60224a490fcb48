"""Relay's convolutions and pools, each made once for any number of spatial axes."""

from collections.abc import Callable

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.relay.arguments import (
    Ints,
    in_order,
    ints,
    is_shapeless,
    named,
    padding_pairs,
    require_same_dtype,
    tensor,
    with_shape,
)
from relayq.ir import Node, Op, Shape, dims, fixed
from relayq.ir.types import require

Constructor = Callable[..., Node]


def _space(rank: int) -> str:
    return "DHW"[-rank:]


def _weight(
    weight: Node,
    layout: str,
    wanted: str,
    channels: tuple[int | None, int | None],
    window: Shape | None,
) -> Node:
    """The weight in the layout `wanted`, with the sizes that the call gives or implies."""
    sizes = (*channels, *(window or (None,) * (len(wanted) - 2)))
    if is_shapeless(weight):
        known = tuple(size for size in sizes if size is not None)
        require(known == sizes, f"{weight.name!r} has no shape: give channels and kernel_size")
        require(sorted(layout) == sorted(wanted), f"{layout!r} is not an order of {wanted!r}")
        with_shape(weight, tuple(known[wanted.index(letter)] for letter in layout))
    result = in_order(tensor(weight), layout, wanted)
    for letter, size, actual in zip(wanted, sizes, result.shape, strict=True):
        require(size in (None, actual), f"axis {letter} of the weight is {actual}, not {size}")
    return result


def _per_group(channels: int, groups: int) -> int:
    require(
        groups > 0 and channels % groups == 0, f"{channels} channels do not make {groups} groups"
    )
    return channels // groups


def convolution(rank: int) -> Constructor:
    data_order, weight_order = "NC" + _space(rank), "OI" + _space(rank)

    def conv(
        data: Node,
        weight: Node,
        strides: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Ints | None = None,
        data_layout: str = data_order,
        kernel_layout: str = weight_order,
        out_layout: str = "",
        out_dtype: str = "",
    ) -> Node:
        """`padding` is one amount, one for each axis, or all those before and then all after."""
        require_same_dtype(out_dtype, tensor(data))
        x = in_order(data, data_layout, data_order)
        window = None if kernel_size is None else ints(kernel_size, rank)
        steps = {"strides": ints(strides, rank), "dilation": ints(dilation, rank)}
        pairs = padding_pairs(padding, rank)
        if not is_shapeless(weight) and groups > 1 and x.shape[1] == groups:
            # Relay writes a depthwise weight as (channels, multiplier, ...) too.
            w = in_order(tensor(weight), kernel_layout, weight_order)
            if w.shape[0] == groups:
                w = compose.reshape(w, (groups * w.shape[1], 1, *w.shape[2:]))
                weight, kernel_layout = w, weight_order
        inputs = _per_group(fixed(x.shape[1:2])[0], groups) if is_shapeless(weight) else None
        w = _weight(weight, kernel_layout, weight_order, (channels, inputs), window)
        y = ops.conv(x, w, padding=pairs, groups=groups, **steps)
        return in_order(y, data_order, out_layout or data_layout)

    return named(f"conv{rank}d", conv)


def transposed_convolution(rank: int) -> Constructor:
    data_order, weight_order = "NC" + _space(rank), "IO" + _space(rank)

    def conv_transpose(
        data: Node,
        weight: Node,
        strides: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Ints | None = None,
        data_layout: str = data_order,
        kernel_layout: str = weight_order,
        out_layout: str = "",
        output_padding: Ints = 0,
        out_dtype: str = "",
    ) -> Node:
        """The weight has all the input channels along I, and one group's outputs along O."""
        require_same_dtype(out_dtype, tensor(data))
        x = in_order(data, data_layout, data_order)
        window = None if kernel_size is None else ints(kernel_size, rank)
        steps = {"strides": ints(strides, rank), "dilation": ints(dilation, rank)}
        cuts = zip(padding_pairs(padding, rank), ints(output_padding, rank), strict=True)
        pairs = [(before, after - extra) for (before, after), extra in cuts]
        (inputs,) = fixed(x.shape[1:2])
        outputs = None if channels is None else _per_group(channels, groups)
        w = _weight(weight, kernel_layout, weight_order, (inputs, outputs), window)
        w = compose.outputs_first(w, groups)
        y = ops.conv_transpose(x, w, padding=pairs, groups=groups, **steps)
        return in_order(y, data_order, out_layout or data_layout)

    return named(f"conv{rank}d_transpose", conv_transpose)


def pool(op: Op, rank: int) -> Constructor:
    order = "NC" + _space(rank)

    def pooled(
        data: Node,
        pool_size: Ints = 1,
        strides: Ints = 1,
        dilation: Ints = 1,
        padding: Ints = 0,
        layout: str = order,
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Node:
        y = op(
            in_order(tensor(data), layout, order),
            window=ints(pool_size, rank),
            strides=ints(strides, rank),
            dilation=ints(dilation, rank),
            padding=padding_pairs(padding, rank),
            ceil_mode=bool(ceil_mode),
            **({"count_include_pad": True} if count_include_pad else {}),
        )
        return in_order(y, order, out_layout or layout)

    return named(f"{op.name.removeprefix('nn.')}{rank}d", pooled)


def global_pool(name: str, reduction: Op, rank: int) -> Constructor:
    order = "NC" + _space(rank)

    def pooled(data: Node, layout: str = order, out_layout: str = "") -> Node:
        y = reduction(in_order(tensor(data), layout, order), axes=range(2, rank + 2))
        return in_order(y, order, out_layout or layout)

    return named(name, pooled)


def adaptive_pool(op: Op, reduction: Op, rank: int) -> Constructor:
    order = "NC" + _space(rank)

    def pooled(
        data: Node, output_size: Ints | None = None, layout: str = order, out_layout: str = ""
    ) -> Node:
        """Along an axis of `n`, result `i` of `m` covers floor(i*n/m) up to ceil((i+1)*n/m)."""
        x = in_order(tensor(data), layout, order)
        counts = x.shape[2:] if output_size is None else ints(output_size, rank)
        if counts == (1,) * rank:
            x = reduction(x, axes=range(2, rank + 2))
        elif counts != x.shape[2:]:
            x = _adaptive(op, reduction, x, fixed(counts))
        return in_order(x, order, out_layout or layout)

    return named(f"adaptive_{op.name.removeprefix('nn.')}{rank}d", pooled)


def _adaptive(op: Op, reduction: Op, x: Node, counts: tuple[int, ...]) -> Node:
    require(min(counts) > 0, "output_size must be positive")
    pairs = list(zip(fixed(x.shape[2:]), counts, strict=True))
    if all(size % count == 0 for size, count in pairs):
        window = [size // count for size, count in pairs]
        return op(x, window=window, strides=window)
    for axis, (size, count) in enumerate(pairs, 2):
        edges = [(i * size // count, dims.ceildiv((i + 1) * size, count)) for i in range(count)]
        parts = [compose.narrow(x, axis, begin, end - begin) for begin, end in edges]
        x = compose.concatenate([reduction(part, axes=[axis]) for part in parts], axis)
    return x
