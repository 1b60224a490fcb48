"""What the scheduler asks of a kernel, and those kernels that only move or map elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

from relayq import ops
from relayq.ir import Node, Op, fixed
from relayq.kernels.common.kernel import anchor_of
from relayq.kernels.common.values import Value
from relayq.kernels.mcu.builder import Builder, Tensor, flipped
from relayq.kernels.mcu.cores import Core
from relayq.kernels.mcu.epilogue import Epilogue, place


class Kernel:
    """It makes its results row by row, in order."""

    ops: ClassVar[tuple[Op, ...]] = ()
    reads_dense: ClassVar[bool] = False  # the anchor's inputs; an epilogue takes any layout
    failure: ClassVar[str] = ""  # why it may return 1
    scratch_bytes = 0

    def __init__(self, node: Node, inputs: Sequence[Tensor], core: Core) -> None:
        self.anchor, self.inputs, self.core = anchor_of(node) or node, inputs, core
        self.epilogue = Epilogue(node, inputs)
        *others, self.columns = self.epilogue.shape
        self.rows = math.prod(others)
        self.prepare()

    @staticmethod
    def supports(anchor: Node) -> bool:
        return True

    def prepare(self) -> None:
        pass

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        raise NotImplementedError

    def lead(self, position: int, result: Tensor) -> int | None:
        """How many bytes before this input the result may start, and be written over it."""
        tensor, first_operand = (
            self.inputs[position],
            len(self.inputs) - len(self.epilogue.operands),
        )
        if position < first_operand or tensor.shape != result.shape or not tensor.is_dense:
            return None
        growth = max(result.view.itemsize - tensor.view.itemsize, 0) * self.rows * self.columns
        return growth + self.results_at_once * result.view.itemsize

    @property
    def results_at_once(self) -> int:
        """The span within which results may be written in any order."""
        return 1

    def places(self, v: Builder) -> Iterator[tuple[Value, Value]]:
        """Runs its `for` body in loops over the rows and the columns."""
        return ((row, column) for row in v.each(self.rows) for column in v.each(self.columns))


class Elementwise(Kernel):
    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        for row, column in self.places(v):
            self.epilogue.store(v, None, result, row, column)


class Take(Kernel):
    ops = (ops.take,)
    reads_dense = True
    failure = "an index is out of range"

    def emit(self, v: Builder, result: Tensor, scratch: Value) -> None:
        (data, indices), axis = self.inputs[:2], self.anchor.attrs["axis"]
        size, count = data.shape[axis], math.prod(indices.shape)
        run, places = math.prod(data.shape[axis + 1 :]), v.start_of(indices.view)
        for outer in v.each(math.prod(data.shape[:axis])):
            for number in v.each(count):
                index = v.element(indices, places + number * indices.view.itemsize).cast("int64")
                index = (index < 0).select(index + size, index)
                v.leave_if(index.unsigned() >= size, 1)
                first = (outer * size + index.cast("int32")) * run
                for inner in v.each(run):
                    x = v.element(
                        data, v.start_of(data.view) + (first + inner) * data.view.itemsize
                    )
                    at = (outer * count + number) * run + inner
                    self.epilogue.store(v, x, result, at // self.columns, at % self.columns)


def copy(v: Builder, source: Tensor, target: Tensor) -> None:
    """Between any two layouts."""
    shape = target.shape or (1,)
    for row in v.each(math.prod(shape[:-1])):
        for column in v.each(fixed(shape)[-1]):
            x = v.element(source, place(v, source, shape, row, column))
            v.write(place(v, target, shape, row, column), flipped(x, target.is_flipped))
