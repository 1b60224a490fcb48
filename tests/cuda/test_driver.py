"""The calls that reach the CUDA driver, seen by a stand-in that is typed from cuda.h."""

import ctypes
import gc
import re
from unittest import mock

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.backend import cuda
from relayq.backend.cuda import compiler, driver
from relayq.ir import const
from support import cuda_driver
from support.cuda import DeviceInput
from support.kernels import module_of, var

pytestmark = pytest.mark.skipif(not compiler.is_installed(), reason="needs the cuda extra")
X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def library(monkeypatch):
    fake = cuda_driver.FakeDriver()
    gpu = driver.Driver(fake)
    monkeypatch.setattr(cuda, "find_gpu", lambda: gpu)
    return fake


def two_layers():
    weights = const(np.eye(4, dtype=np.float32) * 2)
    y = ops.dense(ops.relu(ops.dense(var("x", ("n", 4)), weights)), weights)
    return relayq.build(module_of(y), target="cuda")


def test_prototypes_and_constants_are_those_of_the_header():
    for name, parameters in driver.PROTOTYPES.items():
        declared = cuda_driver.declared(name)
        assert list(map(ctypes.sizeof, parameters)) == list(map(ctypes.sizeof, declared)), name
    constants = {name: x for name, x in vars(driver).items() if name.startswith("CU")}
    assert constants
    assert constants == {name: cuda_driver.constant(name) for name in constants}


def test_a_call_is_one_upload_one_graph_and_one_download(library):
    model = two_layers()
    model(X)
    assert library.calls["cuGraphAddKernelNode_v2"] == 2
    library.calls.clear()
    np.testing.assert_array_equal(model(X + 1), 4 * X + 4)
    work = {name: n for name, n in library.calls.items() if not re.match("cu(Ctx|Str|Thr)", name)}
    assert work == {"cuMemcpyHtoDAsync_v2": 1, "cuGraphLaunch": 1, "cuMemcpyDtoHAsync_v2": 1}
    assert not any(library.contexts.values())
    assert not any(library.capture_modes.values())


def test_a_model_gives_its_memory_and_graphs_back(library):
    model = two_layers()
    modules = set(library.objects)
    model(X)
    assert library.allocations
    del model
    gc.collect()
    assert (library.allocations, set(library.objects)) == ({}, modules)


def test_a_model_that_is_collected_during_a_recording_waits_its_turn(library, monkeypatch):
    gpu, doomed = cuda.find_gpu(), [two_layers()]
    doomed[0](X)
    record, held = gpu.record, set(library.allocations)
    monkeypatch.setattr(gpu, "record", lambda s: (doomed.clear(), gc.collect(), record(s))[-1])
    np.testing.assert_array_equal(two_layers()(X), 4 * X)
    assert held.isdisjoint(library.allocations)


def test_running_out_of_memory_is_an_error_and_the_model_goes_on(library):
    model, library.free_bytes = two_layers(), 4000
    with pytest.raises(relayq.Error, match=r"OUT_OF_MEMORY.*smaller batch"):
        model(np.tile(X, (500, 1)))
    np.testing.assert_array_equal(model(X), 4 * X)


def test_a_graph_that_cannot_be_made_is_given_back(library, monkeypatch):
    model = two_layers()
    modules = set(library.objects)
    with monkeypatch.context() as patch:
        patch.setattr(library, "cuGraphAddKernelNode_v2", lambda *_: 1)
        patch.setattr(library, "error", b"CUDA_ERROR_INVALID_VALUE")
        with pytest.raises(relayq.Error, match="KernelNode_v2 failed with CUDA_ERROR_INVALID"):
            model(X)
    assert set(library.objects) == modules
    np.testing.assert_array_equal(model(X), 4 * X)


def test_nothing_waits_for_the_whole_device_or_captures_a_stream():
    assert [name for name in driver.PROTOTYPES if re.search("CtxSync|BeginCapture", name)] == []


@pytest.mark.parametrize(("named", "awaited"), [(0x7F00_0000_0030,) * 2, (2, 2), (None, 1)])
def test_the_stream_that_an_array_names_is_awaited_before_it_is_read(library, named, awaited):
    model, x = two_layers(), DeviceInput(cuda.find_gpu(), X)
    x.__cuda_array_interface__["stream"] = named
    np.testing.assert_array_equal(model(x), 4 * X)
    assert library.awaited == [awaited]


def test_an_array_that_names_no_stream_is_awaited_through_dlpack(library):
    x = DeviceInput(cuda.find_gpu(), X)
    x.__dlpack__ = lambda stream: library.awaited.append(f"{stream} follows the writer")
    two_layers()(x)
    assert library.awaited == ["1 follows the writer", 1]


def test_an_array_that_cannot_be_awaited_is_refused(library):
    x = DeviceInput(cuda.find_gpu(), X)
    x.__dlpack__ = mock.Mock(side_effect=BufferError("another device is current"))
    with pytest.raises(relayq.Error, match=r"cannot wait.*another device"):
        two_layers()(x)


def test_an_input_on_another_gpu_is_refused(library):
    library.input_ordinal = 1
    with pytest.raises(relayq.Error, match="on GPU 1"):
        two_layers()(DeviceInput(cuda.find_gpu(), X))


@pytest.mark.parametrize(
    ("machine", "message"),
    [({"devices": 0}, "no usable NVIDIA GPU.*NO_DEVICE"), ({"capability": (6, 1)}, "7.5 is the")],
)
def test_a_machine_without_a_suitable_gpu(machine, message):
    with pytest.raises(relayq.Error, match=message):
        driver.Driver(cuda_driver.FakeDriver(**machine))
