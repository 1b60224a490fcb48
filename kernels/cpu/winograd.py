"""3x3 int8 convolution with a quarter of the products, and exactly the same sums.

Winograd's F(4x4, 3x3) turns a patch of 6x6 inputs into 36 points, multiplies each by a point of
the weights, and turns the 36 sums into 4x4 outputs. With its fractions cleared, the points of both
sides fit int16, and an output comes out as 576 times its sum, modulo 2**32. 576 is 9 * 64: the 9
has an inverse, and the 64 costs six bits. So a sum that is proved to fit 26 bits is recovered.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relayq.ir import Node, fixed
from relayq.kernels.common.epilogue import Epilogue
from relayq.kernels.common.kernel import Call, Launch, has_fixed_weights, launch
from relayq.kernels.common.strided import Pointer, Strided, Word
from relayq.kernels.common.values import Value, concatenate
from relayq.kernels.cpu import blocking, gemm
from relayq.kernels.cpu.builder import CACHE_LINE, DOT_BYTES, Builder, Index, Variable
from relayq.kernels.cpu.epilogue import Writer
from relayq.kernels.cpu.grid import Grid, even_share
from relayq.kernels.cpu.isa import SHORT, Isa
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.packing import pack_panels
from relayq.ops import qnn
from relayq.ops.bounds import accumulator_bounds
from relayq.ops.windows import window_axes
from relayq.runtime.expressions import (
    Size,
    at_most,
    ceildiv,
    floordiv,
    minimum,
    product,
    rounded_up,
)

SIDE, OUT_SIDE = 6, 4
POINTS = SIDE * SIDE
# 24 times Winograd's matrix. The last row would overflow, so the outputs make up half of it.
_WEIGHT_POINTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 12]])
_INVERSE_OF_9, _LOST_BITS = pow(9, -1, 2**32), 6

# The weights grow eightfold. These limit that, and price each byte in vector instructions.
_MOST_WEIGHT_BYTES, _BYTE_COST = 8 << 20, 0.25
_WEIGHT_BYTES_PER_PATCH = 128 << 10  # on a small map, the time saved is not worth the memory
_TRANSFORM_COST = 180  # of one patch, for each vector of input or output channels
_MOST_TILES = 9  # of patches in one task, whose points and sums should stay in cache
_UNKNOWN_SIDE = 32  # what a size that is not fixed is taken to be


def _input_points(d: Sequence[Value]) -> list[Value]:
    a, b, c, e = d[4] - (d[2] << 2), d[3] - (d[1] << 2), d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2] << 2) + c, d[5] - d[3] - (e << 2)
    return [first, a + b, a - b, c + (e << 1), c - (e << 1), last]


def _outputs(m: Sequence[Value]) -> list[Value]:
    a, b, c, e = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, b + (e << 1), a + (c << 2), b + (e << 3) + (m[5] << 1)]


class LayerArguments(NamedTuple):
    """A grid's rows count the patches of all images, and its columns count panels."""

    image: Strided  # its rows are the pixels along a line
    height: Word
    width: Word
    channels: Word
    top: Word
    left: Word
    zero_point: Word
    padding: Pointer
    weights: Pointer
    out_height: Word
    out_width: Word
    out_channels: Word
    points: Pointer  # for each thread: (patches, points, channels) of int16
    sums: Pointer  # for each thread: (patches, points, a panel's columns) of int32
    patches: Word  # that each thread has room for


@dataclass(frozen=True)
class WinogradCode:
    height: int
    vectors: int
    epilogue: Epilogue
    ragged: bool

    def emit(self, v: Builder) -> None:
        _Winograd(v, self).emit()


