"""Reductions and orderings. MXNet gives indices as floats."""

from collections.abc import Callable

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.mxnet.converters.movement import at_least_vector
from relayq.frontend.mxnet.registry import Converter, Ints, computed_as, converts, supports
from relayq.frontend.relay import tensors
from relayq.ir import Node, Op
from relayq.ops import indexing


def _reduction(reduce: Callable[..., Node]) -> Converter:
    def converter(
        x: Node, *, axis: Ints = (), keepdims: bool = False, exclude: bool = False
    ) -> Node:
        return at_least_vector(reduce(x, axis or None, keepdims, exclude))

    return converter


def _search(op: Op) -> Converter:
    def converter(x: Node, *, axis: int | None = None, keepdims: bool = False) -> Node:
        data = compose.flatten(x) if axis is None else x
        found = compose.cast(op(data, axis=compose.from_front(axis or 0, data.rank)), x.dtype)
        if keepdims:
            return compose.reshape(found, (1,) * x.rank) if axis is None else found
        return at_least_vector(compose.squeeze(found, axis or 0))

    return converter


converts("sum", "sum_axis")(_reduction(tensors.sum))
converts("max", "max_axis")(_reduction(tensors.max))
converts("min", "min_axis")(_reduction(tensors.min))
converts("mean")(_reduction(tensors.mean))
converts("prod")(_reduction(tensors.prod))
converts("argmax")(_search(indexing.argmax))
converts("argmin")(_search(indexing.argmin))


@converts("norm")
def norm(x: Node, *, ord: int = 2, axis: Ints = (), keepdims: bool = False) -> Node:
    supports(ord in (1, 2), f"the order {ord}")
    if ord == 1:
        return at_least_vector(tensors.sum(ops.absolute(x), axis or None, keepdims))
    wide = compose.cast(x, "float64")  # the squares may be beyond float32 where the root is not
    root = ops.sqrt(tensors.sum(wide * wide, axis or None, keepdims))
    return at_least_vector(compose.cast(root, x.dtype if compose.is_float(x) else "float32"))


def _ranked(x: Node, axis: int | None, k: int, ascending: bool) -> tuple[Node, Node]:
    """The first `k` values, or all if it is 0, and their indices."""
    x = compose.flatten(x) if axis is None else x
    axis = compose.from_front(axis or 0, x.rank)
    order = indexing.top_k(x, k=k if k > 0 else x.shape[axis], axis=axis, largest=not ascending)
    return compose.gather_along(x, order, axis), order


@converts("topk")
def top_k(
    x: Node,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: str = "float32",
) -> Node | list[Node]:
    supports(ret_typ in ("value", "indices", "both"), f"the ret_typ {ret_typ!r}")
    values, order = _ranked(x, axis, k, is_ascend)
    indices = compose.cast(order, computed_as(dtype))
    return [values, indices] if ret_typ == "both" else values if ret_typ == "value" else indices


@converts("sort")
def sort(x: Node, *, axis: int | None = -1, is_ascend: bool = True) -> list[Node]:
    return [_ranked(x, axis, 0, is_ascend)[0]]


@converts("argsort")
def argsort(
    x: Node, *, axis: int | None = -1, is_ascend: bool = True, dtype: str = "float32"
) -> Node:
    return compose.cast(_ranked(x, axis, 0, is_ascend)[1], computed_as(dtype))
