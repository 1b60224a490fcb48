"""Attention for a few queries at a time, so that their scores never leave the cache.

Where the node allows it, both products run on pairs of int16, at twice the rate of float32. A
decoder's few queries would not repay that, or transposing the keys, and read both sides in place.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Dim, Node, Shape, fixed
from relayq.kernels.common.kernel import Call, Launch, launch
from relayq.kernels.common.strided import Pointer, Strided, Word, arrange
from relayq.kernels.common.values import Value, fold_each
from relayq.kernels.cpu import blocking, gemm
from relayq.kernels.cpu.builder import CACHE_LINE, Builder, Variable
from relayq.kernels.cpu.copy import copy_launches
from relayq.kernels.cpu.grid import Grid, cycles, even_share, per_task
from relayq.kernels.cpu.int16_rows import Int16RowsCode, int16_launches
from relayq.kernels.cpu.isa import FLOAT, SHORT
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.vector_loops import Combine, load_vectors
from relayq.kernels.cpu.vector_math import LOG_OF_ZERO, VectorMath
from relayq.runtime.expressions import at_most, product, where
from relayq.runtime.views import View

# The sum of a query's int16 weights, times the largest code of a value, must fit int32. Rounding
# can at most double a weight.
_WEIGHT_TOTAL, _LARGEST_VALUE, _LARGEST_INT16 = 2**17, 2**13 - 1, 2**15 - 1
_FEW_QUERIES = 3
_MOST_SUMS, _MOST_HEADS = 12, 4  # vectors and queries, in a tile that reads in place
_AHEAD_KEYS = 16


class Sizes(NamedTuple):
    depth: Word  # in words
    keys: Word
    scale: Pointer  # the lowest score follows it
    scores: Pointer  # for each thread, a tile's rows of `score_bytes`
    score_bytes: Word


@dataclass(frozen=True)
class AttentionCode:
    value_vectors: int
    ragged: bool  # the last of them may pass the values' end
    masks: int  # none, the added one, or that and `keep`
    in_int16: bool
    has_lowest: bool
    clears_nan: bool
    in_place: int = 0  # the queries of a tile, if the keys are not transposed

    def emit(self, v: Builder) -> None:
        _Attention(v, self).emit()


class _Attention:
    def __init__(self, v: Builder, code: AttentionCode) -> None:
        self.v = v
        self.code = code
        self.key_vectors, self.height = (
            (1, code.in_place) if code.in_place else v.isa.usual_tile("float32")
        )
        self.piece = v.arguments(Grid).piece(v)
        self.sizes = v.arguments(Sizes)
        self.out, self.queries, self.keys, self.values = (v.arguments(Strided) for _ in range(4))
        self.mask, self.keep = (v.arguments(Strided) if code.masks > n else None for n in range(2))
        # Of the queries, the keys and the values. A row's own scale keeps it from harming others.
        self.row_scales = [v.arguments(Strided) for _ in range(3 * code.in_int16)]

    def emit(self) -> None:
        v, piece, sizes = self.v, self.piece, self.sizes
        first = sizes.scores + v.thread * sizes.score_bytes * self.height
        scores = [first + sizes.score_bytes * row for row in range(self.height)]
        with v.loop(piece.first_row, piece.end_row, self.height) as start:
            rows = [(start + row).minimum(piece.end_row - 1) for row in range(self.height)]
            with v.loop(0, piece.end_column * FLOAT, CACHE_LINE) as line:
                for row in rows:
                    v.prefetch(self.out.at(piece.outer, row) + line)
            tops = self._score(rows, scores)
            keys = self._heeded_keys(scores, tops) if self.code.masks else sizes.keys
            self._mix_values(rows, scores, self._weigh(scores, tops, keys), keys)

    def _score(self, rows: list[Value], scores: list[Value]) -> list[Value]:
        """Store the scores, with -inf after the last key, and give each row's greatest."""
        v, outer, lanes = self.v, self.piece.outer, self.v.isa.lanes
        queries = [self.queries.at(outer, row) for row in rows]
        factors = [v.load(self.sizes.scale, "float32")] * len(rows)
        if self.code.in_int16:
            steps = (v.load(self.row_scales[0].at(outer, row), "float32") for row in rows)
            factors = [factors[0] * step for step in steps]
        tops = [Variable(v.constant(-math.inf, "float32", lanes)) for _ in rows]
        whole = self.sizes.keys - self.sizes.keys % (self.key_vectors * lanes)
        for first, end, vectors in ((0, whole, self.key_vectors), (whole, self.sizes.keys, 1)):
            with v.loop(first, end, vectors * lanes) as key:
                count = end - key if vectors == 1 else None
                if self.code.in_place:
                    self._fetch(key)
                    tile = [[self._dot_products(query, key)] for query in queries]
                else:
                    tile = self._product(queries, self.keys, self.sizes.depth, key, vectors, count)
                if self.code.in_int16:
                    key_scales = self._scales(1, key, vectors, count)
                    tile = [list(map(operator.mul, products, key_scales)) for products in tile]
                lines = zip(rows, tile, factors, scores, tops, strict=True)
                for row, products, factor, address, top in lines:
                    for i, score in enumerate(self._masked(products, factor, row, key, count)):
                        v.store(address + (key + i * lanes) * FLOAT, score)
                        top.value = top.value.maximum(score)
        return self._by_row(_folded(tops, Value.maximum))

    def _fetch(self, first: Value) -> None:
        """Ask for later keys, and for the values of these, while the core has sums to do."""
        v, outer = self.v, self.piece.outer
        for rows, start in (self.keys, first + _AHEAD_KEYS), (self.values, first):
            with v.loop(
                rows.at(outer, start), rows.at(outer, start + v.isa.lanes), CACHE_LINE
            ) as at:
                v.prefetch(at)

    def _dot_products(self, query: Value, first: Value) -> Value:
        """A lane for each key from `first` on. Those past the end repeat the last."""
        v, lanes, last = self.v, self.v.isa.lanes, self.sizes.keys - 1
        keys = [self.keys.at(self.piece.outer, (first + i).minimum(last)) for i in range(lanes)]
        totals = [Variable(v.constant(0, "float32", lanes)) for _ in keys]
        for column, count in v.blocks(0, self.sizes.depth, lanes):
            x, *others = (
                v.load(at + column * FLOAT, "float32", lanes, count) for at in (query, *keys)
            )
            for total, key in zip(totals, others, strict=True):
                total.value = x.multiply_add(key, total.value)
        return fold_each([total.value for total in totals], operator.add)

    def _masked(
        self, products: list[Value], factor: Value, row: Value, key: Value, count: Value | None
    ) -> list[Value]:
        v, vectors = self.v, len(products)

        def load(mask: Strided, dtype: str) -> list[Value]:
            return load_vectors(v, mask.at(self.piece.outer, row), dtype, key, vectors, count)

        biases = [v.constant(-0.0, "float32")] * vectors
        biases = biases if self.mask is None else load(self.mask, "float32")
        scores = [x.multiply_add(factor, bias) for x, bias in zip(products, biases, strict=True)]
        if self.keep is not None:
            scores = list(map(Value.select, load(self.keep, "bool"), scores, biases))
        if self.code.has_lowest:
            lowest = v.load(self.sizes.scale + FLOAT, "float32")
            scores = [score.maximum(lowest) for score in scores]
        if count is not None:
            scores = [v.first_lanes(count, v.isa.lanes).select(x, -math.inf) for x in scores]
        return scores

    def _heeded_keys(self, scores: list[Value], tops: list[Value]) -> Value:
        """How many keys matter: padding and causal masks leave the last ones with weights of 0."""
        v, lanes = self.v, self.v.isa.lanes
        last = Variable((self.sizes.keys - 1) & -lanes)

        def is_unheeded() -> Value:
            block = (v.load(address + last.value * FLOAT, "float32", lanes) for address in scores)
            far = [x - top < LOG_OF_ZERO for x, top in zip(block, tops, strict=True)]
            return functools.reduce(operator.and_, far).all()

        with v.when(last.value > 0), v.repeat(lambda: (last.value > 0) & is_unheeded()):
            last.value -= lanes
        return (last.value + lanes).minimum(self.sizes.keys)

    def _weigh(self, scores: list[Value], tops: list[Value], keys: Value) -> list[Value]:
        """Turn scores into weights, in place, and give what each row's result is multiplied by."""
        v, m, lanes, in_int16 = self.v, VectorMath(self.v), self.v.isa.lanes, self.code.in_int16
        zeros = v.constant(0, "float32", lanes)
        totals, scaled_totals, peaks = ([Variable(zeros) for _ in scores] for _ in range(3))
        with v.loop(0, keys, lanes) as key:
            steps = self._scales(2, key, 1, keys - key)[0] if in_int16 else None
            for row, address in enumerate(scores):
                shifted = v.load(address + key * FLOAT, "float32", lanes) - tops[row]
                weights = m.exp_of_negative(shifted, coarse=in_int16)
                totals[row].value += weights
                if steps is not None:  # each weight takes on the scale of its value
                    weights *= steps
                    scaled_totals[row].value += weights
                    peaks[row].value = peaks[row].value.maximum(weights)
                v.store(address + key * FLOAT, weights)
        sums = plain_sums = _folded(totals, operator.add)
        if in_int16:
            limits = zip(
                _folded(scaled_totals, operator.add), _folded(peaks, Value.maximum), strict=True
            )
            gains = [(_WEIGHT_TOTAL / total).minimum(_LARGEST_INT16 / top) for total, top in limits]
            sums = list(map(operator.mul, sums, gains))
            with v.loop(0, keys, lanes) as key:
                for address, gain in zip(scores, self._by_row(gains), strict=True):
                    weights = v.load(address + key * FLOAT, "float32", lanes)
                    v.store(address + key * SHORT, m.round_product(weights, gain).cast("int16"))
        # One NaN among a row's weights makes their sum NaN, and so the whole softmax.
        counts = [total > 0 if self.code.clears_nan else keys > 0 for total in plain_sums]
        return self._by_row([c.select(1 / x, 0) for c, x in zip(counts, sums, strict=True)])

    def _by_row(self, vectors: list[Value]) -> list[Value]:
        lanes = self.v.isa.lanes
        return [vectors[row // lanes].lane(row % lanes) for row in range(self.height)]

    def _scales(self, operand: int, key: Value, vectors: int, count: Value | None) -> list[Value]:
        address = self.row_scales[operand].at(self.piece.outer)
        return load_vectors(self.v, address, "float32", key, vectors, count)

    def _mix_values(
        self, rows: list[Value], weights: list[Value], scales: list[Value], keys: Value
    ) -> None:
        v, piece, lanes, vectors = self.v, self.piece, self.v.isa.lanes, self.code.value_vectors
        with v.loop(0, piece.end_column, vectors * lanes) as column:
            count = piece.end_column - column if self.code.ragged else None
            words = keys + 1 >> 1 if self.code.in_int16 else keys
            tile = self._product(weights, self.values, words, column, vectors, count)
            for row, sums, scale in zip(rows, tile, scales, strict=True):
                target = self.out.at(piece.outer, row) + column * FLOAT
                for i, total in enumerate(sums):
                    y = total * scale
                    y = scale.equals(0).select(0, y) if self.code.clears_nan else y
                    v.store(
                        target + i * lanes * FLOAT, y, None if count is None else count - i * lanes
                    )

    def _product(
        self,
        left: list[Value],
        right: Strided,
        depth: Value,
        column: Value,
        vectors: int,
        count: Value | None,
    ) -> list[list[Value]]:
        def step(k: Value) -> Pointer:
            return right.at(self.piece.outer, k) + column * FLOAT

        dtype = "int16" if self.code.in_int16 else "float32"
        tile = gemm.product(self.v, dtype, left, step, depth, vectors, count)
        return [[total.cast("float32") for total in row] for row in tile]


def _folded(rows: list[Variable], combine: Combine) -> list[Value]:
    """Vectors with a lane for each row."""
    vectors = [row.value for row in rows]
    lanes = vectors[0].lanes or 1
    return [fold_each(vectors[i : i + lanes], combine) for i in range(0, len(rows), lanes)]


class Attention(Kernel):
    ops = (ops.attention,)
    code: AttentionCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        return anchor.dtype == "float32"

    @property
    def description(self) -> str:
        return f"attention {'int16' if self.code.in_int16 else 'float32'}"

    def prepare(self) -> None:
        depth = self.anchor.inputs[0].shape[-1]
        in_int16 = self.anchor.attrs["coarse"] and isinstance(depth, int) and 0 < depth <= 512
        features = self.anchor.shape[-1]
        _, vectors = blocking.tile_shape(features, "float32", self.isa)
        vectors = min(vectors, self.isa.usual_tile("float32")[0])
        attrs, masks = self.anchor.attrs, len(self.anchor.inputs) - 3
        has_lowest = attrs["lowest"] > -math.inf
        ragged = features % (vectors * self.isa.lanes) != 0
        self.code = AttentionCode(vectors, ragged, masks, in_int16, has_lowest, attrs["clears_nan"])
        self._scale = self.constants.add(np.array([attrs["scale"], attrs["lowest"]], np.float32))

    def reads(self, position: int, view: View) -> bool:
        is_copied_anyway = position == 1 and not self.code.in_int16
        return is_copied_anyway or view.is_contiguous()

    def launches(self, call: Call) -> Iterator[Launch]:
        _, keys, _, *masks = call.inputs
        (*batch, rows, _), count = call.results[0].shape, keys.shape[-2]
        for index, mask in enumerate(masks):
            if (mask.shape or (1,))[-1] != count:
                wide = mask.broadcast_to((*mask.shape[:-1], count))
                masks[index] = _scratch(call, wide.shape, itemsize=mask.itemsize)
                yield from self._copy(wide, masks[index])
            masks[index] = masks[index].broadcast_to((*batch, rows, count))
        are_few = at_most(rows, _FEW_QUERIES) if keys.is_contiguous() else 0
        if are_few != 0:
            launches = self._in_place(call, masks)
            yield from (each._replace(tasks=where(are_few, each.tasks, 0)) for each in launches)
        if are_few != 1:
            launches = self._in_tiles(call, masks)
            yield from (each._replace(tasks=where(are_few, 0, each.tasks)) for each in launches)

    def _in_place(self, call: Call, masks: Sequence[View]) -> Iterator[Launch]:
        """Heads that share their keys are the rows of a tile, which then reads those once."""
        (queries, keys, values), (out,) = call.inputs[:3], call.results
        *batch, _, features = out.shape
        rows, heads = [out, queries, *masks], batch[-1] if batch else 1
        if not isinstance(heads, int) or any(
            x.shape[-3:-2] not in ((), (1,)) for x in (keys, values)
        ):
            heads = 1
        if heads > 1:
            order = (*range(len(batch) - 1), len(batch), len(batch) - 1, len(batch) + 1)
            rows = [x.broadcast_to((*batch, *x.shape[-2:])).transpose(order) for x in rows]
        height = -(-heads // -(-heads // _MOST_HEADS)) if heads else 1
        vectors = 1 << (_MOST_SUMS // height).bit_length() - 1
        if isinstance(features, int):
            vectors = min(vectors, max(-(-features // self.isa.lanes), 1))
        ragged = features % (vectors * self.isa.lanes) != 0
        code = replace(
            self.code, value_vectors=vectors, ragged=ragged, in_int16=False, in_place=height
        )
        return self._attend(call, code, [*rows[:2], keys, values, *rows[2:]], *keys.shape[-2:])

    def _in_tiles(self, call: Call, masks: Sequence[View]) -> Iterator[Launch]:
        queries, keys, values = call.inputs[:3]
        scales: list[View] = []
        if self.code.in_int16:
            (products,) = fixed(self.anchor.inputs[0].shape[-1:])
            largest = min(math.isqrt((2**31 - 1) // products), _LARGEST_INT16)
            queries = yield from _to_int16(call, queries, largest, scales)
            keys = yield from _to_int16(call, keys, largest, scales)
            values = yield from _to_int16(call, values, _LARGEST_VALUE, scales, pairs_rows=True)
        *batch, count, depth = keys.shape
        transposed = _scratch(call, (*batch, depth, count), _pitch(count))
        order = (*range(len(batch)), len(batch) + 1, len(batch))
        yield from self._copy(keys.transpose(order), transposed)
        operands = [*call.results, queries, transposed, values, *masks, *scales]
        yield from self._attend(call, self.code, operands, count, depth)

    def _attend(
        self, call: Call, code: AttentionCode, operands: Sequence[View], count: Dim, depth: Dim
    ) -> Iterator[Launch]:
        *batch, rows, features = operands[0].shape
        height = code.in_place or self.isa.usual_tile("float32")[1]
        scores = call.scratch(call.threads * height * _pitch(count) * FLOAT)
        sizes = Sizes(depth, count, self._scale.address, scores, _pitch(count) * FLOAT)
        views = [x.broadcast_to((*batch, *x.shape[-2:])) for x in operands]
        row_cost = product((count, depth + features, cycles(1 / 24)))
        for shape, strided in arrange((*batch, rows), views, keep_rows=True):
            grid = Grid.of(shape, features, even_share(rows, per_task(row_cost), height), features)
            yield launch(code, grid.tasks, grid, sizes, *strided)

    def _copy(self, source: View, target: View) -> Iterable[Launch]:
        return () if 0 in target.shape else copy_launches(source, target, self.isa.lanes)


def _pitch(keys: Dim) -> Dim:
    """Keys lie along the lanes. An odd number of cache lines to a row spreads the rows evenly."""
    return (keys + 15) // 32 * 32 + 16


def _to_int16(
    call: Call, source: View, largest_code: int, scales: list[View], *, pairs_rows: bool = False
) -> Generator[Launch, None, View]:
    """Gives the words, and adds their scales to `scales`."""
    *batch, rows, columns = source.shape
    shape = ((rows + 1) // 2, columns) if pairs_rows else (rows, (columns + 1) // 2)
    words = _scratch(call, (*batch, *shape))
    scales.append(_scratch(call, (*batch, rows, 1)))
    yield from int16_launches(Int16RowsCode(pairs_rows), source, words, scales[-1], largest_code)
    return words


def _scratch(call: Call, shape: Shape, pitch: Dim | None = None, itemsize: int = FLOAT) -> View:
    """Rows that start `pitch` items apart."""
    padded = (*shape[:-1], shape[-1] if pitch is None else pitch)
    whole = View.dense(call.scratch(product((*padded, itemsize))).buffer, padded, itemsize)
    return whole.slice((0,) * len(shape), shape)
