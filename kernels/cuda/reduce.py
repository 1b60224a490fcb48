"""Kernels that combine many values in each channel: reductions, pooling, depthwise layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Dim, Node, Op
from relayq.kernels.common.kernel import Call, Launch, has_fixed_weights
from relayq.kernels.common.strided import Pointer, Strided, Word, arrange
from relayq.kernels.common.windows import Slide, pixels_are_rows
from relayq.kernels.cuda.epilogue import load_columns, write
from relayq.kernels.cuda.kernel import (
    PACK,
    FoldCode,
    Items,
    Kernel,
    Machine,
    Place,
    Results,
    Values,
    width_for,
)
from relayq.kernels.cuda.windows import Windows, pixel_rows
from relayq.ops import qnn
from relayq.ops.pooling import window_counts
from relayq.ops.reductions import are_neighbours, highest, lowest
from relayq.ops.windows import window_axes
from relayq.runtime.expressions import deferred, product
from relayq.runtime.views import View, merge_axes

_BYTE_MASKS = (0xFF, 0xFF << 8, 0xFF << 16, -1 << 24)
_EXTREMES = {
    ops.reduce_max: ("maximum", lowest),
    ops.max_pool: ("maximum", lowest),
    ops.reduce_min: ("minimum", highest),
}


def _neutral(op: Op, dtype: str) -> Any:
    return _EXTREMES[op][1](dtype) if op in _EXTREMES else 0


def _has_kernel(anchor: Node) -> bool:
    is_average = anchor.op in (ops.mean, ops.avg_pool)
    return anchor.dtype == "float32" if is_average else anchor.dtype not in ("float16", "bool")


@dataclass(frozen=True)
class _CombineCode(FoldCode):
    op: Op
    dtype: str  # of the values

    @property
    def total_dtype(self) -> str:
        """A long sum neither drifts nor wraps."""
        if self.op in (qnn.mean, qnn.avg_pool):
            return "int64"
        return "float64" if self.dtype == "float32" and self.op not in _EXTREMES else self.dtype

    def start(self, m: Machine, a: Any, place: Place) -> Values:
        return m.constant(_neutral(self.op, self.dtype), self.total_dtype, self.width)

    def combine(self, m: Machine, total: Values, row: Values, place: Place) -> Values:
        x = m.cast(load_columns(m, row, place.column, self.dtype, self.width), self.total_dtype)
        return getattr(m, _EXTREMES[self.op][0])(total, x) if self.op in _EXTREMES else total + x

    def result(self, m: Machine, a: Any, total: Values, count: Values) -> Values:
        if self.op in (qnn.mean, qnn.avg_pool):
            # The floor of a quotient that may be negative, by way of one that is not.
            count, floor = m.where(count > 0, count, 1), 256 << qnn.AVERAGE_BITS
            sums = (total - a.zero_point * a.steps) * (2 << qnn.AVERAGE_BITS) + count
            return m.cast((sums + count * 2 * floor) // (count * 2) - floor, "int32")
        if self.op in (ops.mean, ops.avg_pool):
            total = total / m.cast(count, self.total_dtype)
        return m.cast(total, self.dtype)


@dataclass(frozen=True)
class ReduceCode(_CombineCode):
    class Record(NamedTuple):
        items: Items
        steps: Word
        stride: Word
        zero_point: Word
        source: Strided
        results: Results

    def add(self, m: Machine, a: Record, place: Place, total: Values, step: Values) -> Values:
        return self.combine(m, total, place.row_of(a.source) + step * a.stride, place)

    def close(self, m: Machine, a: Record, place: Place, total: Values) -> None:
        write(m, self, a.results, place, self.result(m, a, total, a.steps))


class Reduce(Kernel):
    ops = (ops.reduce_sum, ops.reduce_max, ops.reduce_min, ops.mean, qnn.mean)

    @staticmethod
    def supports(anchor: Node) -> bool:
        return _has_kernel(anchor) and are_neighbours(anchor.attrs["axes"])

    def prepare(self) -> None:
        width = width_for(self.anchor.shape[-1])
        self.code = ReduceCode(self.epilogue, width, self.anchor.op, self.anchor.inputs[0].dtype)

    def _runs(self, view: View) -> tuple[list[Dim], list[list[Dim]]]:
        axes = sorted(self.anchor.attrs["axes"])
        return merge_axes([view.shape[i] for i in axes], [tuple(view.strides[i] for i in axes)])

    def reads(self, position: int, view: View) -> bool:
        return len(self._runs(view)[0]) <= 1 and super().reads(position, view)

    def launches(self, call: Call) -> Iterator[Launch]:
        *shape, columns = call.results[0].shape
        lengths, (strides,) = self._runs(call.inputs[0])
        axis = product(lengths), sum(strides), call.attrs.get("zero_point", 0)
        for sizes, (source, *results) in arrange(shape, [*call.inputs, *call.results]):
            items = self.items(sizes, columns)
            yield self.code.launch(ReduceCode.Record(items, *axis, source, results))


class Sliding(NamedTuple):
    items: Items
    steps: Word  # the taps
    zero_point: Word
    table: Pointer  # each pixel's divisor, or the sums' starts and then each tap's weights
    windows: Windows
    results: Results

    def tap(self, m: Machine, place: Place, step: Values) -> Values:
        return self.windows.tap(m, self.windows.window(m, place), step)


@dataclass(frozen=True)
class PoolCode(_CombineCode):
    Record = Sliding

    def add(self, m: Machine, a: Sliding, place: Place, total: Values, step: Values) -> Values:
        return self.combine(m, total, a.tap(m, place, step), place)

    def close(self, m: Machine, a: Sliding, place: Place, total: Values) -> None:
        if self.op is not ops.max_pool:
            total = self.result(m, a, total, m.load_index(a.table + place.row * 4, "int32"))
        write(m, self, a.results, place, total)


@dataclass(frozen=True)
class DepthwiseCode(FoldCode):
    Record = Sliding
    dtype: str

    def start(self, m: Machine, a: Sliding, place: Place) -> Values:
        dtype = "float32" if self.dtype == "float32" else "int32"
        return load_columns(m, a.table, place.column, dtype, self.width)

    def add(self, m: Machine, a: Sliding, place: Place, total: Values, step: Values) -> Values:
        channels, pixel = a.items.packs.size * self.width, a.tap(m, place, step)
        weights, column = a.table + channels * 4, step * channels + place.column
        if self.dtype == "float32":
            x = load_columns(m, pixel, place.column, "float32", self.width)
            return m.fma(x, load_columns(m, weights, column, "float32", self.width), total)
        if self.width < PACK or self.dtype == "int16":
            weight = load_columns(m, weights, column, "int8", self.width)
            code = load_columns(m, pixel, place.column, self.dtype, self.width)
            return total + m.cast(weight, "int32") * m.cast(code, "int32")
        sides = weights + column, pixel + place.column
        # With the other three weights of its word masked, `dp4a` picks a channel for nothing.
        words = zip(
            *(m.lanes(m.load(at, "int32", self.width // PACK)) for at in sides), strict=True
        )
        pairs = ((weight & mask, codes) for weight, codes in words for mask in _BYTE_MASKS)
        return m.pack([m.dp4a(*pair, x) for pair, x in zip(pairs, m.lanes(total), strict=True)])

    def close(self, m: Machine, a: Sliding, place: Place, total: Values) -> None:
        write(m, self, a.results, place, total)


class _SlidingKernel(Kernel):
    def allows_outer_axes(self, view: View) -> bool:
        return pixels_are_rows(view) and super().allows_outer_axes(view)

    def _launch(self, call: Call, attrs: Any, table: Pointer) -> Launch:
        (image,), (batch, *space, channels) = call.inputs, call.results[0].shape
        dtype, zero_point = self.anchor.inputs[0].dtype, attrs.get("zero_point", 0)
        padding = deferred(np.full, channels, zero_point or _neutral(self.anchor.op, dtype), dtype)
        slides = list(map(Slide.of, window_axes(**attrs), space))
        windows = Windows.of(slides, image, call.constant(padding), call)
        items, results = self.items((batch, product(space)), channels), pixel_rows(call.results)
        return self.code.launch(Sliding(items, windows.taps, zero_point, table, windows, results))


def _counts(space: tuple[int, ...], attrs: tuple[tuple[str, Any], ...]) -> Array:
    return window_counts(space, **dict(attrs))


class Pool(_SlidingKernel):
    ops = (ops.max_pool, ops.avg_pool, qnn.avg_pool)

    @staticmethod
    def supports(anchor: Node) -> bool:
        return _has_kernel(anchor) and anchor.attrs["channels_last"]

    def prepare(self) -> None:
        width = width_for(self.anchor.shape[-1], dtype=self.anchor.dtype)
        self.code = PoolCode(self.epilogue, width, self.anchor.op, self.anchor.inputs[0].dtype)

    def launches(self, call: Call) -> Iterator[Launch]:
        counts: Pointer = 0
        if self.anchor.op is not ops.max_pool:
            space, attrs = call.inputs[0].shape[1:-1], tuple(call.attrs.items())
            counts = call.constant(deferred(_counts, space, attrs))
        yield self._launch(call, call.attrs, counts)


class Depthwise(_SlidingKernel):
    ops = (ops.conv, qnn.conv)
    packed = (1,)

    @staticmethod
    def supports(anchor: Node) -> bool:
        one_to_one = anchor.inputs[1].shape[:2] == (anchor.attrs["groups"], 1)
        return one_to_one and has_fixed_weights(anchor) and anchor.attrs["channels_last"]

    def prepare(self) -> None:
        weights: Array = self.anchor.inputs[1].value
        width = width_for(len(weights), dtype=self.epilogue.dtype)
        self.code = DepthwiseCode(self.epilogue, width, self.anchor.inputs[0].dtype)
        taps, starts = weights.reshape(len(weights), -1).T, np.zeros(len(weights), np.int32)
        if zero_point := self.anchor.attrs.get("zero_point", 0):
            starts -= zero_point * taps.sum(0, np.int32)
        table = [x.ravel().view(np.uint8) for x in (starts, taps)]
        self._table = self.constants.add(np.concatenate(table))

    def launches(self, call: Call) -> Iterator[Launch]:
        attrs = {**call.attrs, "window": self.anchor.inputs[1].shape[2:]}
        yield self._launch(call, attrs, self._table.address)
