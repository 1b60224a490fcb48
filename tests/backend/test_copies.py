"""What a view can do, no step does."""

import numpy as np

import relayq
from benchmarks import workloads
from relayq import ops
from relayq.ops import qnn
from relayq.passes.quantization.bounds import CHECK
from support import shared_path
from support.kernels import check, var, weights_for

RNG = np.random.default_rng(0)


def dense(x, columns):
    return ops.dense(x, weights_for(RNG, (columns, x.shape[-1]), "float32"))


def test_producers_write_straight_into_a_concatenation():
    x = var("x", (3, 5, 8))
    joined = ops.concatenate(dense(x, 7), ops.relu(x), dense(x, 20), axis=2)
    assert "copy" not in check(dense(joined, 4), RNG, "cpu")


def test_reshaped_heads_write_straight_into_an_output():
    x = var("x", (3, 16, 6, 6))
    heads = [ops.conv(x, weights_for(RNG, (n, 16, 3, 3), "float32")) for n in (8, 12)]
    rows = [ops.transpose(head, axes=(0, 2, 3, 1)) for head in heads]
    boxes = ops.concatenate(*(ops.reshape(r, shape=(3, 4 * r.shape[3], 4)) for r in rows), axis=1)
    assert check(boxes, RNG, "cpu") == [
        "copy",
        "conv float32",
        "conv float32",
    ]  # the input's layout


def test_a_pixel_shuffle_is_one_copy_into_the_output():
    y = ops.reshape(dense(var("x", (5, 7, 8)), 9), shape=(5, 7, 3, 3))
    image = ops.reshape(ops.transpose(y, axes=(0, 2, 1, 3)), shape=(15, 21))
    assert check(image, RNG, "cpu").count("copy") == 1


def test_codes_for_each_sample_keep_the_layout_of_the_layers_around_them():
    x = ops.transpose(var("x", (3, 6, 16)), axes=(0, 2, 1))
    codes, scale, _ = qnn.quantize_rows(ops.reshape(x, shape=(3, 96)))
    weights = weights_for(RNG, (8, 16, 3), "uint8")
    sums = qnn.conv(ops.reshape(codes, shape=x.shape), weights, zero_point=0)
    assert "copy" not in check(ops.transpose(sums, axes=(0, 2, 1)), RNG, "cpu")
    check([codes, scale], RNG, "cpu")


def test_slices_are_read_in_place():
    y = dense(var("x", (6, 8)), 30)
    a, b = (ops.strided_slice(y, begin=(0, n), shape=(3, 15), steps=(2, 1)) for n in (0, 15))
    assert check(dense(a, 15) * b, RNG, "cpu") == ["dense float32"] * 2


def test_attention_writes_its_heads_side_by_side():
    heads = ops.transpose(
        ops.reshape(dense(var("x", (2, 9, 8)), 8), shape=(2, 9, 2, 4)), axes=(0, 2, 1, 3)
    )
    mixed = ops.transpose(ops.attention(heads, heads, heads, scale=0.5), axes=(0, 2, 1, 3))
    assert "copy" not in check(dense(ops.reshape(mixed, shape=(2, 9, 8)), 3), RNG, "cpu")


def test_the_detector_copies_nothing_but_its_input():
    mod, params = relayq.frontend.from_onnx(shared_path("models/onnx/version-RFB-320.onnx"))
    feeds = workloads.load("version-RFB-320").calibration[:6]
    qmod = relayq.quantize(mod, params, feeds, min_sqnr_db=10)  # static uint8 throughout
    for model in (relayq.build(mod, params), relayq.build(qmod)):
        steps = model.profile(feeds[0], repeats=1).steps
        kernels = [step.kernel for step in steps if step.name != CHECK]
        first_layer = next(i for i, kernel in enumerate(kernels) if kernel.startswith("conv"))
        assert kernels[:first_layer].count("copy") == 1  # channels first to channels last
        assert not {"copy", "fill", "interpreter"} & set(kernels[first_layer:])
