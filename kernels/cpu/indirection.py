"""A convolution's indirection buffer: where each tile finds its inputs, with no im2col.

Pixels that meet the padding alike share a tile. A tile has a list of runs: taps that lie next to
each other in memory are one run, and taps that only meet padding can be left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from relayq.kernels.common.kernel import Call
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value
from relayq.kernels.common.windows import PIXEL, Slide
from relayq.kernels.cpu.builder import DOT_BYTES, Builder, Index, Variable
from relayq.runtime.abi import WORD
from relayq.runtime.expressions import at_most, ceildiv, minimum, product
from relayq.runtime.program import ALIGNMENT, Address

_RUN_WORDS = 4  # bytes (0 ends a list), first step, offset, and a bit for each pixel outside
_PIXELS = ALIGNMENT  # where they start in the table, whose first word is its length
_MOST_HEIGHT = 32


class Tiling(NamedTuple):
    height: Word
    tap_bytes: Word
    skips_padding: Word  # which is right where padding adds nothing to the sums


class Run(NamedTuple):
    sources: list[Value]  # one for each pixel
    first_step: Value
    nbytes: Value


class Axis(NamedTuple):
    slide: Slide
    size: Word  # of the image
    stride: Word
    outputs: Word


class Indirection(NamedTuple):
    """The table has the pixels in the order of the tiles, and then the lists of runs.

    The pattern of a tile's first pixel is where its list starts.
    """

    table: Pointer
    padding: Pointer  # a window of the value that padding has

    @staticmethod
    def of(call: Call, slides: Sequence[Slide], tiling: Tiling, padding: Address) -> Indirection:
        """Its input and its result are (batch, *space, channels)."""
        (image,), result = call.inputs, call.results[0]
        axes = list(map(Axis, slides, image.shape[1:-1], image.strides[1:-1], result.shape[1:-1]))
        tiles = ceildiv(product(slide.positions for slide in slides), tiling.height)
        # A new kind of pixel starts where a tap enters or leaves the image.
        kinds = product(minimum(slide.positions, 2 * slide.taps + 1) for slide in slides)
        list_bytes = (math.prod(slide.taps for slide in slides) + 1) * _RUN_WORDS * WORD
        nbytes = _PIXELS + tiles * (tiling.height * PIXEL.itemsize)
        nbytes += minimum(tiles, 2 * kinds) * list_bytes
        fits = at_most(nbytes + product(result.shape[1:-1]), 2**32 - 1)
        call.require(fits, "an image is too large for a convolution: cut it into parts")
        return Indirection(call.table(IndirectionCode(len(axes)), nbytes, [tiling, *axes]), padding)

    def rows(self, v: Builder, first: Value, height: int) -> list[Value]:
        """Where the pixels of a tile lie in the result."""
        return [_field(v, self.table, first + pixel, "row") for pixel in range(height)]

    def follow(
        self, v: Builder, image: Value, first: Value, height: int, channel_offset: Value
    ) -> Iterator[Run]:
        """Runs its `for` body once, in a loop over the runs of a tile."""
        entry = Variable(self.table + _field(v, self.table, first, "pattern"))
        with v.repeat(lambda: v.load(entry.value) > 0):
            nbytes, step, offset, outside = (
                v.load(entry.value + word * WORD) for word in range(_RUN_WORDS)
            )
            entry.value += _RUN_WORDS * WORD
            start = image + channel_offset + offset
            sources = [
                Variable(start + _field(v, self.table, first + i, "offset")) for i in range(height)
            ]
            with v.when(outside > 0):
                for pixel, source in enumerate(sources):
                    source.value = (outside & 1 << pixel > 0).select(self.padding, source.value)
            yield Run([source.value for source in sources], step, nbytes)


def _place(table: Value, pixel: Index, name: str) -> tuple[Value, str]:
    assert PIXEL.fields is not None
    dtype, offset = PIXEL.fields[name][:2]
    return table + pixel * PIXEL.itemsize + (_PIXELS + offset), dtype.name


def _field(v: Builder, table: Value, pixel: Index, name: str) -> Value:
    return v.load(*_place(table, pixel, name)).cast("int64")


class _Target(NamedTuple):
    table: Pointer


@dataclass(frozen=True)
class IndirectionCode:
    """Writes the table: once if the image's size is fixed, and else in each call."""

    rank: int

    def emit(self, v: Builder) -> None:
        _Writer(v, self.rank).emit()


