"""AVX2's quickest exact product of bytes, for layers wide enough to repay packing the inputs.

`vpmaddubsw` adds two products in 16 bits, and widening that sum takes a multiplier too. So a
*chain* of four steps is added up before it is widened. No weights make that safe alone, but
most inputs are small, and packing proves it for each chain of a row, by the Cauchy-Schwarz bound.

Where the proof fails, the chain's large words *spill*: they keep their low four bits, and the high
four take an extra step. That is always safe, so the data decide the time and never the result.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.kernels.common.strided import Pointer, Word
from relayq.kernels.common.values import Value, concatenate, interleave
from relayq.kernels.cpu.avx2 import avx2, byte_pairs, widened
from relayq.kernels.cpu.builder import DOT_BYTES, Variable
from relayq.kernels.cpu.indirection import Run
from relayq.kernels.cpu.microkernel import LayerWeights, Packed, PackingMicrokernel, Room, Tile
from relayq.runtime.views import ConstantPool

if TYPE_CHECKING:
    from relayq.kernels.cpu.isa import Isa

STEPS = 4
CHAIN = STEPS * DOT_BYTES  # of a row's inputs
HEIGHT = 6
_VECTOR = 2 * CHAIN
_LARGEST_SUM = 2**15 - 1
_CLIPPED = 255 * 127  # what an input adds to the squares if it is too large for a signed byte
_LOW_SQUARES = 2 * 15**2  # the most that a pair keeps when it spills
_CENTRING_BYTES = 128  # the mean of so many inputs is near enough to that of their row

# A packed chain has the inputs of each row, each row's start, and where its weights are.
_STARTS, _WEIGHTS, _RECORD = HEIGHT * CHAIN, HEIGHT * (CHAIN + DOT_BYTES), 128
# A spill has a word of inputs, its start, where its row's sums are, and where its weights are.
_SPILL_START, _SPILL_ROW, _SPILL_WEIGHTS, _SPILL = 4, 8, 12, 16


class Limits(NamedTuple):
    table: Pointer  # for each chain, the most for its squares, and the two extreme pairs of weights
    chains: Word
    zero_point: Word


class PackedInputs(NamedTuple):
    records: Value
    end: Value
    spills: Value
    spills_end: Value
    offsets: list[Value]  # of each row's centre from the zero point


@dataclass(frozen=True)
class Chains(PackingMicrokernel):
    """After a ReLU the codes are small as they are. Others are so about a centre, and signed.

    The weights, plus 128, are then the unsigned side. A sum starts at -128 times that of its inputs
    and may wrap on the way, but a pair of products must be proved not to saturate.
    """

    is_signed: bool = False
    finds_centres: bool = False  # else each is the zero point, and padding adds nothing

    records = (Limits,)

    def pack(self, layer: LayerWeights, isa: Isa, constants: ConstantPool) -> Packed:
        """The first step has the sum of each column, for the share of a row's centre."""
        weights = _by_chain(layer)
        count, chains, _, width, _ = weights.shape
        panels = np.empty((count, 1 + chains * STEPS, width), np.int32)
        stored = weights.view(np.uint8) ^ np.uint8(128 * self.is_signed)
        panels[:, 1:] = stored.view(np.int32).reshape(count, -1, width)
        table, panels[:, 0] = _limits_and_sums(weights, self.is_signed)
        limits = Limits(constants.add(table).address, chains, layer.zero_point)
        return Packed(constants.add(panels), (limits,))

    def may_skip(self, zero_point: int, isa: Isa) -> bool:
        return not self.finds_centres

    def input_bytes(self, steps: int) -> int:
        return steps // STEPS * _RECORD + steps * HEIGHT * _SPILL

    def pack_inputs(
        self, room: Room, height: int, vectors: int, runs: Iterator[Run]
    ) -> PackedInputs:
        packer = _Packer(self, room, height, vectors)
        for run in runs:
            packer.add(run)
        return packer.packed()

    def multiply(self, tile: Tile, inputs: PackedInputs) -> None:
        """The sums lie in memory: a chain's weights take the registers, and a spill picks a row."""
        v, lanes, first = tile.v, tile.v.isa.lanes, tile.weights.value
        row_bytes = len(tile.totals[0]) * _VECTOR
        sums = v.scratch(len(tile.totals) * row_bytes)
        for row, (totals, offset) in enumerate(zip(tile.totals, inputs.offsets, strict=True)):
            v.store(sums + row * row_bytes, concatenate([x.value * offset for x in totals]))

        def index(address: Value) -> Value:
            return v.load(address, "uint32").cast("int64")

        def weights_at(place: Value, steps: int) -> list[list[Value]]:
            tile.weights.value = first + index(place)
            return [self.next_weights(tile) for _ in range(steps)]

        def add(to: Value, words: Value, start: Value, steps: list[list[Value]], by: int) -> None:
            codes = [v.load(words + n * DOT_BYTES, "int32").splat(lanes) for n in range(len(steps))]
            begun = v.load(start, "int32") if self.is_signed else v.constant(0, "int32")
            for n, weights in enumerate(zip(*steps, strict=True)):
                sides = (weights, codes) if self.is_signed else (codes, weights)
                shorts = sum(map(byte_pairs, *sides), begun.splat(lanes).view("int16"))
                at = to + n * _VECTOR
                v.store(at, v.load(at, "int32", lanes) + widened(shorts, by))

        with v.loop(inputs.records, inputs.end, _RECORD) as record:
            steps = weights_at(record + _WEIGHTS, STEPS)
            tile.prefetch(STEPS)
            for row in range(len(tile.totals)):
                start = record + (_STARTS + row * DOT_BYTES)
                add(sums + row * row_bytes, record + row * CHAIN, start, steps, 1)
        with v.loop(inputs.spills, inputs.spills_end, _SPILL) as spill:
            steps = weights_at(spill + _SPILL_WEIGHTS, 1)
            add(sums + index(spill + _SPILL_ROW), spill, spill + _SPILL_START, steps, 16)
        for row, totals in enumerate(tile.totals):
            for n, total in enumerate(totals):
                total.value = v.load(sums + (row * row_bytes + n * _VECTOR), "int32", lanes)


