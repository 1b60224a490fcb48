"""Operators that only the interpreter runs in process give its results in a bundle."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.export.bundle import to_bundle
from relayq.ir import const
from relayq.ops import indexing
from support.bundles import Built, assert_same_bytes
from support.kernels import draw, module_of, var

SHAPE = (3, 21, 1, 8)


def both_results(outputs, x, folder):
    mod = module_of(outputs)
    return Built(mod, folder, shape=x.shape)([x]), relayq.build(mod, target="reference")(x)


def test_running_totals(tmp_path):
    x = var("x", ("n", *SHAPE[1:]), "int32")
    totals = [op(x, axis=a) for op in (indexing.cumsum, indexing.cumprod) for a in range(4)]
    odd = draw(np.random.default_rng(0), SHAPE, "int32") | 1  # so that no product wraps to 0
    assert_same_bytes(*both_results(totals, odd, tmp_path))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_searches_find_the_first_of_equals_or_the_first_nan(dtype, tmp_path):
    x = var("x", SHAPE, dtype)
    searches = [op(x, axis=a) for op in (indexing.argmax, indexing.argmin) for a in (1, 2, 3)]
    values = np.random.default_rng(0).integers(-2, 3, SHAPE).astype(dtype)
    if dtype == "float32":
        values[1, [4, 9], 0, 5], values[2, 3], values[2, 7] = np.nan, -np.inf, np.inf
    assert_same_bytes(*both_results(searches, values, tmp_path))


def test_scatters_at_constant_indices(tmp_path):
    x = var("x", (3, 4))
    updates = ops.strided_slice(-x, begin=[1, 0], shape=[2, 4], steps=[1, 1])
    columns = const([[3, 0, -2, 1], [2, 3, 0, 1]], "int64")
    outputs = [
        indexing.scatter_nd(x, const([[-1], [0]], "int64"), updates),
        indexing.scatter(x, columns, updates, axis=1),
    ]
    assert_same_bytes(*both_results(outputs, draw(np.random.default_rng(0), (3, 4)), tmp_path))


def test_a_scatter_that_adds_is_still_refused(tmp_path):
    x = var("x", (2,))
    summed = indexing.scatter(x, const([1, 1], "int64"), x, axis=0, combine="add")
    with pytest.raises(relayq.Error, match="no compiled kernel for scatter"):
        to_bundle(module_of(summed), tmp_path)
