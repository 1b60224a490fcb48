"""A cache that grows is appended to where it lies."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const, symbol
from relayq.passes.lowering import GroupQueries
from relayq.runtime.expressions import Values, evaluate
from support.kernels import var
from support.sizes import agrees_at_random_sizes
from support.streams import CACHE, by_hand, dense, module, normal

BATCH, TOKENS, PAST = map(symbol, ("batch", "tokens", "past"))


def grouped_decoder():
    """Four heads of queries share two of keys, laid out as transformers' exports have them."""
    ids = var("ids", (BATCH, TOKENS), "int64")
    x = ops.take(const(normal(10, 16)), ids, axis=0)
    past = [var(name, (BATCH, 2, PAST, 4)) for name in CACHE.values()]

    def heads(seed, count):
        y = ops.reshape(dense(x, seed, 4 * count), shape=(BATCH, TOKENS, count, 4))
        return ops.transpose(y, axes=(0, 2, 1, 3))

    def repeated(cache):
        one = ops.reshape(cache, shape=(BATCH, 2, 1, PAST + TOKENS, 4))
        wide = ops.broadcast_to(one, shape=(BATCH, 2, 2, PAST + TOKENS, 4))
        return ops.reshape(wide, shape=(BATCH, 4, PAST + TOKENS, 4))

    keys, values = (ops.concatenate(old, heads(n, 2), axis=2) for n, old in enumerate(past))
    y = ops.attention(heads(2, 4), repeated(keys), repeated(values), scale=0.5)
    return module([ids, *past], y=y, keys_next=keys, values_next=values)


def chunks(*lengths, batch=2):
    rng = np.random.default_rng(0)
    return [{"ids": rng.integers(0, 10, (batch, length))} for length in lengths]


@pytest.fixture(scope="module")
def model():
    return relayq.build(grouped_decoder(), state=CACHE)


def test_it_gives_the_bytes_of_a_cache_passed_by_hand_as_its_room_grows(model):
    feeds, stream = chunks(3, 1, 0, 12, 1, 40, 1, 1), model.stream()
    empty = dict.fromkeys(CACHE.values(), np.zeros((2, 2, 0, 4), np.float32))
    for feed, expected in zip(feeds, by_hand(model, CACHE, empty, feeds), strict=True):
        np.testing.assert_array_equal(stream.run(feed)["y"], expected["y"])
        np.testing.assert_array_equal(stream.state["keys"], expected["keys_next"])


def test_no_step_but_attention_has_more_to_do_with_a_longer_cache(model):
    model.stream().run(*chunks(1))
    compiled = getattr(model._run, "_run", model._run)
    [(plan, extended)] = compiled._extending.values()
    assert len(extended) == 2
    for step in plan.program.steps:
        short, long = (
            evaluate(step.tasks, Values({"batch": 1, "tokens": 1, "past": n}, default=2**20))
            for n in (1, 2**19)
        )
        assert short == long or step.description.startswith("attention"), step.label


def test_a_failed_call_and_a_copy_leave_the_cache_as_it_was(model):
    first, second, third = chunks(5, 2, 1)
    stream, plain = model.stream(), model.stream()
    stream.run(first), plain.run(first)
    fork = stream.copy()
    with pytest.raises(relayq.Error, match="out of range"):
        stream(np.full((2, 30), 10))
    stream.run(second)
    np.testing.assert_array_equal(fork.run(third)["y"], plain.run(third)["y"])
    assert (stream.state["keys"].shape[2], fork.state["keys"].shape[2]) == (7, 6)


def test_heads_that_share_keys_give_the_interpreters_results():
    query, mask = var("query", (BATCH, 6, TOKENS, 4)), var("mask", (BATCH, 1, TOKENS, PAST))
    wide = ops.broadcast_to(var("keys", (BATCH, 2, 1, PAST, 4)), shape=(BATCH, 2, 3, PAST, 4))
    keys = ops.reshape(wide, shape=(BATCH, 6, PAST, 4))
    mod = relayq.IRModule.from_expr(ops.attention(query, keys, keys, mask, scale=0.5))
    assert ops.broadcast_to not in {node.op for node in GroupQueries()(mod).main.nodes}
    assert agrees_at_random_sizes(mod) > 30
