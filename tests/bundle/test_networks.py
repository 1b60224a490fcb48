"""Whole networks from C, and the tutorial."""

import functools
import re

import numpy as np
import onnx
import pytest

import relayq
from support import shared_path, sqnr_db
from support.bundles import (
    Built,
    Loaded,
    assert_same_bytes,
    float_instructions,
    in_order,
    on_x86,
    require_tools,
)
from support.networks import Network
from support.onnx_models import parse_onnx
from support.project import run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")]
MNIST, DETECTOR, VOICE = "mnist-8", "version-RFB-320", "silero_vad_16k_sequence"
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=9", "--fair-sched=yes"]
VALGRIND += ["--leak-check=full", "--partial-loads-ok=no"]


@functools.cache
def quantized(name):
    """With a few samples only: these tests are about equality, not accuracy."""
    network = Network(name, samples=3)
    qmod = relayq.quantize(*network.imported, network.calibration[:4])
    return qmod, network.workload.evaluation


def build(name, folder, **options):
    qmod, feeds = quantized(name)
    shape = {key: array.shape for key, array in feeds[0].items()}
    return Built(qmod, folder, name=name, shape=shape, **options), qmod, feeds


@pytest.mark.parametrize("name", [MNIST, DETECTOR, VOICE, "resnet18", "distilbert"])
def test_a_bundle_equals_the_python_runtime(name, tmp_path):
    built, qmod, feeds = build(name, tmp_path, threads=2)
    model = relayq.build(qmod, threads=1)
    for threads, feed in zip((1, 2, 2), feeds, strict=True):
        expected = list(model.run(feed).values())
        assert np.ptp(expected[0]) > 0
        assert_same_bytes(built(in_order(qmod, feed), "-t", threads), expected)


def test_the_voice_detector_carries_its_state(tmp_path):
    built, qmod, feeds = build(VOICE, tmp_path)
    model = relayq.build(qmod)
    ours = theirs = [feeds[0]["h"], feeds[0]["c"]]
    for feed in feeds:
        speech, *ours = built([feed["input"], *ours])
        expected, *theirs = model(feed["input"], *theirs)
        assert_same_bytes([speech, *ours], [expected, *theirs])
    assert not np.array_equal(speech, model.run(feed)["speech_probs"])


@pytest.mark.parametrize("name", [MNIST, DETECTOR, VOICE, "ch_ppocr_mobile_v2.0_cls_infer"])
def test_an_arm_bundle_equals_the_interpreter(name, tmp_path):
    built, qmod, [feed, *_] = build(name, tmp_path, target="cpu:neon-dot", threads=2)
    expected = list(relayq.build(qmod, target="reference").run(feed).values())
    actual = built(in_order(qmod, feed))
    if name == MNIST:
        assert_same_bytes(actual, expected)
    else:  # they have float layers, whose rounding now and then tips a code
        assert min(map(sqnr_db, expected, actual)) > 50


@on_x86
@pytest.mark.parametrize("name", [MNIST, DETECTOR, VOICE])
def test_valgrind_finds_nothing_in_an_avx2_bundle(name, tmp_path):
    require_tools("valgrind")
    built, qmod, [feed, *_] = build(name, tmp_path, target="cpu:avx2", threads=2)
    expected = list(relayq.build(qmod, target="cpu:avx2").run(feed).values())
    assert_same_bytes(built(in_order(qmod, feed), under=VALGRIND), expected)


def test_a_text_model_takes_any_batch_and_length(tmp_path):
    qmod, [feed, *_] = quantized("distilbert")
    loaded = Loaded(qmod, tmp_path, max_shape={"input_ids": (3, 40)})
    model, rng = relayq.build(qmod, threads=1), np.random.default_rng(0)
    for shape in (1, 1), (3, 40), (0, 5), (2, 17), (1, 33):
        ids = {name: np.resize(array[0, :5], shape) for name, array in feed.items()}
        ids["input_ids"] = rng.integers(1000, 9000, shape)
        assert loaded.agrees(model, ids, dict(zip(loaded.bundle.sizes, shape, strict=True)))


