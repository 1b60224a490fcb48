"""Windows's limits on memory and cores. The last two tests ask the real system."""

import ctypes
import os
import struct
from types import SimpleNamespace

import pytest

from relayq import Error
from relayq.host import limits, system, windows
from relayq.runtime.abi import PoolField
from relayq.runtime.threads import POOL

MACHINE, CORES = 8 << 30, 16


def pretend(monkeypatch, memory=(0, 0, 0), rate=(0, 0), affinity=0xFFFF):
    """Answers at the offsets that Windows's headers give, for a machine of 8 GiB and 16 cores."""

    def fill(place, data):
        ctypes.memmove(place, data, len(data))
        return 1

    def memory_status(status):
        assert ctypes.string_at(status, 4) == struct.pack("I", 64)
        return fill(status, struct.pack("8xQ", MACHINE))

    def ask_job(job, kind, answer, size, written):
        data = {9: struct.pack("16xI92xQQ16x", *memory), 15: struct.pack("II", *rate)}[kind]
        assert (job, size) == (None, len(data))
        return fill(answer, data)

    def masks(process, *places):
        return all(map(fill, places, (struct.pack("Q", mask) for mask in (affinity, 0xFFFF))))

    kernel32 = SimpleNamespace(
        GlobalMemoryStatusEx=memory_status,
        QueryInformationJobObject=ask_job,
        GetProcessAffinityMask=masks,
    )
    monkeypatch.setattr(windows, "_kernel32", lambda: kernel32)
    monkeypatch.setattr(system, "IS_WINDOWS", True)
    monkeypatch.setattr(os, "cpu_count", lambda: CORES)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)


@pytest.mark.parametrize(
    ("flags", "expected"), [(0, MACHINE), (0x100, 3 << 20), (0x200, 5 << 20), (0x300, 3 << 20)]
)
def test_the_least_memory_of_the_machine_and_the_job_counts(monkeypatch, flags, expected):
    pretend(monkeypatch, memory=(flags, 3 << 20, 5 << 20))
    assert limits.usable_memory.__wrapped__() == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, CORES),
        ({"affinity": 0b10110}, 3),
        ({"rate": (0x5, 1500)}, 3),
        ({"rate": (0x3, 5)}, CORES),  # a weight is no limit
    ],
)
def test_the_least_cores_of_the_affinity_and_the_job_count(monkeypatch, settings, expected):
    pretend(monkeypatch, **settings)
    assert limits.usable_cores() == expected


def test_this_system_has_a_guard_on_memory():
    limits.require_memory(1 << 20, "a little")
    with pytest.raises(Error, match="half of the memory"):
        limits.require_memory(1 << 50, "too much")


def test_a_waiting_thread_can_offer_its_core_on_this_system():
    assert POOL._state.view("int64")[PoolField.YIELD]
