"""Weights of four bits, packed two to a byte.

A filter is cut into groups, and an int8 code is a weight from -8 to 7 times its group's whole
*multiplier*. So a layer still has one float scale for each channel, and one exact sum.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, Node, Op, TensorType, const
from relayq.ir.types import require, require_dtype
from relayq.ops import qnn
from relayq.ops.elementwise import bitwise_and, cast, right_shift
from relayq.ops.movement import take

BOUNDS = (-8, 7)
MOST_MULTIPLIER = 15  # with which every code fits int8
# Byte `i` of a word has weight `i` in its low half and weight `i + 4` in its high half, plus 8.
WORD_WEIGHTS, WORD_BYTES, OFFSET = 8, 4, 8
LEAST_RUN = 16  # kernels take this many weights at a time, all of one group


class Groups(NamedTuple):
    multipliers: Array  # int8, as (filters, groups)
    size: int  # a filter's last group may be shorter

    def spread(self, shape: tuple[int, ...]) -> Array:
        """Each weight's multiplier."""
        length = math.prod(shape[1:])
        return self.multipliers.repeat(min(self.size, length), 1)[:, :length].reshape(shape)

    def of(self, filters: slice) -> Groups:
        return Groups(self.multipliers[filters], self.size)


def _require_groups(multipliers: TensorType, shape: tuple[int, ...], group_size: int) -> None:
    require_dtype(multipliers, "int8")
    require(len(shape) > 1 and min(*shape, group_size) > 0, "it takes filters that have weights")
    wanted = (shape[0], -(-math.prod(shape[1:]) // group_size))
    require(multipliers.shape == wanted, f"the multipliers must have the shape {list(wanted)}")


def _unpack_type(
    packed: TensorType, multipliers: TensorType, *, shape: tuple[int, ...], group_size: int
) -> TensorType:
    """int8 codes. Each row of `packed` is a filter, in whole words."""
    _require_groups(multipliers, shape, group_size)
    words = -(-math.prod(shape[1:]) // WORD_WEIGHTS)
    wanted = TensorType((shape[0], words * WORD_BYTES), "uint8")
    require(packed == wanted, f"the packed weights must be {wanted}")
    return TensorType(shape, "int8")


def pack(codes: Array) -> Array:
    """Rows of whole words, from rows of numbers from 0 to 15."""
    rows, length = codes.shape
    padded = np.full((rows, length + -length % WORD_WEIGHTS), OFFSET, np.uint8)
    padded[:, :length] = codes
    words = padded.view(np.uint32)
    return np.ascontiguousarray(words[:, ::2] | words[:, 1::2] << 4).view(np.uint8)


def nibbles(packed: Array, length: int) -> Array:
    """What `pack` was given, as int8."""
    words = np.ascontiguousarray(packed).view(np.uint32)
    both = np.stack([words, words >> 4], -1) & 0x0F0F0F0F
    return both.view(np.int8).reshape(len(packed), 2 * packed.shape[1])[:, :length]


def nibbles_at(packed: Node, indices: Node, length: int) -> Node:
    """The same for the rows that are looked up, in a graph and as int32."""
    words, within = np.divmod(np.arange(length), WORD_WEIGHTS)
    halves, places = np.divmod(within, WORD_BYTES)
    pairs = cast(columns_at(packed, indices, words * WORD_BYTES + places), dtype="int32")
    return bitwise_and(right_shift(pairs, const(4 * halves, "int32")), const(15, "int32"))


def columns_at(table: Node, indices: Node, columns: Array) -> Node:
    return take(take(table, indices, axis=0), const(columns, "int64"), axis=indices.rank)


def _unpack(packed: Array, multipliers: Array, *, shape: tuple[int, ...], group_size: int) -> Array:
    weights = nibbles(packed, math.prod(shape[1:])) - OFFSET
    return np.asarray(weights.reshape(shape) * Groups(multipliers, group_size).spread(shape))


def _group_scales_type(
    scale: TensorType, multipliers: TensorType, *, shape: tuple[int, ...], group_size: int
) -> TensorType:
    """The step of each weight, from one scale or from one for each filter."""
    require_dtype(scale, "float32")
    _require_groups(multipliers, shape, group_size)
    require(scale.shape in ((), (shape[0], *[1] * len(shape[1:]))), "the scale does not broadcast")
    return TensorType(shape, "float32")


def _group_scales(
    scale: Array, multipliers: Array, *, shape: tuple[int, ...], group_size: int
) -> Array:
    return np.asarray(scale * Groups(multipliers, group_size).spread(shape))


unpack = Op("qnn.unpack_int4", _unpack_type, _unpack)
group_scales = Op("group_scales", _group_scales_type, _group_scales)


def packed(codes: Array, groups: Groups) -> Node:
    """A node that gives these codes, which must be multiples as `groups` has them."""
    quotients = np.divide(codes, groups.spread(codes.shape), dtype=np.float32)  # which is quick
    stored = pack(quotients.astype(np.int8).reshape(len(codes), -1) + OFFSET)
    operands = const(stored), const(groups.multipliers)
    return unpack(*operands, shape=codes.shape, group_size=groups.size)


def is_packed(weights: Node) -> bool:
    return weights.op is unpack and all(x.is_const for x in weights.inputs)


def codes_of(weights: Node) -> Array:
    """Of packed weights."""
    return _unpack(*(x.value for x in weights.inputs), **weights.attrs)


def groups_of(weights: Node) -> Groups:
    """Of packed weights, or of their `group_scales`."""
    return Groups(weights.inputs[1].value, weights.attrs["group_size"])


def stays_packed(layer: Node) -> bool:
    """Whether kernels read its weights as they are stored."""
    if layer.op is not qnn.dense or not is_packed(weights := layer.inputs[1]):
        return False
    multipliers, size = groups_of(weights)
    is_small = np.abs(multipliers.astype(np.int16)).max() <= MOST_MULTIPLIER
    return bool(is_small) and weights.shape[1] % LEAST_RUN == size % LEAST_RUN == 0
