"""Inputs that already lie in a GPU's memory."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from relayq.errors import Error

# CUDA's default stream, as the driver, the CUDA array interface and DLPack all number it.
DEFAULT_STREAM = 1


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    """Contiguous memory that a CuPy, PyTorch or Numba array owns."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: Any

    @staticmethod
    def of(value: Any, name: str, dtype: np.dtype[Any]) -> DeviceArray | None:
        """None for a value in the host's memory. Nothing is converted, as that would be a copy."""
        if hasattr(value, "detach"):  # a PyTorch tensor that tracks gradients has no interface
            value = value.detach()
        try:
            interface = value.__cuda_array_interface__
        except AttributeError:
            return None
        except (KeyError, TypeError, RuntimeError) as problem:
            raise Error(f"input {name!r} cannot be read as an array: {problem}") from None
        shape, given = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        if given != dtype:
            raise Error(
                f"input {name!r} has the type {given} but the model takes {dtype}; "
                "convert it on the GPU first"
            )
        dense = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        axes = zip(shape, interface.get("strides") or (), dense, strict=False)
        has_gaps = 0 not in shape and any(n > 1 and ours != wanted for n, ours, wanted in axes)
        if has_gaps or interface.get("mask") is not None:
            raise Error(
                f"input {name!r} is on the GPU but is not one run of memory; "
                "use x.contiguous() in PyTorch or cupy.ascontiguousarray(x)"
            )
        return DeviceArray(interface["data"][0] or 0, shape, dtype, value)

    def writing_stream(self) -> int:
        """Once this stream's work so far has ended, the array is written."""
        interface = self.owner.__cuda_array_interface__
        if "stream" not in interface and hasattr(self.owner, "__dlpack__"):
            try:  # PyTorch and JAX name no stream, but make one wait for theirs when asked
                self.owner.__dlpack__(stream=DEFAULT_STREAM)
            except (BufferError, RuntimeError, TypeError) as problem:
                raise Error(f"cannot wait for an input on the GPU: {problem}") from None
        return int(interface.get("stream") or DEFAULT_STREAM)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, samples: slice) -> DeviceArray:
        first, end, _ = samples.indices(len(self))
        address = self.address + first * self.nbytes // len(self)
        return dataclasses.replace(self, address=address, shape=(end - first, *self.shape[1:]))
