"""Searches, scatters and the C library's functions give in a bundle what they give in Python."""

import numpy as np

import relayq
from relayq.ops import indexing, special
from support.bundles import Built, assert_same_bytes
from support.kernels import draw, module_of, var

SHAPE = (3, 21, 1, 8)


def test_totals_searches_and_scatters(tmp_path):
    x = var("x", ("n", *SHAPE[1:]))
    along = (indexing.cumsum, indexing.cumprod, indexing.argmax, indexing.argmin)
    outputs = [op(x, axis=axis) for op in along for axis in (1, 3)]
    order = indexing.top_k(x, k=21, axis=1)
    outputs += [order, indexing.scatter(x, order / 2, x, axis=1, combine="add")]
    outputs.append(special.fmod(x, outputs[0]))
    mod, values = module_of(outputs), draw(np.random.default_rng(0), SHAPE)
    built = Built(mod, tmp_path, shape=SHAPE, threads=2)
    assert_same_bytes(built([values]), relayq.build(mod, target="reference")(values))
