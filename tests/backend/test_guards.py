"""The guard pages of the kernel tests catch a kernel that leaves any kind of buffer."""

import dataclasses
import faulthandler
import signal

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.runtime.program import Address, Storage
from support.guards import GuardedCpu, guard_pages
from support.kernels import module_of, var, weights_for
from support.service import exit_code_in_child
from support.systems import on_posix


def two_layers():
    x = var("x", (3, 8))
    for _ in range(2):
        x = ops.dense(x, weights_for(np.random.default_rng(0), (8, 8), "float32"))
    return module_of(x)


def run_shifted(monkeypatch, storage, shift):
    """Run a program whose addresses of one kind are all off by `shift` bytes."""

    def shifted(a):
        is_hit = isinstance(a, Address) and a.buffer.storage is storage
        return a._replace(offset=a.offset + shift) if is_hit else a

    def link(self, program, link=GuardedCpu.link):
        steps = [
            dataclasses.replace(step, arguments=tuple(map(shifted, step.arguments)))
            for step in program.steps
        ]
        return link(self, dataclasses.replace(program, body=steps))

    def run():
        faulthandler.disable()
        resource = pytest.importorskip("resource")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model(np.ones((3, 8)))

    monkeypatch.setattr(GuardedCpu, "link", link)
    with guard_pages():
        model = relayq.build(two_layers(), threads=1)
    return exit_code_in_child(run)


@pytest.mark.parametrize("storage", Storage)
@pytest.mark.parametrize(
    ("shift", "outcome"), [(0, 0), (1, -signal.SIGSEGV), (-1, -signal.SIGSEGV)]
)
@on_posix
def test_one_byte_outside_is_a_crash(monkeypatch, storage, shift, outcome):
    assert run_shifted(monkeypatch, storage, shift) == outcome
