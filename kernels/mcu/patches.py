"""What a window meets in a channels-last image, copied into one run of memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from relayq.ir import Array, Node, fixed
from relayq.kernels.common.values import Value
from relayq.kernels.mcu.builder import WORD, Builder, Tensor, flipped
from relayq.ops.windows import window_axes

_UNROLLED_COPIES, _UNROLLED_ROWS = 4, 2


class Slide(NamedTuple):
    """A window along one axis."""

    size: int
    positions: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def first(self, position: Any) -> Any:
        return position * self.stride - self.before

    def holds(self, v: Builder, place: Value, length: int = 1) -> Value:
        """Whether so many pixels are in the image, from a place that a tap meets."""
        end = self.first(self.positions - 1) + (self.taps - 1) * self.dilation
        if length > self.size or (not self.before and end < self.size):
            return v.constant(length <= self.size, "bool")
        return place.unsigned() <= self.size - length


class Windows(NamedTuple):
    """Each row of a result has one. An image of one axis, or a matrix, has a height of 1."""

    image: Tensor
    down: Slide
    across: Slide

    @staticmethod
    def of(anchor: Node, image: Tensor, window: tuple[int, ...]) -> Windows:
        attrs = {key: value for key, value in anchor.attrs.items() if key != "window"}
        axes = window_axes(window, **attrs) if window else ()
        found = zip(image.shape[1:], fixed(anchor.shape[1:]), axes, strict=False)
        slides = [
            Slide(size, count, x.taps, x.stride, x.dilation, *fixed([x.before]))
            for size, count, x in found
        ]
        return Windows(image, *[Slide(1, 1), Slide(1, 1), *slides][-2:])

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def pixel_bytes(self) -> int:
        return self.image.shape[-1] * self.image.view.itemsize

    @property
    def are_pixels(self) -> bool:
        """Whether window `n` is pixel `n` alone."""
        return all(x == Slide(x.size, x.size) for x in (self.down, self.across))

    def corner(self, row: Any) -> tuple[Any, Any, Any]:
        """The sample, and the place of the first tap, which may lie in the padding."""
        line, across = row // self.across.positions, row % self.across.positions
        if math.prod(self.image.shape[:-1]) == self.down.size * self.across.size:
            return line * 0, self.down.first(line), self.across.first(across)
        sample, down = line // self.down.positions, line % self.down.positions
        return sample, self.down.first(down), self.across.first(across)

    def offset(self, sample: Any, y: Any, x: Any) -> Any:
        return ((sample * self.down.size + y) * self.across.size + x) * self.pixel_bytes

    def lead(self, rows: int, tile_rows: int, row_bytes: int) -> int:
        """How far before the image a result must start, to spare the pixels yet to be read."""
        sample, y, x = self.corner(np.arange(rows))
        firsts = self.offset(sample, y.clip(0, self.down.size - 1), x.clip(0, self.across.size - 1))
        needed: Array = np.minimum.accumulate(firsts[::-1])[::-1][::tile_rows]
        written = np.minimum(np.arange(1, len(needed) + 1) * tile_rows, rows) * row_bytes
        return max(int((written - needed).max()), 0)

    def each_tap(self, v: Builder, row: Value) -> Iterator[tuple[Value, Value]]:
        """Runs its `for` body in loops. It gives whether a tap is in the image, and its address."""
        sample, top, left = self.corner(row)
        for y in (top + n * self.down.dilation for n in v.each(self.down.taps)):
            for x in (left + n * self.across.dilation for n in v.each(self.across.taps)):
                is_inside = self.down.holds(v, y) & self.across.holds(v, x)
                yield is_inside, v.start_of(self.image.view) + self.offset(sample, y, x)


class Gather(NamedTuple):
    """Copies some channels of every tap. Bytes come out flipped."""

    windows: Windows
    tap_bytes: int
    zero_point: int
    copy_bytes: int  # the most that the core moves at once, from any address

    def emit(self, v: Builder, row: Value, skipped: Value, target: Value) -> None:
        """`skipped` are the bytes of a pixel before those channels."""
        windows, (image, down, across) = self.windows, self.windows
        first, run = v.start_of(image.view) + skipped, across.taps * self.tap_bytes
        if windows.are_pixels:
            self._copy(v, first + row * windows.pixel_bytes, target, run)
            return
        sample, top, left = windows.corner(row)
        is_run = self.tap_bytes == windows.pixel_bytes and across.dilation == 1
        for n in v.each(down.taps, _UNROLLED_ROWS):
            y, to = top + n * down.dilation, target + n * run
            source, is_line = first + windows.offset(sample, y, left), down.holds(v, y)
            is_whole = is_line & across.holds(v, left, across.taps) & is_run
            with v.b.if_else(is_whole.raw, likely=True) as (whole, by_taps):
                with whole:
                    self._copy(v, source, to, run)
                with by_taps:
                    for tap in v.each(across.taps):
                        is_inside = is_line & across.holds(v, left + tap * across.dilation)
                        pixel = source + tap * (across.dilation * windows.pixel_bytes)
                        pixel = is_inside.select(pixel, self._padding(v))
                        self._copy(v, pixel, to + tap * self.tap_bytes, self.tap_bytes)

    def _padding(self, v: Builder) -> Value:
        code = self.zero_point ^ 128 * self.windows.image.is_flipped
        return v.table(np.full(self.tap_bytes, code, np.uint8))

    def _copy(self, v: Builder, source: Value, target: Value, nbytes: int) -> None:
        image, done = self.windows.image, 0
        flips, align = image.dtype == "uint8" and not image.is_flipped, image.view.itemsize
        for size in (16, WORD, 2, 1):
            if size <= max(self.copy_bytes, align):
                count = (nbytes - done) // size
                dtype, lanes = ("uint8", size) if size > WORD else (f"uint{8 * size}", None)
                for at in (done + n * size for n in v.each(count, _UNROLLED_COPIES)):
                    v.write(
                        target + at, flipped(v.read(source + at, dtype, lanes, align), flips), align
                    )
                done += count * size
