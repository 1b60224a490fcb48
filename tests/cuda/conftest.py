"""Each test that takes `gpu` runs three ways, as far as this machine allows."""

import functools

import pytest

import relayq
from relayq.backend import cuda
from relayq.backend.cuda import compiler
from relayq.backend.cuda.driver import Driver, open_library
from relayq.backend.cuda.simulator import Simulator
from support.cuda_driver import FakeDriver


@functools.cache
def open_gpu(kind, tensor_cores):
    if kind == "simulator":
        return Simulator(tensor_cores)
    if not compiler.is_installed():
        pytest.skip("the cuda extra is not installed")
    if kind == "ptx":
        return Driver(FakeDriver((9, 0) if tensor_cores else (7, 5)))
    try:
        gpu = Driver(open_library())
    except relayq.Error as problem:
        pytest.skip(str(problem))
    if not tensor_cores:
        gpu.architecture, gpu.card = compiler.TURING, gpu.card._replace(tensor_cores=False)
    return gpu


@pytest.fixture
def tensor_cores():
    """Tests of the tiled product give this as a parameter, to cover `dp4a` too."""
    return True


@pytest.fixture(params=["simulator", "ptx", "hardware"])
def gpu(request, tensor_cores, monkeypatch):
    found = open_gpu(request.param, tensor_cores)
    monkeypatch.setattr(cuda, "find_gpu", lambda: found)
    return found
