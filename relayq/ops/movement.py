"""Operators that move values and change none."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from relayq.ir import (
    Array,
    Attrs,
    Dim,
    Fusion,
    Node,
    Op,
    Permutation,
    Role,
    Shape,
    TensorType,
    dims,
)
from relayq.ir.types import broadcast_shapes, common_dtype, require, require_axes, require_dtype

T = TypeVar("T")
Padding = tuple[tuple[Dim, Dim], ...]


def permuted(values: Sequence[T], axes: Permutation) -> tuple[T, ...]:
    return tuple(values[axis] for axis in axes)


def inverse(axes: Permutation) -> Permutation:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def permute_axis(node: Node, axes: Permutation) -> Attrs:
    """`Op.permute` for an operator whose only positional attribute is `axis`."""
    return {"axis": axes.index(node.attrs["axis"])}


def keeps_other_axes(node: Node, axis: int) -> bool:
    """`Op.keeps_apart` for an operator that works along `axes`, `axis`, or else the last axis."""
    attrs = node.attrs
    return axis not in attrs.get("axes", (attrs.get("axis", node.inputs[0].rank - 1),))


def _permute_attrs(*keys: str) -> Any:
    return lambda node, axes: {key: permuted(node.attrs[key], axes) for key in keys}


def _reshape_type(x: TensorType, *, shape: Shape) -> TensorType:
    result = x.with_shape(shape)
    require(dims.may_equal(x.size, result.size), f"{x.size} elements do not fill {list(shape)}")
    return result


def _transpose_type(x: TensorType, *, axes: Permutation) -> TensorType:
    require(sorted(axes) == list(range(x.rank)), f"{list(axes)} does not order {x.rank} axes")
    return x.with_shape(permuted(x.shape, axes))


def _slice_type(x: TensorType, *, begin: Shape, shape: Shape, steps: tuple[int, ...]) -> TensorType:
    """Along each axis, `shape` elements from `begin`, `steps` apart. A step may be negative."""
    require(len(begin) == len(shape) == len(steps) == x.rank, "it needs one entry for each axis")
    for size, first, count, step in zip(x.shape, begin, shape, steps, strict=True):
        if (first, count, step) != (0, size, 1):
            last = first + (count - 1) * step
            low, high = (first, last) if step > 0 else (last, first)
            inside = (low, size - 1 - high, abs(step) - 1)
            # An empty slice may start anywhere.
            fits = dims.may_hold(inside, (-count,))
            require(fits, f"elements {first} to {last} are not within an axis of size {size}")
    return x.with_shape(shape)


def _slice(x: Array, *, begin: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> Array:
    starts = tuple(slice(first, None, step) for first, step in zip(begin, steps, strict=True))
    return x[starts][tuple(map(slice, shape))]


def _broadcast_type(x: TensorType, *, shape: Shape) -> TensorType:
    wide = broadcast_shapes(x.shape, shape)
    fits = len(wide) == len(shape) and all(map(dims.may_equal, wide, shape))
    require(fits, f"it does not broadcast to {list(shape)}")
    return x.with_shape(shape)


def _concatenate_type(*parts: TensorType, axis: int) -> TensorType:
    require_axes(parts[0], axis)
    shape: list[Dim] = []
    for index, sizes in enumerate(zip(*(part.shape for part in parts), strict=True)):
        size = next((size for size in sizes if isinstance(size, int)), sizes[0])
        agree = index == axis or all(dims.may_equal(size, other) for other in sizes)
        require(agree, f"the parts differ along axis {index}")
        shape.append(sum(sizes[1:], sizes[0]) if index == axis else size)
    return TensorType(shape, common_dtype(*parts))


def _pad_type(x: TensorType, *, pad_width: Padding, pad_value: float = 0) -> TensorType:
    amounts = tuple(amount for pair in pad_width for amount in pair)
    require(dims.may_hold(amounts), "padding is negative")
    return x.with_shape(a + size + b for size, (a, b) in zip(x.shape, pad_width, strict=True))


def _pad(x: Array, *, pad_width: Any, pad_value: float) -> Array:
    return np.pad(x, pad_width, constant_values=pad_value) if x.ndim else x


def _take_type(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    require_axes(x, axis)
    require_dtype(indices, "int32", "int64")
    return x.with_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _take(x: Array, indices: Array, *, axis: int) -> Any:
    """A negative index counts from the end; one that is out of range is an error."""
    size = x.shape[axis]
    inside = ((indices >= -size) & (indices < size)).all()
    require(inside, f"an index is out of range for an axis of size {size}")
    return np.take(x, indices, axis)


def _permute_take(node: Node, axes: Permutation) -> Attrs | None:
    return permute_axis(node, axes) if node.inputs[1].rank == 1 else None


def _sizes_type(*, values: Shape, shape: tuple[int, ...]) -> TensorType:
    require(len(values) == dims.product(shape), f"{len(values)} values do not fill {list(shape)}")
    return TensorType(shape, "int64")


def _iota_type(*, size: Dim) -> TensorType:
    return TensorType((size,), "int64")


reshape = Op(
    "reshape", _reshape_type, lambda x, *, shape: x.reshape(shape), quantization=Role.SAME_SCALE
)
transpose = Op(
    "transpose", _transpose_type, lambda x, *, axes: x.transpose(axes), quantization=Role.SAME_SCALE
)
strided_slice = Op(
    "strided_slice",
    _slice_type,
    _slice,
    quantization=Role.SAME_SCALE,
    permute=_permute_attrs("begin", "shape", "steps"),
)
broadcast_to = Op(
    "broadcast_to",
    _broadcast_type,
    lambda x, *, shape: np.broadcast_to(x, shape),
    quantization=Role.SAME_SCALE,
)
concatenate = Op(
    "concatenate",
    _concatenate_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    quantization=Role.JOIN,
    permute=permute_axis,
)
pad = Op(
    "nn.pad", _pad_type, _pad, quantization=Role.SAME_SCALE, permute=_permute_attrs("pad_width")
)
take = Op(
    "take", _take_type, _take, Fusion.ANCHOR, Role.SAME_SCALE, permute=_permute_take, data_inputs=1
)

# Tensors made of sizes.
sizes = Op("sizes", _sizes_type, lambda *, values, shape: np.array(values, np.int64).reshape(shape))
iota = Op("iota", _iota_type, lambda *, size: np.arange(size, dtype=np.int64))
