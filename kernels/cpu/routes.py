"""The way that each tile of a convolution takes through its window.

Pixels that meet the padding alike share a tile. Its route is a list of runs: taps that lie next
to each other in memory are one run, and taps that only meet padding can be left out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.strided import Pointer
from relayq.kernels.common.values import Value
from relayq.kernels.common.windows import OUTSIDE, PIXEL, Slide, window_tables
from relayq.kernels.cpu.builder import Builder, Variable
from relayq.kernels.cpu.isa import DOT_BYTES
from relayq.runtime.abi import WORD
from relayq.runtime.program import Address, round_up
from relayq.runtime.views import View

_RUN_WORDS = 4  # bytes (0 ends a route), first step, offset, and a bit for each pixel outside


class Tiling(NamedTuple):
    height: int
    tap_bytes: int
    skips_padding: bool  # which is right where padding adds nothing to the sums


class Run(NamedTuple):
    sources: list[Value]  # one for each pixel
    first_step: Value
    nbytes: Value


class Routes(NamedTuple):
    pixels: Pointer  # in the order of the tiles, each with its tile's route for a pattern
    runs: Pointer
    padding: Pointer  # a window of the value that padding has

    @staticmethod
    def of(
        slides: Sequence[Slide],
        image: View,
        result: View,
        tiling: Tiling,
        padding: Address,
        constant: Callable[[Array], Address],
    ) -> Routes:
        """Both views are (batch, *space, channels)."""
        space = (image.shape[1:-1], image.strides[1:-1], result.shape[1:-1])
        pixels, runs = _tables(tiling, tuple(slides), *space)
        return Routes(constant(pixels), constant(runs), padding)

    def rows(self, v: Builder, first: Value, height: int) -> list[Value]:
        """Where the pixels of a tile lie in the result."""
        return [self._field(v, first + pixel, "row") for pixel in range(height)]

    def follow(
        self, v: Builder, image: Value, first: Value, height: int, channel_offset: Value
    ) -> Iterator[Run]:
        """Runs its `for` body once, in a loop over the runs of a tile."""
        entry = Variable(self.runs + self._field(v, first, "pattern"))
        with v.repeat(lambda: v.load(entry.value) > 0):
            nbytes, step, offset, outside = (
                v.load(entry.value + word * WORD) for word in range(_RUN_WORDS)
            )
            entry.value += _RUN_WORDS * WORD
            start = image + channel_offset + offset
            sources = [Variable(start + self._field(v, first + i, "offset")) for i in range(height)]
            with v.when(outside > 0):
                for pixel, source in enumerate(sources):
                    source.value = (outside & 1 << pixel > 0).select(self.padding, source.value)
            yield Run([source.value for source in sources], step, nbytes)

    def _field(self, v: Builder, pixel: Value, name: str) -> Value:
        assert PIXEL.fields is not None
        dtype, offset = PIXEL.fields[name][:2]
        return v.load(self.pixels + pixel * PIXEL.itemsize + offset, dtype.name).cast("int64")


# Layers of one geometry follow each other, and sharing their tables keeps those in cache.
@functools.lru_cache(maxsize=4)
def _tables(
    tiling: Tiling, slides: tuple[Slide, ...], *space: tuple[int, ...]
) -> tuple[Array, Array]:
    pixels, patterns = window_tables(slides, *space)
    tiles = pixels[_tile_members(pixels["pattern"], tiling.height)]
    members = tiles["pattern"] // max(patterns[0].nbytes, 1)
    # Most tiles are like the one before them, and finding equal rows is slow.
    is_new = np.append(True, (members[1:] != members[:-1]).any(1))
    kinds, kind = np.unique(members[is_new], axis=0, return_inverse=True)
    bits = 1 << np.arange(tiling.height)[:, None]
    outside = ((patterns == OUTSIDE)[kinds] * bits).sum(1)
    runs, firsts = _runs(outside, patterns.max(0), tiling)
    tiles["pattern"] = firsts[kind.ravel()[is_new.cumsum() - 1], None] * _RUN_WORDS * WORD
    return tiles.ravel(), runs


def _tile_members(patterns: Array, height: int) -> Array:
    """Tiles of like pixels, in the image's order. A short one comes last, and repeats a pixel."""
    alike = np.argsort(patterns, kind="stable")
    tiles = np.pad(alike, (0, -len(alike) % height), "edge").reshape(-1, height)
    tiles[:-1] = tiles[np.argsort(tiles[:-1, height // 2])]
    return tiles


def _runs(outside: Array, offsets: Array, tiling: Tiling) -> tuple[Array, Array]:
    """The runs of all routes, and the first of each. `outside` is (routes, taps)."""
    taps, tap_steps = len(offsets), round_up(tiling.tap_bytes, DOT_BYTES) // DOT_BYTES
    adjacent = (np.diff(offsets) == tiling.tap_bytes) & (tiling.tap_bytes % DOT_BYTES == 0)
    # One more tap, which is always a run of its own, ends each route.
    starts = np.ones((len(outside), taps + 1), bool)
    starts[:, 1:taps] = ~adjacent | (outside[:, 1:] != outside[:, :-1])
    route, tap = np.nonzero(starts)
    nbytes = np.diff(tap, append=0).clip(0) * tiling.tap_bytes
    masks = np.pad(outside, ((0, 0), (0, 1)))[route, tap]
    kept = (masks != (1 << tiling.height) - 1) | (not tiling.skips_padding)
    runs = np.stack([nbytes, tap * tap_steps, np.append(offsets, 0)[tap], masks], 1)
    return runs[kept], np.searchsorted(route[kept], np.arange(len(outside)))
