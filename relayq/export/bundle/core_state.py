"""A stream's state on a microcontroller: a tag, and then tensors of fixed sizes."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relayq.export.bundle.native import Status
from relayq.export.bundle.tensors import Tensor
from relayq.kernels.common.values import Value
from relayq.kernels.mcu.builder import WORD, Builder
from relayq.runtime.program import round_up
from relayq.runtime.state import Pair


class Slot(NamedTuple):
    input_index: int
    output_index: int
    tensor: Tensor
    offset: int


class State:
    def __init__(self, pairs: Sequence[Pair], inputs: Sequence[Tensor]) -> None:
        self.slots: list[Slot] = []
        self.tensor_bytes = 0
        for pair in pairs:
            tensor = inputs[pair.input_index]
            self.slots.append(Slot(pair.input_index, pair.output_index, tensor, self.tensor_bytes))
            self.tensor_bytes += round_up(tensor.nbytes, WORD)
        self.nbytes = WORD + self.tensor_bytes if pairs else 0
        self._tag = zlib.crc32(repr(self.slots).encode()) >> 1 | 1

    def start(self, state: Value) -> Value:
        return state + WORD

    def require(self, v: Builder, state: Value) -> None:
        _require_region(v, state)
        v.leave_if(~v.read(state, "int32").equals(self._tag), Status.WRONG_STATE)

    def reset(self, v: Builder, state: Value) -> None:
        _require_region(v, state)
        v.write(state, v.constant(self._tag))
        for *_, tensor, offset in self.slots:
            zero = v.constant(tensor.zero_point, tensor.dtype)
            for index in v.each(tensor.elements):
                v.write(self.start(state) + offset + index * np.dtype(tensor.dtype).itemsize, zero)

    def read(self, v: Builder, state: Value, index: Value, data: Value, shape: Value) -> None:
        self.require(v, state)
        for input_index, _, tensor, offset in self.slots:
            with v.when(index.equals(input_index)):
                with v.when(~shape.equals(0)):
                    for axis, size in enumerate(tensor.shape):
                        v.write(shape + axis * 2 * WORD, v.constant(size, "int64"))
                with v.when(~data.equals(0)):
                    for at in v.each(tensor.nbytes):
                        v.write(data + at, v.read(self.start(state) + offset + at, "uint8"))
                v.b.ret(v.constant(Status.OK).raw)
        v.leave_if(v.constant(True, "bool"), Status.WRONG_STATE)


def _require_region(v: Builder, state: Value) -> None:
    v.leave_if(state.equals(0), Status.NULL_POINTER)
    v.leave_if(state & WORD - 1 > 0, Status.MISALIGNED)
