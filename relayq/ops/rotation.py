"""A Hadamard transform of each block of a row, which spreads a large value over its block."""

import functools

import numpy as np

from relayq.ir import Array, Fusion, Op, TensorType
from relayq.ir.types import require, require_dtype
from relayq.ops.movement import keeps_other_axes

# Largest first. A block fills one vector or more, and fits the registers.
SIZES = (64, 32, 16)


def signs(size: int) -> list[int]:
    """The Rudin-Shapiro sequence. Without these, a block's mean would gather in one result."""
    return [(-1) ** (i & i >> 1).bit_count() for i in range(size)]


@functools.cache
def matrix(size: int) -> Array:
    """As the weights of a dense layer. Its rows are orthogonal, and hold 1 and -1."""
    sylvester = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return np.multiply(sylvester, signs(size), dtype=np.float32)


def _hadamard_type(x: TensorType, *, size: int) -> TensorType:
    """Transforming both sides multiplies the dot product of two rows by `size`."""
    require_dtype(x, "float32")
    require(size in SIZES, f"the size {size} is not one of {list(SIZES)}")
    require(x.rank > 0 and x.shape[-1] % size == 0, f"the last axis is no multiple of {size}")
    return x


def rotated(x: Array, *, size: int) -> Array:
    return (x.reshape(-1, size) @ matrix(size).T).reshape(x.shape)


hadamard = Op("nn.hadamard", _hadamard_type, rotated, Fusion.ANCHOR, keeps_apart=keeps_other_axes)
