"""Dense layers and convolutions: a few rows of inputs, gathered if need be, meet each column."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Node
from relayq.kernels.common.kernel import has_fixed_weights
from relayq.kernels.common.values import Value, bytes_of
from relayq.kernels.cpu.builder import Variable
from relayq.kernels.mcu.builder import Builder, Tensor, narrowest
from relayq.kernels.mcu.epilogue import joined
from relayq.kernels.mcu.kernel import Kernel
from relayq.kernels.mcu.patches import Gather, Windows
from relayq.ops import qnn
from relayq.runtime.program import round_up

_WIDEST = 4  # sums of one row
_UNROLLED_TAPS = 3  # with more, LLVM takes one sum at a time, and spills the others' inputs


class Layer(Kernel):
    ops = (ops.dense, qnn.dense, ops.conv, qnn.conv)
    reads_dense = True

    @staticmethod
    def supports(anchor: Node) -> bool:
        is_flat = anchor.inputs[1].rank == 2
        return has_fixed_weights(anchor) and (is_flat or anchor.rank <= 4)

    def prepare(self) -> None:
        image, weights = self.inputs[0], self.anchor.inputs[1].value
        self._product, self._groups = (
            self.core.product(image.dtype),
            self.anchor.attrs.get("groups", 1),
        )
        self._windows = Windows.of(self.anchor, image, weights.shape[2:])
        self._filters = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
        self._zero_point = self.anchor.attrs.get("zero_point", 0)
        self._starts = np.zeros(len(weights), self._product.sums)
        if image.dtype == "uint8":  # they lie less 128
            self._starts += (128 - self._zero_point) * self._filters.sum(1, np.int32)
        if image.dtype != "float32" and (bias := self.epilogue.take_bias()) is not None:
            self._starts += bias
        self._lay_out()

    def _lay_out(self) -> None:
        product, image, depth = self._product, self.inputs[0], self._filters.shape[1]
        self._height, self._width = product.tile if self.rows > 1 else (1, _WIDEST)
        self._steps = -(-depth // product.unit)
        self._patch_bytes = self._steps * product.unit * image.view.itemsize
        is_in_place = self._windows.are_pixels and self._groups == 1 and depth % product.unit == 0
        self._gather = self._gather_of(self._windows.pixel_bytes // self._groups)
        if not (is_in_place and (image.is_flipped or image.dtype != "uint8")):
            self.scratch_bytes = self._height * self._patch_bytes

    def _gather_of(self, tap_bytes: int) -> Gather:
        return Gather(self._windows, tap_bytes, self._zero_point, self._product.copy_bytes)

    @property
    def results_at_once(self) -> int:
        return self._height * self.columns

    def lead(self, position: int, result: Tensor) -> int | None:
        if position:
            return super().lead(position, result)
        return self._windows.lead(self.rows, self._height, self.columns * result.view.itemsize)

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        columns, weights = self.columns // self._groups, v.table(self._packed())
        column_bytes = self._steps * self._product.unit * self._filters.itemsize
        for first, height in v.tiles(self.rows, self._height):
            rows = [first + n for n in range(height)]
            for group in v.each(self._groups):
                sources = self._sources(v, rows, group, scratch)
                for skipped, width in v.tiles(columns, self._width):
                    column = group * columns + skipped
                    tile = self._sums(v, sources, weights + column * column_bytes, column, width)
                    for row, sums in zip(rows, tile, strict=True):
                        self._store(v, sums, result, row, column)

    def _packed(self) -> Array:
        """Within a tile of columns, they take turns by steps."""
        unit, depth = self._product.unit, self._filters.shape[1]
        padded = np.pad(self._filters, [(0, 0), (0, -depth % unit)])
        tiles = (
            group[first : first + self._width]
            for group in padded.reshape(self._groups, -1, self._steps, unit)
            for first in range(0, len(group), self._width)
        )
        return np.concatenate([tile.swapaxes(0, 1).ravel() for tile in tiles])

    def _sources(
        self, v: Builder, rows: Sequence[Value], group: Value, scratch: Value
    ) -> list[Value]:
        if not self.scratch_bytes:
            return [v.start_of(self.inputs[0].view) + row * self._patch_bytes for row in rows]
        for n in v.each(len(rows)):
            skipped = group * self._gather.tap_bytes
            self._gather.emit(v, rows[0] + n, skipped, scratch + n * self._patch_bytes)
        return [scratch + n * self._patch_bytes for n in range(len(rows))]

    def _sums(
        self, v: Builder, sources: Sequence[Value], weights: Value, column: Value, width: int
    ) -> list[list[Value]]:
        product, is_own = self._product, bool(self.scratch_bytes)
        starts = self._first_sums(v, column, width, None)
        tile = [[Variable(start) for start in starts] for _ in sources]
        x_bytes, w_bytes = (product.unit * bytes_of(x) for x in (product.dtype, product.weights))
        for step in v.each(self._steps, product.unroll):
            inputs = [
                product.operand(v, at + step * x_bytes, product.dtype, is_own) for at in sources
            ]
            for n in range(width):
                at = weights + (step * width + n) * w_bytes
                filters = product.operand(v, at, product.weights, is_aligned=True)
                for totals, x in zip(tile, inputs, strict=True):
                    totals[n].value = product.add(totals[n].value, x, filters)
        return [[total.value for total in totals] for totals in tile]

    def _first_sums(self, v: Builder, column: Value, width: int, lanes: int | None) -> list[Value]:
        starts, dtype = narrowest(self._starts), self._product.sums
        if not starts.any():
            return [v.constant(0, dtype, lanes)] * (width // (lanes or 1))
        places = (
            v.table(starts) + (column + n) * starts.itemsize for n in range(0, width, lanes or 1)
        )
        return [v.read(at, starts.dtype.name, lanes).cast(dtype) for at in places]

    def _store(
        self, v: Builder, sums: Sequence[Value], result: Tensor, row: Value, column: Value
    ) -> None:
        sums = [joined(sums)] if len(sums) == self._product.lanes else sums
        for n, own in enumerate(sums):
            self.epilogue.store(v, own, result, row, column + n)


class Depthwise(Layer):
    @staticmethod
    def supports(anchor: Node) -> bool:
        channels = anchor.attrs.get("groups", 1)
        is_each = anchor.inputs[1].shape[:2] == (channels, 1)
        return Layer.supports(anchor) and channels > 1 and is_each

    def _lay_out(self) -> None:
        self._height, self._gather = 1, self._gather_of(self._windows.pixel_bytes)
        self.scratch_bytes = round_up(self._windows.taps * self._windows.pixel_bytes, 4)

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        product, taps, size = self._product, self._windows.taps, self._filters.itemsize
        tiles = (self._filters[n : n + _WIDEST] for n in range(0, self.columns, _WIDEST))
        weights = v.table(np.concatenate([tile.T.ravel() for tile in tiles]))
        for row in v.each(self.rows):
            self._gather.emit(v, row, v.constant(0), scratch)
            for column, width in v.tiles(self.columns, _WIDEST):
                lanes = product.lanes if width == product.lanes else None
                totals = list(map(Variable, self._first_sums(v, column, width, lanes)))
                for tap in v.each(taps, _UNROLLED_TAPS ** (2 if lanes else 1)):
                    x = scratch + (tap * self.columns + column) * bytes_of(product.dtype)
                    w = weights + (column * taps + tap * width) * size
                    sums = product.add_each(v, [total.value for total in totals], x, w)
                    for total, value in zip(totals, sums, strict=True):
                        total.value = value
                self._store(v, [total.value for total in totals], result, row, column)
