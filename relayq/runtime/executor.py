"""Runs programs in this process: one native call for each."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.ir import Array, fixed
from relayq.runtime import loader, table
from relayq.runtime.program import Buffer, Program, aligned_bytes
from relayq.runtime.threads import POOL, NativeFunction

INTERPRETER = "interpreter"


class StepTime(NamedTuple):
    name: str
    kernel: str
    seconds: float
    macs: int


class _Note(NamedTuple):
    """What profiles and errors say of a step."""

    label: str
    description: str
    macs: int
    failure: str


class Linked:
    """A program's table, with the addresses that its kernels and constants have in this process.

    A model keeps hundreds of these, so each drops the program's many small objects.
    """

    def __init__(self, program: Program) -> None:
        self.results = [(fixed(kind.shape), np.dtype(kind.dtype)) for kind in program.outputs]
        self.bases = ctypes.c_int64 * table.region_count(program)
        self.arena_bytes = program.arena_bytes
        self.steps = [_Note(s.label, s.description, s.macs, s.failure) for s in program.steps]
        self._constants: dict[int, Array] = {}  # kept alive for the table's sake
        self.table = table.joined(table.records(program, loader.address_of, self._keep))
        self.address = self.table.ctypes.data
        self.is_parallel = any(step.tasks > 1 for step in program.steps)

    def _keep(self, buffer: Buffer) -> int:
        assert buffer.data is not None
        self._constants[id(buffer.data)] = buffer.data
        return _address(buffer.data)


class Executor:
    """Owns the arenas of one model: one for each call that is in flight at once."""

    def __init__(self, step_loop: str, worker_loop: str, threads: int) -> None:
        self._step_loop = NativeFunction(loader.address_of(step_loop))
        self._worker_loop = NativeFunction(loader.address_of(worker_loop))
        self._threads = threads
        self._arenas: list[tuple[Array, int]] = []

    def run(
        self, linked: Linked, inputs: Sequence[Array], times: list[StepTime] | None = None
    ) -> list[Array]:
        """The inputs must be contiguous and of the program's types. `times` collects a profile."""
        try:
            arena = self._take_arena(linked.arena_bytes)
            outputs = [np.empty(shape, dtype) for shape, dtype in linked.results]
        except (MemoryError, ValueError):
            raise Error("there is not enough memory for these inputs: use smaller ones") from None
        bases = linked.bases(0, arena[1], *map(_address, inputs), *map(_address, outputs))
        threads = self._threads if linked.is_parallel else 1
        try:
            if times is None:
                self._call(linked.address, ctypes.addressof(bases), threads, linked.steps)
            else:
                times.extend(self._timed(linked, ctypes.addressof(bases), threads))
        finally:
            self._arenas.append(arena)
        return outputs

    def _take_arena(self, size: int) -> tuple[Array, int]:
        try:
            arena = self._arenas.pop()
            if len(arena[0]) >= size:
                return arena
        except IndexError:  # checking first would race with other callers
            pass
        memory = aligned_bytes(size)
        return memory, memory.ctypes.data

    def _call(self, words: int, bases: int, threads: int, steps: Sequence[_Note]) -> None:
        if failed := POOL.run(self._step_loop, self._worker_loop, words, bases, threads):
            raise Error(f"at {steps[failed - 1].label!r}: {steps[failed - 1].failure}")

    def _timed(self, linked: Linked, bases: int, threads: int) -> Iterator[StepTime]:
        tables = table.one_for_each_step(linked.table)
        addresses = [words.ctypes.data for words in tables]
        marks = [time.perf_counter()]
        for step, address in zip(linked.steps, addresses, strict=True):
            self._call(address, bases, threads, (step,))
            marks.append(time.perf_counter())
        for step, start, end in zip(linked.steps, marks, marks[1:], strict=False):
            yield StepTime(step.label, step.description, end - start, step.macs)


def _address(array: Array) -> int:
    try:  # four times as fast as `array.ctypes`, but only for memory that is writable
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return int(array.ctypes.data)
