"""A tensor with room to spare along one axis, which a program can extend in place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from relayq.host.limits import require_memory
from relayq.ir import Array

_LEAST_CAPACITY = 16


class Growing:
    """Extending one gives another on the same memory, and changes nothing that the first shows.

    So only the latest may be extended and kept. Whatever cannot do that reads it as an array.
    """

    __slots__ = ("address", "axis", "memory", "shape")

    def __init__(self, memory: Array, address: int, axis: int, shape: tuple[int, ...]) -> None:
        self.memory = memory
        self.address = address
        self.axis = axis
        self.shape = shape

    @staticmethod
    def of(array: Array, axis: int, length: int = 0) -> Growing:
        """A copy with room for `length` and as much again, so that moves cost little on average."""
        capacity = max(2 * length, array.shape[axis], _LEAST_CAPACITY)
        shape = (*array.shape[:axis], capacity, *array.shape[axis + 1 :])
        require_memory(math.prod(shape) * array.itemsize, "the stream's state")
        memory = np.empty(shape, array.dtype)
        memory[tuple(map(slice, array.shape))] = array
        return Growing(memory, memory.ctypes.data, axis, array.shape)

    def with_shape(self, shape: tuple[int, ...]) -> Growing:
        return Growing(self.memory, self.address, self.axis, shape)

    @property
    def capacity(self) -> int:
        return int(self.memory.shape[self.axis])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.memory.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, samples: slice) -> Array:
        return np.asarray(self)[samples]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Always a copy."""
        return np.array(self.memory[tuple(map(slice, self.shape))], dtype, order="C")
