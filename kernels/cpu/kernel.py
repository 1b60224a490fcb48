"""What a CPU kernel adds to the common contract: an instruction set, and code that emits itself."""

from collections.abc import Hashable
from typing import Protocol

from relayq import ops
from relayq.ir import ITEM, Node
from relayq.kernels.common import kernel
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.isa import Isa
from relayq.runtime.views import ConstantPool


class Code(Hashable, Protocol):
    def emit(self, v: Builder) -> None: ...


class Kernel(kernel.Kernel):
    code: Code

    def __init__(self, node: Node, isa: Isa, constants: ConstantPool) -> None:
        self.isa = isa
        super().__init__(node, constants)

    @staticmethod
    def is_preferred(anchor: Node, isa: Isa) -> bool:
        """False leaves a node that it supports to a later kernel, on this instruction set."""
        return True

    @property
    def is_dynamic(self) -> bool:
        """Whether the first input's zero points are found at run time, so that its own is 0."""
        codes = self.node.inputs[0]
        while codes.op in (ops.reshape, ops.transpose, ops.strided_slice):
            codes = codes.inputs[0]
        return codes.op is ITEM
