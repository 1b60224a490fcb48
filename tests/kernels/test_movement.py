"""Views, copies and indexing."""

import numpy as np
import pytest

import relayq
from relayq import ops
from support.kernels import check, module_of, on_every_target, var

pytestmark = on_every_target


def random_move(rng, x):
    shape = list(x.shape)
    kind = rng.integers(6)
    if kind == 0:
        return ops.transpose(x, axes=rng.permutation(x.rank).tolist())
    if kind == 1:
        axis = rng.integers(x.rank)
        factor = next(n for n in (3, 2, 1) if shape[axis] % n == 0)
        split = [*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :]]
        return ops.reshape(x, shape=[split[0] * split[1], *split[2:]])
    if kind == 2:
        steps = rng.choice([1, 1, 2, -1], x.rank).tolist()
        begin = [n - 1 if step < 0 else n // 4 for n, step in zip(shape, steps, strict=True)]
        return ops.strided_slice(x, begin=begin, shape=[max(n // 3, 1) for n in shape], steps=steps)
    if kind == 3:
        return ops.pad(x, pad_width=rng.integers(0, 3, (x.rank, 2)).tolist(), pad_value=3)
    if kind == 4:
        return ops.concatenate(x + x, x, x, axis=int(rng.integers(x.rank)))
    return x + x


@pytest.mark.parametrize("seed", range(60))
def test_chains_of_moves(target, seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 4, 9, 18, 35], rng.integers(1, 5)).tolist()
    tensors = [var("x", shape, ["uint8", "float32", "int64"][seed % 3])]
    for _ in range(5):
        tensors.append(random_move(rng, tensors[-1]))
    check([tensors[-1], tensors[rng.integers(6)]], rng, target, tolerance=0)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 8, 21])
@pytest.mark.parametrize("pixels", [(1, 15), (17, 1), (131, 257)])
def test_images_change_layout(target, dtype, channels, pixels):
    planar = ops.transpose(var("a", (2, channels, *pixels), dtype), axes=(0, 2, 3, 1))
    packed = ops.transpose(var("b", (2, *pixels, channels), dtype), axes=(0, 3, 1, 2))
    check([planar, packed], np.random.default_rng(0), target, tolerance=0)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("index_shape", "index_dtype"), [((), "int64"), ((2, 9), "int32")])
def test_take(target, axis, index_shape, index_dtype):
    rng = np.random.default_rng(axis)
    y = ops.take(var("x", (5, 5, 70)), var("i", index_shape, index_dtype), axis=axis)
    feed = {"i": np.asarray(rng.integers(-5, 5, index_shape), index_dtype)}
    check(y + var("z", y.shape[-1:]), rng, target, feed, tolerance=0)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_take_of_elements_that_are_mostly_neighbours(target, dtype, mode):
    x, indices = var("x", (3, 70), dtype), var("i", (2, 91), "int32")
    padded = np.pad(np.arange(70, dtype=np.int32), (5, 16), mode)
    spaced = ops.transpose(var("y", (70, 2), dtype), axes=(1, 0))
    outputs = [ops.take(data, indices, axis=1) for data in (x, spaced)]
    check(outputs, np.random.default_rng(0), target, {"i": np.stack([padded, padded - 70])}, 0)


@pytest.mark.parametrize("first", [1, -65, 2**63 - 70])
def test_neighbours_that_leave_the_row_are_an_error(target, first):
    picked = ops.take(var("x", (2, 64)), var("i", (64,), "int64"), axis=1)
    model = relayq.build(module_of(picked), target=target)
    with pytest.raises(relayq.Error, match="an index is out of range"):
        model(np.ones((2, 64), np.float32), first + np.arange(64))


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_out_of_range_is_an_error_and_the_model_goes_on(target, index, threads):
    rows = ops.take(var("table", (5, 300)), var("ids", (4000,), "int64"), axis=0)
    model = relayq.build(module_of(rows.replace(name="rows")), target=target, threads=threads)
    table, ids = np.ones((5, 300), np.float32), np.zeros(4000, np.int64)
    with pytest.raises(relayq.Error, match="'rows': an index is out of range"):
        model(table, np.append(ids[1:], index))
    assert model(table, ids).all()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
@pytest.mark.parametrize("count", [3, 16, 64, 71])
def test_every_other_element_is_copied_without_passing_the_last(target, dtype, count):
    x = var("x", (3, 2 * count - 1), dtype)
    y = ops.strided_slice(x, begin=(0, 0), shape=(3, count), steps=(1, 2))
    check(y, np.random.default_rng(count), target)
