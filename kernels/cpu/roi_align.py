"""Boxes pooled from images by bilinear samples. Lanes are channels; a task takes rows of cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relayq.ir import Node, dims
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.copy import copy_launches
from relayq.kernels.cpu.grid import Grid, cycles
from relayq.kernels.cpu.isa import FLOAT
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.take import Indexed
from relayq.kernels.cpu.vector_loops import vector_loop
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.ops import detection
from relayq.ops.movement import inverse
from relayq.runtime.views import View

_CHANNELS_LAST = (0, 2, 3, 1)
# The pixels that a cell may span along an axis. Each takes a sample, so a wild box would never end.
_LONGEST_CELL = 2**13


class Pooled(NamedTuple):
    """The pixels and the result are channels-last. All but the pixels are dense."""

    pixels: Pointer
    images: Indexed
    rows: Indexed
    columns: Indexed
    boxes: Pointer
    chosen: Pointer
    result: Pointer
    channels: Word
    samples: Word


class _Side(NamedTuple):
    """One axis of a box."""

    pixels: Indexed
    start: Value
    cell: Value
    samples: Value

    def taps(self, m: VectorMath, cell: Value, sample: Value) -> list[tuple[Value, Value]]:
        """The offsets of the two pixels that a sample lies between, and their weights."""
        size = self.pixels.size
        within = (sample.cast("float32") + 0.5) * self.cell / self.samples.cast("float32")
        given = self.start + cell.cast("float32") * self.cell + within
        inside = ((given >= -1) & (given <= size.cast("float32"))).cast("float32")
        at = (given > 0).select(given, 0).minimum((size - 1).cast("float32"))
        first, beyond = m.floor(at).cast("int64"), at - m.floor(at)
        pixels = ((first + step).minimum(size - 1) * self.pixels.stride for step in (0, 1))
        return list(zip(pixels, ((1 - beyond) * inside, beyond * inside), strict=True))


@dataclass(frozen=True)
class RoiAlignCode:
    index_dtype: str
    largest: bool

    def emit(self, v: Builder) -> None:
        grid, a = v.arguments(Grid), v.arguments(Pooled)
        piece, height, width = grid.piece(v), grid.rows.size, grid.columns.size
        box = piece.outer[-1]
        left, top, right, bottom = (
            v.load(a.boxes + (box * 4 + i) * FLOAT, "float32") for i in range(4)
        )
        image = v.load(a.chosen + box * bytes_of(self.index_dtype), self.index_dtype)
        image = a.images.from_start(image)
        ys, xs = (
            _side(v, a, a.rows, top, bottom, height),
            _side(v, a, a.columns, left, right, width),
        )
        is_empty = ys.samples.equals(0) | xs.samples.equals(0)
        exists = a.images.holds(image) & (a.rows.size > 0) & (a.columns.size > 0)
        with v.provided((ys.samples >= 0) & (xs.samples >= 0) & (exists | is_empty)):
            with v.loop(piece.first_row, piece.end_row) as row, v.loop(0, width) as column:
                target = a.result + ((box * height + row) * width + column) * a.channels * FLOAT
                for channel, vectors, count in vector_loop(v, 0, a.channels):
                    source = a.pixels + image * a.images.stride + channel * FLOAT
                    cell = self._cell(v, source, ys, xs, row, column, vectors * v.isa.lanes, count)
                    v.store(target + channel * FLOAT, is_empty.select(0, cell), count)

    def _cell(
        self,
        v: Builder,
        source: Value,
        ys: _Side,
        xs: _Side,
        row: Value,
        column: Value,
        lanes: int,
        count: Value | None,
    ) -> Value:
        m = VectorMath(v)
        total = Variable(v.constant(float("-inf") if self.largest else 0, "float32", lanes))
        with v.loop(0, ys.samples) as y, v.loop(0, xs.samples) as x:
            for down, y_weight in ys.taps(m, row, y):
                for across, x_weight in xs.taps(m, column, x):
                    tap = v.load(source + down + across, "float32", lanes, count)
                    tap *= y_weight * x_weight
                    total.value = m.maximum(total.value, tap) if self.largest else total.value + tap
        return total.value / (1 if self.largest else (ys.samples * xs.samples).cast("float32"))


def _side(v: Builder, a: Pooled, pixels: Indexed, start: Value, end: Value, cells: Value) -> _Side:
    """Its samples are -1 if it cannot be pooled."""
    m, cell = VectorMath(v), (end - start) / cells.cast("float32")
    is_fixed = a.samples > 0
    is_sound = (m.abs(cell) < float("inf")) & (is_fixed | (cell <= _LONGEST_CELL))
    samples = is_fixed.select(a.samples, m.cast(m.ceil(cell), "int64").maximum(0))
    return _Side(pixels, start, cell, is_sound.select(samples, -1))


class RoiAlign(Kernel):
    ops = (detection.roi_align,)
    failure = (
        f"a box is not finite, its image is out of range, or its cells are over {_LONGEST_CELL:,} "
        "pixels long"
    )

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.dtype == "float32"

    @property
    def description(self) -> str:
        return "roi_align float32"

    def prepare(self) -> None:
        self.code = RoiAlignCode(self.anchor.inputs[2].dtype, self.anchor.attrs["largest"])

    def reads(self, position: int, view: View) -> bool:
        return position == 0 or view.is_contiguous(len(view.shape))

    def launches(self, call: Call) -> Iterator[Launch]:
        (x, boxes, chosen), (result,) = call.inputs, call.results
        pixels = x.transpose(_CHANNELS_LAST)
        if not pixels.is_contiguous():
            given, pixels = pixels, _scratch_like(call, pixels)
            yield from copy_launches(given, pixels, self.isa.lanes)
        pooled = _scratch_like(call, result.transpose(_CHANNELS_LAST))
        count, height, width, channels = pooled.shape
        axes = map(Indexed, pixels.shape[:3], pixels.strides)
        addresses = (view.address for view in (boxes, chosen, pooled))
        pooling = (pixels.address, *axes, *addresses, channels, call.attrs["samples"])
        grid = Grid.by_cost([count, height], width, (2 * channels + 100) * cycles(1))
        yield launch(self.code, grid.tasks, grid, pooling)
        yield from copy_launches(pooled.transpose(inverse(_CHANNELS_LAST)), result, self.isa.lanes)


def _scratch_like(call: Call, view: View) -> View:
    buffer = call.scratch(dims.product(view.shape) * view.itemsize).buffer
    return View.dense(buffer, view.shape, view.itemsize)
