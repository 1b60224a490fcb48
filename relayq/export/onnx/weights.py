"""Integer weights, in a type whose products other runtimes sum exactly.

On x86 without VNNI, their uint8 by int8 kernels add each two products in 16 bits, which saturate.
The same codes as uint8, with a zero point of 128, get kernels that widen first.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Writer, emits
from relayq.ir import Array, Node
from relayq.ir.types import require
from relayq.ops import int4
from relayq.passes.quantization.weights import UNSATURATING

MIDDLE = np.uint8(128)
# The sizes of a block that ONNX Runtime has kernels for. OpenVINO takes only whole ones.
_BLOCKS = (256, 128, 64, 32, 16)


def unsigned(w: Writer, weight: Tensor) -> Tensor:
    """int8 codes as uint8 ones around `MIDDLE`."""

    def shifted() -> Tensor:
        if weight.value is not None:
            return Tensor(weight.hint, np.asarray(weight.value.view(np.uint8) ^ MIDDLE))
        return w.cast(w.op("Add", w.cast(weight, "int32"), np.int32(MIDDLE)), "uint8")

    result: Tensor = w.once(("unsigned", weight), shifted)
    return result


def encoded(
    w: Writer, weight: Tensor, widen: bool = False, adds_pairs: bool = True
) -> tuple[Tensor, np.integer]:
    """An int8 weight as a layer is to read it, and its zero point.

    `widen` is for a layer that has no exact integer kernel.
    """
    value = weight.value
    if not adds_pairs or (value is not None and is_unsaturating(value)) or w.model.signed_weights:
        return weight, np.int8(0)
    return widened(w, weight) if widen else (unsigned(w, weight), MIDDLE)


def is_unsaturating(value: Array) -> bool:
    return bool(-UNSATURATING <= value.min(initial=0) <= value.max(initial=0) <= UNSATURATING)


def widened(w: Writer, weight: Tensor) -> tuple[Tensor, np.integer]:
    """int32 codes, which keep their layer in float."""
    return w.cast(weight, "int32"), np.int32(0)


@emits(int4.unpack)
def unpacked(w: Writer, node: Node) -> Tensor:
    require(int4.is_packed(node), "its operands are not constants")
    return w.constant(int4.codes_of(node))


def blocked(w: Writer, weight: Node, scale: Array) -> Tensor:
    """A dense layer's packed weights in float, with their inputs on axis 0.

    Where a MatMul reads them, ONNX Runtime keeps them packed.
    """
    values, groups = int4.codes_of(weight), int4.groups_of(weight)
    block = next(size for size in _BLOCKS if groups.size % size == values.shape[1] % size == 0)
    multipliers = groups.spread(values.shape)
    steps = (values // np.where(multipliers, multipliers, 1)).T
    scales = (multipliers[:, ::block] * np.reshape(scale, (-1, 1))).T
    operands = (
        w.constant(steps.astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4)), hint="weight"),
        w.constant(scales, "float32", "int4_scale"),
    )
    return w.op("DequantizeLinear", *operands, axis=0, block_size=block)
