"""The types of values, and the checks that type rules share."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from relayq.errors import Error
from relayq.ir import dims
from relayq.ir.dims import Dim, Shape, Symbolic

Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]

FLOATS = ("float16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")
_DTYPE_NAMES: dict[Any, str] = {key: name for name in DTYPES for key in (name, np.dtype(name))}


@dataclass(frozen=True, init=False)
class TensorType:
    """A shape and an element type. A string in the shape names a symbolic size."""

    shape: Shape
    dtype: str

    def __init__(self, shape: Iterable[Dim | str], dtype: Any = "float32") -> None:
        sizes = tuple([dim if type(dim) is int else as_dim(dim) for dim in shape])
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        for dim in sizes:
            if type(dim) is int and dim < 0:
                raise Error(f"the shape {sizes} has a negative size")

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(array.shape, array.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(shape, self.dtype)

    def with_dtype(self, dtype: str) -> TensorType:
        return self if dtype == self.dtype else TensorType(self.shape, dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


# An operator with several results has a tuple of tensor types.
Type: TypeAlias = TensorType | tuple[TensorType, ...]


def as_dim(dim: Any) -> Dim:
    if type(dim) is int or isinstance(dim, Symbolic):
        return dim
    if isinstance(dim, str):
        return dims.symbol(dim)
    try:
        return operator.index(dim)
    except TypeError:
        raise Error(f"a size is an integer or a symbol's name, not {dim!r}") from None


def as_dtype(dtype: Any) -> str:
    if isinstance(dtype, (str, np.dtype)) and dtype in _DTYPE_NAMES:  # NumPy is slow to name one
        return _DTYPE_NAMES[dtype]
    try:
        name: str = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in DTYPES:
        raise Error(f"the element type {name!r} is not one of {', '.join(DTYPES)}")
    return name


def fixed(shape: Iterable[Dim]) -> tuple[int, ...]:
    """The shape as integers, where the caller needs it to have no symbol."""
    sizes = tuple(shape)
    known = tuple(size for size in sizes if isinstance(size, int))
    if len(known) != len(sizes):
        raise Error(f"the sizes {sizes} must be fixed here, not symbolic")
    return known


def sizes_in(value: Any) -> Iterator[Symbolic]:
    """The symbolic sizes in a size, a type, or a tuple of those."""
    if isinstance(value, Symbolic):
        yield value
    elif isinstance(value, TensorType | tuple):
        for item in value.shape if isinstance(value, TensorType) else value:
            if not isinstance(item, int):
                yield from sizes_in(item)


def symbols_in(value: Any) -> set[str]:
    return set().union(*map(dims.symbols, sizes_in(value)))


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Error(problem)


def require_dtype(tensor: TensorType, *allowed: str) -> None:
    if tensor.dtype not in allowed:
        raise Error(f"it takes {' or '.join(allowed)}, not {tensor.dtype}")


def common_dtype(*tensors: TensorType) -> str:
    """Nothing is promoted silently: a front end writes its casts out."""
    found = sorted({tensor.dtype for tensor in tensors})
    if len(found) != 1:
        raise Error(f"its inputs must have one element type, not {found}")
    return found[0]


def require_axes(tensor: TensorType, *axes: int) -> None:
    """Axes in the IR count from the front, so that equal operations have equal attributes."""
    valid = all(0 <= axis < tensor.rank for axis in axes) and len(set(axes)) == len(axes)
    require(valid, f"{list(axes)} are not distinct axes from 0 to {tensor.rank - 1}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result, *others = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    for shape in others:
        if shape != result:
            result = tuple(map(dims.broadcast, result, shape))
    return result
