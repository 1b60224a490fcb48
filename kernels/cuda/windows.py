"""Sliding windows, read in place through tables that the host makes for each size.

Every output pixel has an entry. Its pattern has the offset of each tap within the window, or
`OUTSIDE` for padding. Only pixels near an edge need a pattern of their own, so patterns are few.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.ir import Array
from relayq.kernels.common.kernel import Call
from relayq.kernels.common.strided import Pointer, Strided, Word
from relayq.kernels.common.windows import PIXEL, Slide, as_pixel_rows
from relayq.kernels.cuda.kernel import INDEX_BITS, Machine, Place, Values, small
from relayq.runtime.expressions import deferred
from relayq.runtime.program import Address
from relayq.runtime.views import View

OUTSIDE = -(2**63)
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
        pixels, patterns = (
            call.constant(deferred(make, tuple(slides), *space)) for make in (_pixels, _patterns)
        )
        images = Strided.of(image.address, (image.strides[0], 0))
        return Windows(images, padding, pixels, patterns, math.prod(x.taps for x in slides))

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


# A layer asks for each of its two tables in turn.
@functools.lru_cache(maxsize=4)
def _tables(
    slides: tuple[Slide, ...],
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    out: tuple[int, ...],
) -> tuple[Array, Array]:
    offsets = kinds = rows = np.zeros(1, np.int64)
    taps, inside = np.zeros(1, np.int64), np.ones((1, 1), bool)
    for slide, size, stride, positions in zip(slides, sizes, strides, out, strict=True):
        numbers = np.arange(slide.positions, dtype=np.int64)
        starts, outputs = slide.start + numbers * slide.stride, numbers * slide.output_step
        steps = np.arange(slide.taps, dtype=np.int64) * slide.tap_step
        # A pixel is like the one before it, unless a tap has just entered or left the input.
        is_new = np.zeros(len(starts) + 1, bool)
        is_new[0] = is_new[starts.searchsorted(np.append(-steps, size - steps))] = True
        examples, kind = starts[is_new[:-1]], is_new[:-1].cumsum() - 1
        reach = np.add.outer(examples, steps)
        valid = (reach >= 0) & (reach < size)
        offsets = np.add.outer(offsets, starts * stride).ravel()
        kinds = np.add.outer(kinds * len(examples), kind).ravel()
        rows = np.add.outer(rows * positions, outputs + slide.first_output).ravel()
        taps = np.add.outer(taps, steps * stride).ravel()
        both = inside[:, None, :, None] & valid[None, :, None, :]
        inside = both.reshape(len(inside) * len(valid), len(taps))
    pixels = np.empty(len(offsets), PIXEL)
    pixels["offset"], pixels["pattern"], pixels["row"] = offsets, kinds * taps.nbytes, rows
    return pixels, np.where(inside, taps, OUTSIDE)


def _pixels(*geometry: Any) -> Array:
    return _tables(*geometry)[0]


def _patterns(*geometry: Any) -> Array:
    """Narrow entries save registers. Each pattern keeps its place, and padding fills the rest."""
    patterns = _tables(*geometry)[1]
    kinds, taps = patterns.shape
    inside = patterns != OUTSIDE
    if np.abs(patterns[inside]).max(initial=0) >> INDEX_BITS:
        raise Error("a window spans too much memory for a GPU kernel: use a smaller image")
    narrow = np.full((kinds, max(2 * taps, 1)), _PADDING, np.int32)
    narrow[:, :taps][inside] = patterns[inside]
    return narrow


def pixel_rows(results: Sequence[View]) -> list[Strided]:
    return [Strided.of(view.address, as_pixel_rows(view).strides[:2]) for view in results]
