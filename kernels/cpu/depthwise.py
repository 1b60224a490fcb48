"""Depthwise convolution in one or two dimensions.

Lanes are channels. The rows of a window are interleaved, so that one dot product takes a whole
column of int8 taps, and neighbouring outputs share the columns that they overlap in.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Dim, Node
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call, Launch, has_fixed_weights, launch
from relayq.kernels.common.strided import Pointer, Strided, Word
from relayq.kernels.common.values import Value, bytes_of, interleave
from relayq.kernels.cpu.builder import DOT_BYTES, Builder
from relayq.kernels.cpu.epilogue import Writer
from relayq.kernels.cpu.grid import Grid, cycles
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.packing import for_input, pack_depthwise
from relayq.ops import qnn
from relayq.ops.windows import Axis, window_axes
from relayq.runtime.views import View

# A window is unrolled. Beyond this many taps the general convolution takes over.
MAX_TAPS = 81


class Image(NamedTuple):
    pixels: Strided  # (batch, y, x)
    height: Word
    width: Word
    channels: Word
    top: Word
    left: Word
    stride_y: Word
    dilation_y: Word
    out_width: Word
    padding: Pointer
    weights: Pointer


@dataclass(frozen=True)
class DepthwiseCode:
    dtype: str
    weight_dtype: str
    window: tuple[int, int]
    stride_x: int
    dilation_x: int
    tile_pixels: int
    ragged: bool
    epilogue: Epilogue

    def emit(self, v: Builder) -> None:
        piece = v.arguments(Grid).piece(v)
        image = v.arguments(Image)
        out = Writer(v, self.epilogue)
        batch = piece.outer[-1]
        with v.loop(piece.first_row, piece.end_row) as y:
            with v.loop(0, image.out_width, self.tile_pixels) as x:
                columns = self._columns(image, batch, y, x)
                xs = [(x + i).minimum(image.out_width - 1) for i in range(self.tile_pixels)]
                with v.loop(0, image.channels, v.isa.lanes) as channel:
                    count = image.channels - channel if self.ragged else None
                    totals = self._tile(v, image, columns, channel, count)
                    out.store([[total] for total in totals], (0, batch, y), xs, channel, count)

    def _column_of(self, pixel: int, tap: int) -> int:
        return pixel * self.stride_x + tap * self.dilation_x

    def _columns(self, image: Image, batch: Value, y: Value, x: Value) -> dict[int, list[Value]]:
        """The address of every input pixel that a tile reads, by column."""
        height, width = self.window
        used = {self._column_of(i, t) for i in range(self.tile_pixels) for t in range(width)}
        rows = [y * image.stride_y - image.top + image.dilation_y * t for t in range(height)]

        def pixel(row: Value, column: Value) -> Value:
            inside: Value = (row.unsigned() < image.height) & (column.unsigned() < image.width)
            return inside.select(image.pixels.at((0, batch, row), column), image.padding)

        first = x * self.stride_x - image.left
        return {i: [pixel(row, first + i) for row in rows] for i in sorted(used)}

    def _tile(
        self,
        v: Builder,
        image: Image,
        columns: dict[int, list[Value]],
        channel: Value,
        count: Value | None,
    ) -> list[Value]:
        lanes, size, (height, width) = v.isa.lanes, bytes_of(self.dtype), self.window
        is_integer = self.dtype != "float32"
        sums, depth = "int32" if is_integer else "float32", DOT_BYTES // bytes_of(self.weight_dtype)
        dot = v.isa.dot_int16 if self.weight_dtype == "int16" else v.isa.dot
        words = -(-height // depth)
        panel = image.weights + channel * (DOT_BYTES * (is_integer + width * words))

        def weights(step: int) -> Value:
            return v.load(panel + step * lanes * DOT_BYTES, sums, lanes)

        totals = [weights(0) if is_integer else v.constant(0, sums, lanes)] * self.tile_pixels
        for word in range(words):
            taps = [weights(is_integer + tap * words + word) for tap in range(width)]
            for index, addresses in columns.items():
                rows = addresses[word * depth :][:depth]
                loaded = [v.load(row + channel * size, self.dtype, lanes, count) for row in rows]
                column = _as_words(loaded, depth) if is_integer else loaded[0]
                for pixel in range(self.tile_pixels):
                    for tap in range(width):
                        if self._column_of(pixel, tap) == index:
                            totals[pixel] = dot(totals[pixel], column, taps[tap])
        return totals


def _as_words(rows: Sequence[Value], depth: int) -> Value:
    """Rows of codes, one in each of a word's `depth` parts. Other parts meet zero weights."""
    if len(rows) == 1:
        return rows[0].cast("int32")
    if depth == 2:
        return rows[0].unsigned().cast("int32") | rows[1].cast("int32") << 16
    return interleave([*rows, rows[-1], rows[-1]][:DOT_BYTES]).view("int32")


