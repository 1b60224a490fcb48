"""Which outputs may feed which inputs, how the state starts, and how a module remembers it."""

import pickle

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import dims
from relayq.runtime.state import State, find_pairs, pairs_of, with_state
from support.streams import CACHE, WIDTH, decoder, module, normal, recurrent


def remembered(mod):
    return {pair.output: pair.input for pair in pairs_of(mod)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (list(CACHE.items()), "must be a dict"),
        ({"key_next": "keys"}, "did you mean 'keys_next'"),
        ({"keys_next": "key"}, "did you mean 'keys'"),
        ({"keys": "keys_next"}, "write {'keys_next': 'keys'}"),
        ({"keys_next": "keys", "values_next": "keys"}, "feeds 'keys' from both"),
        ({"keys": np.zeros(3)}, "first values go to model.stream"),
    ],
)
def test_wrong_names_are_refused(state, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.build(decoder(), state=state)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4,), "int32"), ((4, 1), "float32"), ((5,), "float32")]
)
def test_an_output_of_another_type_is_refused(shape, dtype):
    x, h = relayq.var("x", shape=shape, dtype=dtype), relayq.var("h", shape=(4,))
    with pytest.raises(relayq.Error, match=r"cannot feed the input 'h', which is float32\[4\]"):
        relayq.build(module([x, h], y=x), state={"y": "h"})


def window(x, h):
    whole = relayq.concatenate([h, x], 0)
    kept = dims.minimum(whole.shape[0], 8)
    return ops.strided_slice(whole, begin=[whole.shape[0] - kept], shape=[kept], steps=[1])


@pytest.mark.parametrize(
    ("step", "grows", "first"),
    [
        (lambda x, h: relayq.concatenate([h, x], 0), True, 0),
        (window, True, 0),
        (lambda x, h: relayq.concatenate([x, x], 0), False, 6),
        (lambda x, h: relayq.concatenate([x, x], 0) + h, False, 6),
        (lambda x, h: relayq.zeros((5,)), False, 5),
        (lambda x, h: h * 2, False, 3),
    ],
)
def test_the_first_size_of_a_free_axis(step, grows, first):
    x, h = relayq.var("x", shape=("n",)), relayq.var("h", shape=("own",))
    main = module([x, h], new=step(x, h)).main
    (pair,) = pairs = find_pairs(main, {"new": "h"})
    assert pair.growing_axes == (0,) * grows
    assert State(main, pairs).initial([normal(3)], {})[0].tolist() == [0] * first


def test_a_size_that_the_chunk_gives_is_kept_though_it_grows():
    x, h = relayq.var("x", shape=("n",)), relayq.var("h", shape=("n",))
    mod = module([x, h], new=relayq.concatenate([h, x], 0))
    stream = relayq.build(mod, state={"new": "h"}, target="reference").stream()
    stream([1, 2])
    assert stream.state["h"].tolist() == [0, 0, 1, 2]


def test_a_state_that_outgrows_a_fixed_input_is_an_error():
    x, h = relayq.var("x", shape=("n",)), relayq.var("h", shape=(2,))
    stream = relayq.build(module([x, h], y=h * 2, new=x), state={"new": "h"}).stream()
    stream([1, 2, 3])
    with pytest.raises(relayq.Error, match=r"'h' has shape \(3,\)"):
        stream([1, 2])


def test_an_integer_state_starts_at_its_zero_point():
    h = relayq.var("h", shape=(3,), dtype="uint8")
    real = ops.qnn.dequantize(h, relayq.const(0.5), zero_point=100)
    stream = relayq.build(module([h], y=real, new=h), state={"new": "h"}).stream()
    assert stream().tolist() == [0, 0, 0]


def test_a_module_remembers_its_state(tmp_path):
    mod = with_state(decoder(), CACHE)
    relayq.save(mod, tmp_path / "m.rq")
    forms = [
        relayq.load(tmp_path / "m.rq"),
        relayq.parse(str(mod)),
        pickle.loads(pickle.dumps(mod)),
    ]
    for form in (*forms, relayq.transform.Simplify()(mod)):
        assert remembered(form) == CACHE
    model = pickle.loads(pickle.dumps(relayq.build(decoder(), state=CACHE, target="reference")))
    assert list(model.stream().state) == ["keys", "values"]


def test_build_replaces_the_remembered_state():
    mod = with_state(decoder(), CACHE)
    model = relayq.build(mod, state={"keys_next": "keys"}, target="reference")
    assert list(model.stream().state) == ["keys"]
    with pytest.raises(relayq.Error, match="has no state"):
        relayq.build(mod, state={}, target="reference").stream()


def test_a_pair_that_loses_an_end_is_dropped():
    mod = with_state(decoder(), CACHE)
    assert remembered(relayq.cut(mod, outputs=["y", "keys_next"])) == {"keys_next": "keys"}
    assert remembered(relayq.cut(mod, outputs="y")) == {}
    cell = with_state(recurrent(), {"h_next": "h"})
    assert remembered(relayq.transform.BindParams({"h": normal(1, WIDTH)})(cell)) == {}


@pytest.mark.parametrize(
    "rows", [3, [("keys_next",)], [("keys_next", "gone")], [("y", "keys"), ("y", "values")]]
)
def test_a_file_with_an_impossible_state_is_refused(rows, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(relayq.storage, "require_storable", lambda mod: mod)
        relayq.save(decoder().with_attrs(state=rows), tmp_path / "m.rq")
    with pytest.raises(relayq.Error, match="state"):
        relayq.load(tmp_path / "m.rq")
