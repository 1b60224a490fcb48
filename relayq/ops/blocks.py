"""4-bit weights as files have them: a float scale and a zero point for each block of a filter.

They are packed as in `int4`, a filter to a row. Nothing is rounded, and float layers read them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, Node, Op, TensorType, const
from relayq.ir.types import require, require_dtype
from relayq.ops import int4, linear


class Blocks(NamedTuple):
    packed: Array  # from 0 to 15
    scales: Array  # as (rows, blocks)
    zero_points: Array  # the same, or one for all
    shape: tuple[int, ...]
    size: int  # a row's last block may be shorter

    @property
    def depth(self) -> int:
        return math.prod(self.shape[1:])

    def spread(self, parameter: Array) -> Array:
        """Each weight's scale or zero point."""
        return int4.Groups(parameter, self.size).spread(self.shape) if parameter.ndim else parameter

    @property
    def steps(self) -> Array:
        codes = int4.nibbles(self.packed, self.depth).reshape(self.shape)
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
        return dequantize(*operands, shape=self.shape, block_size=min(self.size, self.depth))


def _dequantize_type(
    packed: TensorType,
    scales: TensorType,
    zero_points: TensorType,
    *,
    shape: tuple[int, ...],
    block_size: int,
) -> TensorType:
    require(len(shape) > 1 and min(*shape, block_size) > 0, "it takes filters that have weights")
    rows, depth = shape[0], math.prod(shape[1:])
    words = -(-depth // int4.WORD_WEIGHTS)
    wanted = TensorType((rows, words * int4.WORD_BYTES), "uint8")
    require(packed == wanted, f"the packed weights must be {wanted}")
    wanted = TensorType((rows, -(-depth // block_size)), "float32")
    require(scales == wanted, f"the scales must be {wanted}")
    require_dtype(zero_points, "uint8", "float32")
    require(zero_points.shape in ((), scales.shape), "it takes one zero point, or one for a scale")
    return TensorType(shape, "float32")


def _dequantize(
    packed: Array, scales: Array, zero_points: Array, *, shape: tuple[int, ...], block_size: int
) -> Array:
    return Blocks(packed, scales, zero_points, shape, block_size).values


dequantize = Op("dequantize_int4", _dequantize_type, _dequantize)


def blocks_of(weights: Node) -> Blocks | None:
    if weights.op is not dequantize or not all(x.is_const for x in weights.inputs):
        return None
    packed, scales, zero_points = (x.value for x in weights.inputs)
    return Blocks(packed, scales, zero_points, weights.attrs["shape"], weights.attrs["block_size"])


def stays_packed(layer: Node) -> bool:
    """Whether the CPU's kernels read its weights as they are stored."""
    blocks = blocks_of(layer.inputs[1]) if layer.op is linear.dense else None
    if blocks is None:
        return False
    return blocks.depth % int4.LEAST_RUN == blocks.size % int4.LEAST_RUN == 0
