"""Operators that move values and change none."""

from collections.abc import Sequence

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.builder import FAR
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.ir import Dim, Node, const, dims
from relayq.ir.types import require


@converts("Reshape")
def reshape(call: Call, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    wanted = call.builder.elements(shape)
    if not allowzero and (0 in wanted or None in wanted):  # a 0 copies a size by its position
        for condition in call.scope.rank_conditions.get(call.proto.input[0], ()):
            call.builder.require(condition)
    if None in wanted:
        measured = iter(call.sizes(_unknown_sizes(x, shape, wanted, allowzero)))
        wanted = [next(measured) if size is None else size for size in wanted]
        allowzero = allowzero or 0 not in wanted
    sizes = [
        x.shape[axis] if size == 0 and not allowzero else size
        for axis, size in enumerate(wanted)
        if size is not None
    ]
    require(sizes.count(-1) <= 1, f"the shape {sizes} has more than one -1")
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.tensor.size // -dims.product(sizes)
    return compose.reshape(x, sizes)


def _unknown_sizes(x: Node, shape: Node, known: Sequence[Dim | None], allowzero: int) -> Node:
    """The entries of a shape that depend on data, with each 0 and -1 among them worked out."""
    zero, one = const(0, "int64"), const(1, "int64")
    if not allowzero:
        same = compose.size_tensor((x.shape + (0,) * len(known))[: len(known)])
        shape = ops.where(ops.equal(shape, zero), same, shape)
    rest = ops.maximum(ops.absolute(ops.reduce_prod(shape, axes=[0])), one)
    shape = ops.where(ops.equal(shape, -one), compose.size_scalar(x.tensor.size) / rest, shape)
    unknown = [axis for axis, size in enumerate(known) if size is None]
    return ops.take(shape, const(unknown, "int64"), axis=0)


@converts("Flatten")
def flatten(call: Call, x: Node, *, axis: int = 1) -> Node:
    require(abs(axis) <= x.rank, f"a tensor of rank {x.rank} has no axis {axis}")
    return compose.reshape(x, map(dims.product, (x.shape[:axis], x.shape[axis:])))


@converts("Squeeze")
def squeeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    if axes is not None and axes.tensor.size != 0:
        which = call.ints(axes)
        y = compose.squeeze(x, *which)
        for axis in which:
            call.require(x.shape[axis], "equal", 1, f"removes axis {axis}")
        return y
    problem = (
        "names no axes, so it would remove one more than it did at import; give it its axes, or "
        "import the model with fixed sizes for this call, with `shape=`"
    )
    free = (size for size in x.shape if not isinstance(size, int))
    conditions = [call.condition(size, "not_equal", 1, problem) for size in free]
    name = call.proto.output[0]
    if conditions and call.scope.is_only_reshaped(name):
        call.scope.rank_conditions[name] = conditions
    else:
        for condition in conditions:
            call.builder.require(condition)
    return compose.reshape(x, [size for size in x.shape if size != 1])


@converts("Unsqueeze")
def unsqueeze(call: Call, x: Node, axes: Node) -> Node:
    return compose.unsqueeze(x, *call.ints(axes))


@converts("Transpose")
def transpose(call: Call, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    order = reversed(range(x.rank)) if perm is None else perm
    return compose.transpose(x, [compose.from_front(axis, x.rank) for axis in order])


@converts("Concat")
def concat(call: Call, *parts: Node, axis: int = 1) -> Node:
    y = compose.concatenate([x for x in parts if x.shape != (0,)] or parts[:1], axis)
    return compose.reshape(y, map(call.builder.arithmetic.rejoined, y.shape))


@converts("Expand")
def expand(call: Call, x: Node, shape: Node) -> Node:
    wanted = call.sizes(shape)
    y = compose.expand(x, wanted)
    for size, result in zip(reversed(wanted), reversed(y.shape), strict=False):
        if size != result and result in x.shape:  # then no node mentions `size`
            problem = f"cannot broadcast {result} elements with {size}"
            call.require((size - 1) * (size - result), "equal", 0, problem)
    return y


@converts("Tile")
def tile(call: Call, x: Node, repeats: Node) -> Node:
    pairs = list(zip(call.sizes(repeats), x.shape, strict=True))
    spread = compose.reshape(x, [n for times, size in pairs for n in (1, size)[times == 1 :]])
    wide = [n for times, size in pairs for n in (times, size)[times == 1 :]]
    return compose.reshape(compose.broadcast_to(spread, wide), [a * b for a, b in pairs])


@converts("Slice", "DynamicSlice")
def slice_(
    call: Call,
    x: Node,
    starts: Node,
    ends: Node,
    axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    first, last = call.sizes(starts, signed=True), call.sizes(ends, signed=True)
    which = range(len(first)) if axes is None else call.ints(axes)
    strides = [1] * len(first) if steps is None else call.ints(steps)
    spans = {}
    for axis, start, end, step in zip(which, first, last, strides, strict=True):
        require(step != 0, "a step is zero")
        axis = compose.from_front(axis, x.rank)
        spans[axis] = _span(call, x.shape[axis], start, end, max(-FAR, min(step, FAR)))
    return compose.window(x, spans)


def _span(call: Call, size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim, int]:
    """The first index, the count and the step of a slice, clamped as ONNX does."""
    arithmetic = call.builder.arithmetic

    def wrapped(bound: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= FAR:
            return size if bound > 0 else -1
        return bound + arithmetic.below_zero(bound) * size

    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        end = -FAR  # files rely on ONNX Runtime, where these ends are open in either direction
    # Each mention of `size` can double the expression in a stack of slices, so there are few.
    first, stop = arithmetic.maximum(wrapped(start), 0), wrapped(end)
    if step < 0:
        first = arithmetic.minimum(first, size - 1)
        length = first - arithmetic.maximum(stop, -1)
    elif stop == size and arithmetic.below_zero(start) == 1 and wrapped(start) != -1:
        length = arithmetic.minimum(-start, size)
    else:
        stop = stop if arithmetic.below_zero(end) == 1 else arithmetic.minimum(stop, size)
        length = stop - first
    if not (step > 0 and first == 0 and arithmetic.is_nonnegative(end)):
        length = arithmetic.maximum(length, 0)
    count = call.builder.shortened(dims.ceildiv(length, abs(step)))
    return (0, 0, 1) if count == 0 else (first, count, step)


@converts("Split")
def split(
    call: Call, x: Node, split: Node | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Node]:
    if split is not None and split.tensor.size != 0:
        return whole_split(call, x, axis, call.sizes(split))
    size, count = x.shape[compose.from_front(axis, x.rank)], len(call.proto.output)
    each = dims.ceildiv(size, count)
    if num_outputs:
        last = size - each * (count - 1)
        call.require(last, "at_least", 0, f"has too few elements for {count} parts")
    else:
        last = each
        call.require(size, "multiple_of", count, f"makes {count} equal parts")
    return compose.split(x, axis, [each] * (count - 1) + [last])


def whole_split(call: Call, x: Node, axis: int, sizes: Sequence[Dim]) -> list[Node]:
    """Parts that leave nothing of the axis over."""
    parts, total = compose.split(x, axis, sizes), sum(sizes)
    call.require(x.shape[axis], "equal", total, f"cuts axis {axis} into parts of {list(sizes)}")
    return parts


@converts("Pad")
def pad(
    call: Call,
    x: Node,
    pads: Node,
    value: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
) -> Node:
    which = range(x.rank) if axes is None else call.ints(axes)
    amounts = call.sizes(pads, signed=True)
    require(len(amounts) == 2 * len(which), f"it needs {2 * len(which)} amounts of padding")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    arithmetic, kept = call.builder.arithmetic, {}
    for axis, before, after in zip(which, amounts, amounts[len(which) :], strict=False):
        widths[axis] = arithmetic.maximum(before, 0), arithmetic.maximum(after, 0)
        length = before + after + x.shape[axis]
        if mode != "constant":  # what is cut off is not reflected or repeated
            length = length - sum(widths[axis])
        kept[compose.from_front(axis, x.rank)] = arithmetic.maximum(-before, 0), length, 1
    if mode == "constant":
        return compose.window(_pad_with(call, x, widths, value), kept)
    x = compose.window(x, kept)
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            x = ops.take(x, _padded_indices(x.shape[axis], before, after, mode), axis=axis)
    return x


def _pad_with(call: Call, x: Node, widths: list[tuple[Dim, Dim]], value: Node | None) -> Node:
    if all(width == (0, 0) for width in widths):
        return x
    if value is None or value.tensor.size == 0:
        return ops.pad(x, pad_width=widths)
    if (known := call.builder.number(value)) is not None:
        return ops.pad(x, pad_width=widths, pad_value=known.item())
    inside = ops.pad(compose.broadcast_to(const(True), x.shape), pad_width=widths)
    return ops.where(inside, ops.pad(x, pad_width=widths), compose.reshape(value, ()))


def _padded_indices(size: Dim, before: Dim, after: Dim, mode: str) -> Node:
    index = ops.iota(size=before + size + after) - compose.size_scalar(before)
    last = compose.size_scalar(size - 1)
    if mode == "edge":
        return compose.clamp(index, const(0, "int64"), last)
    if mode == "wrap":
        return compose.modulo(index, last + 1)
    supports(mode == "reflect", f"the mode {mode!r}")
    period = ops.maximum(last * 2, const(1, "int64"))
    return last - ops.absolute(compose.modulo(index, period) - last)


@converts("Crop")
def crop(call: Call, x: Node, *, border: Sequence[int], scale: Sequence[int] = ()) -> Node:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return compose.window(x, {2: (top, height, 1), 3: (left, width, 1)})


@converts("DepthToSpace")
def depth_to_space(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    require(mode in ("DCR", "CRD"), f"the mode {mode!r} is unknown")
    b, depth = blocksize, channels // blocksize**2
    if mode == "DCR":
        y = compose.transpose(compose.reshape(x, (batch, b, b, depth, height, width)), _DCR)
    else:
        y = compose.transpose(compose.reshape(x, (batch, depth, b, b, height, width)), _CRD)
    return compose.reshape(y, (batch, depth, height * b, width * b))


@converts("SpaceToDepth")
def space_to_depth(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    require(mode in ("DCR", "CRD"), f"the mode {mode!r} is unknown")
    b, order = blocksize, _DCR if mode == "DCR" else _CRD
    blocks = compose.reshape(x, (batch, channels, height // b, b, width // b, b))
    y = compose.transpose(blocks, map(order.index, range(6)))
    return compose.reshape(y, (batch, channels * b * b, height // b, width // b))


_DCR, _CRD = (0, 3, 4, 1, 5, 2), (0, 1, 4, 2, 5, 3)
