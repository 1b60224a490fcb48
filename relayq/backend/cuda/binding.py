"""A program at one call's sizes. A GPU's kernels take their arguments by value, from the host."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from relayq.backend.cuda.gpu import Constant, Gpu, Resource
from relayq.ir import Array
from relayq.runtime.expressions import Expr, Values, evaluate
from relayq.runtime.program import (
    ALIGNMENT,
    Address,
    Argument,
    Block,
    Buffer,
    Guard,
    Loop,
    Program,
    Step,
    round_up,
)

# The arena starts with the number of the step that failed, or 0.
STATUS_BYTES = ALIGNMENT


class Bound:
    """Its steps hold numbers, and offsets in the arena. It needs the GPU's session."""

    def __init__(self, program: Program, sizes: Mapping[str, int], gpu: Gpu) -> None:
        self._program, self._gpu = program, gpu
        self.constants: dict[Buffer, Constant] = {}
        self.graphs: collections.OrderedDict[Hashable, Resource] = collections.OrderedDict()
        values = Values(sizes)
        self.steps = list(self._steps(program.body, sizes, values))
        ends: list[Any] = [*program.inputs, *program.outputs]
        shapes = [[evaluate(size, values) for size in x.shape] for x in ends]
        self.shapes = shapes[len(program.inputs) :]
        spans = [
            math.prod(n) * np.dtype(x.dtype).itemsize for n, x in zip(shapes, ends, strict=True)
        ]
        aligned = map(round_up, (evaluate(program.arena_bytes, values), *spans))
        _, *self.offsets, self.nbytes = itertools.accumulate(aligned, initial=STATUS_BYTES)
        gpu.synchronize()

    def _steps(self, block: Block, sizes: Mapping[str, int], values: Values) -> Iterator[Step]:
        for each in block:
            if isinstance(each, Guard):
                if not evaluate(each.holds, values):
                    raise each.error(sizes)
            elif isinstance(each, Loop):
                for index in range(evaluate(each.limit, values)):
                    yield from self._steps(each.body, sizes, Values({**sizes, each.counter: index}))
            elif isinstance(each, Step) and (tasks := evaluate(each.tasks, values)):
                arguments = tuple(self._argument(argument, values) for argument in each.arguments)
                macs = evaluate(each.macs, values)
                yield dataclasses.replace(each, tasks=tasks, arguments=arguments, macs=macs)

    def _argument(self, argument: Argument, values: Values) -> Argument:
        if not isinstance(argument, Address):
            return int(evaluate(argument, values))
        buffer = argument.buffer
        if (data := buffer.data) is not None and buffer not in self.constants:
            array = evaluate(data, values) if isinstance(data, Expr) else data
            self.constants[buffer] = on_gpu(self._gpu, array)
        start = evaluate(self._program.offsets.get(buffer, 0), values)
        return Address(buffer, start + evaluate(argument.offset, values))


def on_gpu(gpu: Gpu, array: Array) -> Constant:
    return gpu.constants.get(id(array)) or Constant(gpu, array)
