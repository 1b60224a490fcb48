"""Runs programs on a GPU: inputs go up, a graph of all the steps replays, outputs come down."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq.backend.cuda.gpu import Command, Constant, Gpu, Resource
from relayq.errors import Error
from relayq.ir import Array, fixed
from relayq.kernels.cuda.kernel import CHUNK
from relayq.runtime.device_arrays import DeviceArray
from relayq.runtime.executor import StepTime
from relayq.runtime.program import ALIGNMENT, Address, Argument, Program, Storage, round_up

# A graph holds its inputs' addresses. CuPy and PyTorch hand out the same few again and again.
MAX_GRAPHS = 16
# The arena starts with the number of the step that failed, or 0.
STATUS_BYTES = ALIGNMENT


class Arena:
    """A model's working memory, as large as its largest call so far has needed."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._memory: Resource | None = None
        self._nbytes = 0

    def reserve(self, nbytes: int) -> int:
        if self._memory is None or nbytes > self._nbytes:
            self._memory = None
            self._gpu.release_unused()  # there may not be room for both
            self._memory, self._nbytes = self._gpu.allocate(nbytes), nbytes
        return self._memory.handle


class Linked:
    """A program whose constants are on the GPU. Inputs and outputs follow its arena."""

    def __init__(self, program: Program, gpu: Gpu, arena: Arena) -> None:
        self.program = program
        self._gpu = gpu
        self._arena = arena
        self._graphs: collections.OrderedDict[Any, Resource] = collections.OrderedDict()
        self._can_fail = any(step.failure for step in program.steps)
        ends = (*program.inputs, *program.outputs)
        sizes = [fixed([kind.size])[0] * np.dtype(kind.dtype).itemsize for kind in ends]
        spans = map(round_up, (program.arena_bytes, *sizes))
        _, *self._offsets, self._nbytes = itertools.accumulate(spans, initial=STATUS_BYTES)
        addresses = (a for step in program.steps for a in step.arguments if isinstance(a, Address))
        with gpu.session():
            self._constants = {
                buffer: gpu.constants.get(id(buffer.data)) or Constant(gpu, buffer.data)
                for buffer, _ in addresses
                if buffer.data is not None
            }
            gpu.synchronize()

    def __call__(self, arrays: Sequence[Array], times: list[StepTime] | None) -> list[Array]:
        gpu, program = self._gpu, self.program
        with gpu.session():
            arena = self._arena.reserve(self._nbytes)
            places = [arena + offset for offset in self._offsets]
            places[: len(arrays)] = map(self._place_input, arrays, places[: len(arrays)])
            if self._can_fail:
                gpu.upload(arena, np.zeros(1, np.int64))
            if times is not None:
                self._time_steps(self._commands(arena, places), times)
            elif program.steps:
                gpu.replay(self._graph(arena, places))
            if self._can_fail and (failed := int(download(gpu, arena, (), np.int64))):
                step = program.steps[failed - 1]
                raise Error(f"at {step.label!r}: {step.failure}")
            outputs = zip(places[len(arrays) :], program.outputs, strict=True)
            results = [download(gpu, place, fixed(x.shape), x.dtype) for place, x in outputs]
            gpu.synchronize()
        return results

    def _place_input(self, array: Array | DeviceArray, slot: int) -> int:
        if not isinstance(array, DeviceArray):
            self._gpu.upload(slot, array)
        elif array.nbytes:
            self._gpu.await_input(array)
            if array.address % CHUNK == 0:
                return array.address
            self._gpu.copy(slot, array.address, array.nbytes)
        return slot

    def _graph(self, arena: int, places: list[int]) -> Resource:
        key = (arena, *places)
        if key not in self._graphs:
            self._graphs[key] = self._gpu.record(self._commands(arena, places))
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _commands(self, arena: int, places: list[int]) -> list[Command]:
        program = self.program

        def word(argument: Argument) -> int:
            if isinstance(argument, int):
                return argument
            buffer, offset = argument
            if buffer.storage is Storage.CONSTANT:
                return self._constants[buffer].memory.handle + offset
            if buffer.storage is Storage.ARENA:
                return arena + STATUS_BYTES + program.arena_offsets[buffer] + offset
            is_output = buffer.storage is Storage.OUTPUT
            return places[is_output * len(program.inputs) + buffer.index] + offset

        commands = []
        for number, step in enumerate(program.steps, 1):
            status = [arena, number] if step.failure else []
            commands.append(Command(step.kernel, step.tasks, [*map(word, step.arguments), *status]))
        return commands

    def _time_steps(self, commands: list[Command], times: list[StepTime]) -> None:
        """One at a time, so each time includes the cost of a launch, which a graph hides."""
        self._gpu.synchronize()
        for step, command in zip(self.program.steps, commands, strict=True):
            start = time.perf_counter()
            self._gpu.launch(command)
            self._gpu.synchronize()
            seconds = time.perf_counter() - start
            times.append(StepTime(step.label, step.description, seconds, step.macs))


def download(gpu: Gpu, address: int, shape: Sequence[int], dtype: Any) -> Array:
    array = np.empty(shape, dtype)
    gpu.download(array, address)
    return array
