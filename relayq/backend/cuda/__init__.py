"""An NVIDIA GPU as a device. Nothing here is imported until a model is built for one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence

from relayq.backend.cuda import compiler
from relayq.backend.cuda.driver import Driver, open_library
from relayq.backend.cuda.executor import Arena, Linked, download
from relayq.backend.cuda.gpu import Gpu
from relayq.backend.cuda.simulator import Simulator
from relayq.backend.device import Plan
from relayq.errors import Error
from relayq.ir import Array, Node
from relayq.kernels.common.kernel import Kernel, Launch
from relayq.kernels.cuda.catalog import kernel_for
from relayq.kernels.cuda.epilogue import has_formula
from relayq.kernels.cuda.movement import copy_launches, count_launch
from relayq.passes.base import Pass
from relayq.passes.lowering import LowerRotations
from relayq.runtime.device_arrays import DeviceArray
from relayq.runtime.program import Program
from relayq.runtime.views import View

__all__ = ["Cuda", "find_gpu"]


class Cuda:
    threads = 1
    layout_passes: Sequence[Pass] = (LowerRotations(),)
    has_control = False
    count_launch = staticmethod(count_launch)

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._arena = Arena(gpu)

    def kernel_for(self, node: Node) -> Callable[..., Kernel] | None:
        kind = kernel_for(node)
        return functools.partial(kind, card=self._gpu.card) if kind else None

    def has_formula(self, node: Node) -> bool:
        return has_formula(node)

    def copy_launches(self, source: View, target: View) -> Iterable[Launch]:
        return copy_launches(source, target)

    def link(self, program: Program) -> Plan:
        return Linked(program, self._gpu, self._arena)

    def to_host(self, array: Array) -> Array:
        if not isinstance(array, DeviceArray):
            return array
        with self._gpu.session():
            self._gpu.await_input(array)
            return download(self._gpu, array.address, array.shape, array.dtype)


def find_gpu() -> Gpu:
    """The first visible GPU, or Numba's simulator if that is switched on."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return _simulator()
    missing = []
    try:
        gpu = _driver()
    except Error as problem:
        missing.append(str(problem))
    if not compiler.is_installed():
        missing.append("the cuda extra is not installed (pip install 'relayq[cuda]')")
    if missing:
        raise Error(
            f"target='cuda' cannot run here: {', and '.join(missing)}; use target='cpu', "
            "or set NUMBA_ENABLE_CUDASIM=1 to run a small model on the simulator"
        )
    return gpu


_simulator = functools.cache(Simulator)


@functools.cache
def _driver() -> Driver:
    return Driver(open_library())
