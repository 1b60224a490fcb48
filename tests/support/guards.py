"""Programs whose every buffer touches a page that cannot be read or written."""

import ctypes
import dataclasses
import functools
import itertools
import math
import mmap
from unittest import mock

import numpy as np

from relayq.backend import building
from relayq.backend.cpu import Cpu
from relayq.host import system
from relayq.kernels.cpu.scheduler import StepLoop, WorkerLoop
from relayq.kernels.cpu.sizes import ArithmeticCode
from relayq.runtime.executor import Executor, Linked, Memory, constant_address
from relayq.runtime.program import Address, Reserve, Storage, addresses_in
from relayq.runtime.table import Table

_NO_ACCESS, _READ, _READ_AND_WRITE = (1, 2, 4) if system.IS_WINDOWS else (0, 1, 3)


def guard_pages():
    """Models built in this block stay guarded."""
    return mock.patch.object(building, "Cpu", GuardedCpu)


class GuardedCpu(Cpu):
    """Runs a program twice: with a guard after each buffer, then with one before it.

    Unwritten memory holds different bytes each time, so a result that depends on it is found too.
    """

    def link(self, program):
        return functools.partial(self._run_both_ways, program)

    def _run_both_ways(self, program, inputs, sizes, times):
        first = self._run(program, inputs, sizes and dict(sizes), None, at_end=True, junk=0xFF)
        second = self._run(program, inputs, sizes, times, at_end=False, junk=0x42)
        for a, b in zip(first, second, strict=True):
            np.testing.assert_array_equal(a, b, "the result depends on unwritten memory")
        return second

    def _run(self, program, inputs, sizes, times, at_end, junk):
        def copy(array, writable=False):
            return guarded(array, at_end, writable).view(array.dtype).reshape(array.shape)

        class Exact(Executor):
            def grown(self, memory, nbytes):
                data = self.output((nbytes,), np.dtype(np.uint8))
                return Memory(data, data.ctypes.data)

            def output(self, shape, dtype):
                junks = np.full(math.prod(shape) * dtype.itemsize, junk, np.uint8)
                return copy(junks.view(dtype).reshape(shape), writable=True)

        executor = Exact(self.load(StepLoop()), self.load(WorkerLoop()), self.threads)
        table = Table(_apart(program, copy), constant_address, ArithmeticCode())
        run = Linked(table, executor, self.load)
        return run(list(map(copy, inputs)), sizes, times)


def _apart(program, copy):
    """The program with copies of its constants, and an arena for each buffer."""
    arenas = itertools.count(program.arenas)

    @functools.cache
    def moved(buffer):
        if buffer.storage is Storage.CONSTANT:
            return dataclasses.replace(buffer, data=copy(buffer.data))
        is_shared = buffer in program.offsets
        return dataclasses.replace(buffer, index=next(arenas)) if is_shared else buffer

    def address(a):
        return a._replace(buffer=moved(a.buffer)) if isinstance(a, Address) else a

    def rewritten(block):
        for each in block:
            for buffer in (a.buffer for a in addresses_in(each) if a.buffer in program.offsets):
                yield Reserve(Storage.ARENA, moved(buffer).index, buffer.nbytes)
            changes = {}
            for name, value in vars(each).items():
                if isinstance(value, list):
                    changes[name] = list(rewritten(value))
                elif name in ("arguments", "address"):
                    changes[name] = (
                        address(value) if name == "address" else tuple(map(address, value))
                    )
            yield dataclasses.replace(each, **changes)

    body = list(rewritten(program.body))
    return dataclasses.replace(program, body=body, arenas=next(arenas), offsets={})


def guarded(array, at_end, writable):
    """The array's bytes, between two guard pages and touching one of them."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    start = page + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes]
    copy[:] = np.frombuffer(array.tobytes(), np.uint8)
    _protect(memory, _NO_ACCESS)
    _protect(memory[page : page + room], _READ_AND_WRITE if writable else _READ)
    return copy


def _protect(pages, access):
    address, size = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes)
    if system.IS_WINDOWS:
        before = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, access, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, access) == 0
