"""A stream's state in the caller's memory."""

import numpy as np
import pytest
from state.test_in_place import chunks, grouped_decoder

import relayq
from relayq import ops
from relayq.export.bundle import to_bundle
from relayq.export.bundle.native import Status
from relayq.ir import dims, symbol
from relayq.ops import indexing
from relayq.runtime.state import with_state
from support.bundles import Loaded, RefusedError, assert_same_bytes, fenced, run_c
from support.kernels import var
from support.onnx_models import parse_onnx
from support.streams import CACHE, WIDTH, decoder, module, normal, recurrent

HIDDEN = {"h_next": "h"}


def sizes_of(chunk):
    return dict(zip(("batch", "tokens"), next(iter(chunk.values())).shape, strict=False))


def follows(loaded, state, stream, feeds, sizes=sizes_of):
    for feed in feeds:
        assert_same_bytes(loaded.run(feed, sizes(feed), state).values(), stream.run(feed).values())
        assert_same_bytes(loaded.read(state).values(), stream.state.values())


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    bounds = {"batch": 3, "tokens": 6, "past": 12}
    loaded = Loaded(grouped_decoder(), tmp_path_factory.mktemp("c"), max_shape=bounds, state=CACHE)
    return loaded, relayq.build(grouped_decoder(), state=CACHE)


@pytest.mark.parametrize("batch", [0, 1, 2, 3])
def test_a_cache_gives_the_bytes_of_a_stream_until_it_is_full(cached, batch):
    loaded, model = cached
    state, stream = loaded.new_state(), model.stream()
    assert_same_bytes(loaded.read(state).values(), stream.state.values())
    follows(loaded, state, stream, chunks(5, 1, 0, 1, 3, batch=batch))
    with pytest.raises(RefusedError, match=f"{Status.STATE_FULL:d}, 'the state has no room"):
        follows(loaded, state, stream, chunks(3, batch=batch))
    follows(loaded, state, stream, chunks(2, batch=batch))


def test_a_cache_is_extended_where_it_lies(tmp_path):
    x, past = var("x", (1, 64)), var("past", (symbol("n"), 64))
    longer = ops.concatenate(past, ops.relu(x), axis=0)
    mod = module([x, past], y=ops.reduce_sum(longer, axes=(0,)), longer=longer)
    bundle = to_bundle(mod, tmp_path, max_shape={"n": 1000}, state={"longer": "past"})
    assert bundle.state_size == 64 + 1000 * 64 * 4
    assert bundle.workspace_size < 4096


def test_a_failed_call_leaves_the_state_as_it_was(cached):
    loaded, model = cached
    state, stream = loaded.new_state(), model.stream()
    for feed, message in (
        ({"ids": np.array([[1, 10]] * 3)}, "index is out of range"),
        ({"ids": np.array([[1, 10]] * 2)}, "index is out of range"),
        (*chunks(1, batch=3), "the state 'keys' so far does not fit these sizes"),
        (*chunks(7), "'tokens' must be from 0 to 6"),
    ):
        with pytest.raises(RefusedError, match=message):
            loaded.run(feed, sizes_of(feed), state)
        follows(loaded, state, stream, chunks(2))


def test_a_failed_first_step_leaves_zeros_in_a_cache_that_a_chunk_sizes(tmp_path):
    n = symbol("n")
    mask, ids, past = var("mask", (n,)), var("ids", (1,), "int64"), var("past", (n,))
    longer = ops.concatenate(past, ops.relu(ops.reduce_sum(mask, axes=(0,))), axis=0)
    mod = module([mask, ids, past], y=ops.take(longer, ids, axis=0), longer=longer)
    loaded = Loaded(mod, tmp_path, max_shape={"n": 8}, state={"longer": "past"})
    state = loaded.new_state()
    with pytest.raises(RefusedError, match="out of range"):
        loaded.run({"mask": np.ones(2, np.float32), "ids": np.array([9])}, {"n": 2}, state)
    assert loaded.read(state)["past"].tolist() == [0]
    loaded.run({"mask": np.ones(4, np.float32), "ids": np.array([0])}, {"n": 4}, state)
    assert loaded.read(state)["past"].tolist() == [0, 0, 0, 0, 4]


