"""The microkernels for bytes on Arm, where there is less than a dot product, or more."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from relayq.kernels.common.values import Value
from relayq.kernels.cpu.builder import DOT_BYTES, Variable, intrinsic
from relayq.kernels.cpu.indirection import Run
from relayq.kernels.cpu.microkernel import LayerWeights, Microkernel, Packed, Tile
from relayq.runtime.views import ConstantPool

if TYPE_CHECKING:
    from relayq.kernels.cpu.isa import Isa

_LANES = 4
_BLOCK_BYTES = 2 * DOT_BYTES  # of the depth, in one `usmmla`


@dataclass(frozen=True)
class BytePairs(Microkernel):
    """`smull`, `smlsl` and `sadalp`: two products meet in 16 bits before they are widened.

    A sum of two products of int8 can reach 2**15, but their difference always fits. So the first
    two codes of a word are read as `code - 128`, and the others as `127 - code` and subtracted.
    A vector of weights has the first pairs of its four columns, and then their second pairs.
    """

    def pack(self, layer: LayerWeights, isa: Isa, constants: ConstantPool) -> Packed:
        panels = layer.panels.copy(order="C")
        count, steps, width = panels[:, 1:].shape
        pairs = panels.view(np.int8)[:, 1:].reshape(count, steps, width // _LANES, _LANES, 2, 2)
        # The sums start as if every code were moved by 128.
        panels[:, 0] -= pairs[..., 1, :].sum((1, 4), np.int32).reshape(count, width)
        panels.view(np.int8)[:, 1:] = pairs.swapaxes(3, 4).reshape(count, steps, width * DOT_BYTES)
        return Packed(constants.add(panels))

    def may_skip(self, zero_point: int, isa: Isa) -> bool:
        return False

    def step(self, tile: Tile, words: Iterable[Value]) -> None:
        weights = [vector.view("int8") for vector in self.next_weights(tile)]
        flips = tile.v.vector([-128] * 8 + [127] * 8, "int8")
        for row, word in zip(tile.totals, words, strict=True):
            codes = word.splat(_LANES).view("int8").shuffle([0, 1] * 4 + [2, 3] * 4) ^ flips
            for total, vector in zip(row, weights, strict=True):
                low, high = byte_products(codes, vector)
                total.value += widened_pairs(low - high)


def byte_products(a: Value, b: Value) -> tuple[Value, Value]:
    """Of the low halves and of the high halves of two vectors of int8."""
    low, high = (neon("smull.v8i16", "int16", a.part(n, 8), b.part(n, 8)) for n in (0, 8))
    return low, high


def widened_pairs(shorts: Value) -> Value:
    return neon("saddlp.v4i32.v8i16", "int32", shorts)


@dataclass(frozen=True)
class I8mmBytes(Microkernel):
    """Takes the dot product where a tap is not made of whole blocks."""

    def fitted(self, layer: LayerWeights) -> Microkernel:
        return self if layer.tap_bytes % _BLOCK_BYTES else ByteBlocks(self.dtype, self.tile_rows)


@dataclass(frozen=True)
class ByteBlocks(Microkernel):
    """`usmmla`: eight codes of two rows times eight weights of two columns, into 2x2 sums.

    Each two steps are packed together, so that a vector has both words of two columns.
    """

    spans_panels = False

    def pack(self, layer: LayerWeights, isa: Isa, constants: ConstantPool) -> Packed:
        panels = layer.panels.copy(order="C")
        count, steps, width = panels[:, 1:].shape
        blocks = panels[:, 1:].reshape(count, steps // 2, 2, width).swapaxes(2, 3)
        panels[:, 1:] = blocks.reshape(count, steps, width)
        return Packed(constants.add(panels))

    def accumulate(self, tile: Tile, run: Run) -> None:
        v, last = tile.v, len(tile.totals) - 1
        pairs = [(row, min(row + 1, last)) for row in range(0, last + 1, 2)]  # an odd row is twice
        blocks = [
            [
                Variable(half)
                for a, b in zip(tile.totals[upper], tile.totals[lower], strict=True)
                for half in _transposed(a.value, b.value)
            ]
            for upper, lower in pairs
        ]
        for offset in tile.pairs_of_steps(run):
            rows = [v.load(source + offset, "uint8", _BLOCK_BYTES) for source in run.sources]
            codes = [rows[upper].shuffle(range(16), rows[lower]) for upper, lower in pairs]
            weights = itertools.chain(self.next_weights(tile), self.next_weights(tile))
            for vector, column in zip(weights, zip(*blocks, strict=True), strict=True):
                for block, both in zip(column, codes, strict=True):
                    block.value = block_product(block.value, both, vector)
        for (upper, lower), row in zip(pairs, blocks, strict=True):
            for n, (a, b) in enumerate(zip(tile.totals[upper], tile.totals[lower], strict=True)):
                a.value, b.value = _transposed(row[2 * n].value, row[2 * n + 1].value)


def block_product(total: Value, codes: Value, weights: Value) -> Value:
    return neon("usmmla.v4i32.v16i8", "int32", total, codes.view("uint8"), weights.view("int8"))


def _transposed(a: Value, b: Value) -> tuple[Value, Value]:
    """Two rows of four sums as two blocks of 2x2, and back."""
    return a.shuffle([0, 1, 4, 5], b), a.shuffle([2, 3, 6, 7], b)


def neon(name: str, dtype: str, *operands: Value) -> Value:
    return intrinsic(f"llvm.aarch64.neon.{name}", 128, dtype, operands)
