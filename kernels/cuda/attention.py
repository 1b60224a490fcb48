"""Attention with a running softmax, so that scores never reach memory.

Keys and values are read in place. All of a block read the same ones, which the cache serves.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Node, fixed
from relayq.kernels.common.kernel import Call, Launch
from relayq.kernels.common.strided import Pointer, Strided, Word, arrange
from relayq.kernels.cuda.epilogue import load_columns
from relayq.kernels.cuda.kernel import (
    PACK,
    WARP,
    Code,
    FoldCode,
    Items,
    Kernel,
    Machine,
    Place,
    Values,
    is_aligned,
    own_item,
    width_for,
)
from relayq.runtime.expressions import ceildiv
from relayq.runtime.views import View

# A query and a thread's share of its result stay in registers.
MAX_DEPTH, MAX_FEATURES, REGISTERS = 128, 64, 160
# The rows and columns of an `mma`'s result, and the keys that a warp takes in a step.
QUERIES, COLUMNS, STEP_KEYS = 16, 8, 32


class Running(NamedTuple):
    top: Values
    weight: Values  # the sum of exp(score - top)
    sums: list[Values]


class Heads(NamedTuple):
    items: Items
    steps: Word  # the keys
    rows: Word  # the queries
    scale: Pointer  # the lowest score follows it
    mask_stride: Word
    keep_stride: Word
    result: Strided
    queries: Strided
    keys: Strided
    values: Strided
    mask: Strided
    keep: Strided


def _rebased(m: Machine, old_top: Values, top: Values, scores: Values) -> tuple[Values, Values]:
    """The factor for what has been summed so far, and the weights of new scores."""
    # While every key so far is masked, the top is -inf, and subtracting it would give NaN.
    level = m.where(top > -math.inf, top, m.zeros_like(top))
    return m.exp(old_top - level), m.exp(scores - level)


@dataclass(frozen=True)
class Masking:
    """What a node does to its scores and its weights, beside the scale and the softmax."""

    masks: int  # none, the added one, or that and `keep`
    has_lowest: bool
    clears_nan: bool

    def score(self, m: Machine, a: Heads, row: Place, key: Values, product: Values) -> Values:
        score = product * m.load(a.scale, "float32")
        if self.masks > 1:
            kept = m.load(row.row_of(a.keep) + key * a.keep_stride, "uint8") > 0
            score = m.where(kept, score, m.zeros_like(score))
        if self.masks:
            score = score + m.load(row.row_of(a.mask) + key * a.mask_stride, "float32")
        return m.maximum(score, m.load(a.scale + 4, "float32")) if self.has_lowest else score

    def mean(self, m: Machine, a: Heads, sums: Values, weight: Values) -> Values:
        """The weight is NaN if any score is, and 0 if every key is hidden."""
        y = sums * m.where(a.steps > 0, 1 / weight, weight)
        return m.where(weight > 0, y, m.zeros_like(y)) if self.clears_nan else y


@dataclass(frozen=True)
class AttentionCode(FoldCode):
    """A step is one key. An item is `width` features of a query, moved `pack` at a time."""

    Record = Heads
    depth: int
    masking: Masking
    pack: int

    def start(self, m: Machine, a: Heads, place: Place) -> Running:
        sums = [m.constant(0, "float32", self.pack)] * (self.width // self.pack)
        return Running(m.constant(-math.inf, "float32"), m.constant(0, "float32"), sums)

    def add(self, m: Machine, a: Heads, place: Place, total: Running, step: Values) -> Running:
        query, key = place.row_of(a.queries), a.keys.at(place[:3], step)
        products = m.constant(0, "float32", self.pack)
        for column in range(0, self.depth, self.pack):
            products = m.fma(self.read(m, query, column), self.read(m, key, column), products)
        product = functools.reduce(operator.add, m.lanes(products))
        score = self.masking.score(m, a, place, step, product)
        top = m.maximum(total.top, score)
        decay, weight = _rebased(m, total.top, top, score)
        values = a.values.at(place[:3], step)
        sums = [
            m.fma(self.read(m, values, place.column + i * self.pack), weight, sums * decay)
            for i, sums in enumerate(total.sums)
        ]
        return Running(top, m.fma(total.weight, decay, weight), sums)

    def close(self, m: Machine, a: Heads, place: Place, total: Running) -> None:
        for i, sums in enumerate(total.sums):
            y = self.masking.mean(m, a, sums, total.weight)
            m.store(place.row_of(a.result) + (place.column + i * self.pack) * 4, y)

    def read(self, m: Machine, row: Values, column: Values) -> Values:
        return load_columns(m, row, column, "float32", self.pack)


@dataclass(frozen=True)
class TensorAttentionCode(Code):
    """On tensor cores. An item is `width` features of 16 queries, and takes a warp.

    Lane 4g + t has queries g and g + 8, and of each 8 keys the scores of 2t and 2t + 1. The order
    of a sum's terms and of a product's columns is free, so a lane's loads are all whole packs.
    """

    Record = Heads
    depth: int
    masking: Masking

    def source(self, m: Machine) -> Callable[[Any], None]:
        item = m.inline(lambda m: own_item(m) // WARP)
        locate = m.inline(lambda m, a, index: a.items.place(index, self.width))
        start, add, close = map(m.inline, (self.start, self.add, self.close))

        def kernel(a: Heads) -> None:
            index = item()
            if index < a.items.total:
                place = locate(a, index)
                queries, totals = start(a, place)
                for key in range(0, a.steps, STEP_KEYS):
                    totals = add(a, place, queries, totals, key)
                close(a, place, totals)

        return kernel

    def _rows(self, m: Machine, a: Heads, place: Place) -> list[Place]:
        """Queries past the last are copies of it, and store the same result in the same place."""
        first = place.row * QUERIES + m.thread() % WARP // 4
        return [place._replace(row=m.minimum(first + i, a.rows - 1)) for i in (0, QUERIES // 2)]

    def _words(self, m: Machine, row: Values) -> list[Values]:
        """The lane's quarter of a query or a key."""
        return _floats(m, row + m.thread() % 4 * PACK * 4, range(0, self.depth, 4 * PACK))

    def start(self, m: Machine, a: Heads, place: Place) -> list[Values]:
        rows = [self._words(m, x.row_of(a.queries)) for x in self._rows(m, a, place)]
        queries = [_fragment(m, rows, i) for i in range(0, self.depth // 4, 2)]
        zero = m.constant(0, "float32")
        running = Running(m.constant(-math.inf, "float32"), zero, [zero] * (self.width // 4))
        return [queries, [running, running]]

    def add(
        self, m: Machine, a: Heads, place: Place, queries: Values, totals: Values, first: Values
    ) -> list[Running]:
        keys = [first + m.thread() % 4 * 2 + (i // 2 * 8 + i % 2) for i in range(STEP_KEYS // 4)]
        products = self._products(m, a, place, queries, first)
        rebased, weights = [], []
        for row, total, terms in zip(self._rows(m, a, place), totals, products, strict=True):
            scores = [self._score(m, a, row, *pair) for pair in zip(keys, terms, strict=True)]
            top = _of_four_lanes(m, m.maximum, functools.reduce(m.maximum, scores, total.top))
            decay, new = _rebased(m, total.top, top, m.pack(scores))
            weight = functools.reduce(operator.add, m.lanes(new), total.weight * decay)
            rebased.append(Running(top, weight, [x * decay for x in total.sums]))
            weights.append(m.lanes(new))
        sums = self._mix(m, a, place, keys, weights, _tiles(m, [x.sums for x in rebased]))
        return [total._replace(sums=own) for total, own in zip(rebased, sums, strict=True)]

    def _products(
        self, m: Machine, a: Heads, place: Place, queries: Values, first: Values
    ) -> Values:
        numbers = (first + m.thread() % WARP // 4 + i for i in range(0, STEP_KEYS, COLUMNS))
        keys = [self._words(m, a.keys.at(place[:3], m.minimum(n, a.steps - 1))) for n in numbers]
        tiles = [m.constant(0, "float32", PACK)] * len(keys)
        for i, query in enumerate(queries):
            tiles = _add_products(m, query, [key[2 * i : 2 * i + 2] for key in keys], tiles)
        return _by_row(m, tiles)

    def _score(self, m: Machine, a: Heads, row: Place, key: Values, product: Values) -> Values:
        score = self.masking.score(m, a, row, m.minimum(key, a.steps - 1), product)
        return m.where(key < a.steps, score, m.constant(-math.inf, "float32"))

    def _mix(
        self, m: Machine, a: Heads, place: Place, keys: Values, weights: Values, tiles: Values
    ) -> Values:
        own = (place.column + m.thread() % WARP // 4 * PACK) * 4
        rows = (a.values.at(place[:3], m.minimum(key, a.steps - 1)) + own for key in keys)
        values = [_floats(m, row, range(0, self.width, COLUMNS * PACK)) for row in rows]
        for i in range(0, len(keys), 2):
            pairs = list(zip(*values[i : i + 2], strict=True))
            tiles = _add_products(m, _fragment(m, weights, i), pairs, tiles)
        return _by_row(m, tiles)

    def close(self, m: Machine, a: Heads, place: Place, totals: Values) -> None:
        own = (place.column + m.thread() % 4 * 2 * PACK) * 4
        for row, total in zip(self._rows(m, a, place), totals, strict=True):
            weight = _of_four_lanes(m, operator.add, total.weight)
            for run, side in itertools.product(range(0, len(total.sums), 2 * PACK), range(2)):
                pack = m.pack(total.sums[run + side : run + 2 * PACK : 2])
                y = self.masking.mean(m, a, pack, weight)
                m.store(row.row_of(a.result) + own + (run + side) * PACK * 4, y)


def _floats(m: Machine, row: Values, columns: range) -> list[Values]:
    return [x for column in columns for x in m.lanes(m.load(row + column * 4, "float32", PACK))]


def _fragment(m: Machine, rows: Values, i: int) -> Values:
    """Two words of each of a lane's two rows, as `mma` takes its first operand."""
    return m.pack([row[word] for word in (i, i + 1) for row in rows])


def _tiles(m: Machine, rows: Values) -> list[Values]:
    upper, lower = rows
    return [m.pack(upper[i : i + 2] + lower[i : i + 2]) for i in range(0, len(upper), 2)]


def _by_row(m: Machine, tiles: Values) -> list[list[Values]]:
    return [[x for tile in tiles for x in m.lanes(tile)[i : i + 2]] for i in (0, 2)]


def _add_products(m: Machine, first: Values, pairs: Values, tiles: Values) -> list[Values]:
    """Tensor cores read 11 bits of a float. Two more products, of what they drop, make it 21."""
    rests = [[x - m.tf32(x) for x in pair] for pair in pairs]
    for left, right in ((first - m.tf32(first), pairs), (first, rests), (first, pairs)):
        tiles = [m.mma(left, *pair, tile) for pair, tile in zip(right, tiles, strict=True)]
    return list(tiles)


def _of_four_lanes(m: Machine, combine: Callable[..., Values], x: Values) -> Values:
    for distance in (1, 2):
        x = combine(x, m.exchange(x, distance))
    return x


class Attention(Kernel):
    ops = (ops.attention,)
    code: AttentionCode | TensorAttentionCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        depth, features = anchor.inputs[0].shape[-1], anchor.shape[-1]
        known = isinstance(depth, int) and depth <= MAX_DEPTH and isinstance(features, int)
        return known and anchor.dtype == "float32"

    def prepare(self) -> None:
        depth, features = fixed((self.anchor.inputs[0].shape[-1], self.anchor.shape[-1]))
        self._pack = width_for(depth, features)
        attrs, masks = self.anchor.attrs, len(self.anchor.inputs) - 3
        masking = Masking(masks, attrs["lowest"] > -math.inf, attrs["clears_nan"])
        fits_mma = depth and depth % (4 * PACK) == features % (COLUMNS * PACK) == 0
        if self.card.tensor_cores and fits_mma:
            width = math.gcd(features, MAX_FEATURES if depth <= MAX_FEATURES else COLUMNS * PACK)
            self.code = TensorAttentionCode(self.epilogue, width, depth, masking)
        else:
            widths = range(self._pack, min(MAX_FEATURES, REGISTERS - depth) + 1, self._pack)
            width = max(n for n in widths if features % n == 0)
            self.code = AttentionCode(self.epilogue, width, depth, masking, self._pack)
        self._scale = self.constants.add(np.array([attrs["scale"], attrs["lowest"]], np.float32))
        self._no_mask = self.constants.add(np.zeros((), np.float32))

    def reads(self, position: int, view: View) -> bool:
        return position >= 3 or (view.is_contiguous() and self.allows_outer_axes(view))

    def allows_outer_axes(self, view: View) -> bool:
        return is_aligned(view, self._pack * view.itemsize)

    def launches(self, call: Call) -> Iterator[Launch]:
        *batch, rows, features = call.results[0].shape
        operands = [x.broadcast_to((*batch, *x.shape[-2:])) for x in call.inputs[:3]]
        keys, given = operands[1].shape[-2], (*call.inputs[3:], self._no_mask, self._no_mask)
        mask, keep = (x.broadcast_to((*batch, rows, keys)) for x in given[:2])
        views, strides = (
            [*call.results, *operands, mask, keep],
            (mask.strides[-1], keep.strides[-1]),
        )
        together, threads = (1, 1) if isinstance(self.code, AttentionCode) else (QUERIES, WARP)
        for (*outer, _), strided in arrange((*batch, rows), views, keep_rows=True):
            items = self.items((*outer, ceildiv(rows, together)), features)
            record = Heads(items, keys, rows, self._scale.address, *strides, *strided)
            yield self.code.launch(record, threads)
