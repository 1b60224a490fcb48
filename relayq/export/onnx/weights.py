"""Integer weights, in a type whose products other runtimes sum exactly.

On x86 without VNNI, their uint8 by int8 kernels add each two products in 16 bits, which saturate.
The same codes as uint8, with a zero point of 128, get kernels that widen first.
"""

from __future__ import annotations

import numpy as np

from relayq.export.onnx import codes
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Writer
from relayq.ir import Array

MIDDLE = np.uint8(128)
# Two products of this and a code of 255 fit 16 bits.
_SAFE = 64


def unsigned(w: Writer, weight: Tensor) -> Tensor:
    """int8 codes as uint8 ones around `MIDDLE`."""

    def shifted() -> Tensor:
        if weight.value is not None:
            return Tensor(weight.hint, np.asarray(weight.value.view(np.uint8) ^ MIDDLE))
        return w.cast(w.op("Add", w.cast(weight, "int32"), np.int32(MIDDLE)), "uint8")

    result: Tensor = w.once(("unsigned", weight), shifted)
    return result


def encoded(w: Writer, weight: Tensor, widen: bool = False) -> tuple[Tensor, np.integer]:
    """An int8 weight as a layer is to read it, and its zero point.

    `widen` is for a layer that has no exact integer kernel.
    """
    value = weight.value
    is_safe = value is not None and -_SAFE <= value.min(initial=0) <= value.max(initial=0) <= _SAFE
    if is_safe or w.model.signed_weights:
        return weight, np.int8(0)
    return widened(w, weight) if widen else (unsigned(w, weight), MIDDLE)


def widened(w: Writer, weight: Tensor) -> tuple[Tensor, np.integer]:
    """int32 codes, which keep their layer in float."""
    return w.cast(weight, "int32"), np.int32(0)


def dequantized(w: Writer, weight: Tensor, scale: Array, axis: int, widen: bool = False) -> Tensor:
    return codes.stored(w, *encoded(w, weight, widen), scale, axis)
