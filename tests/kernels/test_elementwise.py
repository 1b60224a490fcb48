"""Every formula means the same in registers as in NumPy."""

import math

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const
from relayq.ops import qnn, special
from support.kernels import check, draw, kernels_of, module_of, on_every_target, var

pytestmark = on_every_target
EDGES = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, 1e-20, 3.9, -9, 80, -100, 1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    "op",
    [ops.exp, ops.erf, ops.tanh, ops.sigmoid, ops.log, ops.sqrt, ops.sin, ops.rint, ops.floor],
    ids=str,
)
def test_functions_are_accurate_relative_to_each_result(target, op):
    wide = np.concatenate([EDGES, np.linspace(-86, 88.7, 4001), np.geomspace(1e-30, 9, 999)])
    x = wide.astype(np.float32)
    mod = module_of(op(var("x", x.shape)))
    exact = relayq.build(module_of(op(var("x", x.shape, "float64"))), target="reference")(x)
    with np.errstate(over="ignore"):
        expected = exact.astype(np.float32)
    np.testing.assert_allclose(relayq.build(mod, target=target)(x), expected, 1e-6, 1e-37)


def test_float_operators_on_every_pair_of_edge_values(target):
    a, b = var("a", (len(EDGES), 1)), var("b", (len(EDGES),))
    binary = (ops.add, ops.divide, ops.maximum, ops.minimum, ops.equal, ops.less, ops.less_equal)
    unary = (ops.relu, ops.leaky_relu, ops.absolute, ops.negative)
    outputs = [op(a, b) for op in binary] + [op(b) for op in unary]
    outputs += [ops.clip(b, a_min=-1.0, a_max=6.0), ops.cast(b, dtype="bool")]
    feed = {"a": np.float32(EDGES)[:, None], "b": np.float32(EDGES)}
    check(outputs, None, target, feed, tolerance=0)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(target, approximate):
    y = ops.gelu(var("x", (999,)) * 4, approximate=approximate)
    check(y, np.random.default_rng(0), target, tolerance=2e-7)


