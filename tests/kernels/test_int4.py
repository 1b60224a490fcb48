"""Layers with packed 4-bit weights, and the rotation that comes before them."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import const, symbol
from relayq.ops import int4, qnn, rotation
from relayq.ops.blocks import Blocks
from support.kernels import check, draw, int4_weights, module_of, on_every_target, rescaled, var

pytestmark = on_every_target


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "group_size"),
    [((1,), 16, 1, 16), ((2, 13), 96, 64, 64), ((7,), 144, 67, 32), ((3, 1), 288, 24, 288)],
)
def test_dense_layers_read_their_weights_packed(target, dtype, rows, depth, columns, group_size):
    rng = np.random.default_rng(depth)
    x, weights = var("x", (*rows, depth), dtype), int4_weights(rng, (columns, depth), group_size)
    y = qnn.dense(x, weights, zero_point=37 * (dtype == "uint8"))
    [kernel] = check(rescaled(rng, y, (columns,)) if columns == 64 else y, rng, target)
    assert kernel.endswith("by int4")


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "size", "zero_points"),
    [((1,), 16, 1, 16, False), ((2, 13), 96, 67, 64, True), ((3, 1), 512, 200, 32, True)],
)
def test_float_layers_read_blocks_packed(target, rows, depth, columns, size, zero_points):
    rng = np.random.default_rng(depth)
    scales = draw(rng, (columns, -(-depth // size)))
    zeros = draw(rng, scales.shape, "uint8") % 16 if zero_points else np.uint8(8)
    weights = Blocks(
        draw(rng, (columns, depth // 2), "uint8"), scales, zeros, (columns, depth), size
    ).node()
    [kernel] = check(ops.relu(ops.dense(var("x", (*rows, depth)), weights)), rng, target)
    assert "float32 by int4" in kernel


def test_the_largest_products_do_not_saturate(target):
    rng = np.random.default_rng(0)
    y = qnn.dense(var("x", (7, 64), "uint8"), int4_weights(rng, (16, 64), 32, True), zero_point=0)
    check(y, rng, target, {"x": np.full((7, 64), 255, np.uint8)})


def test_every_number_of_rows(target):
    rng = np.random.default_rng(0)
    x = var("x", (1, symbol("tokens"), 64), "uint8")
    mod = module_of(qnn.dense(x, int4_weights(rng, (40, 64), 32), zero_point=0))
    model, reference = relayq.build(mod, target=target), relayq.build(mod, target="reference")
    for tokens in range(14):
        codes = draw(rng, (1, tokens, 64), "uint8")
        np.testing.assert_array_equal(model(codes), reference(codes))


def test_other_layers_get_their_weights_unpacked(target):
    rng = np.random.default_rng(0)
    odd = qnn.dense(var("x", (3, 21), "uint8"), int4_weights(rng, (5, 21), 16), zero_point=9)
    image = var("image", (1, 3, 6, 6), "uint8")
    conv = qnn.conv(image, int4_weights(rng, (5, 3, 3, 3), 16), zero_point=9)
    # Only a file that was written by hand has products that wrap.
    operands = const(draw(rng, (5, 16), "uint8")), const(draw(rng, (5, 1), "int8"))
    weights = int4.unpack(*operands, shape=(5, 32), group_size=32)
    wrapping = qnn.dense(var("y", (3, 32), "uint8"), weights, zero_point=0)
    assert not any("int4" in kernel for kernel in check([odd, conv, wrapping], rng, target))


@pytest.mark.parametrize("size", rotation.SIZES)
def test_the_hadamard_transform(target, size):
    y = ops.hadamard(var("x", (2, 5, 3 * size)), size=size) * var("gain", (3 * size,))
    assert check(y, np.random.default_rng(0), target) == ["hadamard float32"]


def test_one_kernel_rotates_and_finds_row_scales(target):
    # Whole numbers add up alike in any order.
    x = np.random.default_rng(0).integers(-99, 99, (19, 128)).astype(np.float32)
    outputs = list(qnn.quantize_rows(ops.hadamard(var("x", x.shape), size=64)))
    assert check(outputs, None, target, {"x": x}, tolerance=0)[0] == "hadamard, quantize rows"


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_one_row_of_a_large_layer(target, dtype):
    rng = np.random.default_rng(0)
    x = var("x", (1, 1, 416), dtype)
    layers = (int4_weights(rng, (275, 416), 32, extreme) for extreme in (False, True))
    y = [qnn.dense(x, weights, zero_point=0) for weights in layers]
    check(y, rng, target, {"x": np.maximum(draw(rng, x.shape, dtype), 200)})
