"""Number formats: how the input of a layer is stored, and what one scale covers."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from relayq.ir.types import require


class Scale(enum.Enum):
    NONE = enum.auto()  # floats have none
    STATIC = enum.auto()  # one for the tensor, fixed in advance
    TENSOR = enum.auto()  # one for the whole batch, found at run time
    SAMPLE = enum.auto()  # one for each index of axis 0, likewise
    ROW = enum.auto()  # one for each row of a dense layer or pixel of a convolution, likewise


@dataclass(frozen=True)
class Format:
    name: str  # as a recipe spells it
    dtype: str
    scale: Scale
    precision: str  # what the kernel multiplies, as `relayq.layers` says it
    bits: int  # the most that a code has; `nbit_input` or a layer's accumulator may allow fewer

    def __post_init__(self) -> None:
        if self.is_dynamic:
            require((self.dtype, self.bits) == ("uint8", 8), "run-time scales need 8 bits of uint8")
        elif self.is_integer:
            require(self.dtype in ("uint8", "int16"), "layers read codes of uint8 or int16")
            fits = 2 <= self.bits <= np.iinfo(self.dtype).bits
            require(fits, f"a code of {self.dtype} cannot have {self.bits} bits")

    @property
    def is_integer(self) -> bool:
        return self.scale is not Scale.NONE

    @property
    def is_dynamic(self) -> bool:
        return self.scale not in (Scale.NONE, Scale.STATIC)

    @property
    def is_static_bytes(self) -> bool:
        """Whether a tensor can stay in it from layer to layer, and other operators work on it."""
        return self.scale is Scale.STATIC and self.dtype == "uint8"

    @property
    def is_wide(self) -> bool:
        """Whether it is int16, whose zero point is always 0."""
        return self.dtype == "int16"

    def __repr__(self) -> str:
        return self.name


STATIC_UINT8 = Format("uint8", "uint8", Scale.STATIC, "int8", 8)
TENSOR_UINT8 = Format("uint8 by tensor", "uint8", Scale.TENSOR, "int8", 8)
SAMPLE_UINT8 = Format("uint8 by sample", "uint8", Scale.SAMPLE, "int8", 8)
ROW_UINT8 = Format("uint8 by row", "uint8", Scale.ROW, "int8", 8)
STATIC_INT16 = Format("int16", "int16", Scale.STATIC, "int16", 16)
FLOAT32 = Format("float32", "float32", Scale.NONE, "float32", 32)

# From the coarsest to the most precise.
FORMATS = {
    each.name: each
    for each in (STATIC_UINT8, TENSOR_UINT8, SAMPLE_UINT8, ROW_UINT8, STATIC_INT16, FLOAT32)
}
# The element types that integer layers read, and what their kernels multiply.
PRECISIONS = {each.dtype: each.precision for each in FORMATS.values() if each.is_integer}


def code_range(dtype: str) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)
