"""Small compositions of core operators that front ends share. Axes may count from the end."""

from collections.abc import Container, Iterable, Sequence

import numpy as np

from relayq import ops
from relayq.ir import Dim, Node, Op, const, dims, fixed
from relayq.ir.types import FLOATS, broadcast_shapes, require


def is_float(x: Node) -> bool:
    return x.dtype in FLOATS


def scalar(value: float, like: Node) -> Node:
    return const(value, like.dtype)


def from_front(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


def scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else x * factor


def size_tensor(values: Iterable[Dim], shape: Sequence[int] | None = None) -> Node:
    """Sizes as int64 data: a vector unless `shape` is given, and a constant if it can be."""
    values = tuple(values)
    shape = (len(values),) if shape is None else shape
    if all(isinstance(value, int) for value in values):
        return const(np.array(values, np.int64).reshape(shape))
    return ops.sizes(values=values, shape=shape)


def size_scalar(value: Dim, dtype: str = "int64") -> Node:
    if isinstance(value, int):
        return const(value, dtype)
    return cast(size_tensor([value], ()), dtype)


def reshape(x: Node, shape: Iterable[Dim]) -> Node:
    shape = tuple(shape)
    return x if shape == x.shape else ops.reshape(x, shape=shape)


def flatten(x: Node, first: int = 0, end: int | None = None) -> Node:
    """Merge the axes from `first` up to `end` into one."""
    end = x.rank if end is None else end
    return reshape(x, (*x.shape[:first], dims.product(x.shape[first:end]), *x.shape[end:]))


def unsqueeze(x: Node, *axes: int) -> Node:
    rank = x.rank + len(axes)
    new = {from_front(axis, rank) for axis in axes}
    require(len(new) == len(axes), f"the axes {list(axes)} repeat")
    sizes = iter(x.shape)
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Node, *axes: int) -> Node:
    gone = {from_front(axis, x.rank) for axis in axes}
    require(all(dims.may_equal(x.shape[a], 1) for a in gone), f"axes {list(axes)} are not all 1")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def along(vector: Node, axis: int, rank: int) -> Node:
    """Shape a vector to broadcast along one axis of a tensor of the given rank."""
    return reshape(vector, (vector.tensor.size,) + (1,) * (rank - from_front(axis, rank) - 1))


def positions(x: Node, axis: int) -> Node:
    """Each element's index along an axis, shaped to broadcast against `x`."""
    return along(ops.iota(size=x.shape[axis]), axis, x.rank)


def transpose(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    return x if axes == tuple(range(x.rank)) else ops.transpose(x, axes=axes)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.rank))
    moved = order.pop(from_front(source, x.rank))
    order.insert(from_front(destination, x.rank), moved)
    return transpose(x, order)


def outputs_first(weight: Node, groups: int) -> Node:
    """A transposed convolution's weight, from (inputs, outputs / groups, *window) to ours."""
    inputs, *others = fixed(weight.shape)
    require(groups > 0 and inputs % groups == 0, f"{inputs} channels do not make {groups} groups")
    return flatten(move_axis(reshape(weight, (groups, inputs // groups, *others)), 1, 2), 0, 2)


def broadcast_to(x: Node, shape: Iterable[Dim]) -> Node:
    shape = tuple(shape)
    return x if shape == x.shape else ops.broadcast_to(x, shape=shape)


def expand(x: Node, shape: Iterable[Dim]) -> Node:
    """Broadcast both ways: a 1 in `shape` keeps the size that `x` has."""
    return broadcast_to(x, broadcast_shapes(x.shape, tuple(shape)))


def zeros(shape: Iterable[Dim], dtype: str) -> Node:
    return broadcast_to(const(0, dtype), shape)


def narrow(x: Node, axis: int, begin: Dim, count: Dim, step: int = 1) -> Node:
    """`count` elements along one axis."""
    return window(x, {from_front(axis, x.rank): (begin, count, step)})


def window(x: Node, spans: dict[int, tuple[Dim, Dim, int]]) -> Node:
    """A slice, given as (begin, count, step) for some of the axes."""
    whole = [(0, size, 1) for size in x.shape]
    wanted = [spans.get(axis, span) for axis, span in enumerate(whole)]
    if wanted == whole:
        return x
    begin, shape, steps = zip(*wanted, strict=True)
    return ops.strided_slice(x, begin=begin, shape=shape, steps=steps)


def pick(x: Node, axis: int, index: Dim) -> Node:
    return squeeze(narrow(x, axis, index, 1), axis)


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Node, axis: int, sizes: Iterable[Dim]) -> list[Node]:
    parts = []
    begin: Dim = 0
    for size in sizes:
        parts.append(narrow(x, axis, begin, size))
        begin = begin + size
    require(dims.may_equal(begin, x.shape[axis]), f"the parts total {begin}, not {x.shape[axis]}")
    return parts


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    return ops.concatenate(*parts, axis=from_front(axis, parts[0].rank))


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concatenate([unsqueeze(part, axis) for part in parts], axis)


def from_start(index: Node, size: Dim) -> Node:
    """Indices as int64, with the negative ones counted from the end."""
    index = cast(index, "int64")
    return ops.where(ops.less(index, scalar(0, index)), index + size_scalar(size), index)


def flat_index(indices: Sequence[Node], sizes: Sequence[Dim]) -> Node:
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=False):
        flat = flat * size_scalar(size) + index
    return flat


def gather(x: Node, indices: Sequence[Node], trusted: Container[int] = ()) -> Node:
    """`x[*indices]`, as one `take`. Indices on `trusted` axes are known to be in range."""
    if len(indices) == 1:
        return ops.take(x, indices[0], axis=0)
    wrapped, valid = list(indices), []
    for axis, size in enumerate(x.shape[: len(indices)]):
        if axis not in trusted:
            index = wrapped[axis] = from_start(indices[axis], size)
            valid += [ops.less_equal(scalar(0, index), index), ops.less(index, size_scalar(size))]
    rows, flat = flatten(x, 0, len(indices)), flat_index(wrapped, x.shape)
    for condition in valid:  # an index beyond its own axis must fail, not reach the next row
        flat = ops.where(condition, flat, size_scalar(rows.shape[0]))
    return ops.take(rows, flat, axis=0)


def gather_along(x: Node, indices: Node, axis: int) -> Node:
    """Each index replaces its own position along `axis`."""
    require(indices.rank == x.rank, "the data and the indices must have the same rank")
    axis = from_front(axis, x.rank)
    others = [other for other in range(x.rank) if other != axis]
    x = window(x, {other: (0, indices.shape[other], 1) for other in others})
    return gather(
        x, [indices if a == axis else positions(indices, a) for a in range(x.rank)], others
    )


def reduce(op: Op, x: Node, axes: Iterable[int]) -> Node:
    """Reduced axes stay, with size 1."""
    ordered = sorted({from_front(axis, x.rank) for axis in axes})
    return op(x, axes=ordered) if ordered else x


def clamp(x: Node, low: Node, high: Node) -> Node:
    return ops.minimum(ops.maximum(x, low), high)


def modulo(a: Node, b: Node) -> Node:
    """The remainder of integers, with the divisor's sign."""
    rest, zero = a - a / b * b, scalar(0, a)
    opposite = ops.bitwise_xor(ops.less(rest, zero), ops.less(b, zero))
    return ops.where(ops.where(ops.equal(rest, zero), const(False), opposite), rest + b, rest)