def test_gelu_keeps_its_negative_tail(target):
    x = np.float32([-1, -3, -4, -5, -np.inf, np.inf])
    expected = [-0.15865525, -4.0496941e-3, -1.2668497e-4, -1.4332579e-6, 0, np.inf]
    model = relayq.build(module_of(ops.gelu(var("x", x.shape))), target=target)
    np.testing.assert_allclose(model(x), expected, rtol=3e-4, atol=1e-20)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integer_operators_wrap_and_never_trap(target, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 7, 100, -1, -7, limits.min, limits.max]).astype(dtype)
    a, b = var("a", (len(edges), 1), dtype), var("b", edges.shape, dtype)
    binary = (ops.multiply, ops.divide, ops.left_shift, ops.right_shift, ops.maximum, ops.less)
    outputs = [op(a, b) for op in binary] + [ops.saturate(b, dtype="uint8"), ops.absolute(b)]
    check(outputs, None, target, {"a": edges[:, None], "b": edges})


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_integer_remainders_and_powers(target, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 7, 100, -1, -2, -7, limits.max, limits.min]).astype(dtype)
    a, b = var("a", (len(edges), 1), dtype), var("b", edges.shape, dtype)
    # NumPy refuses the lowest integer as an exponent.
    outputs = [special.mod(a, b), special.fmod(a, b), ops.power(a, const(edges[:-1]))]
    check(outputs, None, target, {"a": edges[:, None], "b": edges})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_remainders(target, dtype):
    edges = np.array(EDGES, dtype)
    a, b = var("a", (len(edges), 1), dtype), var("b", edges.shape, dtype)
    outputs = [special.mod(a, b), special.fmod(a, b)]
    check(outputs, None, target, {"a": edges[:, None], "b": edges}, tolerance=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_functions_of_the_c_library(target, dtype, tolerance):
    functions = [special.tan, special.asin, special.acos, special.atan, special.sinh, special.cosh]
    functions += [special.asinh, special.acosh, special.atanh, special.expm1]
    if dtype == "float64":
        functions += [ops.exp, ops.erf, ops.tanh, ops.sin, ops.cos, ops.gelu]
    x = np.array([*EDGES, *np.linspace(-3, 3, 38)], dtype)
    given = var("x", x.shape, dtype)
    mod = module_of([op(given) for op in functions])
    model = relayq.build(mod, target=target)
    np.testing.assert_allclose(model(x), relayq.build(mod, target="reference")(x), tolerance)
    assert "interpreter" not in kernels_of(model, {"x": x})


def test_sines_and_cosines_of_large_angles_are_within_one_rounding(target):
    rotary = np.outer(np.arange(0, 100_001, 37), 10_000 ** -np.linspace(0, 1, 8)).ravel()
    zeros = np.arange(1, 3_000_000, 997) * (np.pi / 2)
    x = np.float32([*rotary, *-rotary, *zeros, *np.geomspace(1e-38, 3e38, 999)])
    given = var("x", x.shape)
    sines, cosines = relayq.build(module_of([ops.sin(given), ops.cos(given)]), target=target)(x)
    np.testing.assert_allclose(sines, np.sin(np.float64(x)), rtol=6.2e-8)
    np.testing.assert_allclose(cosines, np.cos(np.float64(x)), rtol=6.2e-8)


def test_logarithms_are_within_one_rounding(target):
    x = np.float32([*np.geomspace(1e-45, 3e38, 9999), *np.linspace(0.5, 2, 9999), 1])
    model = relayq.build(module_of(ops.log(var("x", x.shape))), target=target)
    np.testing.assert_allclose(model(x), np.log(np.float64(x)), rtol=6e-8)


@pytest.mark.parametrize(
    ("exact", "reach"), [(8, 128), (16, 128), (16, 256), (32, 1024), (80, 800)]
)
def test_buckets_of_relative_positions_change_at_the_right_distances(target, exact, reach):
    """T5 and WavLM cut a logarithm off, which is a whole number at some distances."""
    distances = np.arange(exact, 5000)
    ratio = ops.cast(var("d", distances.shape, "int64"), dtype="float32") / float(exact)
    buckets = ops.cast(ops.log(ratio) / math.log(reach / exact) * float(exact), dtype="int64")
    check(buckets, None, target, {"d": distances})


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
def test_float16_to_and_from_integers(target, dtype):
    whole = np.array([0, 1, 100, 2049, 2051, 65519, 65520, -7, 2**30 + 1]).astype(dtype)
    halves = np.float16([0, 0.5, 1, 2.5, 99.9, 255])
    a, b = var("a", whole.shape, dtype), var("b", halves.shape, "float16")
    outputs = [ops.cast(a, dtype="float16"), *(ops.cast(b, dtype=t) for t in (dtype, "float64"))]
    check(outputs, None, target, {"a": whole, "b": halves}, tolerance=0)


def test_booleans_and_casts(target):
    p, q, x = var("p", (5, 37), "bool"), var("q", (37,), "bool"), var("x", (5, 1)) * 50
    chosen = ops.where(ops.bitwise_xor(p, ops.bitwise_not(q)), x, const(2.5))
    casts = [ops.cast(chosen, dtype=dtype) for dtype in ("int64", "int32", "float64", "float16")]
    check([*casts, ops.cast(p, dtype="float32")], np.random.default_rng(0), target, tolerance=0)


@pytest.mark.parametrize(
    "shapes",
    [
        [(), ()],
        [(3, 1, 1), (3, 1, 1)],
        [(2, 3, 130), (130,)],
        [(2, 3, 130), (2, 1, 1)],
        [(2, 1, 3, 1, 2, 1, 5), (1, 2, 1, 2, 1, 3, 5)],
        [(300_000,), ()],
        [(0, 4), (4,)],
    ],
)
def test_broadcasting(target, shapes):
    a, b = map(var, "ab", shapes)
    check(a * b + a, np.random.default_rng(0), target, tolerance=0)


@pytest.mark.parametrize("bounds", [(0, 255), (3, 100)])
def test_quantize_and_dequantize_are_exact(target, bounds):
    x = np.float32([*EDGES, *np.arange(-300, 300, 0.25)])
    codes = qnn.quantize(var("x", x.shape), const(0.5), const(7, "uint8"), bounds=bounds)
    floats = qnn.dequantize(var("q", (300,), "uint8"), const(0.1), zero_point=9)
    check([codes, floats], np.random.default_rng(0), target, {"x": x}, tolerance=0)


@pytest.mark.parametrize("rounding", ["UPWARD", "TONEAREST", None])
@pytest.mark.parametrize(
    ("method", "dtype", "factors", "shifts"),
    [
        ("multiply", "uint8", (3, 5, 96), (0, 3, 8)),
        ("shift", "uint8", (0, 1, 2), (1, 0, 4)),
        ("multiply", "int32", (1610612736, 2**30, 3), (32, 33, 1)),
    ],
)
def test_requantize(target, rounding, method, dtype, factors, shifts):
    x = np.arange(256).repeat(3).reshape(-1, 3).astype(dtype)
    attrs = {"zero_points": [128], "out_zero_point": 128, "out_scale": 1.0, "rounding": rounding}
    y = qnn.requantize(
        var("x", x.shape, dtype), const(factors), const(shifts), method=method, **attrs
    )
    check(y, None, target, {"x": x})


@pytest.mark.parametrize("size", [1, 70, 1000])
def test_lookup_table(target, size):
    rng = np.random.default_rng(size)
    check(qnn.lookup(var("x", (size,), "uint8"), const(draw(rng, 256, "uint8"))), rng, target)
