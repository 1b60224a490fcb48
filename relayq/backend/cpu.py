"""The CPU as a device."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from relayq.backend.device import Plan
from relayq.backend.objects import load_kernel
from relayq.ir import Array, Node
from relayq.kernels.common.kernel import Code, Kernel, Launch
from relayq.kernels.cpu.catalog import kernel_for
from relayq.kernels.cpu.copy import CopyCode, copy_launches
from relayq.kernels.cpu.epilogue import has_vector_form
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.scheduler import StepLoop, WorkerLoop
from relayq.passes.base import Pass
from relayq.passes.lowering import PadNarrowInputs
from relayq.runtime.executor import Executor, Linked
from relayq.runtime.program import Program
from relayq.runtime.views import View


class CpuKernels:
    """The choice of kernels for a processor, which need not be this one."""

    layout_passes: Sequence[Pass] = (PadNarrowInputs(),)

    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa = isa
        self.threads = threads

    def kernel_for(self, node: Node) -> Callable[..., Kernel] | None:
        kind = kernel_for(node, self.isa)
        return functools.partial(kind, isa=self.isa) if kind else None

    def has_formula(self, node: Node) -> bool:
        return has_vector_form(node, self.isa)

    def copy_code(self, itemsize: int) -> Code:
        return CopyCode(itemsize)

    def copy_launches(self, source: View, target: View) -> Iterable[Launch]:
        return copy_launches(source, target, self.isa.lanes)

    def to_host(self, array: Array) -> Array:
        return array


class Cpu(CpuKernels):
    def __init__(self, isa: Isa, threads: int) -> None:
        super().__init__(isa, threads)
        self._executor = Executor(self.load(StepLoop()), self.load(WorkerLoop()), threads)

    def load(self, code: Any) -> str:
        return load_kernel(code, self.isa)

    def link(self, program: Program) -> Plan:
        return functools.partial(self._executor.run, Linked(program))
