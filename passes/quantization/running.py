"""Running a graph from inside a pass, a sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from relayq import ops
from relayq.errors import Error
from relayq.ir import Array, Function, Node, Role, Symbolic
from relayq.ops.windows import to_channels_last
from relayq.passes.quantization.traits import is_elementwise, is_float32
from relayq.runtime.feeds import Signature

Runner: TypeAlias = Callable[[Sequence[Array]], list[Array]]
# Passes sit below the back end, so the way to run a graph is handed to them.
Compiler: TypeAlias = Callable[[Function], Runner]


def showing(function: Function, tensors: Sequence[Node], compiler: Compiler) -> Runner:
    """Gives some tensors of a function. Images come as views of the order that kernels write."""
    if not tensors:
        return lambda arrays: []
    images = image_tensors(function)
    outputs = [
        ops.transpose(x, axes=to_channels_last(x.rank)) if x in images else x for x in tensors
    ]
    run = compiler(Function(function.params, outputs))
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


class Splitter:
    """Runs a batch one sample at a time, so that neither memory nor results depend on its size."""

    def __init__(self, function: Function, run: Runner) -> None:
        self._signature, self._run = Signature(function), run
        leading = [param.shape[0] if param.rank > 1 else 0 for param in function.params]
        # None until a batch shows whether the leading axis is one of samples, or, say, of time.
        self._separable: bool | None = None
        if not leading or not all(isinstance(dim, Symbolic) for dim in leading):
            self._separable = False

    def calls(self, batch: list[Array]) -> Iterator[list[Array]]:
        if self._separable is False or len({len(x) for x in batch}) > 1 or len(batch[0]) < 2:
            yield from self._signature.samples(batch)
            return
        if self._separable is None:
            self._separable = self._are_independent(batch)
        step = 1 if self._separable else len(batch[0])
        for start in range(0, len(batch[0]), step):
            yield [array[start : start + step] for array in batch]

    def _are_independent(self, batch: list[Array]) -> bool:
        try:
            both, *alone = (
                self._run([array[part] for array in batch])
                for part in (slice(2), slice(1), slice(1, 2))
            )
        except Error:
            return False
        return all(map(_is_union, both, *alone))


def _is_union(whole: Array, first: Array, second: Array) -> bool:
    """Whether a tensor holds the values of two others, wherever its batch axis has gone."""
    halves = [axis for axis, size in enumerate(whole.shape) if size != first.shape[axis]]
    if len(halves) > 1 or first.shape != second.shape:
        return False
    parts = np.concatenate([first, second], halves[0]) if halves else first
    if parts.shape != whole.shape:
        return False
    whole, parts = (np.nan_to_num(x).astype(np.float64) for x in (whole, parts))
    return bool(np.abs(whole - parts).max(initial=0) <= 1e-3 * np.abs(whole).max(initial=0))
