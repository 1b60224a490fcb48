"""Random ONNX graphs in int8: kernels, files and exports agree, and damage is never silent."""

import random
import warnings

import numpy as np
import pytest

import relayq
from support import seeds
from support.random_onnx import SMOOTH, draw
from support.random_onnx.builder import SIZES, session
from support.random_onnx.results import (
    are_close,
    assert_close,
    assert_near,
    run,
    run_exported,
    saved_and_loaded,
)

pytestmark = pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")

OPTIONS = {
    "calibrate_mode": ["max", "mse", "auto"],
    "weight_scale": ["max", "power2"],
    "per_channel": [True, False],
    "symmetric": [False, True],
    "rounding": ["UPWARD", "TONEAREST"],
}


def options_for(seed):
    rng = random.Random(seed)
    return {name: rng.choice(values) for name, values in OPTIONS.items()} if seed % 2 else {}


def quantized(d, outputs, seed):
    """The module, its calibration data, and whether `quantize` warned of damage."""
    rng = np.random.default_rng(seed)
    feeds = [d.fresh_feed(n % SIZES, rng) for n in range(24)]
    imported = relayq.frontend.from_onnx(d.model(outputs))
    with warnings.catch_warnings(record=True, action="always") as caught:
        qmod = relayq.quantize(*imported, feeds, **options_for(seed))
    return qmod, feeds, any(issubclass(w.category, relayq.AccuracyWarning) for w in caught)


def assert_samples_stay_apart(built, original, d):
    """Where the float model treats each sample alone, so must the quantized one."""
    if any(shape[0] != "n0" for shape in d.inputs.values()):
        return
    feed = d.feed(1)
    singles = [{name: x[n : n + 1] for name, x in feed.items()} for n in range(len(feed["x"]))]

    def joined(results):
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    try:
        apart = joined(original.run(None, single) for single in singles)
    except Exception:  # its refusals share no narrower class
        return
    if all(are_close(*pair, 1e-5) for pair in zip(original.run(None, feed), apart, strict=True)):
        apart = joined(run(built, single) for single in singles)
        assert_near("a batch against its samples", [apart], [run(built, feed)], 35)


@pytest.mark.parametrize("seed", seeds(4, 24))
def test_every_form_of_the_quantized_model_agrees(seed, tmp_path):
    d, outputs = draw(seed)
    (qmod, feeds, warned), original = quantized(d, outputs, seed), session(d.model(outputs))
    built, interpreted = relayq.build(qmod, threads=1), relayq.build(qmod, target="reference")
    ours, reference = ([run(model, feed) for feed in feeds] for model in (built, interpreted))
    assert_near("kernels", reference, ours, 45)
    loaded = relayq.build(saved_and_loaded(qmod, tmp_path / "model.rq"), threads=1)
    assert_close("saved and loaded", ours[0], run(loaded, feeds[0]), 0)
    if not warned:
        assert_near("no warning", [original.run(None, feed) for feed in feeds], ours, 12)
    assert_samples_stay_apart(built, original, d)

    path, feeds, reference = tmp_path / "model.onnx", feeds[:6], reference[:6]
    assert_near("ONNX Runtime", reference, run_exported(qmod, path, feeds), 20)
    again = relayq.build(*relayq.frontend.from_onnx(path), target="reference")
    assert_near("imported again", reference, [run(again, feed) for feed in feeds], 20)


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_a_graph_that_takes_no_decision_stays_accurate(seed):
    d, outputs = draw(seed, SMOOTH)
    (qmod, feeds, _), original = quantized(d, outputs, seed), session(d.model(outputs))
    built = relayq.build(qmod, target="reference")
    expected, ours = [original.run(None, f) for f in feeds], [run(built, f) for f in feeds]
    # Shifts, symmetry and one scale for all channels can each cost a bit.
    assert_near("int8", expected, ours, 18 if options_for(seed) else 25)
