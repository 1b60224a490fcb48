"""Sliding windows, read in place through their tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.ir import Array
from relayq.kernels.common.kernel import Call
from relayq.kernels.common.strided import Pointer, Strided, Word
from relayq.kernels.common.windows import OUTSIDE, PIXEL, Slide, as_pixel_rows, window_tables
from relayq.kernels.cuda.kernel import INDEX_BITS, Machine, Place, Values, small
from relayq.runtime.program import Address
from relayq.runtime.views import View

_PADDING = -(1 << INDEX_BITS)  # `OUTSIDE`, in 32 bits


class Window(NamedTuple):
    address: Values
    pattern: Values  # its offset in the table


class Windows(NamedTuple):
    """An item's row is its entry in `pixels`, and its last outer axis is the batch."""

    image: Strided
    padding: Pointer  # a pixel of the value that padding has
    pixels: Pointer = 0
    patterns: Pointer = 0
    taps: Word = 1

    @staticmethod
    def of(slides: Sequence[Slide], image: View, padding: Address, call: Call) -> Windows:
        space = image.shape[1:-1], image.strides[1:-1], call.results[0].shape[1:-1]
        pixels, patterns = window_tables(tuple(slides), *space)
        images = Strided.of(image.address, (image.strides[0], 0))
        tables = call.constant(pixels), call.constant(_in_32_bits(patterns))
        return Windows(images, padding, *tables, patterns.shape[1])

    def window(self, m: Machine, place: Place) -> Window:
        offset, pattern = (self._field(m, place, name) for name in ("offset", "pattern"))
        return Window(self.image.at(place[:3]) + offset, pattern)

    def look_up(self, m: Machine, window: Window, tap: Values) -> Values:
        """The pattern's entry for a tap. One past the last tap is padding."""
        return m.load(self.patterns + small(window.pattern + tap * 4), "int32")

    def follow(self, m: Machine, window: Window, entry: Values) -> tuple[Values, Values]:
        """Whether an entry's pixel is in the image, and if so its address."""
        offset = m.index(entry)
        return offset > _PADDING, window.address + offset

    def tap(self, m: Machine, window: Window, tap: Values) -> Values:
        return m.where(*self.follow(m, window, self.look_up(m, window, tap)), self.padding)

    def in_result(self, m: Machine, place: Place) -> Place:
        """A phase of a transposed convolution makes only some of the result's pixels."""
        return place._replace(row=self._field(m, place, "row"))

    def _field(self, m: Machine, place: Place, name: str) -> Values:
        assert PIXEL.fields is not None
        dtype, offset, *_ = PIXEL.fields[name]
        return m.load_index(self.pixels + place.row * PIXEL.itemsize + offset, dtype.name)


def _in_32_bits(patterns: Array) -> Array:
    """Narrow entries save registers. Each pattern keeps its place, and padding fills the rest."""
    kinds, taps = patterns.shape
    inside = patterns != OUTSIDE
    if np.abs(patterns[inside]).max(initial=0) >> INDEX_BITS:
        raise Error("a window spans too much memory for a GPU kernel: use a smaller image")
    narrow = np.full((kinds, max(2 * taps, 1)), _PADDING, np.int32)
    narrow[:, :taps][inside] = patterns[inside]
    return narrow


def pixel_rows(results: Sequence[View]) -> list[Strided]:
    return [Strided.of(view.address, as_pixel_rows(view).strides[:2]) for view in results]
