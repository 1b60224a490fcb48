"""Runs programs on a GPU: inputs go up, a graph of all the steps replays, outputs come down."""

from __future__ import annotations

import collections
import time
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from relayq.backend.cuda.binding import STATUS_BYTES, Bound, on_gpu
from relayq.backend.cuda.gpu import Command, Gpu, Resource
from relayq.errors import Error
from relayq.ir import Array
from relayq.kernels.cuda.kernel import CHUNK
from relayq.runtime.device_arrays import DeviceArray
from relayq.runtime.executor import StepTime
from relayq.runtime.expressions import fixed_number
from relayq.runtime.program import Address, Program, Storage, addresses_in
from relayq.runtime.shapes import KnownSizes, ShapeBinder

# A graph holds its inputs' addresses. CuPy and PyTorch hand out the same few again and again.
MAX_GRAPHS = 16
MAX_SIZES = 64

T = TypeVar("T")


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
    """A program whose weights are on the GPU. Inputs and outputs follow its arena."""

    def __init__(self, program: Program, gpu: Gpu, arena: Arena) -> None:
        self.program = program
        self._gpu = gpu
        self._arena = arena
        self._bind_shapes = ShapeBinder(program.inputs)
        self._symbols = {step.code: gpu.load(step.code) for step in program.steps}
        self._can_fail = any(step.failure for step in program.steps)
        self._recent: collections.OrderedDict[Hashable, Bound] = collections.OrderedDict()
        buffers = (address.buffer for step in program.steps for address in addresses_in(step))
        with gpu.session():
            arrays = (buffer.data for buffer in buffers if isinstance(buffer.data, np.ndarray))
            self._weights = [on_gpu(gpu, array) for array in arrays]
            gpu.synchronize()

    def __call__(
        self, arrays: Sequence[Array], sizes: KnownSizes | None, times: list[StepTime] | None
    ) -> list[Array]:
        gpu = self._gpu
        with gpu.session():
            bound = self._bound(arrays, sizes or {})
            arena = self._arena.reserve(bound.nbytes)
            places = [arena + offset for offset in bound.offsets]
            places[: len(arrays)] = map(self._place_input, arrays, places[: len(arrays)])
            if self._can_fail:
                gpu.upload(arena, np.zeros(1, np.int64))
            if times is not None:
                self._time_steps(bound, self._commands(bound, arena, places), times)
            elif bound.steps:
                gpu.replay(self._graph(bound, arena, places))
            if self._can_fail and (failed := int(download(gpu, arena, (), np.int64))):
                raise Error(bound.steps[failed - 1].problem)
            outputs = zip(places[len(arrays) :], bound.shapes, self.program.outputs, strict=True)
            results = [download(gpu, place, shape, x.dtype) for place, shape, x in outputs]
            gpu.synchronize()
        return results

    def _bound(self, arrays: Sequence[Array], sizes: KnownSizes) -> Bound:
        """A graph holds every argument, so the latest sizes keep theirs."""
        key = (*[array.shape for array in arrays], *sizes.items())
        if key not in self._recent:
            known = dict(sizes)
            self._bind_shapes(arrays, known)
            self._recent[key] = Bound(self.program, known, self._gpu)
        return _latest(self._recent, key, MAX_SIZES)

    def _place_input(self, array: Array | DeviceArray, slot: int) -> int:
        if not isinstance(array, DeviceArray):
            self._gpu.upload(slot, array)
        elif array.nbytes:
            self._gpu.await_input(array)
            if array.address % CHUNK == 0:
                return array.address
            self._gpu.copy(slot, array.address, array.nbytes)
        return slot

    def _graph(self, bound: Bound, arena: int, places: list[int]) -> Resource:
        key = (arena, *places)
        if key not in bound.graphs:
            bound.graphs[key] = self._gpu.record(self._commands(bound, arena, places))
        return _latest(bound.graphs, key, MAX_GRAPHS)

    def _commands(self, bound: Bound, arena: int, places: list[int]) -> list[Command]:
        def word(argument: Any) -> int:
            if not isinstance(argument, Address):
                return int(argument)
            buffer, offset = argument.buffer, fixed_number(argument.offset)
            if buffer.storage is Storage.CONSTANT:
                return bound.constants[buffer].memory.handle + offset
            if buffer.storage is Storage.ARENA:
                return arena + STATUS_BYTES + offset
            is_output = buffer.storage is Storage.OUTPUT
            return places[is_output * len(self.program.inputs) + buffer.index] + offset

        commands = []
        for number, step in enumerate(bound.steps, 1):
            words = [*map(word, step.arguments), *([arena, number] if step.failure else [])]
            commands.append(Command(self._symbols[step.code], fixed_number(step.tasks), words))
        return commands

    def _time_steps(self, bound: Bound, commands: list[Command], times: list[StepTime]) -> None:
        """One at a time, so each time includes the cost of a launch, which a graph hides."""
        self._gpu.synchronize()
        for step, command in zip(bound.steps, commands, strict=True):
            start = time.perf_counter()
            self._gpu.launch(command)
            self._gpu.synchronize()
            seconds = time.perf_counter() - start
            times.append(StepTime(step.label, step.description, seconds, fixed_number(step.macs)))


def _latest(kept: collections.OrderedDict[Any, T], key: Hashable, most: int) -> T:
    kept.move_to_end(key)
    if len(kept) > most:
        kept.popitem(last=False)
    return kept[key]


def download(gpu: Gpu, address: int, shape: Sequence[int], dtype: Any) -> Array:
    array = np.empty(shape, dtype)
    gpu.download(array, address)
    return array
