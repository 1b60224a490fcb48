"""What relayq asks of Windows. Only call these there."""

import ctypes
import functools
import math
import os
from collections.abc import Iterator
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

# The C library, then the homes of `SwitchToThread` and of the stack probe, `__chkstk`.
LIBRARIES = ("ucrtbase", "kernel32", "ntdll")

_THIS_PROCESS = c_void_p(-1)
_MEM_COMMIT_AND_RESERVE = 0x3000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_JOB_OBJECT_LIMIT_PROCESS_MEMORY, _JOB_OBJECT_LIMIT_JOB_MEMORY = 0x100, 0x200
_JOB_OBJECT_CPU_RATE_CONTROL_ENABLE, _JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP = 0x1, 0x4
_WHOLE_MACHINE = 10_000  # as a job's rate


class _MemoryStatus(ctypes.Structure):
    """`MEMORYSTATUSEX`."""

    _fields_ = (
        ("length", c_uint32),
        ("load", c_uint32),
        ("physical_bytes", c_uint64),
        ("others", c_uint64 * 6),
    )


class _JobLimits(ctypes.Structure):
    """`JOBOBJECT_EXTENDED_LIMIT_INFORMATION`."""

    KIND = 9
    _fields_ = (
        ("times", c_uint64 * 2),
        ("flags", c_uint32),
        ("others", c_uint64 * 11),
        ("process_bytes", c_size_t),
        ("job_bytes", c_size_t),
        ("peaks", c_size_t * 2),
    )


class _JobRate(ctypes.Structure):
    """`JOBOBJECT_CPU_RATE_CONTROL_INFORMATION`."""

    KIND = 15
    _fields_ = (("flags", c_uint32), ("rate", c_uint32))


@functools.cache
def _kernel32() -> Any:
    library = ctypes.CDLL("kernel32")
    library.VirtualAlloc.restype = c_void_p
    return library


def executable_copy(code: bytes | bytearray) -> int | None:
    """None if the system refuses."""
    kernel32, size = _kernel32(), c_size_t(len(code))
    pages = c_void_p(kernel32.VirtualAlloc(None, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE))
    if not pages:
        return None
    ctypes.memmove(pages, bytes(code), len(code))
    if not kernel32.VirtualProtect(pages, size, _PAGE_EXECUTE_READ, ctypes.byref(c_uint32())):
        return None
    kernel32.FlushInstructionCache(_THIS_PROCESS, pages, size)
    return pages.value


def has_processor_feature(number: int) -> bool:
    return bool(_kernel32().IsProcessorFeaturePresent(number))


def memory_limits() -> Iterator[int]:
    """The machine's bytes, and those that a job object, such as a container's, allows."""
    status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
    if _kernel32().GlobalMemoryStatusEx(ctypes.byref(status)):
        yield status.physical_bytes
    job = _ask_job(_JobLimits())
    if job.flags & _JOB_OBJECT_LIMIT_PROCESS_MEMORY:
        yield job.process_bytes
    if job.flags & _JOB_OBJECT_LIMIT_JOB_MEMORY:
        yield job.job_bytes


def core_limits() -> Iterator[int]:
    """The cores in this process's affinity, and those that its job's rate amounts to."""
    ours, machines = c_size_t(), c_size_t()
    _kernel32().GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(ours), ctypes.byref(machines))
    if ours.value not in (0, machines.value):  # a mask tells of 64 cores at most
        yield ours.value.bit_count()
    job = _ask_job(_JobRate())
    capped = _JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | _JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP
    if job.flags & capped == capped and job.rate:
        yield math.ceil((os.cpu_count() or 1) * job.rate / _WHOLE_MACHINE)


def _ask_job(answer: Any) -> Any:
    """The answer stays zero for a process that is in no job."""
    size = ctypes.sizeof(answer)
    _kernel32().QueryInformationJobObject(None, answer.KIND, ctypes.byref(answer), size, None)
    return answer
