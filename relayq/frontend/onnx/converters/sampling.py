"""GridSample, as weighted rows taken from channels-last data."""

import functools
import itertools
from typing import NamedTuple

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.compose import scalar
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.frontend.onnx.converters.resize import RADIUS, kernel_weight
from relayq.ir import Node
from relayq.ir.types import require

_PADDINGS = ("zeros", "border", "reflection")


class _Tap(NamedTuple):
    pixel: Node
    weight: Node
    inside: Node


@converts("GridSample")
def grid_sample(
    call: Call,
    x: Node,
    grid: Node,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Node:
    mode = mode.removeprefix("bi")
    supports(compose.is_float(x), "sampling of integers")
    supports(mode == "nearest" or mode in RADIUS, f"the mode {mode!r}")
    require(padding_mode in _PADDINGS, f"the padding_mode {padding_mode!r} is unknown")
    grid = compose.cast(grid, x.dtype)
    axes = []
    for coordinate, length in enumerate(reversed(x.shape[2:])):  # the grid lists x first
        size, at = compose.size_scalar(length, x.dtype), compose.pick(grid, -1, coordinate) + 1
        at = at * 0.5 * (size - 1) if align_corners else (at * size - 1) * 0.5
        axes.append(_taps(at, size, mode, padding_mode, bool(align_corners)))
    images = compose.along(ops.iota(size=x.shape[0]), 0, grid.rank - 1)
    pixels = compose.move_axis(x, 1, -1)
    terms = []
    for taps in itertools.product(*reversed(axes)):
        rows = compose.gather(pixels, [images, *(tap.pixel for tap in taps)], range(x.rank))
        weight = functools.reduce(ops.multiply, (tap.weight for tap in taps))
        if padding_mode == "zeros":  # a weight of 0 would let a NaN in the stand-in pixel through
            inside = functools.reduce(ops.bitwise_and, (tap.inside for tap in taps))
            rows = ops.where(compose.unsqueeze(inside, -1), rows, scalar(0, rows))
        terms.append(rows * compose.unsqueeze(weight, -1))
    return compose.move_axis(functools.reduce(ops.add, terms), -1, 1)


def _taps(at: Node, size: Node, mode: str, padding: str, aligned: bool) -> list[_Tap]:
    zero = scalar(0, at)

    def padded(position: Node) -> Node:
        if padding == "reflection":
            position = _reflect(position, size, aligned)
        return position if padding == "zeros" else compose.clamp(position, zero, size - 1)

    if mode == "nearest":
        pairs = [(ops.rint(padded(at)), scalar(1, at))]
    else:
        at = padded(at) if mode == "linear" else at
        pixels = [ops.floor(at) + n for n in range(1 - RADIUS[mode], 1 + RADIUS[mode])]
        pairs = [(padded(pixel), kernel_weight(pixel - at, mode)) for pixel in pixels]
    taps = []
    for pixel, weight in pairs:
        inside = ops.bitwise_and(ops.less_equal(zero, pixel), ops.less(pixel, size))
        index = compose.cast(ops.where(inside, pixel, zero), "int64")
        taps.append(_Tap(index, ops.where(inside, weight, zero), inside))
    return taps


def _reflect(position: Node, size: Node, aligned: bool) -> Node:
    margin = 0.0 if aligned else 0.5
    span = ops.maximum(size - 1 + 2 * margin, scalar(1, size))
    shifted = position + margin
    return ops.absolute(shifted - ops.rint(shifted / (span * 2)) * span * 2) - margin
