"""The elementwise operators after a kernel, with what is known of their constants."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Node, fixed
from relayq.kernels.common.epilogue import Instruction, tables_of
from relayq.kernels.common.values import Value, bits_of, concatenate
from relayq.kernels.cpu.vector_math import VectorMath
from relayq.kernels.mcu.builder import Builder, Tensor, flipped, narrowest
from relayq.ops.fusion import fused, inner_anchor
from relayq.runtime.program import Storage

_WHOLE = 2.0**23  # a float32 of this size or more has no fraction
_HALF_OF_ONE = 127 << 22  # of its bits


class CoreMath(VectorMath):
    """With no call to a maths library."""

    def __init__(self, v: Builder) -> None:
        super().__init__(v)
        self._builder = v

    def rint(self, x: Value) -> Value:
        if x.dtype != "float32":
            raise NotImplementedError(x.dtype)
        size = self.abs(x)
        return (size < _WHOLE).select((size + _WHOLE - _WHOLE).intrinsic("copysign", x), x)

    def floor(self, x: Value) -> Value:
        nearest = self.rint(x)
        return (nearest > x).select(nearest - 1, nearest)

    def ceil(self, x: Value) -> Value:
        return -self.floor(-x)

    def sqrt(self, x: Value) -> Value:
        """Newton's method, from half the exponent. It is within the last bit."""
        if x.dtype != "float32":
            raise NotImplementedError(x.dtype)
        is_tiny = x < 2.0**-100
        large = is_tiny.select(x * 2.0**64, x)
        root = ((large.view("int32") >> 1) + _HALF_OF_ONE).view("float32")
        for _ in range(3):
            root = (root + large / root) * 0.5
        root = is_tiny.select(root * 2.0**-32, root)
        return (x.equals(0) | x.equals(math.inf)).select(x, (x > 0).select(root, math.nan))

    def take(self, table: Value, codes: Value) -> Value:
        each = [codes.lane(n) for n in range(codes.lanes)] if codes.lanes else [codes]
        found = [self._builder.read(table + code.cast("int32"), "uint8") for code in each]
        return joined(found) if codes.lanes else found[0]


def joined(lanes: Sequence[Value]) -> Value:
    return concatenate([lane.splat(1) for lane in lanes])


class Epilogue:
    """`inputs` are all those of the node. Results are placed by row and column."""

    def __init__(self, node: Node, inputs: Sequence[Tensor]) -> None:
        self.shape = fixed(node.shape) or (1,)
        self._own, self._nodes = node, [node]
        self.operands: dict[Node, Tensor] = {}
        if node.op is fused:
            body = self._body = node.attrs["body"]
            anchor = inner_anchor(body)
            self._own, self._nodes = anchor or node, list(body.nodes[len(body.params) :])
            skipped = len(anchor.inputs) if anchor else 0
            self.operands = dict(zip(body.params[skipped:], inputs[skipped:], strict=True))

    def take_bias(self) -> Array | None:
        """One number for each column that is added first, if the kernel will now add it."""
        if not self.operands or len(readers := self._body.readers[self._own]) != 1:
            return None
        (total,) = readers
        bias = self._constant(total.inputs[1]) if total.op is ops.add else None
        if bias is None or bias.shape[-1:] != (bias.size,):
            return None
        self._own = total
        return np.broadcast_to(bias.ravel(), self.shape[-1])

    def store(
        self, v: Builder, own: Value | None, result: Tensor, row: Value, column: Value
    ) -> None:
        """`own` is the kernel's result, with a lane for each column if it has lanes."""
        lanes, values = (None, {}) if own is None else (own.lanes, {self._own: own})

        def value(node: Node) -> Value:
            if node not in values and node in self.operands:
                values[node] = self._operand(v, node, row, column, lanes)
            elif node not in values:
                data = [value(x).splat(lanes) for x in node.inputs[: node.op.data_inputs]]
                tables = [v.start_of(self.operands[x].view) for x in tables_of(node)]
                values[node] = self._apply(v, node, [*data, *tables])
            return values[node]

        x = flipped(value(self._nodes[-1]), result.is_flipped)
        v.write(place(v, result, self.shape, row, column), x)

    def _apply(self, v: Builder, node: Node, inputs: Sequence[Value]) -> Value:
        counts = self._constant(node.inputs[1]) if node.op is ops.right_shift else None
        if counts is not None and 0 <= counts.min() <= counts.max() < bits_of(node.dtype):
            shift = v.b.ashr if inputs[0].is_signed else v.b.lshr  # with no test of the count
            return inputs[0].like(shift(inputs[0].raw, inputs[1].raw))
        result: Value = Instruction.of(node, ()).apply(CoreMath(v), inputs)
        return result

    def _operand(
        self, v: Builder, node: Node, row: Value, column: Value, lanes: int | None
    ) -> Value:
        tensor = self.operands[node]
        if (array := self._constant(node)) is not None:
            if array.tobytes() == array.flat[0].tobytes() * array.size:
                return v.constant(array.flat[0].item(), node.dtype)
            tensor = Tensor.of(narrowest(array))
        address = place(v, tensor, self.shape, row, column)
        (stride,) = fixed(tensor.view.broadcast_to(self.shape).strides[-1:])
        if stride == tensor.view.itemsize:
            return v.element(tensor, address, lanes).cast(node.dtype)
        each = [v.element(tensor, address + n * stride) for n in range(lanes or 1)]
        return (joined(each) if lanes and stride else each[0]).cast(node.dtype)

    def _constant(self, node: Node) -> Array | None:
        """The scheduler evaluates what is made of constants, so such a view is a whole array."""
        tensor = self.operands.get(node)
        is_constant = tensor is not None and tensor.view.buffer.storage is Storage.CONSTANT
        return np.asarray(tensor.view.buffer.data) if tensor and is_constant else None


def place(v: Builder, tensor: Tensor, shape: Sequence[int], row: Value, column: Value) -> Value:
    """Where the tensor has the element that broadcasts to this one of the shape."""
    view = tensor.view.broadcast_to(shape)
    return v.row_of(view, row) + column * fixed(view.strides[-1:])[0]
