"""Pooling, reductions and the operators that normalize rows."""

import numpy as np
import pytest

from relayq import ops
from relayq.ops import qnn
from support.kernels import check, draw, on_every_target, var

pytestmark = on_every_target


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("seed", range(12))
def test_pooling(target, dtype, seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 3]))
    window = rng.integers(2, 4, rank)
    attrs = {
        "window": window.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilation": rng.integers(1, 3, rank).tolist(),
        "padding": rng.integers(0, 2, (rank, 2)).tolist(),
        "ceil_mode": bool(seed % 2),
    }
    x = var("x", (2, rng.choice([1, 19, 64, 83]), *rng.integers(5, 10, rank)), dtype)
    average = qnn.avg_pool if dtype == "uint8" else ops.avg_pool
    more = {"count_include_pad": seed % 4 > 1} | ({"zero_point": 77} if dtype == "uint8" else {})
    check([ops.max_pool(x, **attrs), average(x, **attrs, **more)], rng, target)


@pytest.mark.parametrize("axes", [(0,), (1,), (3,), (1, 2), (2, 3), (0, 2), (0, 1, 2, 3)])
@pytest.mark.parametrize("shape", [(2, 5, 3, 77), (3, 1, 9, 1)])
def test_reductions(target, shape, axes):
    x, codes = var("x", shape), var("codes", shape, "uint8")
    floats = [op(x, axes=axes) for op in (ops.reduce_sum, ops.reduce_max, ops.reduce_min, ops.mean)]
    integers = [qnn.mean(codes, axes=axes, zero_point=200), ops.reduce_max(codes, axes=axes)]
    integers.append(ops.reduce_sum(var("ids", shape, "int64"), axes=axes))
    check(floats + integers, np.random.default_rng(0), target)


@pytest.mark.parametrize(("shape", "axes"), [((9_000_000, 1), (0,)), ((1, 9_000_000), (1,))])
def test_long_sums_neither_wrap_nor_drift(target, shape, axes):
    feed = {"codes": np.full(shape, 255, np.uint8), "x": np.full(shape, 0.1, np.float32)}
    codes, x = var("codes", shape, "uint8"), var("x", shape)
    outputs = [qnn.mean(codes, axes=axes, zero_point=0), ops.mean(x, axes=axes)]
    check(outputs, None, target, feed, tolerance=1e-4)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2)])
def test_products_and_float64_means(target, axes):
    rng, shape = np.random.default_rng(0), (3, 2, 37)
    x, odd = var("x", shape), var("odd", shape, "int64")
    outputs = [ops.reduce_prod(x, axes=axes), ops.reduce_prod(odd, axes=axes)]
    outputs.append(ops.mean(var("wide", shape, "float64"), axes=axes))
    check(outputs, rng, target, {"odd": draw(rng, shape, "int64") | 1})


@pytest.mark.parametrize("shape", [(9000, 1), (1, 9000)])
def test_a_product_overflows_only_if_its_running_product_does(target, shape):
    rows = [np.tile([2.0**100, 2.0**-100], 4500), np.append(0, np.full(8999, 2))]
    feed = {name: np.float32(row).reshape(shape) for name, row in zip("ab", rows, strict=True)}
    outputs = [ops.reduce_prod(var(name, shape), axes=[shape.index(9000)]) for name in feed]
    check(outputs, None, target, feed, tolerance=0)


def test_nan_reaches_the_result_of_a_maximum(target):
    x = var("x", (1, 20, 4, 4))
    values = draw(np.random.default_rng(0), x.shape)
    values[0, 3, 1, 2] = np.nan
    outputs = [ops.max_pool(x, window=(2, 2)), ops.reduce_max(x, axes=(3,)), ops.softmax(x, axis=1)]
    check(outputs, None, target, {"x": values})


@pytest.mark.parametrize("shape", [(1,), (3, 2), (2, 3, 17), (5, 64), (2, 203)])
def test_softmax_and_norms(target, shape):
    x = var("x", shape) * 5 + 20
    outputs = [
        op(x, axis=axis) for op in (ops.softmax, ops.log_softmax) for axis in {0, x.rank - 1}
    ]
    norm = ops.layer_norm(x, epsilon=1e-3) * var("gain", shape[-1:])
    check([*outputs, norm, ops.rms_norm(x, epsilon=50.0)], np.random.default_rng(0), target)


@pytest.mark.parametrize("shape", [(4, 1), (37, 15), (4, 3, 64), (4, 203), (7, 2001)])
def test_scales_for_each_row(target, shape):
    values = draw(np.random.default_rng(0), shape)
    values[0], values[1], values[2] = 0, np.abs(values[1]) * 1e30, -np.abs(values[2])
    check(list(qnn.quantize_rows(var("x", shape))), None, target, {"x": values}, tolerance=0)


def test_a_row_that_is_not_finite_has_a_scale_that_is_not(target):
    values = np.array([[1, np.nan], [np.inf, 1], [1, -np.inf], [1, 2]], np.float32)
    check(list(qnn.quantize_rows(var("x", (4, 2)))), None, target, {"x": values}, tolerance=0)


@pytest.mark.parametrize("shape", [(5, 1), (2, 21, 70), (9, 1500)])
def test_scales_for_each_row_are_found_in_the_kernel_that_makes_the_row(target, shape):
    rng, x = np.random.default_rng(0), var("x", shape)
    smoothed = (x + var("shift", shape[-1:])) * var("gain", (*shape[:-1], 1))
    kernels = check(list(qnn.quantize_rows(smoothed)), rng, target, tolerance=0)
    assert set(kernels) == {"quantize rows", "copy"}
    codes, scale, zero_point = qnn.quantize_rows(ops.softmax(x, axis=x.rank - 1) * 3.0)
    steps = ops.cast(codes, dtype="float32") - ops.cast(zero_point, dtype="float32")
    # A float that differs in its last bit can land on the next code.
    assert "softmax, quantize rows" in check(steps * scale, rng, target, tolerance=1.01 / 255)