class Depthwise(Kernel):
    ops = (ops.conv, qnn.conv)
    packed = (1,)
    code: DepthwiseCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        if not (has_fixed_weights(anchor) and anchor.attrs["channels_last"]):
            return False
        channels, inputs, *window = anchor.inputs[1].value.shape
        one_to_one = inputs == 1 and channels == anchor.attrs["groups"]
        return one_to_one and len(window) <= 2 and math.prod(window) <= MAX_TAPS

    def prepare(self) -> None:
        data, weights = self.anchor.inputs[0], self.anchor.inputs[1].value
        y, x = _plane(window_axes(weights.shape[2:], **self.anchor.attrs))
        zero_point, lanes = self.anchor.attrs.get("zero_point", 0), self.isa.lanes
        self._padding = self.constants.add(np.full(len(weights), zero_point, data.dtype))
        planes = weights.reshape(-1, y.taps, x.taps)
        planes, zero_point = for_input(planes, data.dtype, zero_point, self.isa)
        if planes.dtype == np.int8:
            planes = planes.astype(self.isa.depthwise_weights)
        self._weights = self.constants.add(pack_depthwise(planes, self.isa, zero_point))
        pixels = _tile_pixels(self.anchor.shape[-2], self.isa.tiles(data.dtype)[1])
        ragged = len(weights) % lanes > 0
        window = ((y.taps, x.taps), x.stride, x.dilation)
        self.code = DepthwiseCode(
            data.dtype, planes.dtype.name, *window, pixels, ragged, self.epilogue
        )

    def launches(self, call: Call) -> Iterator[Launch]:
        y, x = _plane(window_axes(self.anchor.inputs[1].shape[2:], **call.attrs))
        source, *results = map(_as_plane, (*call.inputs, *call.results))
        batch, rows, out_width, channels = results[0].shape
        cost = cycles(y.taps * x.taps / 48 + self.epilogue.cycles)
        grid = Grid.by_cost((batch, rows), out_width * channels, cost)
        image = Image(
            Strided.of(source.address, source.strides[:3]),
            source.shape[1],
            source.shape[2],
            channels,
            y.before,
            x.before,
            y.stride,
            y.dilation,
            out_width,
            self._padding.address,
            self._weights.address,
        )
        operands = (Strided.of(view.address, view.strides[:3]) for view in results)
        yield launch(self.code, grid.tasks, grid, image, *operands)


def _plane(axes: Sequence[Axis]) -> Sequence[Axis]:
    return axes if len(axes) == 2 else (Axis(1, 1, 1, 0, 0), *axes)


def _as_plane(view: View) -> View:
    if len(view.shape) == 4:
        return view
    return view.laid_out(
        (view.shape[0], 1, *view.shape[1:]), (view.strides[0], 0, *view.strides[1:])
    )


def _tile_pixels(width: Dim, most: int) -> int:
    """The tile that covers a row with least work; each costs about a pixel more than it gives."""
    if not isinstance(width, int):
        return most
    return min((most, most - 1, most // 2), key=lambda pixels: -(-width // pixels) * (pixels + 1))