class _Writer:
    def __init__(self, v: Builder, rank: int) -> None:
        self.v = v
        self.tiling = v.arguments(Tiling)
        self.axes = [v.arguments(Axis) for _ in range(rank)]
        self.table = v.arguments(_Target).table
        self.pixels, self.end = Variable(v.constant(0)), Variable(v.constant(0))

    def emit(self) -> None:
        v, height = self.v, self.tiling.height
        self._list_kinds([])
        with v.repeat(lambda: self.pixels.value % height > 0):  # a short tile repeats a pixel
            last = _place(self.table, self.pixels.value - 1, "offset")[0]
            v.store(last + PIXEL.itemsize, v.load(last, "uint8", PIXEL.itemsize))
            self.pixels.value += 1
        self.end.value = self.pixels.value * PIXEL.itemsize + _PIXELS
        kind_before, runs = Variable(v.constant(-1)), Variable(v.constant(0))
        with v.loop(0, self.pixels.value, height) as first:
            kind, last = (_field(v, self.table, first + i, "pattern") for i in (0, height - 1))
            with v.when(~(kind.equals(last) & kind.equals(kind_before.value))):
                runs.value = self.end.value
                self._write_runs(first)
            kind_before.value = kind.equals(last).select(kind, -1)
            self._set(first, "pattern", runs.value)
        v.store(self.table, self.end.value)

    def _set(self, pixel: Value, name: str, value: Value) -> None:
        address, dtype = _place(self.table, pixel, name)
        self.v.store(address, value.cast(dtype))

    def _list_kinds(self, box: list[tuple[Value, Value]]) -> None:
        """The pixels of one kind fill a box. Until it has runs, a kind is its first position."""
        v, zero = self.v, self.v.constant(0)
        if len(box) == len(self.axes):
            kind = zero
            for axis, (first, _) in zip(self.axes, box, strict=True):
                kind = kind * axis.slide.positions + first
            self._list_pixels(box, kind, zero, zero)
            return
        axis, start = self.axes[len(box)], Variable(zero)
        with v.repeat(lambda: start.value < axis.slide.positions):
            end = self._next_kind(axis, start.value)
            self._list_kinds([*box, (start.value, end)])
            start.value = end

    def _next_kind(self, axis: Axis, position: Value) -> Value:
        slide, nearest = axis.slide, Variable(axis.slide.positions)
        with self.v.loop(0, slide.taps) as tap:
            for edge in (0, axis.size):
                gap = (edge - slide.start - tap * slide.tap_step).maximum(0)
                reached = (gap + slide.stride - 1) // slide.stride
                nearest.value = (
                    (reached > position).select(reached, nearest.value).minimum(nearest.value)
                )
        return nearest.value

    def _list_pixels(
        self, box: Sequence[tuple[Value, Value]], kind: Value, offset: Value, row: Value
    ) -> None:
        if not box:
            for name, value in (("offset", offset), ("pattern", kind), ("row", row)):
                self._set(self.pixels.value, name, value)
            self.pixels.value += 1
            return
        slide, _, stride, outputs = self.axes[-len(box)]
        with self.v.loop(*box[0]) as position:
            moved = offset + (slide.start + position * slide.stride) * stride
            output = slide.first_output + position * slide.output_step
            self._list_pixels(box[1:], kind, moved, row * outputs + output)

    def _write_runs(self, first: Value) -> None:
        v, (height, tap_bytes, _) = self.v, self.tiling
        starts = [v.scratch(_MOST_HEIGHT * WORD) for _ in self.axes]
        with v.loop(0, height) as pixel:
            rest = _field(v, self.table, first + pixel, "pattern")
            for (slide, *_), address in zip(self.axes[::-1], starts[::-1], strict=True):
                v.store(address + pixel * WORD, slide.start + rest % slide.positions * slide.stride)
                rest = rest // slide.positions
        tap, follows, mask_before = (Variable(v.constant(n)) for n in (0, 0, -1))
        for offset, mask in self._taps(starts, v.constant(0), v.constant(0)):
            is_kept = ~mask.equals(
                (v.constant(1) << height) - 1
            ) | self.tiling.skips_padding.equals(0)
            joins = mask.equals(mask_before.value) & offset.equals(follows.value)
            joins &= (tap_bytes % DOT_BYTES).equals(0)
            with v.when(is_kept & joins):
                run = self.table + self.end.value - _RUN_WORDS * WORD
                v.store(run, v.load(run) + tap_bytes)
            with v.when(is_kept & ~joins):
                self._write_run(
                    tap_bytes, tap.value * ((tap_bytes + DOT_BYTES - 1) // DOT_BYTES), offset, mask
                )
            tap.value, follows.value, mask_before.value = tap.value + 1, offset + tap_bytes, mask
        self._write_run(*[v.constant(0)] * _RUN_WORDS)

    def _taps(
        self, starts: Sequence[Value], offset: Value, outside: Value
    ) -> Iterator[tuple[Value, Value]]:
        """Runs its `for` body once, in a loop over the taps: their offsets, and who is outside."""
        if not starts:
            yield offset, outside
            return
        v, (slide, size, stride, _) = self.v, self.axes[-len(starts)]
        with v.loop(0, slide.taps) as tap:
            mask, step = Variable(outside), tap * slide.tap_step
            with v.loop(0, self.tiling.height) as pixel:
                at = v.load(starts[0] + pixel * WORD) + step
                mask.value |= (at.unsigned() >= size).cast("int64") << pixel
            yield from self._taps(starts[1:], offset + step * stride, mask.value)

    def _write_run(self, *words: Value) -> None:
        for word in words:
            self.v.store(self.table + self.end.value, word)
            self.end.value += WORD
