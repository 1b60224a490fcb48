"""Convolutional networks run wholly in integers, exactly and accurately."""

import itertools

import numpy as np
import pytest

import relayq
from benchmarks import peers, zoo
from relayq.ir import walk
from support.kernels import TARGETS
from support.networks import Network
from support.project import run_python
from support.service import arena_overhead, steps_for

MODELS = ["mnist-8", *(pytest.param(name, marks=pytest.mark.slow) for name in zoo.CONVOLUTIONAL)]
CHOICES = {
    "weight_scale": ["max", "power2"],
    "per_channel": [True, False],
    "symmetric": [False, True],
    "rounding": ["UPWARD", "TONEAREST"],
}
SCALE_MODES = [
    *(dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values())),
    {"weight_scale": "power2", "activation_scale": "max"},
    {"weight_scale": "max", "activation_scale": "power2"},
]

# In a process of its own, so that no kernel is left in memory from another test.
BATCH_OF_EIGHT = """
import os, pathlib, sys
import numpy as np
import relayq
from benchmarks import workloads, zoo

cache = pathlib.Path(os.environ["RELAYQ_CACHE_DIR"])
feeds = workloads.load(sys.argv[1], samples=0).calibration[:8]
mod, params = relayq.frontend.from_onnx(zoo.model_path(sys.argv[1]))
model = relayq.build(relayq.quantize(mod, params, feeds, error_feedback=False))
alone = np.concatenate([model(*feed.values()) for feed in feeds])
before = set(cache.rglob("*"))
together = model(*workloads.batched(feeds, 8).values())
np.savez(sys.argv[2], alone=alone, together=together, before=len(before),
         added=len(set(cache.rglob("*")) - before))
"""


@pytest.fixture(scope="module", params=MODELS)
def network(request):
    network = Network(request.param, samples=100)
    if request.param == "mobilenetv2":  # for 25 dB, some of its layers take run-time scales
        network.quantized = relayq.quantize(*network.imported, network.calibration, min_sqnr_db=20)
    return network


def assert_compiled_equals_reference(qmod, feeds):
    reference = relayq.build(qmod, target="reference")
    expected = [reference(*feed.values()) for feed in feeds]
    assert np.ptp(expected) > 0
    for threads in 1, 2, 3:
        model = relayq.build(qmod, threads=threads)
        np.testing.assert_array_equal([model(*feed.values()) for feed in feeds], expected)
        assert "interpreter" not in {step.kernel for step in model.profile(feeds[0]).steps}


def test_float_matches_onnxruntime(network):
    assert network.sqnr_db(network.float_model) >= 70


def test_every_layer_is_int8(network):
    layers = relayq.layers(network.quantized)
    assert layers
    assert [(layer.name, layer.reason) for layer in layers if layer.precision != "int8"] == []


def test_nothing_is_float_between_the_first_quantize_and_the_last_dequantize(network):
    nodes = network.quantized.main.nodes
    after_first = set()
    for node in nodes:
        if node.op.name == "qnn.quantize" or after_first.intersection(node.inputs):
            after_first.add(node)
    before_last = walk(node.inputs[0] for node in nodes if node.op.name == "qnn.dequantize")
    between = [node for node in before_last if node in after_first]
    assert between
    assert [node for node in between if np.dtype(node.dtype).kind == "f"] == []


def test_sqnr_is_within_a_decibel_of_onnxruntime_or_above(network):
    # ONNX Runtime's quantizer fails on mnist-8 when asked for a scale for each channel.
    per_channel = network.source.stem != "mnist-8"
    theirs = peers.onnxruntime_static(network.source, network.calibration, per_channel)
    bar = network.sqnr_db(peers.onnxruntime_runner(theirs, threads=1))
    # Without VNNI its sums can saturate, and then it sets no bar.
    assert network.sqnr_db(network.int8_model) >= max(bar - 1, 20)


def test_compiled_equals_reference_by_default(network):
    assert_compiled_equals_reference(network.quantized, network.workload.evaluation[:2])


def test_every_instruction_set_gives_the_same_bytes(network):
    feeds = network.workload.evaluation[:2]
    models = (relayq.build(network.quantized, target=target) for target in ["reference", *TARGETS])
    outputs = {b"".join(model(*feed.values()).tobytes() for feed in feeds) for model in models}
    assert len(outputs) == 1


# The coarsest modes do damage and say so; they must be exact all the same.
@pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")
@pytest.mark.parametrize("mode", SCALE_MODES, ids=lambda mode: "-".join(map(str, mode.values())))
def test_compiled_equals_reference_in_every_scale_mode(network, mode):
    qmod = relayq.quantize(*network.imported, network.calibration[:2], calibrate_mode="max", **mode)
    assert {layer.precision for layer in relayq.layers(qmod)} == {"int8"}
    assert_compiled_equals_reference(qmod, network.workload.evaluation[:1])


@pytest.mark.slow
def test_a_batch_of_eight_equals_eight_runs_and_compiles_nothing(network, tmp_path):
    arguments = [network.source.stem, tmp_path / "seen.npz"]
    run_python("-c", BATCH_OF_EIGHT, *arguments, RELAYQ_CACHE_DIR=tmp_path / "kernels")
    with np.load(tmp_path / "seen.npz") as seen:
        assert len(seen["together"]) == 8
        np.testing.assert_array_equal(seen["together"], seen["alone"])
        assert seen["before"] > 0
        assert seen["added"] == 0


def test_the_arena_is_within_a_tenth_of_what_is_alive_at_once(network):
    assert arena_overhead(steps_for(network.quantized, network.calibration[0])) <= 1.1
