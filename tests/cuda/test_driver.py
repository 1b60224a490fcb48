"""The calls that reach the CUDA driver, seen by a stand-in that is typed from cuda.h."""

import ctypes
import gc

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
    assert library.calls["cuLaunchKernelEx"] == 2
    library.calls.clear()
    np.testing.assert_array_equal(model(X + 1), 4 * X + 4)
    work = {name: n for name, n in library.calls.items() if not name.startswith(("cuCtx", "cuStr"))}
    assert work == {"cuMemcpyHtoDAsync_v2": 1, "cuGraphLaunch": 1, "cuMemcpyDtoHAsync_v2": 1}
    assert not any(library.contexts.values())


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
    launch, held = gpu.launch, set(library.allocations)
    monkeypatch.setattr(gpu, "launch", lambda step: (doomed.clear(), gc.collect(), launch(step)))
    np.testing.assert_array_equal(two_layers()(X), 4 * X)
    assert held.isdisjoint(library.allocations)


def test_running_out_of_memory_is_an_error_and_the_model_goes_on(library):
    model, library.free_bytes = two_layers(), 4000
    with pytest.raises(relayq.Error, match=r"OUT_OF_MEMORY.*smaller batch"):
        model(np.tile(X, (500, 1)))
    np.testing.assert_array_equal(model(X), 4 * X)


def test_a_launch_that_fails_ends_the_recording(library, monkeypatch):
    model = two_layers()
    with monkeypatch.context() as patch:
        patch.setattr(library, "cuLaunchKernelEx", lambda *_: 1)
        patch.setattr(library, "error", b"CUDA_ERROR_INVALID_VALUE")
        with pytest.raises(relayq.Error, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID"):
            model(X)
    np.testing.assert_array_equal(model(X), 4 * X)


def test_work_on_other_streams_is_awaited_before_a_device_array_is_read(library):
    two_layers()(DeviceInput(cuda.find_gpu(), X))
    calls = list(library.calls)
    assert calls.index("cuCtxSynchronize") < calls.index("cuGraphLaunch")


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
