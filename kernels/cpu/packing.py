"""Weights in the order that kernels read them."""

import numpy as np

from relayq.ir import Array
from relayq.kernels.cpu.builder import DOT_BYTES
from relayq.kernels.cpu.isa import Isa
from relayq.runtime.program import round_up


def for_input(weights: Array, dtype: str, zero_point: int, isa: Isa) -> tuple[Array, int]:
    """Weights as wide as the inputs that they meet, and the zero point to pack them with."""
    if dtype != "int16":
        return weights, zero_point
    return weights.astype(np.int16), isa.code_offset  # which only bytes are moved by


def pack_panels(weights: Array, vectors: int, isa: Isa, zero_point: int | None) -> Array:
    """(groups, columns, taps, depth) to (groups * panels, steps, width) 32-bit words.

    A word is one float, or two int16 or four int8 values along the depth. Given a zero point,
    an integer panel has one more step, its first: the sums start at `-zero_point * sum(weights)`.
    """
    groups, columns, taps, depth = weights.shape
    width, per_word = vectors * isa.lanes, DOT_BYTES // weights.itemsize
    shape = (groups, round_up(columns, width), taps, round_up(depth, per_word))
    if shape == weights.shape:
        padded = np.ascontiguousarray(weights)
    else:
        padded = np.zeros(shape, weights.dtype)
        padded[:, :columns, :, :depth] = weights
    count, steps = groups * shape[1] // width, taps * shape[3] // per_word
    words = padded.view(np.int32).reshape(count, width, steps).swapaxes(1, 2)
    if weights.dtype.kind != "i" or zero_point is None:
        return words
    panels = np.empty((count, 1 + steps, width), np.int32)
    panels[:, 0], panels[:, 1:] = 0, words
    if offset := isa.code_offset - zero_point:  # the product may wrap
        panels[:, 0] = (offset * padded.sum((2, 3), np.int32)).reshape(count, width)
    return panels


def join_groups(weights: Array, groups: int, lanes: int) -> Array:
    """(outputs, inputs, taps) to (groups, outputs, taps, inputs), for fewer and wider groups.

    A group with few outputs would leave most lanes idle, so neighbours are joined into one
    whose weights are zero outside their own blocks. Not so for floats: zero times NaN is NaN.
    """
    outputs, inputs, taps = len(weights) // groups, *weights.shape[1:]
    most = max(lanes // outputs, 1) if weights.dtype == np.int8 else 1
    joined = max(n for n in range(1, most + 1) if groups % n == 0)
    blocks = weights.reshape(groups // joined, joined, outputs, inputs, taps).swapaxes(3, 4)
    if joined == 1:
        return blocks[:, 0]
    wide = np.zeros((groups // joined, joined, outputs, taps, joined, inputs), weights.dtype)
    for member in range(joined):
        wide[:, member, :, :, member] = blocks[:, member]
    return wide.reshape(groups // joined, joined * outputs, taps, joined * inputs)


def pack_depthwise(weights: Array, isa: Isa, zero_point: int) -> Array:
    """(channels, height, width) to panels one vector wide, whose words run down a column."""
    return pack_panels(weights.swapaxes(1, 2)[None], 1, isa, zero_point)
