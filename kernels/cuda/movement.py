"""Kernels with no arithmetic of their own: a bare epilogue, copies, and picking by index."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relayq import ops
from relayq.ir import Node
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call, Launch, with_columns
from relayq.kernels.common.strided import Pointer, Strided, Word, arrange
from relayq.kernels.common.windows import Slide
from relayq.kernels.cuda.epilogue import load_columns, write
from relayq.kernels.cuda.kernel import (
    CHUNK,
    Code,
    Items,
    Kernel,
    Machine,
    Place,
    Results,
    width_for,
)
from relayq.runtime.expressions import Size
from relayq.runtime.program import round_up
from relayq.runtime.views import View, typical


@dataclass(frozen=True)
class ElementwiseCode(Code):
    class Record(NamedTuple):
        items: Items
        results: Results

    def finish(self, m: Machine, a: Record, place: Place) -> None:
        write(m, self, a.results, place)


class Elementwise(Kernel):
    @property
    def column_axis(self) -> int:
        shape = self.node.shape
        return max((axis for axis, size in enumerate(shape) if size != 1), default=len(shape))

    @property
    def description(self) -> str:
        return f"elementwise {self.epilogue.dtype}"

    def prepare(self) -> None:
        columns = (*self.node.shape, 1)[self.column_axis]
        self.code = ElementwiseCode(self.epilogue, width_for(columns))

    def launches(self, call: Call) -> Iterator[Launch]:
        views = [with_columns(view, self.column_axis) for view in call.results]
        *shape, columns = views[0].shape
        for sizes, results in arrange(shape, views):
            yield self.code.launch(ElementwiseCode.Record(self.items(sizes, columns), results))


@dataclass(frozen=True)
class CopyCode(Code):
    """Between any two layouts. Its items are single elements, and its rows the last axis."""

    class Record(NamedTuple):
        items: Items
        source: Strided
        target: Strided

    @staticmethod
    def of(itemsize: int) -> CopyCode:
        return CopyCode(Epilogue(f"uint{8 * itemsize}"), 1)

    def finish(self, m: Machine, a: Record, place: Place) -> None:
        m.store(place.row_of(a.target), m.load(place.row_of(a.source), self.epilogue.dtype))


def copy_launches(source: View, target: View) -> Iterator[Launch]:
    """Neighbouring threads write neighbouring elements."""
    order = sorted(range(len(target.shape)), key=lambda axis: -abs(typical(target.strides[axis])))
    views = [source.transpose(order), target.transpose(order)]
    for sizes, operands in arrange(views[1].shape, views):
        yield CopyCode.of(target.itemsize).launch(CopyCode.Record(Items.of(sizes), *operands))


@dataclass(frozen=True)
class CountCode(Code):
    """Writes consecutive int64 values."""

    class Record(NamedTuple):
        items: Items
        first: Word
        target: Pointer

    def finish(self, m: Machine, a: Record, place: Place) -> None:
        m.store(a.target + place.row * 8, m.cast(a.first + place.row, "int64"))


def count_launch(first: Size, target: View) -> Launch:
    record = CountCode.Record(Items.of([target.size]), first, target.address)
    return CountCode(Epilogue("int64"), 1).launch(record)


@dataclass(frozen=True)
class GatherCode(Code):
    """Lays the codes of a window's row side by side. An item is one such run, in whole chunks."""

    class Record(NamedTuple):
        items: Items
        size: Word  # of the image, along the row
        start: Word
        stride: Word
        dilation: Word
        channel_stride: Word
        padding: Pointer
        source: Strided
        target: Strided

    channels: int
    taps: int

    @staticmethod
    def of(channels: int, taps: int) -> GatherCode:
        return GatherCode(Epilogue("uint8"), round_up(channels * taps, CHUNK), channels, taps)

    def finish(self, m: Machine, a: Record, place: Place) -> None:
        image, codes = a.source.at(place[:3]), []
        for tap in range(self.taps):
            x = a.start + place.row * a.stride + a.dilation * tap
            inside = (x >= 0) & (x < a.size)
            pixel = m.where(inside, image + x * a.source.row_stride, a.padding)
            step = m.where(inside, a.channel_stride, 0)
            codes += [m.load(pixel + step * channel, "uint8") for channel in range(self.channels)]
        codes += [m.constant(0, "uint8")] * (self.width - len(codes))
        for at in range(0, self.width, CHUNK):
            m.store(place.row_of(a.target) + at, m.pack(codes[at : at + CHUNK]))

    def launches(self, image: View, slide: Slide, padding: Pointer, runs: View) -> Iterator[Launch]:
        along = image.shape[-2], slide.start, slide.stride, slide.tap_step
        for sizes, views in arrange(runs.shape[:-1], [image, runs], keep_rows=True):
            record = self.Record(Items.of(sizes), *along, image.strides[-1], padding, *views)
            yield self.launch(record)


@dataclass(frozen=True)
class TakeCode(Code):
    class Record(NamedTuple):
        items: Items
        size: Word
        stride: Word
        data: Strided
        indices: Strided
        results: Results
        # The executor adds these two to the launch of a kernel that can fail.
        status: Pointer = ()
        step: Word = ()

    dtype: str
    index_dtype: str

    def finish(self, m: Machine, a: Record, place: Place) -> None:
        given = m.load_index(place.row_of(a.indices), self.index_dtype)
        index = m.where(given < 0, given + a.size, given)
        outside = (index < 0) | (index >= a.size)
        m.store_if(outside, a.status, a.step)
        # There may be no row at all to read instead.
        row = m.where(outside, a.status, place.row_of(a.data) + index * a.stride)
        values = load_columns(m, row, m.where(outside, 0, place.column), self.dtype, self.width)
        write(m, self, a.results, place, values)


class Take(Kernel):
    ops = (ops.take,)
    failure = "an index is out of range"

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.dtype != "float16"

    @property
    def column_axis(self) -> int:
        """Along the last axis, every element is a row of its own."""
        has_rows = self.anchor.attrs["axis"] < self.anchor.inputs[0].rank - 1
        return int(self.node.rank - has_rows)

    def prepare(self) -> None:
        width = width_for((*self.node.shape, 1)[self.column_axis])
        self.code = TakeCode(self.epilogue, width, *(x.dtype for x in self.anchor.inputs))

    def reads(self, position: int, view: View) -> bool:
        return position == 1 or self.column_axis == self.node.rank or super().reads(position, view)

    def launches(self, call: Call) -> Iterator[Launch]:
        (data, indices), axis, full = call.inputs, call.attrs["axis"], call.results[0].shape
        strides = list(data.strides)
        strides[axis : axis + 1] = [0] * len(indices.shape)
        index_strides = (*[0] * axis, *indices.strides, *[0] * (len(data.shape) - axis - 1))
        spread = data.laid_out(full, strides), indices.laid_out(full, index_strides)
        views = [with_columns(view, self.column_axis) for view in (*spread, *call.results)]
        *shape, columns = views[0].shape
        for sizes, (table, picks, *results) in arrange(shape, views):
            indexed = self.items(sizes, columns), data.shape[axis], data.strides[axis]
            yield self.code.launch(TakeCode.Record(*indexed, table, picks, results))
