"""Programs whose every buffer touches a page that cannot be read or written."""

import ctypes
import dataclasses
import functools
import mmap
from unittest import mock

import numpy as np

from relayq import backend
from relayq.backend.cpu import Cpu
from relayq.runtime import system
from relayq.runtime.program import Address, Buffer, Storage

_NO_ACCESS, _READ, _READ_AND_WRITE = (1, 2, 4) if system.IS_WINDOWS else (0, 1, 3)


def guard_pages():
    """Models built in this block stay guarded."""
    return mock.patch.object(backend, "Cpu", GuardedCpu)


class GuardedCpu(Cpu):
    """Runs a program twice: with a guard after each buffer, then with one before it.

    Unwritten memory holds different bytes each time, so a result that depends on it is found too.
    """

    def link(self, program):
        return functools.partial(self._run_both_ways, program)

    def _run_both_ways(self, program, inputs, times):
        first = self._run(program, inputs, None, at_end=True, junk=0xFF)
        second = self._run(program, inputs, times, at_end=False, junk=0x42)
        for a, b in zip(first, second, strict=True):
            np.testing.assert_array_equal(a, b, "the result depends on unwritten memory")
        return second

    def _run(self, program, inputs, times, at_end, junk):
        outputs = [np.empty(kind.shape, kind.dtype) for kind in program.outputs]

        @functools.cache
        def moved(buffer):
            given = inputs[buffer.index] if buffer.storage is Storage.INPUT else buffer.data
            contents = np.full(buffer.nbytes, junk, np.uint8) if given is None else given
            data = guarded(contents, at_end, writable=given is None)
            if buffer.storage is Storage.OUTPUT:
                kind = program.outputs[buffer.index]
                outputs[buffer.index] = data.view(kind.dtype).reshape(kind.shape)
            return Buffer(Storage.CONSTANT, buffer.nbytes, data=data)

        def argument(a):
            return Address(moved(a.buffer), a.offset) if isinstance(a, Address) else a

        steps = tuple(
            dataclasses.replace(step, arguments=tuple(map(argument, step.arguments)))
            for step in program.steps
        )
        super().link(dataclasses.replace(program, steps=steps))(inputs, times)
        return outputs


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
