"""Max and average pooling of any rank. Lanes are channels."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from relayq import ops
from relayq.ir import Node, Op
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Strided, Word
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.common.windows import as_pixel_rows, pixels_are_rows
from relayq.kernels.cpu.builder import Builder, Index, Variable
from relayq.kernels.cpu.epilogue import Writer
from relayq.kernels.cpu.grid import Grid, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.reducers import Kind, Reducer
from relayq.kernels.cpu.vector_loops import UNROLL, vector_loop
from relayq.ops import qnn
from relayq.ops.windows import window_axes
from relayq.runtime.expressions import product
from relayq.runtime.views import View


class Channels(NamedTuple):
    depth: Word
    zero_point: Word


class Span(NamedTuple):
    """One spatial axis."""

    size: Word
    byte_stride: Word
    positions: Word
    stride: Word
    taps: Word
    before: Word
    # An average divides by the taps from the first of these to the second.
    counted_first: Word
    counted_end: Word


class _Reach(NamedTuple):
    """The taps of a window that lie in the image, along one axis."""

    offset: Value
    taps: Value
    step: Value
    counted: Value


@dataclass(frozen=True)
class PoolCode:
    """A grid's rows are the lines of the result, and its columns the pixels along them."""

    reducer: Reducer
    dilations: tuple[int, ...]
    unroll: int
    epilogue: Epilogue

    def emit(self, v: Builder) -> None:
        piece, channels = v.arguments(Grid).piece(v), v.arguments(Channels)
        image = v.arguments(Strided).at(piece.outer)
        out = Writer(v, self.epilogue)
        *others, last = [(v.arguments(Span), dilation) for dilation in self.dilations]
        with v.loop(piece.first_row, piece.end_row) as line:
            rest, across = line, list[_Reach]()
            for span, dilation in reversed(others):
                across.insert(0, _reach(span, dilation, rest % span.positions))
                rest //= span.positions
            with v.loop(piece.first_column, piece.end_column) as x:
                reaches, row = [*across, _reach(*last, x)], line * last[0].positions + x
                corner = sum((reach.offset for reach in reaches), image)
                for channel, vectors, count in vector_loop(
                    v, 0, channels.depth, unroll=self.unroll
                ):
                    first = corner + channel * bytes_of(self.reducer.dtype)
                    result = self._pooled(v, first, reaches, vectors, count, channels.zero_point)
                    out.store([result], piece.outer, [row], channel, count)

    def _pooled(
        self,
        v: Builder,
        first: Value,
        reaches: Sequence[_Reach],
        vectors: int,
        count: Value | None,
        zero_point: Value,
    ) -> list[Value]:
        # LLVM splits a long vector well only if its length is a power of two.
        parts = 1 if vectors.bit_count() == 1 else vectors
        reducer, lanes = self.reducer, vectors // parts * v.isa.lanes
        totals = [Variable(reducer.start(v, lanes)) for _ in range(parts)]
        for source in _taps(v, first, reaches):
            for part, total in enumerate(totals):
                address = source + part * lanes * bytes_of(reducer.dtype)
                values = reducer.widen(v.load(address, reducer.dtype, lanes, count))
                total.value = reducer.combine(v, total.value, values)
        if reducer.kind != "mean":
            return [total.value for total in totals]
        summed = functools.reduce(operator.mul, (reach.taps for reach in reaches))
        divisor = functools.reduce(operator.mul, (reach.counted for reach in reaches))
        return [reducer.finish(x.value, divisor.maximum(1), summed * zero_point) for x in totals]


def _reach(span: Span, dilation: int, position: Value) -> _Reach:
    start = position * span.stride - span.before

    def taps_before(edge: Index) -> Value:
        count: Value = (((edge - start).maximum(0) + (dilation - 1)) // dilation).minimum(span.taps)
        return count

    first, counted = taps_before(0), taps_before(span.counted_end) - taps_before(span.counted_first)
    offset = (start + first * dilation) * span.byte_stride
    return _Reach(offset, taps_before(span.size) - first, span.byte_stride * dilation, counted)


def _taps(v: Builder, first: Value, reaches: Sequence[_Reach]) -> Iterator[Value]:
    """Runs its `for` body once, in a loop over the taps' addresses."""
    if not reaches:
        yield first
        return
    with v.loop(0, reaches[0].taps) as tap:
        yield from _taps(v, first + tap * reaches[0].step, reaches[1:])


_KINDS: dict[Op, Kind] = {ops.max_pool: "max", ops.avg_pool: "mean", qnn.avg_pool: "mean"}


class Pool(Kernel):
    ops = tuple(_KINDS)
    code: PoolCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        sums_fit = math.prod(anchor.attrs["window"]) * 255 < 2**31
        has_types = Reducer.supports(_KINDS[anchor.op], anchor)
        return has_types and anchor.attrs["channels_last"] and sums_fit

    def prepare(self) -> None:
        dilations = tuple(axis.dilation for axis in window_axes(**self.anchor.attrs))
        channels = self.anchor.shape[-1]
        vectors = channels // self.isa.lanes if isinstance(channels, int) else UNROLL
        # One vector alone would wait for each tap in turn.
        unroll = min(range(UNROLL, 1, -1), key=lambda n: vectors // n + vectors % n)
        reducer = Reducer(_KINDS[self.anchor.op], self.anchor.inputs[0].dtype)
        self.code = PoolCode(reducer, dilations, unroll, self.epilogue)

    def allows_outer_axes(self, view: View) -> bool:
        return pixels_are_rows(view)

    def launches(self, call: Call) -> Iterator[Launch]:
        (image,), (batch, *space, channels) = call.inputs, call.results[0].shape
        axes, pads = window_axes(**call.attrs), int(call.attrs.get("count_include_pad", False))
        spans = [
            Span(size, step, n, x.stride, x.taps, x.before, -x.before * pads, size + x.after * pads)
            for x, size, step, n in zip(
                axes, image.shape[1:], image.strides[1:], space, strict=False
            )
        ]
        taps = math.prod(axis.taps for axis in axes)
        cost = product((channels, cycles(taps * image.itemsize / 32 + self.epilogue.cycles)))
        grid = Grid.by_cost((batch, product(space[:-1])), space[-1], cost, column_unit=1)
        inputs = Strided.of(image.address, (image.strides[0], 0))
        results = [Strided.of(r.address, as_pixel_rows(r).strides[:2]) for r in call.results]
        depth = Channels(channels, call.attrs.get("zero_point", 0))
        yield launch(self.code, grid.tasks, grid, depth, inputs, *results, *spans)
