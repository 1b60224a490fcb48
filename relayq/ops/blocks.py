"""A matrix of 4-bit weights as files have it: a float scale and a zero point for each block.

The weights are packed as in `int4`. Such a matrix is exact, and a float layer multiplies by it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relayq.ir import Array, Node, Op, TensorType, const
from relayq.ir.types import require, require_dtype
from relayq.ops import int4, linear


class Blocks(NamedTuple):
    packed: Array  # from 0 to 15
    scales: Array  # as (rows, blocks)
    zero_points: Array  # the same, or one for all
    depth: int  # of a row
    size: int  # a row's last block may be shorter

    def spread(self, parameter: Array) -> Array:
        """Each weight's scale or zero point."""
        return parameter.repeat(self.size, 1)[:, : self.depth] if parameter.ndim else parameter

    @property
    def steps(self) -> Array:
        codes = int4.nibbles(self.packed, self.depth)
        return np.asarray(np.subtract(codes, self.spread(self.zero_points), dtype=np.float32))

    @property
    def values(self) -> Array:
        return np.asarray(self.steps * self.spread(self.scales))

    @property
    def is_symmetric(self) -> bool:
        """Whether the steps are from -8 to 7."""
        return bool((self.zero_points == int4.OFFSET).all())

    def node(self) -> Node:
        zero_points = np.uint8(int4.OFFSET) if self.is_symmetric else self.zero_points
        operands = map(const, (self.packed, self.scales, zero_points))
        return dequantize(*operands, depth=self.depth, block_size=min(self.size, self.depth))


def _dequantize_type(
    packed: TensorType, scales: TensorType, zero_points: TensorType, *, depth: int, block_size: int
) -> TensorType:
    require(packed.rank == 2 and 0 < block_size <= depth, "it takes rows that have weights")
    rows, words = packed.shape[0], -(-depth // int4.WORD_WEIGHTS)
    wanted = TensorType((rows, words * int4.WORD_BYTES), "uint8")
    require(packed == wanted, f"the packed weights must be {wanted}")
    wanted = TensorType((rows, -(-depth // block_size)), "float32")
    require(scales == wanted, f"the scales must be {wanted}")
    require_dtype(zero_points, "uint8", "float32")
    require(zero_points.shape in ((), scales.shape), "it takes one zero point, or one for a scale")
    return TensorType((rows, depth), "float32")


def _dequantize(
    packed: Array, scales: Array, zero_points: Array, *, depth: int, block_size: int
) -> Array:
    return Blocks(packed, scales, zero_points, depth, block_size).values


dequantize = Op("dequantize_int4", _dequantize_type, _dequantize)


def blocks_of(weights: Node) -> Blocks | None:
    if weights.op is not dequantize or not all(x.is_const for x in weights.inputs):
        return None
    packed, scales, zero_points = (x.value for x in weights.inputs)
    return Blocks(packed, scales, zero_points, weights.attrs["depth"], weights.attrs["block_size"])


def stays_packed(layer: Node) -> bool:
    """Whether the CPU's kernels read its weights as they are stored."""
    blocks = blocks_of(layer.inputs[1]) if layer.op is linear.dense else None
    if blocks is None or not len(blocks.packed):
        return False
    return blocks.depth % int4.LEAST_RUN == blocks.size % int4.LEAST_RUN == 0
