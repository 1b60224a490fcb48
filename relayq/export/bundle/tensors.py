"""The inputs and outputs that a bundle has, and what their numbers stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.ir import Function, IRModule, Node, TensorType, fixed
from relayq.ops import qnn
from relayq.passes.quantization.meanings import Meaning, border_meanings, meanings
from relayq.passes.quantization.realization.partition import partition_conversions


class Port(NamedTuple):
    name: str
    meaning: Meaning | None


class Interface(NamedTuple):
    function: Function
    inputs: list[Port]
    outputs: list[Port]


@dataclass(frozen=True)
class Tensor:
    """A code `q` stands for `(q - zero_point) * scale`. What is not a code has no scales."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: tuple[float, ...] = ()
    scale_axis: int | None = None  # where there is more than one scale
    zero_point: int = 0

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * np.dtype(self.dtype).itemsize


def as_it_is(mod: IRModule) -> Interface:
    main, known = mod.main, border_meanings(mod)
    sides = ([param.label for param in main.params], main.output_names)
    return Interface(main, *([Port(name, known.get(name)) for name in side] for side in sides))


def without_conversions(mod: IRModule) -> Interface:
    """The integer core. Each of its ends is named for the tensor whose codes it holds."""
    parts = partition_conversions(mod, fully_integral=False)
    before, after = parts["quantize_inputs"], parts["dequantize_outputs"]
    core, known, whole = parts["quantized_main"], meanings(before), as_it_is(mod)
    given = dict(zip(mod.main.params, whole.inputs, strict=True))
    inputs = [given.get(x) or Port(x.inputs[0].label, known.get(x)) for x in before.outputs]
    kept = dict(zip(after.outputs, whole.outputs, strict=True))
    outputs = [kept.get(param) or _dequantized(param, after) for param in after.params]
    if all("float" in node.dtype for node in (*core.params, *core.outputs)):
        raise Error(
            "integer inputs and outputs were asked for, but all of this model's go to or come "
            "from float operators; quantize it with partition_conversions='fully_integral', "
            "which names the first of them"
        )
    return Interface(core, inputs, outputs)


def _dequantized(param: Node, after: Function) -> Port:
    names = dict(zip(after.outputs, after.output_names, strict=True))
    for reader in after.readers[param]:
        if reader.op is qnn.dequantize and reader.inputs[0] is param and reader.inputs[1].is_const:
            meaning = Meaning(reader.inputs[1].value, reader.attrs["zero_point"])
            return Port(names.get(reader, reader.label), meaning)
    return Port(param.label, None)


def describe(ports: Sequence[Port], kinds: Sequence[TensorType]) -> tuple[Tensor, ...]:
    return tuple(_describe(*port, kind) for port, kind in zip(ports, kinds, strict=True))


def _describe(name: str, meaning: Meaning | None, kind: TensorType) -> Tensor:
    shape = fixed(kind.shape)
    scale, zero_point = meaning or (None, None)
    if scale is not None and zero_point is not None and np.size(scale):
        scale = np.asarray(scale)
        scales = tuple(scale.astype(np.float32).ravel().tolist())
        if len(set(scales)) == 1:
            return Tensor(name, shape, kind.dtype, scales[:1], None, int(zero_point))
        sizes = enumerate(scale.shape, len(shape) - scale.ndim)  # it broadcasts to the shape
        axes = [axis for axis, size in sizes if axis >= 0 and size == shape[axis] == scale.size]
        if len(axes) == 1:
            return Tensor(name, shape, kind.dtype, scales, axes[0], int(zero_point))
    return Tensor(name, shape, kind.dtype)