def test_a_copy_goes_its_own_way_and_a_reset_starts_again(cached):
    loaded, model = cached
    state, stream = loaded.new_state(), model.stream()
    follows(loaded, state, stream, chunks(3))
    other, twin = fenced(len(state)), stream.copy()
    other[:] = state
    follows(loaded, state, stream, chunks(2, 1))
    follows(loaded, other, twin, chunks(4))
    loaded.call("reset_state", state)
    follows(loaded, state, model.stream(), chunks(2, batch=3))


def test_a_state_that_is_not_this_builds_is_a_status(cached, tmp_path):
    loaded, [feed] = cached[0], chunks(1)
    bounds = {"batch": 3, "tokens": 6, "past": 13}
    foreign = Loaded(grouped_decoder(), tmp_path, max_shape=bounds, state=CACHE).new_state()
    damaged = loaded.new_state()
    damaged[8:80] = 0x7F
    for state, status in (
        (fenced(loaded.bundle.state_size), Status.WRONG_STATE),
        (foreign, Status.WRONG_STATE),
        (0, Status.NULL_POINTER),
        (damaged[8:], Status.MISALIGNED),
        (damaged, Status.BAD_SIZE),
    ):
        with pytest.raises(RefusedError) as refusal:
            loaded.run(feed, sizes_of(feed), state)
        assert min(refusal.value.args[0], Status.BAD_SIZE) == status
        with pytest.raises(RefusedError):
            loaded.read(state)


@pytest.mark.parametrize("batch", ["batch", "its own"])
@pytest.mark.parametrize("option", ["shape", "max_shape"])
def test_a_recurrent_state_takes_its_size_from_the_chunk(option, batch, tmp_path):
    mod = with_state(recurrent(batch), HIDDEN)
    loaded = Loaded(mod, tmp_path, **{option: {"x": (3, WIDTH)}})
    feeds = [{"x": normal(3 if option == "shape" else 2, WIDTH, seed=n)} for n in range(4)]
    follows(loaded, loaded.new_state(), relayq.build(mod).stream(), feeds)


def test_a_sliding_window_and_a_state_that_the_data_sizes(tmp_path):
    n, k = symbol("n"), symbol("k")
    x, window, kept = var("x", (2,)), var("window", (n,)), var("kept", (k,))
    length = dims.minimum(n + 2, 5)
    last = ops.strided_slice(
        ops.concatenate(window, x, axis=0), begin=[n + 2 - length], shape=[length], steps=[1]
    )
    both = ops.concatenate(kept, x, axis=0)
    places = indexing.nonzero(ops.relu(both), count=symbol("m"))
    positive = ops.take(both, ops.reshape(places, shape=(symbol("m"),)), axis=0)
    total = ops.reduce_sum(last, axes=(0,)) + ops.reduce_sum(positive, axes=(0,))
    mod = module([x, window, kept], total=total, last=last, positive=positive)
    mod = with_state(mod, {"last": "window", "positive": "kept"})
    loaded = Loaded(mod, tmp_path, max_shape={"n": 5, "k": 4})
    state, stream = loaded.new_state(), relayq.build(mod).stream()
    follows(loaded, state, stream, [{"x": x} for x in np.float32([[1, -1], [2, 3], [-4, -5]])])
    with pytest.raises(RefusedError, match="no room"):
        loaded.run({"x": np.float32([6, 7])}, {}, state)
    follows(loaded, state, stream, [{"x": np.float32([6, -7])}])


