"""Where the taps of a sliding window lie, so that a kernel reads its input in place."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relayq.ir import Dim
from relayq.kernels.common.strided import Word
from relayq.ops.windows import Axis
from relayq.runtime.expressions import ceildiv, maximum
from relayq.runtime.views import View, merge_axes

# In a table of pixels: its window's offset in the image, how that meets the padding, and its row
# in the result.
PIXEL = np.dtype([("offset", np.int64), ("pattern", np.uint32), ("row", np.uint32)])


class Slide(NamedTuple):
    """Along one axis, position `i` makes the output `first_output + i * output_step`.

    Its tap `t` reads the input `start + i * stride + t * tap_step`.
    """

    positions: Word
    start: Word
    stride: Word
    taps: Word
    tap_step: Word
    first_output: Word = 0
    output_step: Word = 1

    @staticmethod
    def of(axis: Axis, positions: Dim) -> Slide:
        return Slide(positions, -axis.before, axis.stride, axis.taps, axis.dilation)


def taps_of(axis: Axis, phase: int) -> list[int]:
    """The taps that reach position `phase` of the full result, and every stride after it."""
    return [tap for tap in range(axis.taps) if tap * axis.dilation % axis.stride == phase]


def phase_slide(axis: Axis, phase: int, size: Dim) -> Slide:
    first_output = (phase - axis.before) % axis.stride
    positions = maximum(ceildiv(size - first_output, axis.stride), 0)
    back = [tap * axis.dilation // axis.stride for tap in taps_of(axis, phase)]
    start = (first_output + axis.before) // axis.stride - (back[0] if back else 0)
    tap_step = back[0] - back[1] if len(back) > 1 else 1
    return Slide(positions, start, 1, len(back), tap_step, first_output, axis.stride)


def pixels_are_rows(view: View) -> bool:
    """Whether the pixels of each image of (batch, *space, channels) are evenly spaced."""
    return len(merge_axes(view.shape[1:-1], [view.strides[1:-1]])[0]) <= 1


def as_pixel_rows(view: View) -> View:
    """(batch, pixels, channels)."""
    sizes, (strides,) = merge_axes(view.shape[1:-1], [view.strides[1:-1]])
    shape = (view.shape[0], *(sizes or [1]), view.shape[-1])
    return view.laid_out(shape, (view.strides[0], *(strides or [0]), view.strides[-1]))
