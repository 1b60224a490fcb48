"""Small models with state, and the loop that carries it by hand."""

import numpy as np

import relayq
from relayq import nn

WIDTH = 16
CACHE = {"keys_next": "keys", "values_next": "values"}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def module(inputs, **outputs):
    return relayq.IRModule.from_expr(relayq.Function(inputs, list(outputs.values()), outputs))


def dense(x, seed, units=WIDTH):
    return nn.dense(x, relayq.const(normal(units, x.shape[-1], seed=seed) / x.shape[-1] ** 0.5))


def recurrent(batch="batch"):
    """The state comes first among the inputs and the outputs. Its pair is `h_next` and `h`."""
    h, x = relayq.var("h", shape=(batch, WIDTH)), relayq.var("x", shape=("batch", WIDTH))
    new = relayq.tanh(dense(x, 1) + dense(h, 2) * 0.5)
    return module([h, x], h_next=new, y=dense(new, 3))


def decoder():
    """One layer of attention over the key-value cache `CACHE`."""
    x = relayq.var("x", shape=("batch", "tokens", WIDTH))
    past = [relayq.var(name, shape=("batch", "past", WIDTH)) for name in CACHE.values()]
    keys, values = (relayq.concatenate([old, dense(x, n)], 1) for n, old in enumerate(past))
    weights = nn.softmax(nn.batch_matmul(dense(x, 2), keys) * WIDTH**-0.5)
    y = dense(nn.batch_matmul(weights, values, transpose_b=False), 3)
    return module([x, *past], y=y, keys_next=keys, values_next=values)


def by_hand(model, pairs, state, chunks):
    """The outputs of each call, with the state's among them."""
    results = []
    for chunk in chunks:
        results.append(model.run({**chunk, **state}))
        state = {input: results[-1][output] for output, input in pairs.items()}
    return results
