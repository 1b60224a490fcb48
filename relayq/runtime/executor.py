"""Runs programs in this process: one native call to bind the sizes, and one for all the steps."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.errors import Error
from relayq.host.limits import require_memory, usable_memory
from relayq.ir import Array
from relayq.runtime import abi
from relayq.runtime.abi import FrameField
from relayq.runtime.device_arrays import DeviceArray
from relayq.runtime.expressions import Values, evaluate
from relayq.runtime.growing import Growing
from relayq.runtime.program import Buffer, Guard, Storage, aligned_bytes, capacity_of
from relayq.runtime.shapes import KnownSizes, ShapeBinder
from relayq.runtime.table import Place, Register, Shortage, Table, weights_region
from relayq.runtime.threads import POOL, NativeFunction

INTERPRETER = "interpreter"
# A loop may never end, so native code returns this often for Python to see an interrupt.
_STEPS_BETWEEN_PAUSES = 1 << 13


class StepTime(NamedTuple):
    name: str
    kernel: str
    seconds: float
    macs: int


class Memory(NamedTuple):
    data: Array
    address: int


_NO_MEMORY = Memory(np.empty(0, np.uint8), 0)


class Executor:
    """Owns the first arenas of one model: one for each call that is in flight at once."""

    def __init__(self, step_loop: int, worker_loop: int, threads: int) -> None:
        self.loops = NativeFunction(step_loop), NativeFunction(worker_loop)
        self.threads = threads
        self.arenas: list[Memory] = []

    def grown(self, memory: Memory, nbytes: int) -> Memory:
        """Ever larger calls would fault every page in anew, and spare pages cost nothing."""
        require_memory(nbytes, "running the model on these inputs")
        data = aligned_bytes(max(nbytes, int(min(2 * len(memory.data), usable_memory() / 2))))
        return Memory(data, data.ctypes.data)

    def output(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)


class _Frame:
    """What one call in flight writes. It keeps the sizes that it was last bound to."""

    def __init__(self, table: Table, weights: Array | None) -> None:
        self.words = (ctypes.c_int64 * table.frame_words)()
        self.words[FrameField.ROOM] = table.room
        if weights is not None:
            self.words[weights_region(table.program)] = weights.ctypes.data
        self.address = ctypes.addressof(self.words)
        self.reserved: dict[int, Memory] = {}  # by region
        self.key: object = None
        self.results: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self.arena_bytes = self.threads = 0

    def read(self, places: Sequence[Place]) -> tuple[int, ...]:
        return tuple([self.words[x.word] if isinstance(x, Register) else x for x in places])


class Linked:
    """A program's table, with the addresses that its kernels have in this process.

    Its constants lie in `weights`, unless the table has their addresses.
    """

    def __init__(
        self,
        table: Table,
        executor: Executor,
        load: Callable[[Any], int],
        weights: Array | None = None,
    ) -> None:
        self.program = program = table.program
        self._executor = executor
        self._table = table
        self._weights = weights
        addresses = {code: load(code) for code in dict.fromkeys(table.kernels.values())}
        self._words = table.words(addresses.__getitem__)
        self._address = self._words.ctypes.data
        self._bind_shapes = ShapeBinder(program.inputs)
        self._given = [(name, table.variables[name].word) for name in program.sizes]
        unlike = {shape: number for number, shape in enumerate(dict.fromkeys(table.shapes))}
        self._reported = [(table.arena_bytes, table.is_parallel), *unlike]
        self._shapes = [unlike[shape] for shape in table.shapes]
        self._frames: list[_Frame] = []
        outputs = list(enumerate(program.outputs))
        self._dtypes = [np.dtype(output.dtype) for output in program.outputs]
        self._late = [index for index, output in outputs if output.is_late]
        self._extended = {index: x.extends for index, x in outputs if x.extends is not None}
        self._capacities = [(index, capacity_of(index)) for index in self._extended.values()]
        self._is_plain = not (self._late or self._extended)
        self._arena = table.region(Storage.ARENA, 0)

    def __call__(
        self, arrays: Sequence[Any], sizes: KnownSizes | None, times: list[StepTime] | None
    ) -> list[Any]:
        """The inputs must be dense and of the program's types, or `Growing` if it extends them.

        `sizes` are those known around it, and gain those that it reveals.
        """
        executor = self._executor
        frame = _taken(self._frames) or _Frame(self._table, self._weights)
        arena = _taken(executor.arenas) or _NO_MEMORY
        try:
            arrays = self._bind(frame, arrays, sizes)
            if len(arena.data) < frame.arena_bytes:
                arena = executor.grown(arena, frame.arena_bytes)
            outputs = self._outputs(frame, arrays)
            addresses = [*map(_address, arrays), *map(_address, outputs), arena.address]
            frame.words[FrameField.REGIONS : self._arena + 1] = addresses
            self._run(frame, self._table.start, frame.threads, times)
            for index in self._late:
                outputs[index] = self._late_output(frame, index)
            if sizes is not None and self.program.revealed:
                found = self._sizes(frame)
                sizes.update({name: found[name] for name in self.program.revealed})
            return outputs
        except MemoryError:
            raise Error("there is not enough memory for these inputs: use smaller ones") from None
        finally:
            self._frames.append(frame)
            executor.arenas.append(arena)

    def _bind(
        self, frame: _Frame, arrays: Sequence[Any], sizes: KnownSizes | None
    ) -> Sequence[Any]:
        """Gives the inputs again, each with the room that it needs."""
        key = ([array.shape for array in arrays], sizes and dict(sizes))
        if key == frame.key and not self._extended:
            return arrays
        frame.key, known = None, dict(sizes or {})
        self._bind_shapes(arrays, known)
        for index, name in self._capacities:
            known[name] = arrays[index].capacity
        for name, word in self._given:
            frame.words[word] = known[name]
        self._run(frame, 0, 1, None)
        (frame.arena_bytes, is_parallel), *shapes = map(frame.read, self._reported)
        frame.results = list(zip(map(shapes.__getitem__, self._shapes), self._dtypes, strict=True))
        frame.threads = self._executor.threads if is_parallel else 1
        moved = {}
        for output, index in self._extended.items():
            state = arrays[index]
            if (length := frame.results[output][0][state.axis]) > state.capacity:
                moved[index] = Growing.of(np.asarray(state), state.axis, length)
        if moved:
            return self._bind(frame, [moved.get(i, x) for i, x in enumerate(arrays)], sizes)
        frame.key = key
        return arrays

    def _outputs(self, frame: _Frame, arrays: Sequence[Any]) -> list[Any]:
        make = self._executor.output
        try:
            if self._is_plain:
                return [make(shape, dtype) for shape, dtype in frame.results]
            outputs: list[Any] = []
            for index, (shape, dtype) in enumerate(frame.results):
                if index in self._extended:
                    outputs.append(arrays[self._extended[index]].with_shape(shape))
                elif index in self._late:
                    outputs.append(self._reserved(frame, index).data)
                else:
                    outputs.append(make(shape, dtype))
        except ValueError:  # NumPy's word for a shape that no memory could hold
            raise MemoryError from None
        return outputs

    def _reserved(self, frame: _Frame, output: int) -> Memory:
        return frame.reserved.get(self._table.region(Storage.OUTPUT, output), _NO_MEMORY)

    def _late_output(self, frame: _Frame, index: int) -> Array:
        shape, dtype = frame.read(self._table.shapes[index]), self._dtypes[index]
        try:
            return np.ndarray(shape, dtype, self._reserved(frame, index).data).copy()
        except ValueError:  # an empty one needs no room, however large its other sizes are
            raise MemoryError from None

    def _run(self, frame: _Frame, offset: int, threads: int, times: list[StepTime] | None) -> None:
        words, step = frame.words, self._address + offset
        words[FrameField.BUDGET] = _STEPS_BETWEEN_PAUSES if times is None else 1
        marks: list[tuple[int, float, int]] = []
        while True:
            start = 0.0 if times is None else time.perf_counter()
            status = POOL.run(*self._executor.loops, step, frame.address, threads)
            if times is not None and (timed := self._table.steps.get(step - self._address)):
                seconds = time.perf_counter() - start
                if self._value(frame, timed.tasks):  # else it is for other sizes than these
                    marks.append((step - self._address, seconds, self._value(frame, timed.macs)))
            if not status:
                break
            step = words[FrameField.STEP]
            if status != abi.PAUSED:
                self._mend(frame, status)
        if times is not None:
            times += self._rows(marks)

    def _mend(self, frame: _Frame, status: int) -> None:
        """Find the memory that a step lacks, or raise its error."""
        fault = self._table.faults[status - 1]
        if not isinstance(fault, Shortage):
            raise (
                fault.error(self._sizes(frame))
                if isinstance(fault, Guard)
                else Error(fault.problem)
            )
        old = frame.reserved.get(fault.region, _NO_MEMORY)
        new = self._executor.grown(old, *frame.read([fault.needed]))
        new.data[: len(old.data)] = old.data
        frame.reserved[fault.region] = new
        frame.words[fault.region] = new.address
        frame.words[self._table.capacities[fault.region].word] = len(new.data)

    def _sizes(self, frame: _Frame) -> dict[str, int]:
        variables = self._table.variables
        return dict(zip(variables, frame.read(list(variables.values())), strict=True))

    def _value(self, frame: _Frame, size: Any) -> int:
        return size if isinstance(size, int) else evaluate(size, Values(self._sizes(frame), 0))

    def _rows(self, marks: Sequence[tuple[int, float, int]]) -> list[StepTime]:
        """One for each step that ran, over all the rounds of its loops."""
        rows: dict[int, StepTime] = {}
        for offset, seconds, macs in marks:
            step = self._table.steps[offset]
            row = rows.get(offset, StepTime(step.label, step.description, 0, 0))
            rows[offset] = row._replace(seconds=row.seconds + seconds, macs=row.macs + macs)
        return list(rows.values())


def for_kernels(array: Array, dtype: np.dtype[np.generic]) -> Array:
    if isinstance(array, DeviceArray):
        return array
    if (
        isinstance(array, np.ndarray)
        and array.dtype == dtype
        and array.flags.c_contiguous
        and array.flags.aligned
    ):
        return array
    return np.array(array, dtype, order="C")


def _taken(pool: list[Any]) -> Any:
    try:
        return pool.pop()
    except IndexError:  # checking first would race with other callers
        return None


def constant_address(buffer: Buffer) -> int:
    return _address(buffer.data)


def _address(array: Array | Growing) -> int:
    if isinstance(array, Growing):
        return array.address
    try:  # four times as fast as `array.ctypes`, but only for memory that is writable
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return int(array.ctypes.data)