class _Packer:
    """Takes a chain of every row at a time, two rows to a vector."""

    def __init__(self, kind: Chains, room: Room, height: int, vectors: int) -> None:
        v = self.v = room.v
        (self.limits,) = room.arguments
        self.kind, self.height, self.row_bytes = kind, height, vectors * _VECTOR
        self.first_record = room.address
        self.first_spill = room.address + self.limits.chains * _RECORD
        self.record, self.spill = Variable(self.first_record), Variable(self.first_spill)
        # For the rows that spill to read again.
        self.codes, self.centres, self.squares = (v.scratch(_STARTS) for _ in range(3))

    def packed(self) -> PackedInputs:
        offsets = [self.v.constant(0, "int32")] * self.height
        if self.kind.finds_centres:
            centres = (self.v.load(self.centres + n * CHAIN, "uint8") for n in range(self.height))
            offsets = [(x.cast("int64") - self.limits.zero_point).cast("int32") for x in centres]
        spills = (self.first_spill, self.spill.value)
        return PackedInputs(self.first_record, self.record.value, *spills, offsets)

    def add(self, run: Run) -> None:
        v, zero_point = self.v, self.limits.zero_point.cast("uint8")
        centres = [zero_point.splat(_VECTOR)] * -(-self.height // 2)
        if self.kind.finds_centres:
            centres = self._means(run)
        if self.kind.is_signed:
            v.store(self.centres, concatenate(centres))
        with v.loop(0, run.nbytes, CHAIN) as at:
            codes = self._rows(run, at.minimum(run.nbytes - CHAIN))  # a last chain starts early
            self._pack(codes, centres, (run.first_step * DOT_BYTES + at) // CHAIN)

    def _rows(self, run: Run, at: Value) -> list[Value]:
        rows = [self.v.load(source + at, "uint8", CHAIN) for source in run.sources]
        return list(map(concatenate, zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)))

    def _means(self, run: Run) -> list[Value]:
        """Each row's, in every byte of its half."""
        v, count = self.v, run.nbytes.minimum(_CENTRING_BYTES) & -CHAIN
        totals = [Variable(v.constant(0, "int64", 4)) for _ in range(0, self.height, 2)]
        with v.loop(0, count, CHAIN) as at:
            for total, codes in zip(totals, self._rows(run, at), strict=True):
                total.value += avx2("psad.bw", "int64", *codes.pair(0))
        share = (2**16 / count.cast("float32")).cast("int32")
        shorts = ((x.value + x.value.shuffle([1, 0, 3, 2])).view("int32") * share for x in totals)
        return [x.view("uint8").shuffle([2] * CHAIN + [CHAIN + 2] * CHAIN) for x in shorts]

    def _pack(self, codes: list[Value], centres: list[Value], chain: Value) -> None:
        v, record, inputs = self.v, self.record.value, codes
        entry = self.limits.table + chain * (3 * CHAIN)
        most, *extremes = (_twice(v.load(entry + n * CHAIN, "uint16", 8)) for n in range(3))
        if self.kind.is_signed:
            inputs = [
                (x ^ 128).view("int8").intrinsic("ssub.sat", centre ^ 128)
                for x, centre in zip(codes, centres, strict=True)
            ]
            squares = [_signed_squares(x, extremes) for x in inputs]
            v.store(self.codes, concatenate(codes))
            v.store(record + _STARTS, -_by_row(list(map(_offsets, inputs)), operator.add))
        else:
            squares = list(map(_half_squares, inputs))
        weights = (chain * (STEPS * self.row_bytes)).cast("int32")
        v.store(record, concatenate(inputs))
        v.store(record + _WEIGHTS, weights)
        v.store(self.squares, concatenate(squares))
        totals = _by_row(squares, _saturated_sum)
        rows = Variable(_exceeds(totals, most).bits() & 2**self.height - 1)
        with v.repeat(lambda: rows.value > 0):
            self._spill(rows.value.trailing_zeros(), most, weights)
            rows.value &= rows.value - 1
        self.record.value += _RECORD

    def _spill(self, row: Value, most: Value, weights: Value) -> None:
        v, record = self.v, self.record.value

        def load(rows: Value) -> Value:
            return _twice(v.load(rows + row * CHAIN, "uint8", CHAIN))

        def nibbles(x: Value) -> Value:
            return (x.view("int32") >> v.vector([0] * 4 + [4] * 4, "int32")).view("uint8") & 15

        squares = v.load(self.squares + row * CHAIN, "uint16", 8)
        is_large, inputs = _twice(_large_words(squares, most.part(0, 8))), load(record)
        if self.kind.is_signed:
            both = nibbles(load(self.codes)) - nibbles(load(self.centres))
        else:
            both = nibbles(inputs)
        words = is_large.select(both.view("int32"), inputs.view("int32"))
        starts = (-_offsets(words)).view("int32")
        v.store(record + row * CHAIN, words.part(0, STEPS))
        if self.kind.is_signed:
            total = _over_words(starts.view("int16").part(0, 8), operator.add)
            v.store(record + _STARTS + row * DOT_BYTES, total.part(0, 2))
        places = v.vector(range(0, STEPS * self.row_bytes, self.row_bytes), "int32") + weights
        sums = (row * self.row_bytes).cast("int32").splat(STEPS)
        spills = interleave([words.part(STEPS, STEPS), starts.part(STEPS, STEPS), sums, places])
        for word in range(STEPS):  # no branch, which would be as often wrong as right
            v.store(self.spill.value, spills.part(4 * word, 4))
            self.spill.value += (is_large.bits() >> word & 1) * _SPILL


def _large_words(squares: Value, most: Value) -> Value:
    """Mostly the largest is enough. If not, those that stay have their share of the limit."""
    top = _over_words(squares, Value.maximum)
    under_top = top.maximum(top.shuffle([1, 0] * 4)) - 1
    is_top = _exceeds(squares, under_top)
    kept = is_top.select(_LOW_SQUARES * 0x10001, squares.view("uint32")).view("uint16")
    is_enough = ~_exceeds(_over_words(kept, _saturated_sum), most)
    return is_enough.select(is_top, _exceeds(squares, most >> 2))


def _over_words(shorts: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Each of four words becomes all of them combined, half by half."""
    for picks in ([4, 5, 6, 7, 0, 1, 2, 3], [2, 3, 0, 1, 6, 7, 4, 5]):
        shorts = combine(shorts, shorts.shuffle(picks))
    return shorts


def _saturated_sum(a: Value, b: Value) -> Value:
    return a.intrinsic("uadd.sat", b)


def _twice(x: Value) -> Value:
    return concatenate([x, x])


def _exceeds(shorts: Value, limits: Value) -> Value:
    """For each word, whether either half does."""
    return shorts.intrinsic("usub.sat", limits).view("uint32") > 0


def _offsets(inputs: Value) -> Value:
    """What the 128 in each weight adds to a pair of products."""
    return byte_pairs(*inputs.view("int8").pair(-128)[::-1])


def _half_squares(codes: Value) -> Value:
    """Of each pair, rounded up."""
    shorts = ((codes.cast("uint16") + 1) >> 1).cast("uint8")
    return byte_pairs(codes, shorts.minimum(127)).unsigned()


def _signed_squares(inputs: Value, extremes: Sequence[Value]) -> Value:
    """Of each pair; or more than any limit, if it was clipped or its products may saturate."""
    sizes = _magnitude(inputs).minimum(127)
    squares = byte_pairs(sizes.equals(127).select(255, sizes), sizes).unsigned()
    one, other = (_magnitude(byte_pairs(weights, inputs)) for weights in extremes)
    return squares | ((one.maximum(other) + 1).view("int16") >> 15).unsigned()


def _magnitude(x: Value) -> Value:
    return (x < 0).select(-x, x).unsigned()


def _by_row(vectors: Sequence[Value], add: Callable[[Value, Value], Value]) -> Value:
    """A word for each row, whose halves add up those of the row's four words."""

    def fold(a: Value, b: Value, picks: Sequence[int]) -> Value:
        orders = ([n + skip + half for half in (0, 4) for n in picks] for skip in (0, 2))
        return add(*(a.view("int32").shuffle(x, b.view("int32")).view(a.dtype) for x in orders))

    a, b, c, d = [*vectors, *[vectors[-1]] * 3][:4]
    sums = fold(fold(a, b, (0, 8, 1, 9)), fold(c, d, (0, 8, 1, 9)), (0, 1, 8, 9))
    return sums.view("int32").shuffle([0, 4, 1, 5, 2, 6, 3, 7]).view(a.dtype)


def _by_chain(layer: LayerWeights) -> Array:
    """(panels, chains, steps, columns, 4) of int8."""
    words = np.ascontiguousarray(layer.panels[:, 1:])
    count, steps, width = words.shape
    weights = words.view(np.int8).reshape(count, steps, width, DOT_BYTES)
    if rest := layer.tap_bytes % CHAIN:  # the inputs that a last chain repeats meet zeros
        rows = weights.swapaxes(1, 2).reshape(count, width, -1)[..., : layer.tap_bytes]
        rows = np.insert(rows, [layer.tap_bytes - rest] * (CHAIN - rest), 0, axis=2)
        weights = np.ascontiguousarray(rows.reshape(count, width, -1, DOT_BYTES).swapaxes(1, 2))
    return weights.reshape(count, -1, STEPS, width, DOT_BYTES)


def _limits_and_sums(weights: Array, is_signed: bool) -> tuple[Array, Array]:
    """The table of `Limits`, and the sums that centres need. A panel at a time stays in cache."""
    count, chains, _, width, _ = weights.shape
    tops = np.full((chains, STEPS, width * 2), -256, np.int16)
    norms = np.ones((chains, width * 2), np.int32)
    sums = np.zeros((count, width), np.int32)
    for panel, total in zip(weights.view(np.int16).reshape(count, *tops.shape), sums, strict=True):
        low, high = panel << 8 >> 8, panel >> 8
        if is_signed:
            np.maximum(tops, low + high, out=tops)
            total[:] = (low + high).sum((0, 1), np.int32).reshape(width, 2).sum(1)
        # Against codes of one sign, weights of opposite signs only cancel.
        one_sign = ((keep(low, 0), keep(high, 0)) for keep in (np.maximum, np.minimum))
        for a, b in [(low, high)] if is_signed else one_sign:
            np.maximum(norms, (a * a + b * b).view(np.uint16).sum(1, np.int32), out=norms)
    most = _LARGEST_SUM**2 // norms.reshape(chains, 1, width, 2).max(2) // (1 if is_signed else 2)
    most = np.minimum(most, _CLIPPED - 1).astype(np.uint16).repeat(STEPS, 1)
    # With 128 added, no weight passes 255, and no pair passes that and this.
    others = (tops.reshape(chains, STEPS, width, 2).max(2) + 1).clip(0, 255).astype(np.uint16)
    return np.stack([most, others << 8 | 255, others | 255 << 8], 1), sums
