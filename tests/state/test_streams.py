"""Streams: the same bytes as state that is passed by hand, and no way to spoil it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import relayq
from support import shared_path
from support.streams import CACHE, WIDTH, by_hand, decoder, module, normal, recurrent

H = {"h_next": "h"}
TOKENS = [normal(2, count, WIDTH, seed=seed) for seed, count in enumerate([3, 1, 1, 4, 1])]
EMPTY = dict.fromkeys(CACHE.values(), np.zeros((2, 0, WIDTH), "float32"))


@pytest.fixture(scope="module")
def model():
    return relayq.build(decoder(), state=CACHE)


@pytest.fixture(scope="module")
def cell():
    return relayq.build(recurrent(), state=H)


def advanced(model, count=2):
    stream = model.stream()
    for x in TOKENS[:count]:
        stream(x)
    return stream


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_growing_cache_gives_the_bytes_of_one_passed_by_hand(target):
    plain = relayq.build(decoder(), target=target)
    expected = by_hand(plain, CACHE, EMPTY, [{"x": x} for x in TOKENS])
    stream = relayq.build(decoder(), target=target, state=CACHE).stream()
    for x, results in zip(TOKENS, expected, strict=True):
        assert_array_equal(stream(x), results["y"])
        assert_array_equal(stream.state["keys"], results["keys_next"])
    assert [[x.name for x in side] for side in (stream.inputs, stream.outputs)] == [["x"], ["y"]]


def test_a_voice_detector_streams_what_it_gives_by_hand():
    mod, params = relayq.frontend.from_onnx(shared_path("models/onnx/silero_vad_16k_sequence.onnx"))
    pairs, zeros = {"hn": "h", "cn": "c"}, np.zeros((1, 1, 128), "float32")
    model = relayq.build(mod, params, state=pairs)
    speech = np.load(shared_path("data/samples/speech_16k.npy")).ravel()
    chunks = [{"input": x} for x in speech[: 40 * 576].astype("float32").reshape(20, 2, 576)]
    stream, expected = model.stream(), by_hand(model, pairs, {"h": zeros, "c": zeros}, chunks)
    for chunk, results in zip(chunks, expected, strict=True):
        assert_array_equal(stream.run(chunk)["speech_probs"], results["speech_probs"])


def test_a_model_takes_its_state_by_hand_or_acts_as_a_fresh_stream(cell):
    x, zeros = normal(3, WIDTH), np.zeros((3, WIDTH), "float32")
    _, y = cell(zeros, x)
    for result in (cell(x), cell(x), cell(x=x), cell.run({"x": x})["y"], cell(zeros, x=x)[1]):
        assert_array_equal(result, y)
    assert list(cell.run({"x": x})) == ["y"]
    assert list(cell.run({"x": x, "h": zeros})) == ["h_next", "y"]
    assert cell.profile({"x": x}, repeats=1).steps


def test_a_part_of_the_state_by_hand_is_refused(model):
    with pytest.raises(relayq.Error, match="no value was given for the input 'values'"):
        model(TOKENS[0], keys=EMPTY["keys"])


def test_reset_returns_to_the_first_state_and_frees_the_batch(cell):
    stream, x, h = cell.stream(), normal(2, WIDTH), normal(2, WIDTH, seed=1)
    stream(normal(5, WIDTH))
    stream.reset()
    assert_array_equal(stream(x), cell(x))
    stream = cell.stream(state={"h": h})
    for _ in range(2):
        assert_array_equal(stream(x), cell(h, x)[1])
        stream.reset()


@pytest.mark.parametrize(
    "fork", [relayq.Stream.copy, copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_goes_its_own_way(model, fork):
    stream = advanced(model)
    other = fork(stream)
    assert_array_equal(other(TOKENS[4]), advanced(model)(TOKENS[4]))
    assert_array_equal(stream(TOKENS[2]), advanced(model)(TOKENS[2]))
    expected = advanced(model)
    expected(TOKENS[4])
    assert_array_equal(other(TOKENS[3]), expected(TOKENS[3]))


def test_a_stream_resumes_from_the_state_of_another(model):
    stream = advanced(model)
    assert_array_equal(model.stream(state=stream.state)(TOKENS[2]), stream(TOKENS[2]))


def test_a_part_of_a_first_state_sizes_the_rest(model):
    stream = model.stream(state={"keys": normal(2, 5, WIDTH)})
    assert_array_equal(stream.state["values"], np.zeros((2, 5, WIDTH)))
    stream(TOKENS[1])
    assert stream.state["values"].shape == (2, 6, WIDTH)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_nothing_that_the_caller_holds_is_the_state(target):
    x, last = relayq.var("x", shape=(2,)), relayq.var("last", shape=(2,))
    delay = module([x, last], now=x, before=last, last_next=x)
    first, chunk = np.array([1, 2], "float32"), np.array([3, 4], "float32")
    stream = relayq.build(delay, state={"last_next": "last"}, target=target).stream({"last": first})
    first[:] = stream.state["last"][:] = -1
    now, before = stream(chunk)
    assert before.tolist() == [1, 2]
    chunk[:] = now[:] = before[:] = stream.state["last"][:] = -1
    assert stream(chunk)[1].tolist() == [3, 4]
    stream.reset()
    assert stream(chunk)[1].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (normal(3, 1, WIDTH), "does not fit this call.*batch is 2.*makes it 3"),
        (normal(2, 1, WIDTH + 1), "has shape"),
        ("text", "has the type"),
    ],
)
def test_a_refused_chunk_leaves_the_state(model, chunk, message):
    stream = advanced(model)
    with pytest.raises(relayq.Error, match=message):
        stream(chunk)
    assert_array_equal(stream(TOKENS[2]), advanced(model)(TOKENS[2]))


def test_a_call_that_fails_inside_the_model_leaves_the_state():
    mod = relayq.parse("""
        def @main(%id: int64[1], %table: float32[3], %seen: float32[past]) {
          %new = take(%table, %id, axis=0)
          return concatenate(%seen, %new, axis=0)
        }""")
    state = {mod.main.output_names[0]: "seen"}
    stream = relayq.build(mod, {"table": np.float32([5, 6, 7])}, state=state).stream()
    assert stream([1]) == ()
    with pytest.raises(relayq.Error):
        stream([9])
    stream([2])
    assert stream.state["seen"].tolist() == [6, 7]


def test_a_profile_leaves_the_state(model):
    stream = advanced(model)
    assert stream.profile({"x": TOKENS[4]}, repeats=2).steps
    assert_array_equal(stream(TOKENS[2]), advanced(model)(TOKENS[2]))


def test_streams_on_threads_are_independent(model):
    def run(_):
        stream = model.stream()
        return np.concatenate([stream(x) for x in TOKENS * 4], axis=1)

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(run, range(8)):
            assert_array_equal(result, run(0))


def test_threads_in_one_stream_take_turns():
    x, total = relayq.var("x", shape=(4096,)), relayq.var("total", shape=(4096,))
    mod = module([x, total], before=total, total_next=total + x)
    stream = relayq.build(mod, state={"total_next": "total"}).stream()
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: stream(np.ones(4096, "float32"))[0], range(400))
    assert sorted(seen) == list(range(400))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([normal(1, WIDTH)], "a state is a dict"),
        ({"h_next": normal(1, WIDTH)}, "not 'h_next'; it feeds 'h'"),
        ({"hh": normal(1, WIDTH)}, "did you mean 'h'"),
        ({"h": normal(1, 3)}, "has shape"),
    ],
)
def test_a_wrong_first_state_is_refused_at_once(cell, state, message):
    with pytest.raises(relayq.Error, match=message):
        cell.stream(state=state)


def test_a_model_without_state_has_no_stream():
    with pytest.raises(relayq.Error, match="has no state"):
        relayq.build(recurrent(), target="reference").stream()