def test_a_quantized_stream_and_a_chunk_beyond_its_range(tmp_path):
    feeds = [{"x": normal(1, WIDTH, seed=seed)} for seed in range(60)]
    qmod = relayq.quantize(recurrent(), dataset=feeds, state=HIDDEN)
    loaded = Loaded(qmod, tmp_path, shape={"x": (1, WIDTH)})
    state, stream = loaded.new_state(), relayq.build(qmod).stream()
    follows(loaded, state, stream, feeds[:5])
    with pytest.raises(RefusedError, match="far beyond"):
        loaded.run({"x": feeds[0]["x"] * 100}, {}, state)
    follows(loaded, state, stream, feeds[5:10])
    assert not to_bundle(qmod, tmp_path, shape={"x": (1, WIDTH)}, integer_io=True).state
    with pytest.raises(relayq.Error, match="only one of state and integer_io"):
        to_bundle(qmod, tmp_path, shape={"x": (1, WIDTH)}, integer_io=True, state=HIDDEN)


def test_a_program_may_pass_the_state_by_hand_or_leave_it_to_the_step(tmp_path):
    to_bundle(
        with_state(recurrent(), HIDDEN), tmp_path, shape={"x": (1, WIDTH)}, embed_weights=True
    )
    source = """
        #include <stdio.h>
        #include <string.h>
        #include "model.h"
        #define REGION(name, size) static char name[size + 1] __attribute__((aligned(64)))
        int main(void) {
            REGION(workspace, MODEL_WORKSPACE_SIZE);
            REGION(state, MODEL_STATE_SIZE);
            model_memory m = {.workspace = workspace, .workspace_size = sizeof workspace};
            float x[16] = {1, 2, 3}, h[2][16] = {{0}}, held[16], y[16], z[16];
            int64_t shape[MODEL_INPUT_H_RANK];
            int wrong = model_reset_state(state);
            for (int i = 0; i < 4; i++) {
                wrong |= model_run(&m, h[i % 2], x, h[1 - i % 2], y) | model_step(&m, state, x, z);
                wrong |= model_read_state(state, MODEL_INPUT_H_INDEX, held, shape);
                wrong |= memcmp(y, z, sizeof y) | memcmp(held, h[1 - i % 2], sizeof held);
            }
            printf("%d %d %d ", wrong, (int)shape[1], held[0] != 0);
            printf("%d ", model_read_state(state, MODEL_INPUT_X_INDEX, held, shape));
            printf("%d", model_step(&m, state, x, (void *)state));
            return 0;
        }"""
    shown = list(map(int, run_c(tmp_path, source, "model.o").split()))
    assert shown == [0, WIDTH, 1, Status.WRONG_STATE, Status.OVERLAP]


@pytest.mark.parametrize("integer_io", [False, True])
def test_an_exposed_state_is_still_an_argument_of_the_run(integer_io, tmp_path):
    text = """g (float[2, 1, 16] x) => (y) {
        a = MatMul(x, first)
        y = GRU<hidden_size = 4>(a, w, r)
    }"""
    weights = {"first": normal(16, 16), "w": normal(1, 12, 16) / 9, "r": normal(1, 12, 4)}
    imported = relayq.frontend.from_onnx(parse_onnx(text, **weights), expose_state=True)
    qmod = relayq.quantize(*imported, [normal(2, 1, 16, seed=seed) for seed in range(20)])
    loaded = Loaded(qmod, tmp_path, integer_io=integer_io)
    x, h = loaded.bundle.inputs
    feed = {x.name: normal(2, 1, 16).astype(x.dtype), h.name: np.zeros(h.shape, h.dtype)}
    by_hand = loaded.run(feed)
    assert len(by_hand) == 2
    stepped = loaded.run({x.name: feed[x.name]}, state=loaded.new_state())
    assert_same_bytes(stepped.values(), [by_hand["y"]])


def test_a_cache_needs_a_bound(tmp_path):
    with pytest.raises(relayq.Error, match=r"no value: past \(axis 1 of 'keys'\)"):
        to_bundle(decoder(), tmp_path, shape={"x": (1, 1, WIDTH)}, state=CACHE)
    shape = {"x": (1, 1, WIDTH), "past": 4}
    with pytest.raises(relayq.Error, match=r"cannot feed the input 'keys'.* max_shape"):
        to_bundle(decoder(), tmp_path, shape=shape, state=CACHE)
    assert not to_bundle(with_state(decoder(), CACHE), tmp_path, shape=shape).state
