"""The geometry that convolution and pooling share, for any number of spatial axes.

Data is (batch, channels, *space), or (batch, *space, channels) with `channels_last`. An empty
`strides`, `padding` or `dilation` means 1, none and 1 along every axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayq.ir import Array, Attrs, Dim, Node, Permutation, Shape, TensorType, dims, fixed
from relayq.ir.types import require
from relayq.ops.movement import Padding

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    """How a window slides along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: Dim, ceil_mode: bool = False) -> Dim:
        room = size + self.before + self.after - self.span
        if ceil_mode:  # a last, partial window counts if it starts before the input's end
            count = dims.ceildiv(room, self.stride) + 1
            count = dims.minimum(count, dims.ceildiv(size + self.before, self.stride))
        else:
            count = room // self.stride + 1
        fits = dims.may_reach(count, 1)
        require(fits, f"a window of {self.span} does not fit a padded size of {room + self.span}")
        return count

    def transposed_size(self, size: Dim) -> Dim:
        return (size - 1) * self.stride + self.span - self.before - self.after


def window_axes(
    window: Shape, strides: Ints = (), padding: Padding = (), dilation: Ints = (), **others: Any
) -> tuple[Axis, ...]:
    rank = len(window)
    given = (fixed(window), strides or (1,) * rank, dilation or (1,) * rank)
    padding = padding or ((0, 0),) * rank
    require(all(len(v) == rank for v in (*given, padding)), f"it has {rank} spatial axes")
    require(rank and min(map(min, given)) > 0, "window, strides and dilation must be positive")
    return tuple(Axis(t, s, d, a, b) for t, s, d, (a, b) in zip(*given, padding, strict=True))


def require_padding(axes: Sequence[Axis]) -> None:
    amounts = tuple(n for axis in axes for n in (axis.before, axis.after))
    require(dims.may_hold(amounts), "padding is negative")


def split_shape(x: TensorType, channels_last: bool) -> tuple[Dim, Dim, Shape]:
    """The batch, the channels and the spatial sizes."""
    require(x.rank >= 3, "the data needs a batch, channels and at least one spatial axis")
    if channels_last:
        return x.shape[0], x.shape[-1], x.shape[1:-1]
    return x.shape[0], x.shape[1], x.shape[2:]


def join_shape(batch: Dim, channels: Dim, space: Sequence[Dim], channels_last: bool) -> Shape:
    return (batch, *space, channels) if channels_last else (batch, channels, *space)


def to_channels_last(rank: int) -> Permutation:
    return (0, *range(2, rank), 1)


def permute_window(node: Node, axes: Permutation) -> Attrs | None:
    moves = not node.attrs["channels_last"] and axes == to_channels_last(node.rank)
    return {"channels_last": True} if moves else None


def keeps_samples(node: Node, axis: int) -> bool:
    """`Op.keeps_apart` for an operator that slides a window over each sample."""
    return axis == 0


def named_by_rank(template: str) -> Callable[[Node], str]:
    return lambda node: template.format(node.rank - 2)


def in_either_layout(evaluate: Callable[..., Array]) -> Callable[..., Array]:
    """Extend a meaning written for channels-last data to both layouts."""

    def both(x: Array, *others: Array, channels_last: bool, **attrs: Any) -> Array:
        if channels_last:
            return evaluate(x, *others, **attrs)
        return np.moveaxis(evaluate(np.moveaxis(x, 1, -1), *others, **attrs), -1, 1)

    return both


def tap_slices(axes: Sequence[Axis], counts: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """Each tap's index in a weight, and that of what it meets in padded channels-last data."""
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        spans = (
            slice(t * axis.dilation, t * axis.dilation + count * axis.stride, axis.stride)
            for t, axis, count in zip(tap, axes, counts, strict=True)
        )
        yield (..., *tap), (slice(None), *spans)


def slide(
    x: Array, axes: Sequence[Axis], fill: float, ceil_mode: bool = False
) -> Iterator[tuple[Any, Array]]:
    """Each tap's index in a weight, and what it meets at every position of channels-last data."""
    pairs = list(zip(axes, x.shape[1:-1], strict=True))
    counts = fixed(axis.positions(size, ceil_mode) for axis, size in pairs)
    widths = [fixed((axis.before, axis.after + ceil_mode * axis.stride)) for axis in axes]
    padded = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
    return ((tap, padded[index]) for tap, index in tap_slices(axes, counts))