def detector_with_nms():
    """It gives the five best faces, or as many as there are."""
    text = """g (float[1, 4420, 2] scores, float[1, 4420, 4] boxes) => (faces, best) {
        by_class = Transpose <perm = [0, 2, 1]> (scores)
        of_faces = Slice(by_class, one, two, one)
        chosen = NonMaxSuppression(boxes, of_faces, most, overlap, least)
        rows = Gather <axis = 1> (chosen, last)
        flat = Reshape(of_faces, any)
        found = Gather(flat, rows)
        count = Shape(found)
        k = Min(count, five)
        best, order = TopK(found, k)
        picks = Gather(rows, order)
        faces = Gather <axis = 1> (boxes, picks)
    }"""
    numbers = {"one": [1], "two": [2], "five": [5], "most": [200], "any": [-1], "last": 2}
    limits = {"overlap": np.float32([0.3]), "least": np.float32([0.2])}
    tail = parse_onnx(text, **numbers, **limits)
    head = onnx.load(shared_path(f"models/onnx/{DETECTOR}.onnx"))
    model = onnx.version_converter.convert_version(head, tail.opset_import[0].version)
    model.graph.node.extend(tail.graph.node)
    model.graph.initializer.extend(tail.graph.initializer)
    del model.graph.output[:]
    model.graph.output.extend(tail.graph.output)
    network = Network(DETECTOR, samples=3)
    qmod = relayq.quantize(*relayq.frontend.from_onnx(model), network.calibration[:4])
    return qmod, network.workload.evaluation


def test_a_detector_with_its_suppression_is_one_bundle(tmp_path):
    qmod, feeds = detector_with_nms()
    loaded, model, counts = Loaded(qmod, tmp_path), relayq.build(qmod), set()
    assert [tensor.shape for tensor in loaded.bundle.outputs] == [(1, 5, 4), (5,)]
    for feed in *feeds, {"input": np.zeros_like(feeds[0]["input"])}:
        assert loaded.agrees(model, feed)
        counts.add(len(model.run(feed)["best"]))
    assert len(counts) > 1


@on_x86
def test_the_voice_detector_with_its_branches_is_a_stream(tmp_path):
    require_tools("valgrind")
    shape = {"input": ("batch", 576), "state": (2, "batch", 128)}
    mod, params = relayq.frontend.from_onnx(shared_path("models/onnx/silero_vad.onnx"), shape)
    options = {"params": params, "state": {"stateN": "state"}, "target": "cpu:avx2"}
    loaded = Loaded(mod, tmp_path, max_shape={"batch": 3}, **options)
    model, rng = relayq.build(mod, **options), np.random.default_rng(0)
    for batch in 1, 3:
        state, stream = loaded.new_state(), model.stream()
        for _ in range(4):
            feed = {"input": rng.normal(0, 0.1, (batch, 576)).astype("f"), "sr": np.array(16_000)}
            results = loaded.run(feed, {"batch": batch}, state)
            assert_same_bytes(results.values(), stream.run(feed).values())
        assert_same_bytes(loaded.read(state).values(), stream.state.values())
    built = Built(mod, tmp_path / "by hand", max_shape={"batch": 5}, **options)
    arrays = [feed["input"], stream.state["state"], feed["sr"]]
    assert_same_bytes(built(arrays, "-s", "batch=3", under=VALGRIND), model(*arrays))


@pytest.mark.parametrize("name", [MNIST, "resnet18"])
def test_an_integer_bundle_has_no_floating_point(name, tmp_path):
    built, _, _ = build(name, tmp_path, integer_io=True)
    assert [tensor.dtype for tensor in built.bundle.inputs] == ["uint8"]
    assert not float_instructions(built.bundle)


def test_the_tutorial_goes_from_onnx_to_a_c_program(tmp_path):
    require_tools("make", "cc")
    printed = run_python("tutorials/run_from_c.py", tmp_path)
    assert "the same bytes as in Python: True" in printed
    assert "logits: [5, 10]" in printed
    right, total = map(int, re.search(r"(\d+) of (\d+) digits", printed).groups())
    assert right > 0.98 * total > 500


def test_the_benchmark_prints_a_row():
    require_tools("make", "cc")
    quantized(MNIST)  # skips if it is absent
    printed = run_python("-m", "benchmarks.bundle", MNIST, "--rounds", 1, "--threads", 1)
    [row] = [line for line in printed.splitlines() if line.startswith(f"| {MNIST} ")]
    figures = [float(cell.replace(",", "")) for cell in row.split("|")[2:-1]]
    assert len(figures) == 8
    assert min(figures) > 0
