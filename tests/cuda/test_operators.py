"""Epilogues, pooling, reductions, row operators and indexing on the GPU."""

import numpy as np
import pytest

from relayq import ops
from relayq.ir import const
from relayq.ops import qnn
from support.cuda import check
from support.kernels import draw, var

pytestmark = pytest.mark.usefixtures("gpu")
ODD_FLOATS = np.float32([0, -0.0, 0.25, 0.75, -1.25, 3, -70, 1e-20, 1e30, np.inf, -np.inf, np.nan])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_quantize_rounds_ties_to_even_and_counts_nan_as_zero():
    x = np.append(ODD_FLOATS, np.arange(-70, 130, 0.25, np.float32))
    codes = qnn.quantize(var("x", x.shape), const(0.5), const(131, "uint8"), bounds=(3, 250))
    check(codes, feed={"x": x})


def test_a_product_and_a_sum_are_rounded_separately(rng):
    floats = qnn.dequantize(var("q", (300,), "uint8"), const(0.1), zero_point=9)
    check(floats * var("a", (300,)) + var("b", (300,)), rng, tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "method", "factor", "shift", "rounding"),
    [
        ("uint8", "multiply", 2**23 + 1, 23, "UPWARD"),  # the products wrap; their total fits
        ("uint8", "shift", 2, 3, "TONEAREST"),
        ("int32", "multiply", 1610612736, 32, "TONEAREST"),
    ],
)
def test_requantize(dtype, method, factor, shift, rounding):
    attrs = {"zero_points": [200], "out_zero_point": 150, "out_scale": 1.0, "rounding": rounding}
    y = qnn.requantize(var("x", (256,), dtype), const(factor), const(shift), method=method, **attrs)
    check(y, feed={"x": np.arange(256).astype(dtype)})


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_integers_wrap_and_never_trap(dtype):
    values = np.array([0, 1, 7, 100, -1, -7, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    a, b = var("a", (8, 1), dtype), var("b", (8,), dtype)
    y = ops.right_shift(a * b, b) + ops.divide(a, b) - ops.left_shift(ops.absolute(a), b)
    check(y, feed={"a": values[:, None], "b": values})


def test_comparisons_and_extremes_of_odd_floats():
    a, b = var("a", (len(ODD_FLOATS), 1)), var("b", ODD_FLOATS.shape)
    outputs = [ops.maximum(a, -b), ops.where(ops.less(a, b), a / b, ops.minimum(a, b))]
    feed = {"a": ODD_FLOATS[:, None], "b": ODD_FLOATS}
    check([*outputs, ops.equal(a, b)], feed=feed, tolerance=0)


def test_activations(rng):
    x = var("x", (75,)) * 3
    check(ops.gelu(x) + ops.sigmoid(x) - ops.tanh(x), rng, tolerance=1e-6)


def test_lookup_tables_and_casts(rng):
    codes = qnn.lookup(var("x", (9, 8), "uint8"), const(draw(rng, 256, "uint8")))
    picked = ops.where(var("p", (9, 1), "bool"), ops.cast(codes, dtype="float32"), const(-2.5))
    check(ops.cast(picked, dtype="int64"), rng)


def test_broadcasting_over_more_axes_than_a_kernel_has(rng):
    check(var("a", (2, 1, 3, 1, 2, 1, 5)) * var("b", (1, 2, 1, 2, 1, 3, 5)), rng, tolerance=0)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_transposes_slices_and_padding(rng, dtype):
    x = ops.transpose(var("x", (3, 5, 7), dtype), axes=(2, 0, 1))
    x = ops.strided_slice(x, begin=(6, 0, 1), shape=(3, 3, 2), steps=(-2, 1, 2))
    check(ops.pad(x, pad_width=((1, 0), (0, 0), (2, 1)), pad_value=3), rng)


@pytest.mark.parametrize("axis", [0, 2])
def test_take(rng, axis):
    y = ops.take(var("x", (5, 3, 8)), var("i", (2, 3), "int32"), axis=axis)
    check(y + var("z", y.shape[-1:]), rng, {"i": np.int32([[0, 4, -1], [-5, 2, 2]])}, tolerance=0)


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 8), ("float32", 3)])
def test_pooling(rng, dtype, channels):
    window = {"window": (3, 2), "strides": (2, 2), "padding": ((1, 1), (1, 0)), "ceil_mode": True}
    x = var("x", (2, channels, 6, 7), dtype)
    is_float = dtype == "float32"
    average = ops.avg_pool(x, **window) if is_float else qnn.avg_pool(x, zero_point=177, **window)
    check([ops.max_pool(x, **window), average], rng)


@pytest.mark.parametrize("axes", [(1, 2), (3,)])
def test_reductions(rng, axes):
    x, codes = var("x", (2, 5, 3, 8)), var("codes", (2, 5, 3, 8), "uint8")
    outputs = [op(x, axes=axes) for op in (ops.mean, ops.reduce_min)]
    check([*outputs, qnn.mean(codes, axes=axes, zero_point=200)], rng)


@pytest.mark.parametrize(
    ("op", "length"),
    [(ops.softmax, 37), (ops.log_softmax, 4), (ops.layer_norm, 132), (ops.rms_norm, 33)],
    ids=str,
)
def test_row_operators(rng, op, length):
    attrs = {"epsilon": 1e-3} if "norm" in op.name else {"axis": 2}
    check(op(var("x", (3, 3, length)) * 5 + 20, **attrs) * var("gain", (length,)), rng)


def test_scales_for_each_row_of_a_product_need_no_interpreter(rng):
    """The CPU makes these two into one kernel, which the GPU does not have."""
    kernels = check(list(qnn.quantize_rows(var("x", (5, 12)) * var("gain", (12,)))), rng)
    assert kernels[:2] == ["elementwise float32", "quantize_rows float32"]


@pytest.mark.parametrize("length", [15, 136])
def test_scales_for_each_row_are_exact(rng, length):
    x = draw(rng, (5, length))
    x[0], x[1], x[2] = 0, np.abs(x[1]) * 1e30, -np.abs(x[2])
    check(list(qnn.quantize_rows(var("x", x.shape))), feed={"x": x}, tolerance=0)
