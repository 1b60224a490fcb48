"""Dense layers, convolution of any rank and grouping, and products of two activations."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, Shape, dims, fixed
from relayq.kernels.common.kernel import Call, Launch, has_fixed_weights, is_dense_on_pixels, launch
from relayq.kernels.common.strided import Strided, Word, arrange
from relayq.kernels.common.windows import Slide, phase_slide, pixels_are_rows, taps_of
from relayq.kernels.cuda.epilogue import load_columns, write
from relayq.kernels.cuda.gemm import WORD, Arguments, Engine, NarrowCode, Reading
from relayq.kernels.cuda.kernel import (
    CHUNK,
    Divisor,
    FoldCode,
    Items,
    Kernel,
    Machine,
    Place,
    Results,
    Values,
    is_aligned,
    width_for,
)
from relayq.kernels.cuda.movement import GatherCode, copy_launches
from relayq.kernels.cuda.tile import TileCode, pack_panels
from relayq.kernels.cuda.tiling import SLICE, Tiling, choose, tilings_for
from relayq.kernels.cuda.windows import Windows, pixel_rows
from relayq.ops import qnn
from relayq.ops.windows import window_axes
from relayq.runtime.expressions import Size, ceildiv, deferred, product
from relayq.runtime.program import round_up
from relayq.runtime.views import View

# A group with fewer columns would leave most of a tile idle.
NARROW_COLUMNS = 16


class Packed(NamedTuple):
    weights: View
    starts: View
    depth: int  # in bytes


class _Layer(Kernel):
    packed = (1,)
    reading: Reading
    code: TileCode | NarrowCode

    @property
    def description(self) -> str:
        return f"{super().description} {self.code.engine.value}"

    def prepare(self) -> None:
        weights = self.anchor.inputs[1].value
        self._choose_code(weights)
        self._packed = self._pack(weights)

    def _choose_code(self, weights: Array) -> None:
        data = self.anchor.inputs[0]
        self._groups = self.anchor.attrs.get("groups", 1)
        self._columns, self._channels = len(weights) // self._groups, weights.shape[1]
        self._itemsize = np.dtype(data.dtype).itemsize
        self._tap_bytes = round_up(self._channels * self._itemsize, WORD)
        self._has_whole_words = self._tap_bytes == self._channels * self._itemsize
        self._unit = math.gcd(self._tap_bytes, CHUNK)
        self._zero_point = self.anchor.attrs.get("zero_point", 0)
        # Pad with the zero point: it is the code for 0.0.
        padding = np.full(WORD, self._zero_point, np.uint8)
        self._fill = int(padding.view(np.int32)[0])
        self._padding = self.constants.add(padding).address
        engine = Engine.of(data.dtype)
        if self._columns < NARROW_COLUMNS:
            self.code = NarrowCode(self.epilogue, width_for(self._columns), engine, self.reading)
            return
        engine = Engine.MMA if engine is Engine.DP4A and self.card.tensor_cores else engine
        self._tilings = tilings_for(self._columns, engine is Engine.MMA)
        if isinstance(rows := dims.product(self.anchor.shape[:-1]), int):
            self._tilings = [
                choose(self._tilings, rows * self._groups, self._columns, self.card.processors)
            ]
        width = width_for(self._columns, dtype=self.epilogue.dtype)
        tiling = self._tilings[0]
        self.code = TileCode(self.epilogue, width, engine, self.reading, self._unit, tiling)

    def _pack(self, weights: Array) -> Packed:
        """`weights` are (outputs, channels, *window)."""
        taps = math.prod(weights.shape[2:])
        rows = np.zeros((len(weights), taps, self._tap_bytes // self._itemsize), weights.dtype)
        rows[..., : self._channels] = weights.reshape(*weights.shape[:2], taps).swapaxes(1, 2)
        depth = taps * self._tap_bytes
        # The two weights that meet a word of int16 codes are the low half of their own word.
        bits = rows.view(f"u{WORD * weights.itemsize // self._itemsize}").astype(np.uint32)
        words = bits.view(np.int32).reshape(self._groups, self._columns, depth // WORD)
        sums = rows.sum((1, 2), np.int64) if self._zero_point else np.zeros(len(rows), np.int64)
        starts = (-self._zero_point * sums).astype(np.int32)
        if isinstance(self.code, NarrowCode):
            packed = words.reshape(len(rows), words.shape[2]).T
        else:
            packed = pack_panels(words, self.code.engine, self._tilings)
        return Packed(self.constants.add(packed), self.constants.add(starts), depth)

    def reads(self, position: int, view: View) -> bool:
        return not self._has_whole_words or (view.is_contiguous() and is_aligned(view, self._unit))

    def _image(self, call: Call) -> Generator[Launch, None, View]:
        """Spread out codes that do not fill their last word. The gaps meet weights of zero."""
        (data,) = call.inputs
        if self._has_whole_words:
            return data
        shape, step, size = data.shape[:-1], data.strides[-1], self._itemsize
        grouped = (*shape, self._groups, self._channels)
        scratch = _scratch(call, (*shape, self._groups * self._tap_bytes // size), size)
        if 0 not in data.shape:
            yield from copy_launches(
                data.laid_out(grouped, (*data.strides[:-1], step * self._channels, step)),
                scratch.laid_out(grouped, (*scratch.strides[:-1], self._tap_bytes, size)),
            )
        return scratch

    def _launches(
        self, call: Call, sizes: Sequence[Size], packed: Packed, windows: Windows, results: Results
    ) -> Iterator[Launch]:
        """One for each tiling. All but that which suits the call's size have no blocks."""
        code, fields = self.code, (packed, windows, results)
        if isinstance(code, NarrowCode):
            items = self.items(sizes, self._groups * self._columns)
            layer = self._layer(items, packed.depth // WORD, 1, *fields)
            yield launch(code, ceildiv(items.total, code.threads), layer)
            return
        rows, items = product((*call.results[0].shape[:-1], self._groups)), Items.of(sizes)
        options = tuple(self._tilings)
        for tiling in options:
            is_best = deferred(_is_best, tiling, options, rows, self._columns, self.card.processors)
            blocks = Items.of([tiling.tiles(items.total, self._columns)], self._groups).total
            steps, group_tiles = (
                -(-packed.depth // tiling.step_bytes),
                tiling.tiles(1, self._columns),
            )
            layer = self._layer(items, steps, group_tiles, *fields)
            yield launch(dataclasses.replace(code, tiling=tiling), blocks * is_best, layer)

    def _layer(
        self,
        items: Items,
        steps: int,
        group_tiles: int,
        packed: Packed,
        windows: Windows,
        results: Results,
    ) -> Arguments:
        return Arguments(
            items,
            steps,
            packed.weights.address,
            packed.starts.address,
            self._fill,
            tap_bytes=Divisor.of(self._tap_bytes),
            group_columns=Divisor.of(self._columns),
            group_tiles=Divisor.of(group_tiles),
            column_tiles=Divisor.of(group_tiles * self._groups),
            group_panels=packed.weights.shape[1],
            panel_bytes=product((*packed.weights.shape[2:], WORD)),
            windows=windows,
            results=results,
        )


def _is_best(tiling: Tiling, options: Sequence[Tiling], *sizes: int) -> int:
    return int(choose(options, *sizes) == tiling)


def _scratch(call: Call, shape: Shape, itemsize: int = 1) -> View:
    return View.dense(call.scratch(product((*shape, itemsize))).buffer, shape, itemsize)


class Dense(_Layer):
    ops = (ops.dense, qnn.dense, ops.conv, qnn.conv)
    reading = Reading.ROWS

    @staticmethod
    def supports(anchor: Node) -> bool:
        return has_fixed_weights(anchor) and (
            anchor.inputs[1].rank == 2 or is_dense_on_pixels(anchor)
        )

    def launches(self, call: Call) -> Iterator[Launch]:
        data = yield from self._image(call)
        for sizes, (rows, *results) in arrange(data.shape[:-1], [data, *call.results]):
            yield from self._launches(
                call, sizes, self._packed, Windows(rows, self._padding), results
            )


class Conv(_Layer):
    ops = (ops.conv, qnn.conv)
    reading = Reading.WINDOWS

    @staticmethod
    def supports(anchor: Node) -> bool:
        return has_fixed_weights(anchor) and anchor.attrs["channels_last"]

    def allows_outer_axes(self, view: View) -> bool:
        return pixels_are_rows(view) and super().allows_outer_axes(view)

    def launches(self, call: Call) -> Iterator[Launch]:
        image = yield from self._image(call)
        for slides, packed in self._parts(call):
            sizes = image.shape[0], product(slide.positions for slide in slides)
            if sizes[1] != 0:
                windows = Windows.of(slides, image, self._padding, call)
                yield from self._launches(call, sizes, packed, windows, pixel_rows(call.results))

    def _parts(self, call: Call) -> Iterator[tuple[list[Slide], Packed]]:
        yield self._slides(call), self._packed

    def _slides(self, call: Call) -> list[Slide]:
        axes = window_axes(self.anchor.inputs[1].shape[2:], **call.attrs)
        return list(map(Slide.of, axes, call.results[0].shape[1:-1]))


class Stem(Conv):
    """With few channels a tap is too little to copy, so each row of a window becomes one tap."""

    @staticmethod
    def supports(anchor: Node) -> bool:
        if anchor.inputs[0].dtype != "uint8" or not Conv.supports(anchor) or anchor.rank < 3:
            return False
        _, channels, *_, taps = fixed(anchor.inputs[1].shape)
        is_one_group = anchor.inputs[0].shape[-1] == channels
        return is_one_group and channels <= WORD and 1 < taps <= SLICE // channels

    def prepare(self) -> None:
        weights = self.anchor.inputs[1].value
        outputs, channels, *window, taps = weights.shape
        self._gather = GatherCode.of(channels, taps)
        runs = np.zeros((outputs, self._gather.width, *window, 1), weights.dtype)
        runs[:, : taps * channels] = np.moveaxis(weights, -1, 1).reshape(outputs, -1, *window, 1)
        self._choose_code(runs)
        self._packed = self._pack(runs)

    def reads(self, position: int, view: View) -> bool:
        return True

    def _image(self, call: Call) -> Generator[Launch, None, View]:
        (data,), slide = call.inputs, self._slides(call)[-1]
        runs = _scratch(call, (*data.shape[:-2], slide.positions, self._gather.width))
        if 0 not in runs.shape:
            yield from self._gather.launches(data, slide, self._padding, runs)
        return runs

    def _parts(self, call: Call) -> Iterator[tuple[list[Slide], Packed]]:
        *slides, last = self._slides(call)
        yield [*slides, Slide(last.positions, 0, 1, 1, 1)], self._packed


class ConvTranspose(Conv):
    """A plain convolution for each phase: the outputs that lie a stride apart."""

    ops = (ops.conv_transpose, qnn.conv_transpose)
    reading = Reading.PHASE

    def prepare(self) -> None:
        weights = self.anchor.inputs[1].value
        self._choose_code(weights)
        axes = window_axes(weights.shape[2:], **self.anchor.attrs)
        self._phases = {}
        for phases in itertools.product(*(range(axis.stride) for axis in axes)):
            taps = (np.array(taps, np.intp) for taps in map(taps_of, axes, phases))
            kept = np.ix_(*map(np.arange, weights.shape[:2]), *taps)
            self._phases[phases] = self._pack(weights[kept])

    def _parts(self, call: Call) -> Iterator[tuple[list[Slide], Packed]]:
        axes = window_axes(self.anchor.inputs[1].shape[2:], **call.attrs)
        for phases, packed in self._phases.items():
            yield list(map(phase_slide, axes, phases, call.results[0].shape[1:-1])), packed


@dataclass(frozen=True)
class MatMulCode(FoldCode):
    class Record(NamedTuple):
        items: Items
        steps: Word
        left: Strided
        right: Strided
        results: Results

    def start(self, m: Machine, a: Record, place: Place) -> Values:
        return m.constant(0, "float32", self.width)

    def add(self, m: Machine, a: Record, place: Place, total: Values, step: Values) -> Values:
        left = load_columns(m, place.row_of(a.left), step, "float32", 1)
        right = load_columns(m, a.right.at(place[:3], step), place.column, "float32", self.width)
        return m.fma(right, left, total)

    def close(self, m: Machine, a: Record, place: Place, total: Values) -> None:
        write(m, self, a.results, place, total)


class MatMul(Kernel):
    ops = (ops.matmul,)

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.dtype == "float32"

    def prepare(self) -> None:
        self.code = MatMulCode(self.epilogue, width_for(self.anchor.shape[-1]))

    def reads(self, position: int, view: View) -> bool:
        return super().reads(position, view) if position else view.is_contiguous()

    def launches(self, call: Call) -> Iterator[Launch]:
        *batch, rows, columns = call.results[0].shape
        sides = [view.broadcast_to((*batch, *view.shape[-2:])) for view in call.inputs]
        views, steps = [*sides, *call.results], sides[0].shape[-1]
        for sizes, (left, right, *results) in arrange((*batch, rows), views, keep_rows=True):
            items = self.items(sizes, columns)
            yield self.code.launch(MatMulCode.Record(items, steps, left, right, results))