class _Winograd:
    def __init__(self, v: Builder, code: WinogradCode) -> None:
        self.v = v
        self.code = code
        self.piece = v.arguments(Grid).piece(v)
        self.layer = v.arguments(LayerArguments)
        self.out = Writer(v, code.epilogue)
        self.columns = code.vectors * v.isa.lanes
        self.point_bytes, self.sum_bytes = self.layer.channels * SHORT, self.columns * DOT_BYTES

    def emit(self) -> None:
        v, piece = self.v, self.piece
        with v.loop(piece.first_row, piece.end_row) as patch:
            self._transform_inputs(patch)
        with v.loop(piece.first_column, piece.end_column) as panel:
            with v.loop(0, POINTS) as point:
                self._multiply(panel, point)
            with v.loop(piece.first_row, piece.end_row) as patch:
                self._store_outputs(patch, panel * self.columns)

    def _slot(self, patch: Value, point: Index) -> Pointer:
        return (patch - self.piece.first_row + self.v.thread * self.layer.patches) * POINTS + point

    def _points(self, patch: Value, point: Index = 0) -> Pointer:
        return self._slot(patch, point) * self.point_bytes + self.layer.points

    def _sums(self, patch: Value, point: Index = 0) -> Pointer:
        return self._slot(patch, point) * self.sum_bytes + self.layer.sums

    def _corner(self, patch: Value) -> tuple[Value, Value, Value]:
        """The image, line and pixel of a patch's first output."""
        sides = (self.layer.out_height, self.layer.out_width)
        down, across = ((side + OUT_SIDE - 1) // OUT_SIDE for side in sides)
        band = patch // across
        return band // down, band % down * OUT_SIDE, patch % across * OUT_SIDE

    def _transform_inputs(self, patch: Value) -> None:
        v, layer, lanes = self.v, self.layer, 2 * self.v.isa.lanes
        image, y, x = self._corner(patch)
        lines = [y - layer.top + i for i in range(SIDE)]
        between = v.scratch(POINTS * lanes * SHORT)
        # Only one point sees a constant that is added to every input.
        offset = (layer.zero_point * SIDE).cast("int16")
        with v.loop(0, layer.channels, lanes) as next_channel:
            channel = next_channel.minimum(layer.channels - lanes)  # a last vector starts early
            with v.loop(0, SIDE) as j:
                pixel, codes = x - layer.left + j, []
                for line in lines:
                    inside = (line.unsigned() < layer.height) & (pixel.unsigned() < layer.width)
                    address = layer.image.at((0, image, line), pixel) + channel
                    v.prefetch(address + layer.image.row_stride * (2 * OUT_SIDE))
                    codes.append(v.load(inside.select(address, layer.padding), "uint8", lanes))
                points = _input_points([code.cast("int16") for code in codes])
                points[1] += offset
                for i, point in enumerate(points):
                    v.store(between + (j + i * SIDE) * (lanes * SHORT), point)
            with v.loop(0, POINTS, SIDE) as first:
                row = _load(v, between + first * (lanes * SHORT), lanes * SHORT, "int16", lanes)
                for i, point in enumerate(_input_points(row)):
                    v.store(self._points(patch, first + i) + channel * SHORT, point)

    def _multiply(self, panel: Value, point: Value) -> None:
        v, steps = self.v, self.layer.channels >> 1
        weights = self.layer.weights + (panel * POINTS + point) * steps * self.sum_bytes
        # Between them, the tiles of a point fetch the weights of the one after it.
        ahead = Variable(weights + steps * self.sum_bytes)

        def step(k: Value) -> Pointer:
            v.prefetch(ahead.value)
            ahead.value += CACHE_LINE
            return weights + k * self.sum_bytes

        for first, height in gemm.tiles(v, self.piece, self.code.height):
            sources = [self._points(first + row, point) for row in range(height)]
            tile = gemm.product(v, "int16", sources, step, steps, self.code.vectors)
            for row, sums in enumerate(tile):
                v.store(self._sums(first + row, point), concatenate(sums))

    def _store_outputs(self, patch: Value, column: Value) -> None:
        v, layer, lanes = self.v, self.layer, self.v.isa.lanes
        image, y, x = self._corner(patch)
        pixels = [(x + j).minimum(layer.out_width - 1) for j in range(OUT_SIDE)]
        line_bytes, vector_bytes = SIDE * self.sum_bytes, lanes * DOT_BYTES
        sums, between = self._sums(patch), v.scratch(OUT_SIDE * line_bytes)
        for line in range(OUT_SIDE):
            self.out.prefetch((0, image, y + line), pixels, column, self.columns)
        with v.loop(0, line_bytes, vector_bytes) as at:
            for line, part in enumerate(_outputs(_load(v, sums + at, line_bytes, "int32", lanes))):
                v.store(between + at + line * line_bytes, part)
        count = layer.out_channels - column if self.code.ragged else None
        with v.loop(0, (layer.out_height - y).minimum(OUT_SIDE)) as i:
            starts = (
                between + i * line_bytes + at for at in range(0, self.sum_bytes, vector_bytes)
            )
            parts = (_outputs(_load(v, start, self.sum_bytes, "int32", lanes)) for start in starts)
            tile = [
                [n * _INVERSE_OF_9 >> _LOST_BITS for n in row] for row in zip(*parts, strict=True)
            ]
            self.out.store(tile, (0, image, y + i), pixels, column, count)


def _load(v: Builder, first: Value, stride: int, dtype: str, lanes: int) -> list[Value]:
    return [v.load(first + i * stride, dtype, lanes) for i in range(SIDE)]


class Winograd(Kernel):
    ops = (qnn.conv,)
    packed = (1,)
    code: WinogradCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        attrs = anchor.attrs
        is_plain = {attrs["groups"], *attrs["strides"], *attrs["dilation"]} == {1}
        fits = anchor.inputs[1].shape[2:] == (3, 3) and attrs["channels_last"]
        return has_fixed_weights(anchor) and anchor.inputs[0].dtype == "uint8" and is_plain and fits

    @staticmethod
    def is_preferred(anchor: Node, isa: Isa) -> bool:
        weights = anchor.inputs[1].value
        channels = weights.shape[1]
        if channels % 2 or channels < 2 * isa.lanes or not _is_faster(anchor, isa):
            return False
        ends = accumulator_bounds(weights, anchor.attrs["zero_point"])
        return bool(np.abs(ends).max() < 2 ** (31 - _LOST_BITS))

    @property
    def description(self) -> str:
        return "conv int8, winograd"

    def prepare(self) -> None:
        weights = self.anchor.inputs[1].value
        columns, channels = weights.shape[:2]
        height, vectors = blocking.tile_shape(columns, "int16", self.isa)
        self.code = WinogradCode(
            height, vectors, self.epilogue, columns % (vectors * self.isa.lanes) > 0
        )
        both_axes = np.kron(_WEIGHT_POINTS, _WEIGHT_POINTS).astype(np.float32)
        points = both_axes @ weights.reshape(1, columns, channels, -1).swapaxes(2, 3)
        self._weights = self.constants.add(
            pack_panels(points.astype(np.int16), vectors, self.isa, None)
        )
        # Pad with the zero point: it is the code for 0.0.
        padding = np.full(2 * self.isa.lanes, self.anchor.attrs["zero_point"], np.uint8)
        self._padding = self.constants.add(padding)

    def launches(self, call: Call) -> Iterator[Launch]:
        (image,), (batch, out_height, out_width, columns) = call.inputs, call.results[0].shape
        (_, height, width, channels), (panels, _, panel_columns) = image.shape, self._weights.shape
        top, left = (axis.before for axis in window_axes((3, 3), **call.attrs))
        down, across = (ceildiv(side, OUT_SIDE) for side in (out_height, out_width))
        grid = self._divide(product((batch, down, across)), panels, call.threads)
        room = rounded_up(grid.rows.share, self.code.height)
        slots = call.threads * room * POINTS
        layer = LayerArguments(
            Strided.of(image.address, image.strides[:3]),
            height,
            width,
            channels,
            top,
            left,
            call.attrs["zero_point"],
            self._padding.address,
            self._weights.address,
            out_height,
            out_width,
            columns,
            call.scratch(product((slots, channels, SHORT))),
            call.scratch(product((slots, panel_columns, DOT_BYTES))),
            room,
        )
        results = (Strided.of(view.address, view.strides[:3]) for view in call.results)
        yield launch(self.code, grid.tasks, grid, layer, *results)

    def _divide(self, patches: Size, panels: Size, threads: int) -> Grid:
        """Tasks that share patches repeat their transform, so panels are divided last."""
        height = self.code.height
        # No share is over these limits. They are spelled out to bound a bundle's workspace.
        if at_most(self._weights.buffer.nbytes, blocking.CACHE_BYTES):
            share = minimum(even_share(patches, 2 * height, height), 3 * height)
            return Grid.of([patches], panels, share, panels)
        # Every task reads all its weights from beyond the cache, so tasks are few.
        most = rounded_up(_MOST_TILES * height, gemm.SHORT_TILE_ROWS)
        shares = minimum(rounded_up(ceildiv(patches, most), threads), ceildiv(patches, 2 * height))
        share = minimum(rounded_up(ceildiv(patches, shares), gemm.SHORT_TILE_ROWS), most)
        task_panels = even_share(panels, floordiv(product((panels, shares)), threads))
        return Grid.of([patches], panels, share, task_panels)


def _patches(sides: Sequence[int]) -> int:
    return math.prod(-(-side // OUT_SIDE) for side in sides)


def _is_faster(conv: Node, isa: Isa) -> bool:
    """Compares the vector instructions that one image takes with those of the direct method."""
    columns, channels = fixed(conv.inputs[1].shape[:2])
    sides = [side if isinstance(side, int) else _UNKNOWN_SIDE for side in conv.shape[1:-1]]
    outputs, inputs = -(-columns // isa.lanes), channels / isa.lanes
    weight_bytes = POINTS * outputs * isa.lanes * channels * SHORT
    products = POINTS * outputs * channels / 2 * isa.for_int16.cost
    ours = _patches(sides) * (products + (outputs + inputs / 2) * _TRANSFORM_COST)
    direct = math.prod(sides) * 9 * outputs * channels / 4 * isa.for_bytes.cost
    room = min(_MOST_WEIGHT_BYTES, _patches(sides) * _WEIGHT_BYTES_PER_PATCH)
    return weight_bytes <= room and ours + weight_bytes * _BYTE_COST < 0.9 * direct
