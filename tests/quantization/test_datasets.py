"""The forms of a dataset, and the profile that is kept of it."""

import sys
import tracemalloc

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import assert_structural_equal
from relayq.tuning.observe import observe
from support.graphs import module
from support.quantizing import conv, dense, residual_network

MOD = module("%x: float32[n, 8]", dense(f"nn.relu({dense('%x')})", 1))
DATA = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
SINGLES = [row[None] for row in DATA]


def assert_same_model(dataset, mod=MOD):
    expected = relayq.quantize(mod, dataset=SINGLES)
    assert_structural_equal(relayq.quantize(mod, dataset=dataset).main, expected.main)


def refilled():
    buffer = np.empty((1, 8), np.float32)
    for row in DATA:
        buffer[0] = row
        yield buffer


FORMS = {
    "generator of dicts": lambda: ({"x": x} for x in SINGLES),
    "dicts with labels": lambda: [({"x": x, "labels": 3}, 3) for x in SINGLES],
    "tuples": lambda: [(x,) for x in SINGLES],
    "pairs with labels": lambda: [(x, 7) for x in SINGLES],
    "lists with labels": lambda: [[x, np.zeros(len(x))] for x in np.split(DATA, 4)],
    "bare array": lambda: DATA,
    "array of batches": lambda: DATA.reshape(10, 10, 8),
    "nested lists": lambda: DATA.reshape(50, 2, 8).tolist(),
    "float64 in Fortran order": lambda: [np.asfortranarray(DATA, np.float64)],
    "short last batch": lambda: [DATA[:64], DATA[64:]],
    "reversed": lambda: SINGLES[::-1],
    "one buffer refilled": refilled,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_data_gives_the_same_model(form):
    assert_same_model(FORMS[form]())


def test_a_model_fixed_at_one_takes_larger_batches():
    assert_same_model([DATA[:10], DATA[10:]], module("%x: float32[1, 8]", dense("%x")))


def test_a_leading_axis_that_is_not_the_batch_is_not_split():
    mod = module("%x: float32[time, 8]", dense("subtract(%x, mean(%x, axes=[0]))"))
    [row] = relayq.layers(relayq.quantize(mod, dataset=[DATA], calibrate_mode="max"))
    assert row.input_scale == pytest.approx(np.ptp(DATA - DATA.mean(0)) / 255)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "dataset is empty"),
        (DATA[:0], "dataset is empty"),
        ([DATA[:0]], "dataset is empty"),
        ({"x": DATA}, r"pass \[feed\]"),
        ("images/", "iterable of batches, not str"),
        (refilled, "call it"),
        ([DATA, {"y": DATA}], "item 1: there is no input 'y'"),
        ([DATA[:, :5]], r"item 0: input 'x' has shape \(100, 5\)"),
        ([DATA.astype(np.uint8)], "type uint8"),
        ([DATA * np.nan], "'x' is all NaN"),
    ],
)
def test_bad_data_is_named(dataset, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.quantize(MOD, dataset=dataset)


def test_data_in_the_place_of_params_is_named():
    with pytest.raises(relayq.Error, match="dataset="):
        relayq.quantize(MOD, SINGLES)


def test_a_mode_that_needs_data_says_so():
    with pytest.raises(relayq.Error, match="'mse' needs data"):
        relayq.quantize(MOD, calibrate_mode="mse")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"calibrate_mode": "kl_divergence"},
        {"weight_scale": "power2"},
        {"skip_conv_layers": [2]},
    ],
    ids=str,
)
def test_one_profile_serves_every_option(options):
    mod = residual_network()
    images = np.random.default_rng(0).normal(size=(80, 4, 6, 6))
    halves = [relayq.profile(mod, None, part) for part in (images[30:], images[:30])]
    from_profile = relayq.quantize(mod, profile=halves[0].merge(halves[1]), **options)
    assert_structural_equal(from_profile, relayq.quantize(mod, dataset=images, **options))


def test_a_profile_of_another_model_is_refused():
    other = relayq.profile(
        module("%x: float32[n, 8]", dense(f"nn.relu({dense('%x')})", 2)), {}, DATA
    )
    with pytest.raises(relayq.Error, match="another model"):
        relayq.quantize(MOD, profile=other)
    with pytest.raises(relayq.Error, match="different models"):
        relayq.profile(MOD, {}, DATA).merge(other)
    with pytest.raises(relayq.Error, match="not both"):
        relayq.quantize(MOD, dataset=DATA, profile=other)


def test_memory_does_not_grow_with_the_data():
    function = module("%x: float32[n, 4, 256, 256]", conv("%x")).main

    def peak(count):
        images = (np.full((1, 4, 256, 256), i, np.float32) for i in range(count))
        tracemalloc.start()
        observe(function, [], images)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(240) < 1.2 * peak(80)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    relayq.profile(MOD, {}, DATA)
    assert ("calibrating" in capsys.readouterr().err) == terminal


def test_a_batch_that_is_valid_only_as_a_whole_is_run_whole():
    x = relayq.var("x", shape=("n", "m"))
    fives = ops.reshape(x, shape=(x.tensor.size // 5, 5))
    function = relayq.Function([x], [ops.relu(fives)])
    rng = np.random.default_rng(0)
    feeds = [rng.normal(size=shape).astype(np.float32) for shape in [(2, 5), (5, 6)]]
    profile = observe(function, [], feeds)
    assert profile.tensors["x"].size == 40
