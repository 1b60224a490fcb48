"""Reading and writing at indices."""

import functools
from collections.abc import Callable

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.ir import Node, fixed
from relayq.ops import indexing


@converts("Gather")
def gather(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = compose.from_front(axis, x.rank)
    size = x.shape[axis]
    index = call.builder.number(indices) if indices.rank == 0 else None
    if index is not None and isinstance(size, int) and -size <= index < size:
        return compose.pick(x, axis, int(index) % size)  # a view, where `take` is a copy
    return ops.take(x, indices, axis=axis)


@converts("GatherElements")
def gather_elements(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    return compose.gather_along(x, indices, axis)


@converts("GatherND")
def gather_nd(call: Call, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    columns = [compose.pick(indices, -1, index) for index in range(*fixed(indices.shape[-1:]))]
    for axis in range(batch_dims):
        call.require(indices.shape[axis], "equal", x.shape[axis], "takes one batch for both inputs")
    batch = [compose.positions(columns[0], axis) for axis in range(batch_dims)]
    return compose.gather(x, batch + columns, range(batch_dims))


@converts("ScatterElements", "Scatter")
def scatter_elements(
    call: Call, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    write = functools.partial(indexing.scatter, axis=compose.from_front(axis, x.rank))
    return _scatter(write, x, indices, updates, reduction)


@converts("ScatterND")
def scatter_nd(
    call: Call, x: Node, indices: Node, updates: Node, *, reduction: str = "none"
) -> Node:
    return _scatter(indexing.scatter_nd, x, indices, updates, reduction)


def _scatter(write: Callable[..., Node], x: Node, indices: Node, updates: Node, how: str) -> Node:
    supports(how != "mean", "the reduction 'mean'")
    return write(x, indices, updates, combine=None if how == "none" else how)


@converts("NonZero")
def nonzero(call: Call, x: Node) -> Node:
    x = x if x.rank else compose.flatten(x)
    return indexing.nonzero(x, count=call.builder.data_symbol("nonzero"))


@converts("Compress")
def compress(call: Call, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    kept = compose.flatten(nonzero(call, condition))
    if axis is None:
        return ops.take(compose.flatten(x), kept, axis=0)
    return ops.take(x, kept, axis=compose.from_front(axis, x.rank))


@converts("ReverseSequence")
def reverse_sequence(
    call: Call, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0
) -> Node:
    leading = compose.zeros(x.shape[:2], "int64")
    batch, time = (compose.positions(leading, axis) for axis in (batch_axis, time_axis))
    lengths = compose.along(lengths, batch_axis, 2)
    source = ops.where(ops.less(time, lengths), lengths - 1 - time, time)
    return compose.gather(x, [source, batch] if batch_axis else [batch, source], [batch_axis])
