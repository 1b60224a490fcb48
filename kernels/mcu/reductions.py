"""Pools, reductions along axes, and products of two activations: one result at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from relayq import ops
from relayq.ir import Node, Op, fixed
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import Variable
from relayq.kernels.mcu.builder import Builder, Tensor
from relayq.kernels.mcu.epilogue import CoreMath, place
from relayq.kernels.mcu.kernel import Kernel
from relayq.kernels.mcu.patches import Windows
from relayq.ops import indexing, pooling, qnn
from relayq.ops.reductions import highest, lowest
from relayq.runtime.views import merge_axes

_LARGEST, _LEAST = (
    (ops.reduce_max, ops.max_pool, indexing.argmax),
    (ops.reduce_min, indexing.argmin),
)
_OF_CODES = (qnn.mean, qnn.avg_pool)


class _Total:
    """What one of these operators has made of the values so far."""

    def __init__(self, v: Builder, anchor: Node) -> None:
        self._v, self._anchor, dtype = v, anchor, anchor.inputs[0].dtype
        first = {**dict.fromkeys(_LARGEST, lowest), **dict.fromkeys(_LEAST, highest)}
        self._dtype = "int32" if anchor.op in _OF_CODES else dtype
        start = first[anchor.op](dtype) if anchor.op in first else anchor.op is ops.reduce_prod
        self.total = Variable(v.constant(start, self._dtype))

    def add(self, x: Value) -> None:
        op, m, total = self._anchor.op, CoreMath(self._v), self.total.value
        if op in (*_LARGEST, *_LEAST):
            self.total.value = (m.maximum if op in _LARGEST else m.minimum)(total, x)
        elif op in _OF_CODES:
            self.total.value = total + x.cast("int32") - self._anchor.attrs["zero_point"]
        else:
            self.total.value = total * x if op is ops.reduce_prod else total + x

    def result(self, count: Value, most: int) -> Value:
        """`count` is the divisor of an average, and `most` the greatest that it can be."""
        op, total = self._anchor.op, self.total.value
        if op in (ops.mean, ops.avg_pool):
            return total / count.cast(total.dtype)
        if op not in _OF_CODES:
            return total
        # With the zero point put back, nothing is negative, and a division rounds down.
        zero_point, wide = (
            self._anchor.attrs["zero_point"],
            "uint32" if most < 1 << 15 else "uint64",
        )
        sums, count = (
            (total + count * zero_point).unsigned().cast(wide),
            count.unsigned().cast(wide),
        )
        average: Value = ((sums << qnn.AVERAGE_BITS + 1) + count) // (count * 2)
        return average.cast("int32") - int(zero_point << qnn.AVERAGE_BITS)


class Pool(Kernel):
    ops = (ops.max_pool, ops.avg_pool, qnn.avg_pool)
    reads_dense = True

    @staticmethod
    def supports(anchor: Node) -> bool:
        return bool(anchor.attrs["channels_last"]) and anchor.rank <= 4

    def prepare(self) -> None:
        self._windows = Windows.of(self.anchor, self.inputs[0], self.anchor.attrs["window"])

    def lead(self, position: int, result: Tensor) -> int | None:
        if position:
            return super().lead(position, result)
        return self._windows.lead(self.rows, 1, self.columns * result.view.itemsize)

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        image = self.inputs[0]
        for row, column in self.places(v):
            total = _Total(v, self.anchor)
            for is_inside, pixel in self._windows.each_tap(v, row):
                with v.when(is_inside):
                    total.add(v.element(image, pixel + column * image.view.itemsize))
            own = total.result(self._count(v, row), self._windows.taps)
            self.epilogue.store(v, own, result, row, column)

    def _count(self, v: Builder, row: Value) -> Value:
        attrs = {"count_include_pad": True, **self.anchor.attrs}
        counts = pooling.window_counts(self.inputs[0].shape[1:-1], **attrs).ravel()
        if self.anchor.op is ops.max_pool or counts.min() == counts.max():
            return v.constant(counts[0])
        return v.read(v.table(counts.astype(np.int32)) + row % len(counts) * 4, "int32")


class Reduce(Kernel):
    ops: ClassVar[tuple[Op, ...]] = (
        *(ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min),
        *(ops.mean, qnn.mean),
    )

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.op is not ops.mean or anchor.dtype == "float32"

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        count = math.prod(self.inputs[0].shape[axis] for axis in self._axes)
        for row, column in self.places(v):
            total = _Total(v, self.anchor)
            for x in self._values(v, row, column):
                total.add(x)
            divisor = v.constant(max(count, self.anchor.op is qnn.mean))
            self.epilogue.store(v, total.result(divisor, count), result, row, column)

    @property
    def _axes(self) -> Sequence[int]:
        return sorted(self.anchor.attrs["axes"])

    def _values(self, v: Builder, row: Value, column: Value) -> Iterator[Value]:
        """Runs its `for` body in loops over all that one result is made of."""
        x = self.inputs[0]
        kept = x.seen_as(x.view.slice([0] * len(x.shape), self.anchor.shape))
        reduced = ([part[axis] for axis in self._axes] for part in (x.shape, x.view.strides))
        sizes, (strides,) = merge_axes(next(reduced), [tuple(next(reduced))])

        def addresses(first: Value, axis: int) -> Iterator[Value]:
            if axis == len(sizes):
                yield first
                return
            size, stride = fixed([sizes[axis], strides[axis]])
            for index in v.each(size):
                yield from addresses(first + index * stride, axis + 1)

        first = place(v, kept, self.epilogue.shape, row, column)
        return (v.element(x, address) for address in addresses(first, 0))


class Search(Reduce):
    """The first of equals wins, and so does the first NaN."""

    ops = (indexing.argmax, indexing.argmin)

    @property
    def _axes(self) -> Sequence[int]:
        return [self.anchor.attrs["axis"]]

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        for row, column in self.places(v):
            total, found, index = _Total(v, self.anchor), *(Variable(v.constant(0)) for _ in "ab")
            for x in self._values(v, row, column):
                best = total.total.value
                total.add(x)
                is_better = ~total.total.value.equals(best) & best.equals(best)
                found.value = is_better.select(index.value, found.value)
                index.value += 1
            self.epilogue.store(v, found.value.cast("int64"), result, row, column)


class MatMul(Kernel):
    ops = (ops.matmul,)

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        (left, right), (*batch, height, _) = self.inputs[:2], self.epilogue.shape
        depth = left.shape[-1]
        for row, column in self.places(v):
            total = Variable(v.constant(0, left.dtype))
            for k in v.each(depth):
                a = place(v, left, (*batch, height, depth), row, k)
                b = place(
                    v, right, (*batch, depth, self.columns), row // height * depth + k, column
                )
                total.value += v.element(left, a) * v.element(right, b)
            self.epilogue.store(v, total.value, result, row, column)
