"""Quantizing on consecutive chunks, with the state carried from one to the next."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import relayq
from benchmarks.scores import percent_in_int8
from relayq import nn, ops
from relayq.passes.quantization.bounds import bounds_of
from relayq.runtime.state import with_state
from relayq.tuning import recordings
from support import shared_path, sqnr_db
from support.streams import CACHE, WIDTH, by_hand, decoder, dense, module, normal, recurrent

H = {"h_next": "h"}
CHUNKS = normal(48, 2, WIDTH)
ZEROS = np.zeros((2, WIDTH), "float32")


def streamed(model, chunks):
    stream = model.stream()
    return np.concatenate([stream(chunk) for chunk in chunks])


def feeds(dataset, mod, state):
    return list(recordings.with_carried_state(dataset, with_state(mod, state)))


def with_float_states():
    results = by_hand(relayq.build(recurrent()), H, {"h": ZEROS}, [{"x": x} for x in CHUNKS])
    states = [ZEROS, *(each["h_next"] for each in results[:-1])]
    return [{"x": x, "h": h} for x, h in zip(CHUNKS, states, strict=True)]


def reusing_one_buffer(chunks):
    buffer = np.empty_like(chunks[0])
    for chunk in chunks:
        buffer[:] = chunk
        yield buffer


@pytest.fixture(scope="module")
def qmod():
    return relayq.quantize(recurrent(), None, reusing_one_buffer(CHUNKS), state=H)


def test_the_result_remembers_its_state_and_streams_accurately(qmod, tmp_path):
    relayq.save(qmod, tmp_path / "m.rq")
    model, fresh = relayq.build(relayq.load(tmp_path / "m.rq")), normal(200, 2, WIDTH)
    assert all(row.is_integer for row in relayq.layers(qmod))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        actual = streamed(model, fresh)
    assert sqnr_db(streamed(relayq.build(recurrent(), state=H), fresh), actual) > 30


@pytest.mark.parametrize(
    "form",
    [
        lambda: CHUNKS,
        lambda: ({"x": x, "labels": 1} for x in CHUNKS),
        lambda: [(x, np.arange(2)) for x in CHUNKS],
        with_float_states,
        lambda: ((feed["h"], feed["x"]) for feed in with_float_states()),
    ],
)
def test_the_samples_hold_the_state_that_a_caller_would_pass(form):
    expected = relayq.profile(recurrent(), None, with_float_states())
    actual = relayq.profile(recurrent(), None, form(), state=H)
    assert list(actual.samples) == list(expected.samples)
    assert actual.tensors["h"].range == expected.tensors["h"].range


def test_a_saved_profile_from_workers_stands_in_for_the_chunks(qmod, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        profile = relayq.profile(recurrent(), None, CHUNKS, state=H, executor=pool)
    profile.save(tmp_path / "p.yaml")
    again = relayq.quantize(recurrent(), profile=relayq.load_profile(tmp_path / "p.yaml"), state=H)
    assert relayq.accuracy(again) == relayq.accuracy(qmod)
    assert_array_equal(*(streamed(relayq.build(each), CHUNKS) for each in (again, qmod)))


def test_merged_profiles_keep_the_longer_excerpt():
    short, long = (relayq.profile(recurrent(), None, CHUNKS[:n], state=H) for n in (3, 5))
    assert len(short.merge(long).excerpt) == len(long.merge(short).excerpt) == 5


@pytest.mark.parametrize("cause", [None, np.full((2, WIDTH), np.nan, "float32"), normal(3, WIDTH)])
def test_the_state_starts_again_after_none_nan_or_another_batch_size(cause):
    first, second, *_, last = feeds([CHUNKS[0], CHUNKS[1], cause, CHUNKS[2]], recurrent(), H)
    assert [feed["h"].any() for feed in (first, second, last)] == [False, True, False]


@pytest.mark.parametrize(("limit", "value"), [("LONGEST_CACHE", 6), ("LARGEST_CACHE_BYTES", 700)])
def test_a_cache_starts_again_before_it_fills_the_memory(limit, value, monkeypatch):
    monkeypatch.setattr(recordings, limit, value)
    found = feeds(normal(7, 1, 2, WIDTH), decoder(), CACHE)
    assert [feed["keys"].shape[1] for feed in found] == [0, 2, 4, 0, 2, 4, 0]


def test_a_cache_starts_again_where_the_model_has_no_more_positions():
    x, past = relayq.var("x", shape=("n", WIDTH)), relayq.var("past", shape=("p", WIDTH))
    whole = relayq.concatenate([past, x], 0)
    places = ops.strided_slice(
        relayq.const(normal(5, WIDTH)), begin=[0, 0], shape=whole.shape, steps=[1, 1]
    )
    found = feeds(CHUNKS[:5], module([x, past], y=whole + places, new=whole), {"new": "past"})
    assert [len(feed["past"]) for feed in found] == [0, 2, 0, 2, 0]


def test_a_corrupt_chunk_costs_no_integer_layer():
    chunks = CHUNKS.copy()
    chunks[20, 0] *= 1000
    with pytest.warns(relayq.AccuracyWarning, match="item 20"):
        qmod = relayq.quantize(recurrent(), None, chunks, state=H)
    assert {row.precision for row in relayq.layers(qmod)} == {"int8"}
    assert relayq.accuracy(qmod)["y"] > 30


def test_a_wrong_chunk_is_named():
    with pytest.raises(relayq.Error, match="calibration item 2: input 'x' has shape"):
        relayq.quantize(recurrent(), None, [CHUNKS[0], None, normal(2, 3)], state=H)
    with pytest.raises(relayq.Error, match="dataset is empty"):
        relayq.quantize(recurrent(), None, [None], state=H)


@pytest.mark.parametrize(("mode", "least_db"), [("auto", 25), ("max", 15)])
def test_a_cache_stays_a_plain_concatenation_and_is_not_scanned(mode, least_db):
    chunks = normal(24, 1, 3, WIDTH)
    qmod = relayq.quantize(decoder(), None, chunks, state=CACHE, calibrate_mode=mode)
    for old, new in zip(qmod.main.params[1:], qmod.main.outputs[1:], strict=True):
        assert new.op is ops.concatenate
        assert new.inputs[0] is old
    assert {bounds.input for bounds in bounds_of(qmod)} <= {"x"}
    models = relayq.build(decoder(), state=CACHE), relayq.build(qmod)
    assert sqnr_db(*(streamed(model, normal(40, 1, 3, WIDTH)) for model in models)) > least_db
    # The estimate is of the new keys: the exact ones before them would add 15 dB.
    assert relayq.accuracy(qmod)["keys_next"] < 45


def test_a_cache_that_was_calibrated_by_hand_is_not_scanned_in_a_stream():
    data = [normal(3, 1, 4, WIDTH, seed=seed) for seed in range(8)]
    mod = decoder()
    mod = module(mod.main.params, y=dense(mod.main.outputs[1], 5), keys_next=mod.main.outputs[1])
    qmod = relayq.quantize(mod, None, [list(arrays) for arrays in data])
    assert "keys" in {bounds.input for bounds in bounds_of(qmod)}
    assert [x.input for x in bounds_of(with_state(qmod, {"keys_next": "keys"}))] == ["x"]


def ringing(keep):
    """A state that forgets so slowly that the noise of each step builds up."""
    x, h = relayq.var("x", shape=(1, WIDTH)), relayq.var("h", shape=(1, WIDTH))
    turn = (np.linalg.qr(normal(WIDTH, WIDTH))[0] * keep).astype("float32")
    new = nn.dense(h, relayq.const(turn)) + dense(x, 1)
    return module([x, h], y=dense(new, 2), h_next=new)


@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
def test_the_check_and_compare_see_noise_that_builds_up():
    mod, (seen, fresh) = ringing(0.997), normal(2, 400, 1, WIDTH)
    expected = streamed(relayq.build(mod, state=H), fresh)
    searched = relayq.quantize(mod, None, seen, state=H)
    assert sqnr_db(expected, streamed(relayq.build(searched), fresh)) > 25
    plain = relayq.quantize(mod, None, seen, state=H, precision={"*": "int8"})
    measured = sqnr_db(expected, streamed(relayq.build(plain), fresh))
    assert measured < 25
    assert relayq.accuracy(plain)["y"] == pytest.approx(measured, abs=4)
    assert relayq.compare(mod, None, plain, fresh).outputs[0].sqnr_db == pytest.approx(measured)


def test_a_state_far_beyond_its_calibrated_range_takes_the_fallback():
    mod, chunks, loud = ringing(0.5), normal(64, 1, WIDTH), {"h": 100 * normal(1, WIDTH)}
    model = relayq.build(relayq.quantize(mod, None, chunks, state=H))
    with pytest.warns(relayq.PerformanceWarning, match="'h' is far beyond"):
        actual = model.stream(loud)(chunks[0])
    assert sqnr_db(relayq.build(mod, state=H).stream(loud)(chunks[0]), actual) > 30


def test_a_state_that_is_only_squashed_may_drift_freely():
    x, h = relayq.var("x", shape=(1, WIDTH)), relayq.var("h", shape=(1, WIDTH))
    new = h + relayq.sigmoid(dense(x, 1)) - 0.3
    mod = module([x, h], y=dense(relayq.tanh(new), 2), h_next=new)
    qmod = relayq.quantize(mod, None, normal(32, 1, WIDTH), state=H)
    assert [bounds.input for bounds in bounds_of(qmod)] == ["x"]


def test_a_metric_gets_models_that_stream():
    expected = streamed(relayq.build(recurrent(), state=H), CHUNKS)

    def metric(model):
        return -float(np.abs(streamed(model, CHUNKS) - expected).mean())

    qmod = relayq.quantize(recurrent(), None, CHUNKS, state=H, metric=metric, max_drop=0.05)
    assert -0.05 <= metric(relayq.build(qmod)) < 0


def test_without_data_the_state_is_only_remembered():
    model = relayq.build(relayq.quantize(decoder(), state=CACHE))
    assert_allclose(model(CHUNKS), relayq.build(decoder(), state=CACHE)(CHUNKS), atol=0.1)


@pytest.mark.slow
def test_a_voice_detector_is_calibrated_on_speech_alone():
    mod, params = relayq.frontend.from_onnx(shared_path("models/onnx/silero_vad_16k_sequence.onnx"))
    speech = np.load(shared_path("data/samples/speech_16k.npy")).astype("float32") / 32768
    frames = np.lib.stride_tricks.sliding_window_view(speech, 576)[::512, None]
    state = {"hn": "h", "cn": "c"}
    qmod = relayq.quantize(mod, params, frames[:150], state=state)
    models = relayq.build(mod, params, state=state), relayq.build(qmod)
    assert sqnr_db(*(streamed(model, frames[150:]) for model in models)) > 30
    assert percent_in_int8(relayq.layers(qmod)) >= 90
