"""Detectors, speech models and transformers quantize with no options and run on kernels."""

import pytest

import relayq
from benchmarks import zoo
from benchmarks.scores import percent_in_int8
from support.networks import Network
from support.service import arena_overhead, steps_for

# ViT takes minutes to quantize, which `test_readme_accuracy.py` does.
TRANSFORMERS = [name for name in zoo.TRANSFORMERS if name != "vit"]
MODELS = [*zoo.SMALL, *(pytest.param(name, marks=pytest.mark.slow) for name in TRANSFORMERS)]


@pytest.fixture(scope="module", params=MODELS)
def network(request):
    return Network(request.param, samples=32)


def test_float_matches_onnxruntime(network):
    assert network.sqnr_db(network.float_model) >= 70


def test_every_output_keeps_22_decibels(network):
    assert network.sqnr_db(network.int8_model) >= 22


def test_most_multiply_adds_are_int8(network):
    least = 90 if network.source.stem in zoo.TRANSFORMERS else 50
    assert percent_in_int8(relayq.layers(network.quantized)) >= least


@pytest.mark.parametrize("form", ["float_model", "int8_model"])
def test_no_step_runs_in_the_interpreter(network, form):
    steps = getattr(network, form).profile(network.workload.evaluation[0]).steps
    assert steps
    assert [step for step in steps if step.kernel == "interpreter"] == []


def test_the_arena_is_within_a_tenth_of_what_is_alive_at_once(network):
    assert arena_overhead(steps_for(network.quantized, network.calibration[0])) <= 1.1
