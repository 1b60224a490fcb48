"""Exact sums of bytes on AVX2 for any inputs, by keeping the weights small.

AVX2's `vpmaddubsw` adds two products in 16 bits, and a *chain* of two steps may be added up before
it is widened. That is safe while the weights of each sign that meet in one sum add up to 128 or
less. What they have beyond that is a *residual*, added by extra steps in which each column picks
the two inputs that it needs from a window of the row.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value
from relayq.kernels.cpu.avx2 import avx2, byte_pairs, widened
from relayq.kernels.cpu.builder import DOT_BYTES, Builder
from relayq.kernels.cpu.indirection import Run
from relayq.kernels.cpu.microkernel import LayerWeights, Microkernel, Packed, Tile
from relayq.runtime.program import round_up
from relayq.runtime.views import ConstantPool

if TYPE_CHECKING:
    from relayq.kernels.cpu.isa import Isa

# Weights of one sign may add up to this, for their products with any uint8 codes to fit int16.
_SHORT_SUM_WEIGHT = 128

# The time of a step, by the length of its chain, against that of an extra step.
_STEP_COSTS = {1: 1.1, 2: 0.9}
_WIDENING_COST = 1.85  # of a step that widens the bytes first, and so leaves no residuals
_SAMPLED_PANELS = 4
_WINDOWS = (16, 8, 4)  # bytes; a shuffle reaches no further than the first
_INDEX = 4  # bytes


def dot_small_bytes(total: Value, codes: Sequence[Value], weights: Sequence[Value]) -> Value:
    """A chain of steps, whose sums in each half of a word must fit 16 bits."""
    first, *others = (byte_pairs(a, w) for a, w in zip(codes, weights, strict=True))
    return total + widened(sum(others, first))


def window_bytes(tap_bytes: int) -> int:
    """A window stays within one tap, since the next may lie elsewhere."""
    return next(size for size in _WINDOWS if size <= tap_bytes)


def best_chain(panels: Array, tap_bytes: int) -> int:
    """The quickest length for these int8 panels, or 0 if they are better widened."""
    some = panels[:: -(-len(panels) // _SAMPLED_PANELS)]
    costs = {0: _WIDENING_COST}
    for chain, cost in _STEP_COSTS.items():
        if chain == 1 or tap_bytes % (chain * DOT_BYTES) == 0:  # a run may start at any tap
            costs[chain] = cost + _Cuts(some, chain, tap_bytes).extras.mean()
    return min(costs, key=costs.__getitem__)


class _Cuts:
    """What each too large sum loses, and the extra steps that make up for it."""

    def __init__(self, panels: Array, chain: int, tap_bytes: int) -> None:
        count, steps, width = len(panels), panels.shape[1] - 1, panels.shape[2]  # after the sums
        self.places, self.weights = _excess(panels, chain)
        word, byte = np.divmod(self.places, DOT_BYTES)
        step, self.columns = np.divmod(word, width)
        panel, step = np.divmod(step, steps + 1)
        depth = (step - 1) * DOT_BYTES + byte
        window, pitch = window_bytes(tap_bytes), round_up(tap_bytes, DOT_BYTES)
        in_tap = depth % pitch
        self.picks = in_tap - np.minimum(in_tap // window * window, tap_bytes - window)
        self.starts = panel * steps - (self.picks - depth) // DOT_BYTES
        # A tap's last window ends with it, so it may start within the word before its step's.
        words = np.arange(steps) * DOT_BYTES
        self.offsets = words - np.maximum(words % pitch + window - tap_bytes, 0)
        self.ranks = _ranks(self.starts * width + self.columns)
        self.extras = np.zeros(count * steps, np.int32)  # of the window that starts at each step
        for turn in range(0, self.ranks.max(initial=0) + 1, 2):
            self.extras[self.starts[self.ranks == turn]] += 1


class Residuals(NamedTuple):
    # For each extra step, a vector of picks and one of weights. Half `h` of a word is vector `h`'s.
    vectors: Pointer
    offsets: Pointer  # where each one's window starts, in the depth
    firsts: Pointer  # for each step of each panel, the number of extra steps before it
    panel_steps: Word
    panel_extras: Word  # on average

    @staticmethod
    def split(
        panels: Array, chain: int, tap_bytes: int, lanes: int, constants: ConstantPool
    ) -> tuple[Array, Residuals]:
        """Int8 panels without their residuals, and the residuals."""
        kept, steps = panels.copy(order="C"), panels.shape[1] - 1
        cuts = _Cuts(kept, chain, tap_bytes)
        np.subtract.at(kept.view(np.int8).ravel(), cuts.places, cuts.weights.astype(np.int8))
        firsts = np.append(0, cuts.extras.cumsum())
        vectors = np.zeros((firsts[-1], 2, lanes, 2, 2), np.int8)
        half, lane = np.divmod(cuts.columns, lanes)
        extra = firsts[cuts.starts] + cuts.ranks // 2
        vectors[extra, :, lane, half, cuts.ranks % 2] = np.stack([cuts.picks, cuts.weights], 1)
        offsets = np.tile(cuts.offsets, len(kept)).repeat(cuts.extras)
        tables = (vectors, offsets.astype(np.int32), firsts.astype(np.int32))
        return kept, Residuals._make(
            [*(constants.add(x).address for x in tables), steps, -(-len(vectors) // len(kept))]
        )

    def add(self, tile: Tile, run: Run, window: int) -> None:
        """Takes the extra steps of a run of inputs."""
        v = tile.v
        lanes, size = v.isa.lanes, 2 * v.isa.lanes * DOT_BYTES
        at = self.firsts + (tile.panel * self.panel_steps + run.first_step) * _INDEX
        start, end = (_index(v, at + skip * _INDEX) for skip in (0, run.nbytes // DOT_BYTES))
        with v.loop(start, end) as extra:
            offset = _index(v, self.offsets + extra * _INDEX) - run.first_step * DOT_BYTES
            both = v.load(self.vectors + extra * size, "int32", 2 * lanes)
            v.prefetch(self.vectors + (extra + self.panel_extras) * size)
            for row, source in zip(tile.totals, run.sources, strict=True):
                words = v.load(source + offset, "int32", window // DOT_BYTES)
                codes = words.shuffle([lane % (window // DOT_BYTES) for lane in range(lanes)])
                products = _picked_pairs(v, codes, both.part(0, lanes), both.part(lanes, lanes))
                for total, product in zip(row, products, strict=False):
                    total.value += product


@dataclass(frozen=True)
class SmallWeights(Microkernel):
    length: int = 1  # the steps that are summed in 16 bits
    window: int = DOT_BYTES

    records = (Residuals,)
    spans_panels = False

    def pack(self, layer: LayerWeights, isa: Isa, constants: ConstantPool) -> Packed:
        panels, tap_bytes = layer.panels, layer.tap_bytes
        kept, residuals = Residuals.split(panels, self.length, tap_bytes, isa.lanes, constants)
        return Packed(constants.add(kept), (residuals,))

    def dot(self, isa: Isa, total: Value, inputs: Value, weights: Value) -> Value:
        return dot_small_bytes(total, [inputs], [weights])

    def accumulate(self, tile: Tile, run: Run) -> None:
        if self.length == 1:
            super().accumulate(tile, run)
        else:
            for offset in tile.pairs_of_steps(run):
                self._two_steps(tile, run, offset)
        (residuals,) = tile.arguments
        residuals.add(tile, run, self.window)

    def _two_steps(self, tile: Tile, run: Run, offset: Value) -> None:
        v, steps = tile.v, (self.next_weights(tile), self.next_weights(tile))
        for row, source in zip(tile.totals, run.sources, strict=True):
            words = [v.load(source + offset + skip, "int32") for skip in (0, DOT_BYTES)]
            codes = [word.splat(v.isa.lanes) for word in words]
            for total, links in zip(row, zip(*steps, strict=True), strict=True):
                total.value = dot_small_bytes(total.value, codes, links)


def _picked_pairs(v: Builder, codes: Value, picks: Value, weights: Value) -> tuple[Value, Value]:
    """For each half of a word, its two small weights times the two codes that it picks."""
    picked = avx2("pshuf.b", "uint8", codes.view("uint8"), picks.view("uint8"))
    pairs, low_only = byte_pairs(picked, weights), v.constant(1, "int32", v.isa.lanes)
    return avx2("pmadd.wd", "int32", pairs, low_only.view("int16")), pairs.view("int32") >> 16


def _excess(panels: Array, chain: int) -> tuple[Array, Array]:
    """The bytes to cut, and by how much. No cut is over half the limit, so any two are safe."""
    weights = np.ascontiguousarray(panels).view(np.int8)
    _, steps, step_bytes = weights.shape
    pairs = weights.view(np.int16)[:, 1:]
    low, high = pairs << 8 >> 8, pairs >> 8
    members = (np.arange(chain)[:, None] * step_bytes + np.arange(2)).ravel()
    places, cuts = [np.empty(0, np.intp)], [np.empty(0, np.int16)]
    for sign, keep in ((1, np.maximum), (-1, np.minimum)):
        sums = keep(low, 0) + keep(high, 0)
        sums = functools.reduce(np.add, (sums[:, link::chain] for link in range(chain))) * sign
        found = np.flatnonzero(sums > _SHORT_SUM_WEIGHT)
        panel, group, pair = np.unravel_index(found, sums.shape)
        firsts = (panel * steps + 1 + group * chain) * step_bytes + 2 * pair
        excess = sums.ravel()[found] - _SHORT_SUM_WEIGHT
        sizes = weights.ravel()[firsts[:, None] + members].astype(np.int16) * sign
        while len(excess):
            largest = np.arange(len(excess)), sizes.argmax(1)
            cut = np.minimum(np.minimum(excess, sizes[largest]), _SHORT_SUM_WEIGHT // 2)
            places.append(firsts + members[largest[1]])
            cuts.append(cut * sign)
            sizes[largest] -= cut
            firsts, sizes, excess = (x[excess > cut] for x in (firsts, sizes, excess - cut))
    return np.concatenate(places), np.concatenate(cuts)


def _ranks(keys: Array) -> Array:
    """How many equal keys come before each."""
    order = np.argsort(keys, kind="stable")
    places, ranks = np.arange(len(keys)), np.empty(len(keys), np.intp)
    ranks[order] = places - np.maximum.accumulate(places * (np.diff(keys[order], prepend=-1) > 0))
    return ranks


def _index(v: Builder, address: Value) -> Value:
    return v.load(address, "uint32").cast("int64")
