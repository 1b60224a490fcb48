"""Tables that tell a kernel where each tap of a sliding window lies, so that it reads in place.

Every output pixel has an entry: its window's offset in the image, its pattern, and its row in
the result. A pattern has the offset of each tap within the window, or `OUTSIDE` for padding.
Only pixels near an edge need a pattern of their own, so patterns are few.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, fixed
from relayq.ops.windows import Axis
from relayq.runtime.views import View, merge_axes

OUTSIDE = -(2**63)
PIXEL = np.dtype([("offset", np.int64), ("pattern", np.uint32), ("row", np.uint32)])


class Slide(NamedTuple):
    """Along one axis: output `outputs[i]` reads the inputs `starts[i] + taps[t]`."""

    outputs: range
    starts: range
    taps: tuple[int, ...]

    @staticmethod
    def of(axis: Axis, positions: int) -> Slide:
        (before,) = fixed([axis.before])
        starts = range(-before, positions * axis.stride - before, axis.stride)
        return Slide(range(positions), starts, tuple(range(0, axis.span, axis.dilation)))


def taps_of(axis: Axis, phase: int) -> list[int]:
    """The taps that reach position `phase` of the full result, and every stride after it."""
    return [tap for tap in range(axis.taps) if tap * axis.dilation % axis.stride == phase]


def phase_slide(axis: Axis, phase: int, size: int) -> Slide:
    (before,) = fixed([axis.before])
    outputs = range((phase - before) % axis.stride, size, axis.stride)
    first = (outputs.start + before) // axis.stride
    taps = tuple(-(tap * axis.dilation // axis.stride) for tap in taps_of(axis, phase))
    return Slide(outputs, range(first, first + len(outputs)), taps)


def pixels_are_rows(view: View) -> bool:
    """Whether the pixels of each image of (batch, *space, channels) are evenly spaced."""
    return len(merge_axes(view.shape[1:-1], [view.strides[1:-1]])[0]) <= 1


def as_pixel_rows(view: View) -> View:
    """(batch, pixels, channels)."""
    sizes, (strides,) = merge_axes(view.shape[1:-1], [view.strides[1:-1]])
    shape = (view.shape[0], *(sizes or [1]), view.shape[-1])
    return view.laid_out(shape, (view.strides[0], *(strides or [0]), view.strides[-1]))


# Layers of one geometry follow each other, and sharing their tables keeps those in cache.
@functools.lru_cache(maxsize=4)
def window_tables(
    slides: tuple[Slide, ...],
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    out: tuple[int, ...],
) -> tuple[Array, Array]:
    offsets = kinds = rows = np.zeros(1, np.int64)
    taps, inside = np.zeros(1, np.int64), np.ones((1, 1), bool)
    for slide, size, stride, positions in zip(slides, sizes, strides, out, strict=True):
        starts, steps = _array(slide.starts), np.array(slide.taps, np.int64)
        # A pixel is like the one before it, unless a tap has just entered or left the input.
        is_new = np.zeros(len(starts) + 1, bool)
        is_new[0] = is_new[starts.searchsorted(np.append(-steps, size - steps))] = True
        examples, kind = starts[is_new[:-1]], is_new[:-1].cumsum() - 1
        reach = np.add.outer(examples, steps)
        valid = (reach >= 0) & (reach < size)
        offsets = np.add.outer(offsets, starts * stride).ravel()
        kinds = np.add.outer(kinds * len(examples), kind).ravel()
        rows = np.add.outer(rows * positions, _array(slide.outputs)).ravel()
        taps = np.add.outer(taps, steps * stride).ravel()
        both = inside[:, None, :, None] & valid[None, :, None, :]
        inside = both.reshape(len(inside) * len(valid), len(taps))
    pixels = np.empty(len(offsets), PIXEL)
    pixels["offset"], pixels["pattern"], pixels["row"] = offsets, kinds * taps.nbytes, rows
    return pixels, np.where(inside, taps, OUTSIDE)


def _array(numbers: range) -> Array:
    return np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.int64)
