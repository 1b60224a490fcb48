"""The inputs and outputs that a bundle has, and what their numbers stand for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.ir import Function, IRModule, Node
from relayq.ops import qnn
from relayq.passes.quantization.encodings import Encoding, border_encodings, encodings
from relayq.passes.quantization.preparations import Preparation, preparations_of
from relayq.passes.quantization.realization.partition import partition_conversions
from relayq.runtime.state import Pair, pairs_of


@dataclass(frozen=True)
class Pictures:
    """The model was calibrated on `pixel * gain + offset`. Each has one value, or one a channel."""

    text: str
    gain: tuple[float, ...]
    offset: tuple[float, ...]

    @staticmethod
    def of(each: Preparation) -> Pictures:
        if not each.is_folded:
            return Pictures(
                each.description, *(tuple(x.tolist()) for x in (each.gain, each.offset))
            )
        colours, _, *geometry = each.description.replace("BGR", "RGB").split(", ")
        return Pictures(", ".join([colours, "channels last", *geometry]), (1.0,), (0.0,))


class Port(NamedTuple):
    name: str
    encoding: Encoding | None
    pictures: Pictures | None = None


class Interface(NamedTuple):
    function: Function
    inputs: list[Port]
    outputs: list[Port]

    def names_of(self, pairs: Iterable[Pair]) -> dict[str, str]:
        return {self.outputs[x.output_index].name: self.inputs[x.input_index].name for x in pairs}


@dataclass(frozen=True)
class Tensor:
    """A code `q` stands for `(q - zero_point) * scale`. What is not a code has no scales."""

    name: str
    shape: tuple[int, ...]  # the most along each axis
    dtype: str
    scales: tuple[float, ...] = ()
    scale_axis: int | None = None  # where there is more than one scale
    zero_point: int = 0
    pictures: Pictures | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * np.dtype(self.dtype).itemsize


def as_it_is(mod: IRModule) -> Interface:
    main, known = mod.main, border_encodings(mod)
    sides = ([param.label for param in main.params], main.output_names)
    pictures = {name: Pictures.of(each) for name, each in preparations_of(mod).items()}
    ports = ([Port(name, known.get(name), pictures.get(name)) for name in side] for side in sides)
    return Interface(main, *ports)


def without_conversions(mod: IRModule) -> Interface:
    """The integer core. Each of its ends is named for the tensor whose codes it holds."""
    parts = partition_conversions(mod, fully_integral=False)
    before, after = parts["quantize_inputs"], parts["dequantize_outputs"]
    core, known, whole = parts["quantized_main"], encodings(before), as_it_is(mod)
    given = dict(zip(mod.main.params, whole.inputs, strict=True))
    inputs = [
        given.get(x) or given[x.inputs[0]]._replace(encoding=known.get(x)) for x in before.outputs
    ]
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
            encoding = Encoding(reader.inputs[1].value, reader.attrs["zero_point"])
            return Port(names.get(reader, reader.label), encoding)
    return Port(param.label, None)


def state_of(mod: IRModule, interface: Interface) -> tuple[Pair, ...]:
    """The module's pairs in the interface; none if a conversion that is left out parts one."""
    function, pairs = interface.function, pairs_of(mod)
    if function is mod.main:
        return pairs
    inputs = {port.name: n for n, port in enumerate(interface.inputs) if not port.encoding}
    outputs = {port.name: n for n, port in enumerate(interface.outputs) if not port.encoding}
    if not all(pair.input in inputs and pair.output in outputs for pair in pairs):
        return ()
    moved = tuple(
        pair._replace(input_index=inputs[pair.input], output_index=outputs[pair.output])
        for pair in pairs
    )
    dtypes = (
        {function.params[x.input_index].dtype, function.outputs[x.output_index].dtype}
        | {mod.main.params[old.input_index].dtype}
        for x, old in zip(moved, pairs, strict=True)
    )
    return moved if all(len(each) == 1 for each in dtypes) else ()


def describe(
    ports: Sequence[Port], nodes: Iterable[Node], shapes: Sequence[tuple[int, ...]]
) -> tuple[Tensor, ...]:
    ends = zip(ports, nodes, shapes, strict=True)
    return tuple(
        replace(_describe(name, encoding, shape, node.dtype), pictures=pictures)
        for (name, encoding, pictures), node, shape in ends
    )


def _describe(name: str, encoding: Encoding | None, shape: tuple[int, ...], dtype: str) -> Tensor:
    scale, zero_point = encoding or (None, None)
    if scale is not None and zero_point is not None and np.size(scale):
        scale = np.asarray(scale)
        scales = tuple(scale.astype(np.float32).ravel().tolist())
        if len(set(scales)) == 1:
            return Tensor(name, shape, dtype, scales[:1], None, int(zero_point))
        sizes = enumerate(scale.shape, len(shape) - scale.ndim)  # it broadcasts to the shape
        axes = [axis for axis, size in sizes if axis >= 0 and size == shape[axis] == scale.size]
        if len(axes) == 1:
            return Tensor(name, shape, dtype, scales, axes[0], int(zero_point))
    return Tensor(name, shape, dtype)
