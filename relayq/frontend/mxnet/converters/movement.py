"""Operators that move values and change none."""

from relayq.frontend import compose
from relayq.frontend.builder import Builder
from relayq.frontend.mxnet.registry import Ints, converts, supports
from relayq.frontend.relay import nn, tensors
from relayq.frontend.relay.shapes import reshape_target
from relayq.ir import Condition, Dim, Node, dims, fixed
from relayq.ir.types import require

Bounds = tuple[int | None, ...]
_MOST_PARTS = 2**16  # each is a node, and a symbolic axis sets no limit of its own


@converts("Reshape", "reshape")
def reshape(
    x: Node,
    *,
    shape: Ints = (),
    reverse: bool = False,
    target_shape: Ints = (),
    keep_highest: bool = False,
) -> Node:
    if not shape:  # the oldest spelling, in which 0 is the size to infer
        require(target_shape, "it has no shape")
        sizes = [size or -1 for size in target_shape]
        return tensors.reshape(x, [0, *sizes[1:]] if keep_highest else sizes)
    if reverse:
        return compose.reshape(x, reshape_target(x.shape[::-1], shape[::-1], False)[::-1])
    return tensors.reshape(x, shape)


@converts("reshape_like")
def reshape_like(
    x: Node,
    like: Node,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Node:
    shape = list(x.shape)
    shape[lhs_begin:lhs_end] = like.shape[rhs_begin:rhs_end]
    return compose.reshape(x, shape)


@converts("Flatten", "flatten")
def flatten(x: Node) -> Node:
    return compose.flatten(x, 1)


@converts("expand_dims")
def expand_dims(x: Node, *, axis: int) -> Node:
    return compose.unsqueeze(x, axis)


def at_least_vector(x: Node) -> Node:
    """MXNet has no tensor of rank 0."""
    return compose.reshape(x, x.shape or (1,))


@converts("squeeze")
def squeeze(x: Node, *, axis: Ints | None = None) -> Node:
    known = all(isinstance(size, int) for size in x.shape)
    require(known or axis is not None, "with no axis it needs fixed sizes: give them in `shape`")
    return at_least_vector(tensors.squeeze(x, axis))


@converts("transpose")
def transpose(x: Node, *, axes: Ints = ()) -> Node:
    return tensors.transpose(x, axes or None)


@converts("SwapAxis", "swapaxes")
def swap_axes(x: Node, *, dim1: int = 0, dim2: int = 0) -> Node:
    order = list(range(x.rank))
    order[dim1], order[dim2] = order[dim2], order[dim1]
    return compose.transpose(x, order)


@converts("depth_to_space")
def depth_to_space(x: Node, *, block_size: int) -> Node:
    blocks = tensors.reshape(x, (0, -4, block_size, -1, -2))
    blocks = tensors.reshape(blocks, (0, 0, -4, block_size, -1, -2))
    return tensors.reshape(compose.transpose(blocks, (0, 3, 4, 1, 5, 2)), (0, 0, -3, -3))


@converts("space_to_depth")
def space_to_depth(x: Node, *, block_size: int) -> Node:
    blocks = tensors.reshape(x, (0, 0, -4, -1, block_size, -4, -1, block_size))
    return compose.flatten(compose.transpose(blocks, (0, 3, 5, 1, 2, 4)), 1, 4)


@converts("Concat", "concat", "_rnn_param_concat")
def concat(*parts: Node, dim: int = 1) -> Node:
    return tensors.concatenate(parts, dim)


@converts("stack")
def stack(*parts: Node, axis: int = 0) -> Node:
    return tensors.stack(parts, axis)


@converts("SliceChannel", "split")
def split(x: Node, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> list[Node]:
    return split_at(x, sections=num_outputs, axis=axis, squeeze_axis=squeeze_axis)


@converts("_split_v2")
def split_at(
    x: Node, *, indices: Ints = (), axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> list[Node]:
    """`indices` holds where each part starts, the first one included."""
    require(sections <= _MOST_PARTS, f"{sections} parts are too many")
    parts = tensors.split(x, sections, axis) if sections else tensors.split(x, indices, axis)[1:]
    return [compose.squeeze(part, axis) if squeeze_axis else part for part in parts]


@converts("slice", "crop")
def slice_axes(x: Node, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Node:
    return tensors.strided_slice(x, begin, end, [1 if n is None else n for n in step])


@converts("slice_axis")
def slice_axis(x: Node, *, axis: int, begin: int, end: int | None = None) -> Node:
    return tensors.strided_slice(x, [begin], [end], axes=[axis])


@converts("slice_like")
def slice_like(x: Node, like: Node, *, axes: Ints = ()) -> Node:
    chosen = [compose.from_front(axis, x.rank) for axis in axes or range(x.rank)]
    return compose.window(x, {axis: (0, like.shape[axis], 1) for axis in chosen})


@converts("Crop")
def crop(
    x: Node,
    like: Node | None = None,
    *,
    offset: Ints = (0, 0),
    h_w: Ints = (0, 0),
    center_crop: bool = False,
) -> Node:
    sizes = h_w if like is None else like.shape[2:]
    for axis, begin, size in zip((2, 3), offset, sizes, strict=True):
        x = compose.narrow(x, axis, (x.shape[axis] - size) // 2 if center_crop else begin, size)
    return x


@converts("reverse", "flip")
def reverse(x: Node, *, axis: Ints) -> Node:
    for each in axis:
        x = compose.flip(x, each)
    return x


@converts("Pad", "pad")
def pad(x: Node, *, mode: str, pad_width: Ints, constant_value: float = 0) -> Node:
    return nn.pad(x, list(zip(pad_width[::2], pad_width[1::2], strict=True)), constant_value, mode)


def _copies(x: Node, axis: int, count: int, *, adjacent: bool) -> Node:
    """Repeat each element along an axis, or else the axis as a whole."""
    spread = compose.unsqueeze(x, axis + adjacent)
    shape = list(spread.shape)
    shape[axis + adjacent] = count
    return compose.flatten(compose.broadcast_to(spread, shape), axis, axis + 2)


@converts("repeat")
def repeat(x: Node, *, repeats: int, axis: int | None = None) -> Node:
    x = compose.flatten(x) if axis is None else x
    return _copies(x, compose.from_front(axis or 0, x.rank), repeats, adjacent=True)


@converts("tile")
def tile(x: Node, *, reps: Ints) -> Node:
    x = compose.unsqueeze(x, *range(len(reps) - x.rank))
    for axis, count in enumerate(reps, x.rank - len(reps)):
        x = x if count == 1 else _copies(x, axis, count, adjacent=False)
    return x


@converts("broadcast_to")
def broadcast_to(x: Node, *, shape: Ints) -> Node:
    return compose.broadcast_to(x, [new or old for old, new in zip(x.shape, shape, strict=True)])


@converts("broadcast_axis", "broadcast_axes")
def broadcast_axis(x: Node, *, axis: Ints = (), size: Ints = ()) -> Node:
    return _stretch(x, dict(zip(axis, size, strict=True)))


@converts("broadcast_like")
def broadcast_like(x: Node, like: Node, *, lhs_axes: Ints = (), rhs_axes: Ints = ()) -> Node:
    if not lhs_axes:
        return compose.broadcast_to(x, like.shape)
    return _stretch(x, {a: like.shape[b] for a, b in zip(lhs_axes, rhs_axes, strict=True)})


def _stretch(x: Node, sizes: dict[int, Dim]) -> Node:
    shape = list(x.shape)
    for axis, size in sizes.items():
        shape[axis] = size
    return compose.broadcast_to(x, shape)


@converts("take")
def take(x: Node, indices: Node, *, axis: int = 0, mode: str = "clip") -> Node:
    indices = compose.cast(indices, "int64")
    return tensors.take(x, indices, axis, "fast" if mode == "raise" else mode)


@converts("pick")
def pick(
    x: Node,
    index: Node,
    *,
    builder: Builder,
    axis: int = -1,
    keepdims: bool = False,
    mode: str = "clip",
) -> Node:
    supports(mode in ("clip", "wrap"), f"the mode {mode!r}")
    index, size = compose.cast(index, "int64"), compose.size_scalar(x.shape[axis])
    if mode == "clip":
        index = compose.clamp(index, compose.scalar(0, index), size - 1)
    else:
        index = compose.modulo(index, size)
    index = index if index.rank == x.rank else compose.unsqueeze(index, axis)
    rows, problem = list(x.shape), f"pick takes one index for each row of {x.label!r}"
    rows[axis] = 1
    for given, wanted in zip(index.shape, rows, strict=True):
        require(dims.may_equal(given, wanted), problem)
        builder.require(Condition(given, "equal", wanted, problem))
    picked = compose.gather_along(x, index, axis)
    return picked if keepdims else at_least_vector(compose.squeeze(picked, axis))


@converts("gather_nd")
def gather_nd(x: Node, indices: Node) -> Node:
    (count,), indices = fixed(indices.shape[:1]), compose.cast(indices, "int64")
    require(count <= x.rank, "it has more indices than the data has axes")
    return at_least_vector(compose.gather(x, [compose.pick(indices, 0, n) for n in range(count)]))
