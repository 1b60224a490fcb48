"""The weights of a pruned model, which its file keeps in compressed rows and blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from relayq.host.limits import require_memory
from relayq.ir import Array
from relayq.ir.types import require

_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


def densified(values: Array, sparsity: Any, shape: Sequence[int]) -> Array:
    """Each level of the format adds one coordinate to every value."""
    require_memory(8 * math.prod(shape) * (len(shape) + 1), "a sparse tensor")
    places = np.zeros((len(shape), 1), np.int64)
    order = sparsity.TraversalOrderAsNumpy().tolist()
    require(len(order) == sparsity.DimMetadataLength(), "a sparse tensor lacks a level")
    for number, axis in enumerate(order):
        level, count = sparsity.DimMetadata(number), places.shape[1]
        if level.Format() == tflite.DimensionType.DENSE:
            require(0 < count * level.DenseSize() <= math.prod(shape), "a sparse level is too long")
            repeats, indices = level.DenseSize(), np.tile(np.arange(level.DenseSize()), count)
        else:
            indices = _indices(level.ArrayIndicesType(), level.ArrayIndices())
            repeats = np.diff(_indices(level.ArraySegmentsType(), level.ArraySegments()))
            require(repeats.sum() == len(indices), "a sparse level has the wrong length")
        places = np.repeat(places, repeats, axis=1)
        if axis >= len(shape):  # within a block
            places[axis := sparsity.BlockMap(axis - len(shape))] *= level.DenseSize()
        places[axis] += indices
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places)] = values
    return dense


def _indices(kind: int, table: Any) -> Array:
    vector = _VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy() if vector.ValuesLength() else (), np.int64)
