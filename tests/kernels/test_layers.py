"""Convolution, dense layers, matrix products and attention, on odd shapes."""

import numpy as np
import pytest

from relayq import ops
from relayq.ir import const
from relayq.ops import qnn
from support.kernels import check, draw, on_every_target, rescaled, var, weights_for

pytestmark = on_every_target
every_type = pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])


def layer(rng, op, x, weight_shape, **attrs):
    weights = weights_for(rng, weight_shape, x.dtype)
    if x.dtype == "float32":
        return op(x, weights, **attrs)
    zero_point = int(rng.choice([0, rng.integers(256)]))  # at 0, padding is left out of the sums
    return qnn.FORMS[op](x, weights, zero_point=zero_point * (x.dtype == "uint8"), **attrs)


def random_window(rng, rank, most=4):
    window = rng.integers(1, most + 1, rank).tolist()
    return window, {
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilation": rng.choice([1, 1, 2], rank).tolist(),
        "padding": (rng.integers(0, 4, (rank, 2)) * (rng.random() < 0.7)).tolist(),
    }


@every_type
@pytest.mark.parametrize("seed", range(24))
def test_convolution(target, dtype, seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 3]))
    groups, inputs, outputs = (
        int(rng.choice(n)) for n in ([1, 1, 2, 6], [1, 3, 6, 8, 17], [2, 7, 61])
    )
    window, attrs = random_window(rng, rank)
    x = var("x", (rng.integers(1, 4), groups * inputs, *rng.integers(7, 12, rank)), dtype)
    y = layer(rng, ops.conv, x, (groups * outputs, inputs, *window), groups=groups, **attrs)
    check(y, rng, target)


@every_type
@pytest.mark.parametrize("seed", range(10))
def test_transposed_convolution(target, dtype, seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.choice([1, 2, 2, 3])), int(rng.choice([1, 1, 3]))
    window, attrs = random_window(rng, rank)
    attrs["padding"] = rng.integers(-1, 3, (rank, 2)).tolist()
    x = var("x", (2, groups * 5, *rng.integers(5, 8, rank)), dtype)
    y = layer(rng, ops.conv_transpose, x, (groups * 7, 5, *window), groups=groups, **attrs)
    check(y + var("residual", y.shape, y.dtype), rng, target)


@every_type
@pytest.mark.parametrize("seed", range(8))
def test_depthwise_convolution(target, dtype, seed):
    rng = np.random.default_rng(seed)
    rank, channels = int(rng.choice([1, 2, 2, 2])), int(rng.choice([3, 16, 37]))
    window, attrs = random_window(rng, rank, most=6)
    x = var("x", (2, channels, *rng.integers(11, 30, rank)), dtype)
    y = layer(rng, ops.conv, x, (channels, 1, *window), groups=channels, **attrs)
    y = rescaled(rng, y, (channels,) + (1,) * rank) if dtype == "uint8" else ops.relu(y)
    assert any(kernel.startswith("depthwise") for kernel in check(y, rng, target))


@every_type
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        ((), 1, 1),
        ((1,), 2, 16),
        ((7,), 3, 33),
        ((2, 3, 5), 70, 96),
        ((50,), 129, 200),
        ((0,), 5, 3),
    ],
)
def test_dense(target, dtype, rows, depth, columns):
    rng = np.random.default_rng(depth)
    check(layer(rng, ops.dense, var("x", (*rows, depth), dtype), (columns, depth)), rng, target)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(3000, 32, 64), (20, 900, 700), (900, 1000, 900)]
)
def test_every_way_of_dividing_a_product_among_threads(target, rows, depth, columns):
    rng = np.random.default_rng(0)
    check(layer(rng, ops.dense, var("x", (rows, depth), "uint8"), (columns, depth)), rng, target)


def test_nan_stays_in_its_own_group(target):
    rng = np.random.default_rng(0)
    x = draw(rng, (1, 12, 9))
    x[0, 9:] = np.nan
    check(layer(rng, ops.conv, var("x", x.shape), (8, 3, 3), groups=4), rng, target, {"x": x})


