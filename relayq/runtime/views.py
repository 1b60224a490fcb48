"""Strided windows on buffers: how reshapes, slices and transposes avoid a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, Dim, Shape, dims
from relayq.runtime import expressions
from relayq.runtime.expressions import Number
from relayq.runtime.program import Address, Buffer, Storage, aligned_bytes, round_up


class View(NamedTuple):
    """Offset and strides are in bytes. An axis of size 1 has stride 0, if its size is fixed.

    Sizes may be symbolic. Then a layout counts as contiguous, or as fit to be reshaped, only
    where it is so for all their values.
    """

    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape
    itemsize: int

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, itemsize: int) -> View:
        return View(buffer, 0, (), (), itemsize).laid_out(shape, _dense_strides(shape, itemsize))

    @staticmethod
    def of(array: Array) -> View:
        """A constant, in the array's own memory if that is contiguous."""
        data = np.require(array, requirements=["C", "A"])
        return View.dense(
            Buffer(Storage.CONSTANT, data.nbytes, data=data), data.shape, data.itemsize
        )

    def laid_out(self, shape: Sequence[Dim], strides: Sequence[Dim], skip: Dim = 0) -> View:
        steps = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
        return View(self.buffer, self.offset + skip, tuple(shape), steps, self.itemsize)

    @property
    def address(self) -> Address:
        return Address(self.buffer, self.offset)

    @property
    def size(self) -> Number:
        return expressions.product(self.shape)

    @property
    def nbytes(self) -> Number:
        return self.size * self.itemsize

    def is_contiguous(self, axes: int = 1) -> bool:
        """Whether the last `axes` axes form one run of memory."""
        shape, strides = self.shape[-axes:], self.strides[-axes:]
        runs = zip(shape, strides, _dense_strides(shape, self.itemsize), strict=True)
        return all(n == 1 or stride == wanted for n, stride, wanted in runs)

    def transpose(self, axes: Sequence[int]) -> View:
        return self.laid_out([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def slice(self, begin: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[int] = ()) -> View:
        skip = sum(first * stride for first, stride in zip(begin, self.strides, strict=True))
        pairs = zip(self.strides, steps or (1,) * len(shape), strict=True)
        return self.laid_out(shape, [stride * step for stride, step in pairs], skip)

    def broadcast_to(self, shape: Sequence[Dim]) -> View:
        """An axis whose size is another symbol's may turn out to be 1, and to need stride 0."""
        new = len(shape) - len(self.shape)
        axes = zip(self.shape, shape[new:], self.strides, strict=True)
        kept = [s if n == wanted else s * dims.minimum(n - 1, 1) for n, wanted, s in axes]
        return self.laid_out(shape, [*[0] * new, *kept])

    def reshape(self, shape: Sequence[Dim]) -> View | None:
        """The same elements in the same order, or None when that needs a copy."""
        if 0 in self.shape or 0 in shape:
            return self.laid_out(shape, _dense_strides(shape, self.itemsize))
        sizes, (strides,) = merge_axes(self.shape, [self.strides])
        runs = list(zip(sizes, strides, strict=True))
        left: Dim = 1
        stride: Dim = 0
        result = []
        for size in reversed(shape):
            if size != 1 and left == 1 and runs:
                left, stride = runs.pop()
            # The last run needs no proof: a guard holds the two shapes to one count of elements.
            if runs and left % size != 0:
                return None
            result.append(stride)
            left, stride = left // size if runs else 0, stride * size
        return self.laid_out(shape, result[::-1])


def merge_axes(shape: Sequence[Dim], strides: Sequence[Shape]) -> tuple[list[Dim], list[list[Dim]]]:
    """Drop axes of size 1, and join neighbours that every set of strides walks as one."""
    sizes: list[Dim] = []
    merged: list[list[Dim]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        if sizes and all(kept[-1] == given[axis] * size for kept, given in pairs):
            size *= sizes.pop()
            for kept in merged:
                kept.pop()
        sizes.append(size)
        for kept, given in pairs:
            kept.append(given[axis])
    return sizes, merged


def typical(dim: Dim) -> int:
    """A value by which to rank sizes, where a wrong order costs only time."""
    return int(expressions.evaluate(dim, expressions.Values({}, default=1024)))


class ConstantPool:
    """Keeps constants next to each other, in order of use, so that they stream from memory."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._free: Array = np.empty(0, np.uint8)

    def add(self, array: Array) -> View:
        if array.nbytes > len(self._free):
            self._free = aligned_bytes(max(array.nbytes, self._block_bytes))
        data = self._free[: array.nbytes]
        self._free = self._free[round_up(array.nbytes) :]
        kept = data.view(array.dtype).reshape(array.shape)
        kept[...] = array
        return View.of(kept)


def _dense_strides(shape: Sequence[Dim], itemsize: Dim) -> list[Dim]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return strides[::-1]
