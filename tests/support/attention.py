"""Attention as models spell it, on inputs whose NaN and infinity meet its masks and guards."""

import math

import numpy as np

import relayq as r
from relayq import nn

LOWEST = float(np.finfo(np.float32).min)


def _guard(weights):
    return r.where(r.not_equal(weights, weights), 0, weights)


def _added(keep, fill):
    return r.where(keep, r.const(0.0), fill)


# From the scores, a mask of keys and a causal one, to the weights.
SPELLINGS = {
    "where": lambda s, keep, causal: nn.softmax(r.where(keep, s * 0.3, -1e9)),
    "two wheres": lambda s, keep, causal: nn.softmax(
        r.where(r.logical_not(keep), -1e4, r.where(causal, s, LOWEST)) * 0.3
    ),
    "where and sum": lambda s, keep, causal: nn.softmax(
        r.where(causal, s * 0.3, LOWEST) + _added(keep, LOWEST)
    ),
    "guard": lambda s, keep, causal: _guard(nn.softmax(s * 0.3)),
    "guarded sum": lambda s, keep, causal: _guard(nn.softmax(s * 0.3 + _added(keep, -math.inf))),
    "guarded where": lambda s, keep, causal: _guard(nn.softmax(r.where(keep, s * 0.3, -math.inf))),
    "floor": lambda s, keep, causal: nn.softmax(
        r.maximum(s * 0.3 + _added(keep, -math.inf), LOWEST)
    ),
}


def attention_with_odd_values(spelling, queries=5, keys=21, depth=8, features=8):
    """A module and its feed. Sample 0 is plain, and in sample 1 every key is hidden."""
    shapes = {"q": (6, queries, depth), "k": (6, keys, depth), "v": (6, keys, features)}
    q, k, v = (r.var(name, shape=shape) for name, shape in shapes.items())
    keep = r.var("keep", shape=(6, 1, keys), dtype="bool")
    causal = r.const(np.tri(queries, keys, keys - queries, dtype=bool))
    y = nn.matmul(SPELLINGS[spelling](nn.batch_matmul(q, k), keep, causal), v)

    rng = np.random.default_rng(0)
    feed = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    feed["keep"] = np.tile(np.arange(keys) % (keys - 4) > 2, (6, 1, 1))
    feed["keep"][1] = False
    feed["k"][2, [0, keys - 2]] = np.nan
    feed["k"][3, 1] = np.inf
    feed["k"][4, 2] *= 1e30
    feed["q"][5, 1, 0] = np.nan
    return r.IRModule.from_expr(r.Function([q, k, v, keep], y)), feed


def assert_same_as_unfused(mod, feed, model, tolerance=1e-5):
    """NaN must be where the model as written has it, and nowhere else."""
    expected = r.build(mod, target="reference")(**feed)
    np.testing.assert_allclose(model(**feed), expected, rtol=0, atol=tolerance)