def test_extreme_bytes_do_not_saturate(target):
    x = var("x", (9, 512), "uint8")
    weights = const(np.repeat([[127], [-128]], 512, 1), "int8")
    y = qnn.dense(x, weights, zero_point=0)
    check(y, None, target, {"x": np.full(x.shape, 255, np.uint8)})


@pytest.mark.parametrize("large_share", [0, 0.004, 0.15])
@pytest.mark.parametrize("window", [(), (2, 3), (5,)])
@pytest.mark.parametrize("small", [32, 64])
def test_a_few_large_weights_among_small_ones_do_not_saturate(target, large_share, window, small):
    """Two weights of 64, or four of 32, are the largest that 16 bits hold."""
    rng = np.random.default_rng(0)
    shape = (37, 24, *window)
    signs = np.where(np.arange(37) % 2, 1, -1).reshape(-1, *[1] * (len(shape) - 1))
    sizes = np.where(
        rng.random(shape) < large_share, rng.choice([small + 1, 127, 128], shape), small
    )
    weights = const(np.minimum(signs * sizes, 127), "int8")
    x = np.where(rng.random((9, 24, *(n + 4 for n in window))) < 0.8, 255, 7).astype(np.uint8)
    op, attrs = (qnn.conv, {"padding": [(1, 2)] * len(window)}) if window else (qnn.dense, {})
    for zero_point in (0, 255):
        y = op(var("x", x.shape, "uint8"), weights, zero_point=zero_point, **attrs)
        check(y, rng, target, {"x": x})


@pytest.mark.parametrize("depth", [5, 9, 14, 21, 35])
def test_large_weights_at_the_end_of_a_row_that_is_not_whole_words(target, depth):
    rng = np.random.default_rng(depth)
    weights = rng.integers(-40, 40, (20, depth, 3))
    weights[::7, -6:] = 127
    x = np.where(rng.random((2, depth, 9)) < 0.8, 255, 7).astype(np.uint8)
    attrs = {"zero_point": 3, "padding": [(1, 1)], "dilation": [2]}
    y = qnn.conv(var("x", x.shape, "uint8"), const(weights, "int8"), **attrs)
    check(y, rng, target, {"x": x})


@pytest.mark.parametrize("columns", [5, 30, 48, 64])
def test_bias_residual_and_rescale_are_one_kernel(target, columns):
    rng = np.random.default_rng(columns)
    sums = layer(rng, ops.dense, var("x", (23, 40), "uint8"), (columns, 40))
    factors = [const(rng.integers(1, n, columns), "int32") for n in (90, 50_000)]
    residual = var("residual", sums.shape, "uint8")
    y = qnn.requantize(
        *(sums + const(rng.integers(-999, 999, columns), "int32"), factors[0]),
        *(residual, factors[1], const(17)),
        zero_points=[0, 99],
        out_zero_point=101,
        out_scale=1.0,
        bounds=[101, 240],
    )
    assert check(y, rng, target) == ["dense int8"]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 3), (3, 7)),
        ((2, 1, 13, 9), (3, 9, 70)),
        ((4, 1, 8), (8, 64)),
        ((2, 1, 2, 1, 2, 3, 2), (1, 2, 1, 2, 1, 2, 1)),
        ((3, 0), (0, 2)),
    ],
)
def test_product_of_two_activations(target, left, right):
    check(ops.matmul(var("a", left), var("b", right)), np.random.default_rng(0), target)


def test_dense_with_a_weight_that_is_an_input(target):
    check(ops.dense(var("x", (5, 9)), var("w", (11, 9))), np.random.default_rng(0), target)


