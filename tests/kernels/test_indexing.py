"""Scatters, searches, sorting and running totals."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.frontend import compose
from relayq.ops import indexing
from support.kernels import check, draw, module_of, on_every_target, var

pytestmark = on_every_target
SHAPES = [(1,), (3, 21, 1, 8), (2, 37, 45), (5, 203, 1), (900, 70)]
COMBINATIONS = [None, "add", "mul", "max", "min"]


def with_ties(rng, shape, kind):
    """Few different values, with a type's oddest among them."""
    if kind == "bool":
        return rng.random(shape) < 0.1
    if np.dtype(kind).kind == "f":
        rare = [np.nan, -np.nan, np.inf, -np.inf]
    else:
        rare = [np.iinfo(kind).min, np.iinfo(kind).max]
    common = np.array([0.0, -0.0, 1, 2, -1, -2]).astype("int8" if "int" in kind else kind)
    odd = rng.choice(np.array(rare, kind), shape)
    return np.where(rng.random(shape) < 0.02, odd, rng.choice(common, shape).astype(kind))


@pytest.mark.parametrize("kind", ["float32", "int64", "uint8"])
@pytest.mark.parametrize("shape", [*SHAPES, (3, 0, 2)])
def test_running_totals(target, shape, kind):
    rng, x = np.random.default_rng(0), var("x", shape, kind)
    totals = [op(x, axis=a) for op in (indexing.cumsum, indexing.cumprod) for a in range(x.rank)]
    # A product of odd numbers never wraps to 0.
    feed = {} if kind == "float32" else {"x": draw(rng, shape, kind) | 1}
    check(totals, rng, target, feed, tolerance=0)


@pytest.mark.parametrize("kind", ["float32", "int64", "bool"])
@pytest.mark.parametrize("shape", SHAPES)
def test_searches_find_the_first_of_equals_or_the_first_nan(target, shape, kind):
    rng, x, y = np.random.default_rng(0), var("x", shape, kind), var("y", shape, kind)
    searches = (indexing.argmax, indexing.argmin)
    outputs = [op(z, axis=a) for op in searches for a in range(x.rank) for z in (x, y)]
    check(outputs, rng, target, {"x": with_ties(rng, shape, kind)})


def test_a_search_among_channels_reads_them_where_they_lie(target):
    pooled = ops.max_pool(var("x", (2, 21, 6, 6)), window=(2, 2))
    kernels = check(indexing.argmax(pooled, axis=1), np.random.default_rng(0), target)
    assert kernels[-2:] == ["pool float32", "argmax float32"]


def test_a_search_of_nothing_is_an_error(target):
    model = relayq.build(module_of(indexing.argmax(var("x", (3, "n")), axis=1)), target=target)
    with pytest.raises(relayq.Error, match="an empty axis has no largest"):
        model(np.zeros((3, 0), np.float32))


