"""Whole models on the GPU, as a user meets them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.backend.cuda import compiler
from relayq.ir import const
from relayq.kernels.cuda.kernel import Divisor, Items
from support import sqnr_db
from support.cuda import DeviceInput, assert_same, residual_network, slow_on_the_simulator
from support.kernels import draw, module_of, var
from support.project import run_python

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": "0"}


@slow_on_the_simulator
@pytest.mark.parametrize(
    "options", [{"calibrate_mode": "max"}, {"weight_scale": "power2"}], ids=str
)
def test_a_quantized_network_gives_the_interpreters_bytes(gpu, options):
    rng = np.random.default_rng(0)
    qmod = relayq.quantize(residual_network(rng), None, draw(rng, (8, 3, 8, 8)), **options)
    assert {layer.precision for layer in relayq.layers(qmod)} == {"int8"}
    feed = {"image": draw(rng, (2, 3, 8, 8))}
    model = relayq.build(qmod, target="cuda")
    assert_same(relayq.build(qmod, target="reference").run(feed), model.run(feed))
    assert model._run.is_native


@slow_on_the_simulator
def test_a_quantized_transformer_block(gpu):
    rng = np.random.default_rng(0)

    def dense(x, columns):
        return ops.dense(x, const(draw(rng, (columns, x.shape[-1])) / 4))

    def heads(x):
        return ops.transpose(ops.reshape(x, shape=(1, 5, 2, 8)), axes=(0, 2, 1, 3))

    x = ops.layer_norm(ops.take(const(draw(rng, (50, 16))), var("ids", (1, 5), "int64"), axis=0))
    mixed = ops.attention(*(heads(dense(x, 16)) for _ in range(3)), scale=0.35)
    x = x + ops.reshape(ops.transpose(mixed, axes=(0, 2, 1, 3)), shape=x.shape)
    mod = module_of(ops.softmax(dense(ops.gelu(dense(x, 32)), 3), axis=2))
    qmod, ids = relayq.quantize(mod, None, rng.integers(50, size=(16, 5))), [[3, 49, 0, 7, 7]]
    model = relayq.build(qmod, target="cuda")
    assert sqnr_db(relayq.build(qmod, target="reference")(ids), model(ids)) > 60
    assert model._run.is_native


def test_new_sizes_compile_nothing_and_upload_no_weights(gpu, monkeypatch):
    rng = np.random.default_rng(0)
    weights = draw(rng, (4, 12))
    model = relayq.build(module_of(ops.dense(var("x", ("n", 12)), const(weights))), target="cuda")
    model(draw(rng, (1, 12)))
    monkeypatch.setattr(gpu, "load", None)
    uploads, upload = [], gpu.upload
    monkeypatch.setattr(gpu, "upload", lambda to, x: (uploads.append(x.shape), upload(to, x)))
    for rows in (300, 0, 7, 1):  # the arena grows, and then the first graph's is gone
        x = draw(rng, (rows, 12))
        np.testing.assert_allclose(model(x), x @ weights.T, atol=1e-5)
    assert uploads == [(300, 12), (0, 12), (7, 12), (1, 12)]


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_is_an_error_and_the_model_goes_on(gpu, index):
    rows = ops.take(var("table", (5, 8)), var("ids", (3,), "int64"), axis=0).replace(name="rows")
    model, table = relayq.build(module_of(rows), target="cuda"), np.ones((5, 8), np.float32)
    with pytest.raises(relayq.Error, match="'rows': an index is out of range"):
        model(table, [0, index, 1])
    assert model(table, [0, -5, 4]).all()


def test_device_arrays_are_read_where_they_lie(gpu, monkeypatch):
    model = relayq.build(module_of(-var("x", (3, 8))), target="cuda")
    values = draw(np.random.default_rng(0), (2, 3, 8))
    first, second = (DeviceInput(gpu, x) for x in values)
    monkeypatch.setattr(gpu, "upload", None)
    monkeypatch.setattr(gpu, "copy", None)
    np.testing.assert_array_equal([model(first), model(second), model(first)], -values[[0, 1, 0]])


def pytorch_with_cuda():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.mark.parametrize("gpu", ["hardware"], indirect=True)
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_of_other_libraries(gpu, library):
    module = pytorch_with_cuda() if library == "torch" else pytest.importorskip(library)
    x = draw(np.random.default_rng(0), (3, 8))
    on_gpu = module.asarray(x, **({"device": "cuda"} if library == "torch" else {}))
    model = relayq.build(module_of(-var("x", ("n", 8))), target="cuda")
    np.testing.assert_array_equal(model((on_gpu * 2)[1:]), -2 * x[1:])


@pytest.mark.parametrize("gpu", ["hardware"], indirect=True)
def test_a_tensor_that_a_side_stream_is_still_writing(gpu):
    torch = pytorch_with_cuda()
    model = relayq.build(module_of(-var("x", (3, 8))), target="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x, busy = torch.zeros(3, 8, device="cuda"), torch.ones(8192, 8192, device="cuda")
        model(x)
        x += (busy @ busy)[:3, :8]
        np.testing.assert_array_equal(model(x), np.full((3, 8), -8192))


@pytest.mark.parametrize("gpu", ["hardware"], indirect=True)
def test_a_call_leaves_the_capture_of_another_thread_whole(gpu):
    torch = pytorch_with_cuda()
    model = relayq.build(module_of(-var("x", (3, 8))), target="cuda")
    x, graph = torch.ones(3, 8, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        doubled = x * 2
        negated = pool.submit(model, x).result()
    graph.replay()
    np.testing.assert_array_equal(doubled.cpu().numpy(), -2 * negated)


def test_a_device_batch_for_a_model_fixed_at_one_sample(gpu):
    """Its second sample is not aligned for wide loads."""
    x = draw(np.random.default_rng(0), (3, 5))
    model = relayq.build(module_of(-var("x", (1, 5))), target="cuda")
    np.testing.assert_array_equal(model(DeviceInput(gpu, x)), -x)


def test_an_operator_with_no_kernel_runs_on_the_host(gpu):
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    mod = module_of(-ops.reduce_prod(var("x", x.shape), axes=(1,)))
    model = relayq.build(mod, target="cuda")
    np.testing.assert_array_equal(model(DeviceInput(gpu, x)), [[-6], [-120]])
    kernels = [step.kernel for step in model.profile({"x": x}, repeats=1).steps]
    assert kernels == ["interpreter", "elementwise float32"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"typestr": "<f8"}, "has the type float64 but the model takes float32"),
        ({"strides": (4, 8)}, r"use x.contiguous\(\)"),
        ({"shape": (3, 2)}, r"has shape \(3, 2\)"),
    ],
)
def test_device_arrays_that_do_not_fit_are_refused(gpu, change, message):
    x = DeviceInput(gpu, np.zeros((2, 3), np.float32))
    x.__cuda_array_interface__ |= change
    with pytest.raises(relayq.Error, match=message):
        relayq.build(module_of(-var("x", (2, 3))), target="cuda")(x)


def test_calls_from_several_threads(gpu):
    model = relayq.build(module_of(-var("x", ("n",))), target="cuda")
    inputs = [np.arange(n, dtype=np.float32) for n in (1, 90, 3, 200, 5, 90)]
    with ThreadPoolExecutor(3) as pool:
        for x, y in zip(inputs, pool.map(model, inputs), strict=True):
            np.testing.assert_array_equal(y, -x)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 49, 641, 2**16 + 1, 2**31 - 1])
def test_dividing_by_a_product_is_exact(size):
    last = (2**31 - 1) // size * size
    for index in (0, size - 1, size, last - 1, last, 2**31 - 1):
        assert Divisor.of(size).divide(index) == divmod(index, size)


def test_more_items_than_an_index_holds_are_refused():
    with pytest.raises(relayq.Error, match="smaller batch"):
        Items.of([2**20], 2**11)


BUILD = """
import sys, numpy as np, relayq
assert not [name for name in sys.modules if ".cuda" in name or name.startswith("cuda.")]
x = relayq.var("x", shape=(3,))
try:
    print(relayq.build(relayq.IRModule.from_expr(x * x), target="cuda")([1, 2, 3]))
except relayq.Error as error:
    print(error)
"""


def test_without_a_gpu_the_error_says_what_is_missing():
    printed = run_python("-c", BUILD, **NO_GPU)
    assert "NVIDIA GPU" in printed
    assert ("relayq[cuda]" in printed) != compiler.is_installed()


def test_numbas_switch_needs_no_gpu():
    assert run_python("-c", BUILD, NUMBA_ENABLE_CUDASIM=1) == "[1. 4. 9.]\n"


@pytest.mark.parametrize("place", ["host", "device"])
def test_a_sample_far_beyond_the_calibrated_range_takes_the_fallback(gpu, place):
    rng = np.random.default_rng(0)
    mod = module_of(ops.dense(var("x", (2, 16)), const(draw(rng, (4, 16)))))
    qmod = relayq.quantize(mod, None, draw(rng, (32, 16)))
    x = draw(rng, (2, 16)) * np.float32([[1], [20]])
    model = relayq.build(qmod, target="cuda")
    with pytest.warns(relayq.PerformanceWarning, match="far beyond"):
        result = model(x if place == "host" else DeviceInput(gpu, x))
    assert model._run.is_native
    assert sqnr_db(relayq.build(mod)(x), result) > 30
