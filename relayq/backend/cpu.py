"""The CPU as a device."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from relayq.backend.device import Plan
from relayq.backend.objects import load_kernel
from relayq.backend.targets import instruction_set
from relayq.ir import Array, Node
from relayq.kernels.common.kernel import Kernel, Launch
from relayq.kernels.cpu.catalog import kernel_for
from relayq.kernels.cpu.copy import copy_launches
from relayq.kernels.cpu.epilogue import has_vector_form
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.scheduler import StepLoop, WorkerLoop
from relayq.kernels.cpu.sizes import ArithmeticCode, count_launch
from relayq.passes.base import Pass
from relayq.passes.lowering import PadNarrowInputs, SeparateMaxPools
from relayq.runtime import loader
from relayq.runtime.abi import WORD
from relayq.runtime.executor import Executor, Linked, constant_address
from relayq.runtime.program import Program
from relayq.runtime.table import Table
from relayq.runtime.threads import NativeFunction
from relayq.runtime.views import View


class CpuKernels:
    """The choice of kernels for a processor, which need not be this one."""

    layout_passes: Sequence[Pass] = (PadNarrowInputs(), SeparateMaxPools())
    has_control = True
    count_launch = staticmethod(count_launch)

    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa = isa
        self.threads = threads

    def kernel_for(self, node: Node) -> Callable[..., Kernel] | None:
        kind = kernel_for(node, self.isa)
        return functools.partial(kind, isa=self.isa) if kind else None

    def has_formula(self, node: Node) -> bool:
        return has_vector_form(node, self.isa)

    def copy_launches(self, source: View, target: View) -> Iterable[Launch]:
        return copy_launches(source, target, self.isa.lanes)

    def link(self, program: Program) -> Plan:
        raise NotImplementedError("this processor's programs run in another process")

    def to_host(self, array: Array) -> Array:
        return array


class Cpu(CpuKernels):
    def __init__(self, isa: Isa, threads: int) -> None:
        super().__init__(isa, threads)
        self._executor = Executor(self.load(StepLoop()), self.load(WorkerLoop()), threads)

    def link(self, program: Program) -> Plan:
        table = Table(program, constant_address, ArithmeticCode())
        return Linked(table, self._executor, self.load)

    def load(self, code: Any) -> int:
        return loader.address_of(load_kernel(code, self.isa))


def make_table(writer: Launch, nbytes: int) -> Array:
    """Run the code that writes a table, here and now. A table starts with its length."""
    table, frame = np.zeros(-(-nbytes // WORD), np.int64), np.zeros(1, np.int64)
    arguments = np.array([*writer.arguments, table.ctypes.data], np.int64)
    code: Any = writer.code
    write = NativeFunction(loader.address_of(load_kernel(code, instruction_set("cpu"))))
    write(arguments.ctypes.data, frame.ctypes.data, 0, 0)
    return table[: table[0] // WORD].copy()
