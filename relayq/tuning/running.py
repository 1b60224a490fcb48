"""Running a graph to see its inner tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from relayq import ops
from relayq.backend import compile_function
from relayq.ir import Array, Function, Node, Role, Symbolic
from relayq.ops.windows import to_channels_last
from relayq.passes.quantization.traits import is_elementwise, is_float32

Runner: TypeAlias = Callable[[Sequence[Array]], list[Array]]


def compiled(function: Function, threads: int | None = None) -> Runner:
    return compile_function(function, "cpu", threads)


def showing(function: Function, tensors: Sequence[Node], threads: int | None = None) -> Runner:
    """Gives some tensors of a function. Images come as views of the order that kernels write."""
    if not tensors:
        return lambda arrays: []
    images = image_tensors(function)
    outputs = [
        ops.transpose(x, axes=to_channels_last(x.rank)) if x in images else x for x in tensors
    ]
    run = compiled(Function(function.params, outputs), threads)
    return lambda arrays: [
        np.moveaxis(value, -1, 1) if x in images else value
        for x, value in zip(tensors, run(arrays), strict=True)
    ]


def image_tensors(function: Function) -> set[Node]:
    """What convolutions and pools make with channels first, and what follows element by element."""
    images: set[Node] = set()
    for node in function.nodes:
        keeps_order = is_elementwise(node) or node.op.quantization is Role.JOIN
        follows = keeps_order and any(x in images and x.rank == node.rank for x in node.inputs)
        if is_float32(node) and (follows or not node.attrs.get("channels_last", True)):
            images.add(node)
    return images


def input_sizes(params: Sequence[Node], arrays: Sequence[Array]) -> dict[str, int]:
    return {
        dim.name: size
        for param, array in zip(params, arrays, strict=True)
        for dim, size in zip(param.shape, array.shape, strict=True)
        if isinstance(dim, Symbolic) and dim.name is not None
    }