@pytest.mark.parametrize("mask", [None, "keys", "full", "rows"])
@pytest.mark.parametrize(
    ("queries", "keys", "depth"), [(1, 1, 1), (4, 1, 1), (2, 37, 70), (13, 70, 9), (7, 128, 64)]
)
@pytest.mark.parametrize(("coarse", "tolerance"), [(False, 2e-5), (True, 2e-3)])
def test_attention(target, mask, queries, keys, depth, coarse, tolerance):
    rng = np.random.default_rng(keys)
    shapes = {"q": (2, queries, 3, depth), "k": (2, keys, 3, depth), "v": (2, keys, 3, depth + 2)}
    inputs = [ops.transpose(var(*pair), axes=(0, 2, 1, 3)) for pair in shapes.items()]
    feed = {}
    if mask:
        shape = {"keys": (2, 1, 1, keys), "full": (queries, keys), "rows": (queries, 1)}[mask]
        feed["mask"] = draw(rng, shape, "bool") * np.finfo(np.float32).min
        inputs.append(var("mask", shape))
    y = ops.transpose(ops.attention(*inputs, scale=0.3, coarse=coarse), axes=(0, 2, 1, 3))
    y = ops.relu(ops.reshape(y, shape=(2, queries, 3 * (depth + 2))))
    check(y, rng, target, feed, tolerance)


@pytest.mark.parametrize("masked", [-1e4, np.finfo(np.float32).min])
@pytest.mark.parametrize(("coarse", "tolerance"), [(False, 2e-5), (True, 2e-3)])
def test_attention_with_causal_and_padding_masks(target, masked, coarse, tolerance):
    keys = np.arange(75)
    heeded = [keys <= keys[:, None], keys < 17, keys > 40, keys % 50 == 0]
    feed = {"mask": np.float32(np.where(np.broadcast_arrays(*heeded), 0, masked))}
    inputs = [var(name, (4, 75, 9)) for name in "qkv"] + [var("mask", (4, 75, 75))]
    y = ops.attention(*inputs, scale=0.3, coarse=coarse)
    check(y, np.random.default_rng(0), target, feed, tolerance)


def test_huge_masked_tokens_do_not_harm_coarse_attention(target):
    rng = np.random.default_rng(0)
    feed = {name: draw(rng, (2, 21, 16)) for name in "qkv"}
    for array in feed.values():
        array[:, 15:] *= 1e6
    feed["mask"] = np.float32(np.where(np.arange(21) < 15, 0, -np.inf))
    y = ops.attention(*(var(name, x.shape) for name, x in feed.items()), scale=0.25, coarse=True)
    real = ops.strided_slice(y, begin=(0, 0, 0), shape=(2, 8, 16), steps=(1, 2, 1))
    check(real, rng, target, feed, tolerance=2e-3)


@pytest.mark.parametrize("keys", [0, 3001])
def test_coarse_attention_does_not_overflow_on_equal_extremes(target, keys):
    shapes = {"q": (4, 64), "k": (keys, 64), "v": (keys, 8)}
    y = ops.attention(*map(var, shapes, shapes.values()), scale=0.1, coarse=True)
    feed = {name: np.full(shape, -2, np.float32) for name, shape in shapes.items()}
    assert "attention int16" in check(y, None, target, feed, tolerance=1e-2)


@every_type
@pytest.mark.parametrize("columns", [128, 403])
def test_one_row_takes_several_panels_at_once(target, dtype, columns):
    rng = np.random.default_rng(columns)
    y = layer(rng, ops.dense, var("x", (1, 1, 401), dtype), (columns, 401))
    check(y + var("residual", y.shape, y.dtype), rng, target)


def test_one_row_with_a_scale_of_its_own(target):
    rng = np.random.default_rng(0)
    codes = qnn.quantize_rows(var("x", (1, 400)))[0]
    check(qnn.dense(codes, weights_for(rng, (403, 400), "uint8"), zero_point=0), rng, target)


@pytest.mark.parametrize(("heads", "queries", "features"), [(3, 1, 64), (7, 2, 20), (2, 3, 136)])
def test_heads_that_share_their_keys_attend_together(target, heads, queries, features):
    query, mask = var("q", (2, heads, queries, 24)), var("mask", (queries, 37))
    keys, values = var("k", (2, 1, 37, 24)), var("v", (2, 1, 37, features))
    y = ops.attention(query, keys, values, mask, scale=0.3)
    assert check(y, np.random.default_rng(0), target) == ["attention float32"]
