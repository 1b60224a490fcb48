"""Searches, running totals, and writing at indices. A negative index counts from the end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relayq.ir import Array, Dim, Op, Shape, TensorType, dims, fixed
from relayq.ir.types import NUMBERS, common_dtype, require, require_axes, require_dtype
from relayq.ops.movement import keeps_other_axes, permute_axis

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _resized(x: TensorType, axis: int, size: Dim) -> TensorType:
    require_axes(x, axis)
    return TensorType((*x.shape[:axis], size, *x.shape[axis + 1 :]), "int64")


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def _leading(indices: Array) -> tuple[Array, ...]:
    return tuple(np.moveaxis(indices, -1, 0))


def _scattered(x: TensorType, places: Shape, updates: TensorType, combine: Any) -> TensorType:
    require(combine is None or combine in _COMBINE, f"the reduction {combine!r} is unknown")
    fits = len(places) == updates.rank and all(map(dims.may_equal, places, updates.shape))
    require(fits, f"the updates must have the shape {list(places)}")
    common_dtype(x, updates)
    return x


def _require_targets(sizes: Shape, places: Shape) -> None:
    """No index is within an empty axis."""
    some = dims.minimum(dims.product(places), 1)
    require(all(dims.may_reach(size, some) for size in sizes), "an index is out of range")


def _scatter_type(
    x: TensorType,
    indices: TensorType,
    updates: TensorType,
    *,
    axis: int,
    combine: str | None = None,
) -> TensorType:
    """Each update goes to its own position, but for its index along `axis`."""
    require_axes(x, axis)
    require_dtype(indices, "int32", "int64")
    require(indices.rank == x.rank, "the data and the indices must have the same rank")
    _require_targets(x.shape, indices.shape)
    return _scattered(x, indices.shape, updates, combine)


def _scatter_nd_type(
    x: TensorType, indices: TensorType, updates: TensorType, *, combine: str | None = None
) -> TensorType:
    """The last axis of `indices` holds a position in the leading axes of `x`."""
    require_dtype(indices, "int32", "int64")
    (depth,) = fixed(indices.shape[-1:])
    require(0 < depth <= x.rank, f"{depth} indices do not address {x.rank} axes")
    _require_targets(x.shape[:depth], indices.shape[:-1])
    return _scattered(x, indices.shape[:-1] + x.shape[depth:], updates, combine)


def _write(x: Array, places: tuple[Array, ...], updates: Array, combine: str | None) -> Array:
    result = x.copy()
    if combine is None:
        result[places] = updates
    else:
        _COMBINE[combine].at(result, places, updates)
    return result


def _top_k_type(x: TensorType, *, k: Dim, axis: int, largest: bool = True) -> TensorType:
    """The indices of the `k` extreme values, in order. Among equals the lower index is first."""
    result = _resized(x, axis, k)
    require(dims.may_reach(x.shape[axis], k), f"there are fewer than {k} values")
    return result


def _top_k(x: Array, *, k: int, axis: int, largest: bool) -> Array:
    # Neither reverses the order of equals, nor overflows.
    keys = x if not largest else -x if x.dtype.kind == "f" else ~x
    return np.argsort(keys, axis, kind="stable").take(np.arange(k), axis)


def _search(name: str, find: Callable[..., Any]) -> Op:
    def infer(x: TensorType, *, axis: int) -> TensorType:
        result = _resized(x, axis, 1)
        require(dims.may_reach(x.shape[axis], 1), "an empty axis has no largest or smallest value")
        return result

    return Op(
        name,
        infer,
        lambda x, *, axis: find(x, axis, keepdims=True),
        permute=permute_axis,
        keeps_apart=keeps_other_axes,
    )


def _running(name: str, accumulate: Callable[..., Any]) -> Op:
    def infer(x: TensorType, *, axis: int) -> TensorType:
        require_axes(x, axis)
        require_dtype(x, *NUMBERS)
        return x

    return Op(
        name,
        infer,
        lambda x, *, axis: accumulate(x, axis, x.dtype),
        permute=permute_axis,
        keeps_apart=keeps_other_axes,
    )


def _nonzero_type(x: TensorType, *, count: Dim) -> TensorType:
    """One column of indices for each element that is not zero."""
    require(x.rank > 0, "it needs an axis")
    return TensorType((x.rank, count), "int64")


scatter = Op(
    "scatter",
    _scatter_type,
    lambda x, indices, updates, *, axis, combine: _write(
        x, _along(indices, axis), updates, combine
    ),
)
scatter_nd = Op(
    "scatter_nd",
    _scatter_nd_type,
    lambda x, indices, updates, *, combine: _write(x, _leading(indices), updates, combine),
)
top_k = Op("top_k", _top_k_type, _top_k, keeps_apart=keeps_other_axes)
argmax = _search("argmax", np.argmax)
argmin = _search("argmin", np.argmin)
cumsum = _running("cumsum", np.cumsum)
cumprod = _running("cumprod", np.cumprod)
nonzero = Op("nonzero", _nonzero_type, lambda x, *, count: np.stack(np.nonzero(x)), pure=False)