@pytest.mark.parametrize(
    ("kind", "largest"),
    [("float32", True), ("float32", False), ("float64", True), ("int64", False), ("uint8", True)],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_top_k_puts_the_first_of_equals_first_and_nan_last(target, shape, kind, largest):
    rng, x, y = np.random.default_rng(0), var("x", shape, kind), var("y", shape, kind)
    outputs = [
        indexing.top_k(z, k=k, axis=axis, largest=largest)
        for axis, size in enumerate(shape)
        for k, z in [(1, x), (size // 5, x), (size, x), (size // 3, y)]
    ]
    check(outputs, rng, target, {"x": with_ties(rng, shape, kind)})


def test_gathers_of_elements_and_of_slices(target):
    rng, x = np.random.default_rng(0), var("x", (4, 9, 35))
    along, pairs = var("along", (3, 11, 35), "int32"), [var(n, (2, 6), "int64") for n in "ij"]
    feed = {p.name: rng.integers(-4, 4, p.shape).astype(p.dtype) for p in (along, *pairs)}
    check([compose.gather_along(x, along, 1), compose.gather(x, pairs)], rng, target, feed, 0)


@pytest.mark.parametrize("combine", COMBINATIONS)
@pytest.mark.parametrize(
    ("shape", "places", "axis"),
    [
        ((7,), (30,), 0),
        ((3, 5, 37), (2, 9, 35), 1),
        ((3, 5, 4), (3, 4, 11), 2),
        ((6, 700), (300, 700), 0),
        ((4, 3), (0, 3), 0),
    ],
)
def test_scatters_of_elements_that_meet(target, shape, places, axis, combine):
    rng, x, updates = np.random.default_rng(0), var("x", shape), var("updates", places)
    each = var("each", places, "int32")
    shared = var("shared", [n if a == axis else 1 for a, n in enumerate(places)], "int32")
    outputs = [
        indexing.scatter(x, indices, updates, axis=axis, combine=combine)
        for indices in (each, ops.broadcast_to(shared, shape=places))
    ]
    feed = {
        i.name: np.int32(rng.integers(-shape[axis], shape[axis], i.shape)) for i in (each, shared)
    }
    check(outputs, rng, target, feed, tolerance=0)


@pytest.mark.parametrize("combine", [None, "add"])
@pytest.mark.parametrize(
    ("shape", "places"),
    [
        ((5, 3, 7), (2, 9, 1)),
        ((5, 6), (40, 2)),
        ((5, 3, 1), (2,)),
        ((4, 999), (200, 1)),
        ((4,), (0, 1)),
    ],
)
def test_scatters_of_slices_that_meet(target, shape, places, combine):
    rng, depth = np.random.default_rng(0), places[-1]
    x, updates = var("x", shape), var("updates", places[:-1] + shape[depth:])
    y = indexing.scatter_nd(x, var("i", places, "int64"), updates, combine=combine)
    sizes = np.array(shape[:depth])
    outputs = [y, ops.concatenate(y.replace(), x, axis=x.rank - 1)]
    check(outputs, rng, target, {"i": rng.integers(-sizes, sizes, places)}, tolerance=0)


@pytest.mark.parametrize("kind", ["float32", "int64", "bool"])
def test_scatters_combine_as_numpy_does(target, kind):
    rng = np.random.default_rng(0)
    x, updates = var("x", (9, 41), kind), var("updates", (20, 41), kind)
    indices = var("i", (20, 1), "int64")
    outputs = [indexing.scatter_nd(x, indices, updates, combine=how) for how in COMBINATIONS]
    feed = {p.name: with_ties(rng, p.shape, kind) for p in (x, updates)}
    check(outputs, rng, target, {**feed, "i": rng.integers(0, 9, (20, 1))}, tolerance=0)


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
def test_a_scatter_out_of_range_is_an_error_and_the_model_goes_on(target, index):
    x, indices = var("x", (5, 5)), var("i", (2, 2), "int64")
    for y in (
        indexing.scatter(x, indices, var("u", (2, 2)), axis=0),
        indexing.scatter_nd(x, indices, var("u", (2,))),
    ):
        model = relayq.build(module_of(y.replace(name="y")), target=target)
        feed = {"x": np.zeros((5, 5), np.float32), "u": np.ones(y.inputs[2].shape, np.float32)}
        with pytest.raises(relayq.Error, match="'y': an index is out of range"):
            model.run({**feed, "i": np.array([[0, 1], [0, index]])})
        assert model.run({**feed, "i": np.array([[0, 1], [2, 3]])})["y"].any()


@pytest.mark.parametrize("places", [(4, 2, 5), (3, 2, 6)])
def test_more_updates_than_the_other_axes_hold_are_an_error(target, places):
    y = indexing.scatter(var("x", (3, 4, 5)), var("i", places, "int64"), var("u", places), axis=1)
    model = relayq.build(module_of(y), target=target)
    with pytest.raises(relayq.Error, match="an index is out of range"):
        model(*(np.zeros(x.shape, x.dtype) for x in y.inputs))
