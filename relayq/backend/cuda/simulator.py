"""Numba's CUDA simulator as a GPU. It needs no extra, and suits only small models."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from relayq.backend.cuda.gpu import Command, Gpu, Resource
from relayq.ir import Array
from relayq.kernels.common.numba_internals import simulate
from relayq.kernels.cuda.kernel import Card, Code
from relayq.kernels.cuda.simulated import Memory, Simulated
from relayq.runtime.device_arrays import DeviceArray

# So few that a small layer takes every tiling.
PROCESSORS = 2


class Simulator(Gpu):
    def __init__(self, tensor_cores: bool = True) -> None:
        super().__init__()
        self.card = Card(tensor_cores, PROCESSORS)
        self.memory = Memory()
        self.codes: dict[str, Code] = {}
        self._graphs: dict[int, Sequence[Command]] = {}
        self._handles = itertools.count()

    def load(self, code: Code) -> str:
        self.codes[repr(code)] = code
        return repr(code)

    def allocate(self, nbytes: int) -> Resource:
        return Resource(self, self.memory.allocate(nbytes), self.memory.free)

    def upload(self, target: int, array: Array) -> None:
        self.memory.bytes_at(target, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def download(self, array: Array, source: int) -> None:
        if array.nbytes:
            array.reshape(-1).view(np.uint8)[:] = self.memory.bytes_at(source, array.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.upload(target, self.memory.bytes_at(source, nbytes))

    def launch(self, command: Command) -> None:
        code, blocks = self.codes[command.symbol], command.blocks
        kernel = code.source(Simulated(self.memory, blocks, code.shared_bytes))
        simulate(kernel, blocks, code.threads, code.record(iter(command.words)))

    def record(self, commands: Sequence[Command]) -> Resource:
        graph = Resource(self, next(self._handles), self._graphs.__delitem__)
        self._graphs[graph.handle] = commands
        return graph

    def replay(self, graph: Resource) -> None:
        for command in self._graphs[graph.handle]:
            self.launch(command)

    def await_input(self, array: DeviceArray) -> None:
        self.synchronize()

    def synchronize(self) -> None:
        """Every launch has finished by the time that it returns."""
