"""Convolution, dense layers, products and attention on the GPU, on odd shapes."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const
from relayq.kernels.cuda import layers
from relayq.kernels.cuda.tiling import TILINGS
from relayq.ops import qnn
from support.attention import assert_same_as_unfused, attention_with_odd_values
from support.cuda import check, layer_on, program_of, slow_on_the_simulator
from support.kernels import draw, int4_weights, rescaled, var

pytestmark = pytest.mark.usefixtures("gpu")
on_every_engine = pytest.mark.parametrize(
    ("dtype", "tensor_cores", "engine"),
    [
        ("uint8", True, "mma"),
        ("uint8", False, "dp4a"),
        ("int16", True, "dp2a"),
        ("float32", True, "fma"),
    ],
)
on_codes_and_floats = pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@slow_on_the_simulator
@on_every_engine
def test_a_tiled_convolution_with_ragged_edges(rng, dtype, engine):
    """Two tiles of rows that span two images, and a depth that ends inside a step."""
    channels = 16 if dtype == "uint8" else 4
    x = var("x", (2, channels, 9, 15), dtype)
    window = {"strides": (1, 2), "padding": ((1, 1), (2, 0))}
    y = layer_on(x, ops.conv, (20, channels, 3, 3), rng, **window)
    assert any(kernel.endswith(engine) for kernel in check(y, rng))


@on_every_engine
def test_a_tiled_dense_layer_with_many_tiles_of_columns(rng, dtype, engine):
    depth = 72 if dtype == "uint8" else 18
    [kernel] = check(layer_on(var("x", (3, depth), dtype), ops.dense, (131, depth), rng), rng)
    assert kernel.endswith(engine)


@slow_on_the_simulator
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_every_tiling_gives_the_same_bytes(rng, tiling, monkeypatch):
    """More steps than buffers, a ragged tile, and an operand that differs by row."""
    monkeypatch.setattr(layers, "tilings_for", lambda *_: [tiling])
    channels = -(-(tiling.buffers * tiling.step_bytes + 1) // (9 * 16)) * 16
    x = var("x", (1, channels, 3, tiling.rows // 4 + 1), "uint8")
    y = layer_on(x, ops.conv, (tiling.columns - 8, channels, 3, 3), rng, padding=((1, 1),) * 2)
    check(rescaled(rng, y + var("residual", y.shape, y.dtype), (y.shape[1], 1, 1)), rng)


def test_a_deep_product_reuses_its_buffers_and_does_not_saturate(rng):
    weights = draw(rng, (32, 400), "int8")
    weights[:2] = [[127], [-128]]
    codes = draw(rng, (2, 35, 400), "uint8")
    codes[0, 0] = 255
    check(
        qnn.dense(var("x", codes.shape, "uint8"), const(weights), zero_point=0), feed={"x": codes}
    )


@pytest.mark.parametrize(
    ("image", "weights", "window"),
    [
        ((1, 3, 9, 11), (16, 3, 7, 7), {"strides": (2, 2), "padding": ((3, 3), (3, 3))}),
        ((2, 1, 13), (5, 1, 4), {"dilation": (3,), "padding": ((0, 5),)}),
    ],
)
def test_a_first_layer_with_few_channels(rng, image, weights, window):
    y = layer_on(var("x", image, "uint8"), ops.conv, weights, rng, **window)
    kernels = check(rescaled(rng, y, (weights[0], *[1] * (len(image) - 2))), rng)
    assert kernels[0].startswith("stem int8")


@pytest.mark.parametrize(
    ("dtype", "space", "groups", "channels", "outputs"),
    [
        ("uint8", (9,), 2, 6, 17),
        ("uint8", (4, 3, 4), 3, 4, 4),
        ("uint8", (5, 4), 3, 1, 2),
        ("int16", (5, 4), 1, 3, 5),
        ("int16", (9,), 2, 5, 17),
        ("float32", (5, 4), 2, 3, 5),
    ],
)
def test_groups_dilation_and_any_rank(rng, dtype, space, groups, channels, outputs):
    rank = len(space)
    window = {"dilation": (2,) * rank, "padding": ((1, 0),) * rank, "groups": groups}
    x = var("x", (2, groups * channels, *space), dtype)
    check(layer_on(x, ops.conv, (groups * outputs, channels, *[2] * rank), rng, **window), rng)


@pytest.mark.parametrize(
    ("dtype", "outputs"), [("uint8", 16), ("int16", 16), ("int16", 3), ("float32", 3)]
)
def test_transposed_convolution_with_a_phase_that_has_no_taps(rng, dtype, outputs):
    window = {"strides": (1, 3), "padding": ((1, 0), (-1, 1))}
    x = var("x", (2, 5, 3, 4), dtype)
    y = layer_on(x, ops.conv_transpose, (outputs, 5, 3, 2), rng, **window)
    check(y + var("residual", y.shape, y.dtype), rng)


@pytest.mark.parametrize(("rows", "depth", "columns"), [((), 1, 1), ((2, 3), 21, 8), ((0,), 5, 3)])
def test_narrow_dense_layers(rng, rows, depth, columns):
    kernels = check(
        layer_on(var("x", (*rows, depth), "uint8"), ops.dense, (columns, depth), rng), rng
    )
    assert 0 in rows or "dense int8 dp4a" in kernels


@on_codes_and_floats
@pytest.mark.parametrize("channels", [3, 4, 16])
def test_depthwise_convolution(rng, dtype, channels):
    window = {"strides": (2, 1), "padding": ((1, 1), (0, 2)), "groups": channels}
    y = layer_on(var("x", (2, channels, 7, 5), dtype), ops.conv, (channels, 1, 3, 3), rng, **window)
    y = rescaled(rng, y, (channels, 1, 1)) if dtype == "uint8" else ops.relu(y)
    assert any(kernel.startswith("depthwise") for kernel in check(y, rng))


def test_bias_residual_activation_and_rescale_are_one_kernel(rng):
    sums = layer_on(var("x", (23, 48), "uint8"), ops.dense, (36, 48), rng)
    bias, *factors = (const(rng.integers(1, n, 36), "int32") for n in (999, 90, 50_000))
    terms = sums + bias, factors[0], var("residual", sums.shape, "uint8"), factors[1]
    codes = {"zero_points": [0, 99], "out_zero_point": 101, "bounds": [101, 240], "out_scale": 1.0}
    assert check(qnn.requantize(*terms, const(17), **codes), rng) == ["dense int8 mma"]


def test_a_slice_that_starts_between_words_is_copied_first(rng):
    x = ops.strided_slice(var("x", (3, 20), "uint8"), begin=(0, 2), shape=(3, 16), steps=(1, 1))
    y = layer_on(x, ops.dense, (4, 16), rng)
    joined = ops.concatenate(var("first", (3, 1), "int32"), y, axis=1)
    assert check(joined, rng) == ["copy", "dense int8 dp4a", "copy", "copy"]


@pytest.mark.parametrize(
    ("left", "right"), [((5, 3), (3, 7)), ((2, 1, 5, 9), (3, 9, 8)), ((3, 0), (0, 2))]
)
def test_products_of_two_activations(rng, left, right):
    check(ops.matmul(var("a", left), var("b", right)), rng)


@pytest.mark.parametrize(
    ("depth", "features", "mask"), [(3, 5, None), (8, 72, (2, 1, 1, 7)), (3, 5, (5, 7))]
)
def test_attention(rng, depth, features, mask):
    shapes = {"q": (2, 5, 3, depth), "k": (2, 7, 3, depth), "v": (2, 7, 3, features)}
    inputs = [ops.transpose(var(*pair), axes=(0, 2, 1, 3)) for pair in shapes.items()]
    feed = {}
    if mask:
        feed["mask"] = draw(rng, mask)
        feed["mask"][..., :2] = -np.inf
        inputs.append(var("mask", mask))
    y = ops.transpose(ops.attention(*inputs, scale=0.3), axes=(0, 2, 1, 3))
    assert check(y, rng, feed) == ["attention float32"]


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "features", "is_masked"),
    [(19, 37, 16, 32, True), (3, 9, 32, 128, False), (2, 0, 16, 32, False)],
)
def test_attention_on_tensor_cores_is_as_exact_as_float32(
    rng, queries, keys, depth, features, is_masked
):
    shapes = {"q": (2, queries, depth), "k": (2, keys, depth), "v": (2, keys, features)}
    feed = {name: draw(rng, shape) for name, shape in shapes.items()}
    if is_masked:
        feed["mask"] = draw(rng, (queries, keys))
        feed["mask"][::2, :33] = -np.inf  # more than a whole step
    y = ops.attention(*(var(name, x.shape) for name, x in feed.items()), scale=0.3)
    assert check(y, rng, feed, tolerance=5e-6) == ["attention float32"]


@pytest.mark.parametrize(("depth", "features"), [(3, 4), (16, 32)])
@pytest.mark.parametrize("spelling", ["two wheres", "guarded where", "floor"])
def test_attention_hides_and_clears_nan_as_its_source_does(spelling, depth, features):
    mod, feed = attention_with_odd_values(spelling, 3, 9, depth, features)
    model = relayq.build(mod, target="cuda")
    assert "attention float32" in [step.description for step in program_of(model, feed).steps]
    assert_same_as_unfused(mod, feed, model)


@pytest.mark.parametrize(
    ("dtype", "depth", "columns", "group_size"),
    [("uint8", 16, 3, 16), ("uint8", 560, 4, 64), ("int16", 48, 8, 32)],
)
def test_a_dense_layer_reads_packed_weights(rng, dtype, depth, columns, group_size):
    x, weights = var("x", (2, depth), dtype), int4_weights(rng, (columns, depth), group_size)
    y = qnn.dense(x, weights, zero_point=37 * (dtype == "uint8")) + var("bias", (columns,), "int32")
    [kernel] = check(y, rng)
    assert kernel.startswith("dense int4")


def test_a_hadamard_transform(rng):
    check(ops.hadamard(var("x", (3, 32)), size=16), rng)
