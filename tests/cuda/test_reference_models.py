"""Every kernel of the six reference models, compiled and assembled for real cards."""

import functools
import re

import numpy as np
import pytest

import relayq
from benchmarks import workloads, zoo
from relayq import ops
from relayq.backend import cuda
from relayq.backend.cuda import compiler
from relayq.backend.cuda.simulator import Simulator
from relayq.kernels.cuda.attention import MAX_DEPTH, AttentionCode, TensorAttentionCode
from relayq.kernels.cuda.gemm import Engine, LayerCode
from relayq.kernels.cuda.normalize import RowCode
from relayq.kernels.cuda.tile import TileCode
from support import sqnr_db, zoo_model
from support.cuda import layer_on, program_of
from support.cuda_driver import SHARED_LIMITS
from support.kernels import int4_weights, module_of, var

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning"),  # the weights may be random
    pytest.mark.skipif(not compiler.is_installed(), reason="needs the cuda extra"),
]
CARDS = {compiler.TURING: "sm_75", compiler.AMPERE: "sm_80", compiler.HOPPER: "sm_90"}
PRODUCTS = {Engine.MMA: "mma.sync.aligned.m16n8k32", Engine.DP4A: "dp4a", Engine.FMA: "fma.rn.f32"}


@functools.lru_cache(maxsize=1)
def quantized(name):
    """Two samples are too few for accuracy, so none is asked for, and no weights are fitted."""
    imported = relayq.frontend.from_onnx(zoo_model(name))
    feeds = workloads.load_or_random(name, zoo.SHARED, samples=1)[0].calibration[:2]
    return relayq.quantize(*imported, feeds, min_sqnr_db=-10, error_feedback=False), feeds


@functools.cache
def check_kernel(code, architecture):
    from cuda.core import Linker, LinkerOptions, ObjectCode  # noqa: PLC0415 - from the extra

    image = compiler.cached_ptx(code, architecture)
    card = CARDS[architecture]
    options = LinkerOptions(arch=card, verbose=True, ptxas_options=["-v"], no_cache=True)
    linker = Linker(ObjectCode.from_ptx(image), options=options)
    linker.link("cubin")
    report = linker.get_info_log()
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame|lmem)", report)) == {"0"}, code
    assert code.shared_bytes <= SHARED_LIMITS[architecture]
    ptx = image.decode()
    assert [word for word in expected_instructions(code, architecture) if word not in ptx] == []


def expected_instructions(code, architecture):
    if isinstance(code, LayerCode):
        yield PRODUCTS[code.engine]
    if isinstance(code, TileCode):
        yield "ld.shared.v4"
        yield "cp.async.cg" if architecture >= compiler.AMPERE else "ld.global.nc.v4"
    if isinstance(code, TensorAttentionCode):
        yield "mma.sync.aligned.m16n8k8"
    if isinstance(code, RowCode):
        yield "shfl.sync"


@pytest.mark.parametrize("architecture", compiler.ARCHITECTURES, ids=CARDS.get)
@pytest.mark.parametrize("name", zoo.REFERENCE, scope="module")
def test_a_model_is_wholly_kernels_that_assemble(name, architecture, monkeypatch):
    qmod, feeds = quantized(name)
    gpu = Simulator(tensor_cores=architecture >= compiler.AMPERE)  # it only collects the code
    monkeypatch.setattr(cuda, "find_gpu", lambda: gpu)
    steps = program_of(relayq.build(qmod, target="cuda"), workloads.batched(feeds, 32)).steps
    engine = "int8 mma" if gpu.card.tensor_cores else "int8 dp4a"
    on_engine = sum(step.macs for step in steps if step.description.endswith(engine))
    assert on_engine > 0.5 * sum(step.macs for step in steps)
    for code in gpu.codes.values():
        check_kernel(code, architecture)


def test_the_float_kernels_that_need_most_registers_assemble(monkeypatch):
    gpu, rng = Simulator(), np.random.default_rng(0)
    monkeypatch.setattr(cuda, "find_gpu", lambda: gpu)
    conv = layer_on(var("x", (1, 3, 9, 9)), ops.conv, (64, 3, 3, 3), rng)
    heads = ([var(f"{x}{n}", (2, 9, n)) for x in "qkv"] for n in (MAX_DEPTH, MAX_DEPTH - 4))
    attentions = [ops.attention(*inputs, scale=0.1) for inputs in heads]
    relayq.build(module_of([ops.gelu(conv), *attentions]), target="cuda")
    assert {TileCode, AttentionCode, TensorAttentionCode} <= set(map(type, gpu.codes.values()))
    for code in gpu.codes.values():
        check_kernel(code, compiler.AMPERE)


@pytest.mark.parametrize("architecture", compiler.ARCHITECTURES, ids=CARDS.get)
def test_the_kernels_for_packed_weights_assemble(architecture, monkeypatch):
    gpu, rng = Simulator(), np.random.default_rng(0)
    monkeypatch.setattr(cuda, "find_gpu", lambda: gpu)
    inputs = (var(dtype, (2, 64), dtype) for dtype in ("uint8", "int16"))
    layers = [ops.qnn.dense(x, int4_weights(rng, (8, 64), 32), zero_point=0) for x in inputs]
    relayq.build(module_of(layers), target="cuda")
    assert [type(code).__name__ for code in gpu.codes.values()] == ["Int4Code"] * 2
    for code in gpu.codes.values():
        check_kernel(code, architecture)


@pytest.mark.parametrize("gpu", ["hardware"], indirect=True)
@pytest.mark.parametrize("name", zoo.REFERENCE, scope="module")
def test_a_model_gives_what_the_cpu_gives(name, gpu):
    qmod, feeds = quantized(name)
    feed = workloads.batched(feeds, 3)
    on_cpu, on_gpu = (relayq.build(qmod, target=target).run(feed) for target in ("cpu", "cuda"))
    # Float layers differ in their last bits, which moves some codes by one step.
    assert min(sqnr_db(on_cpu[output], on_gpu[output]) for output in on_cpu) > 25
