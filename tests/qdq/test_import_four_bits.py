"""Files whose weights have four bits."""

import numpy as np
import onnx
import pytest

import relayq
from relayq.frontend import from_onnx
from support import run_onnxruntime, sqnr_db
from support.onnx_models import (
    assert_matches_onnxruntime,
    microsoft_node,
    normal,
    op_names,
    parse_onnx,
)

INT4, UINT4 = map(
    onnx.helper.tensor_dtype_to_np_dtype, (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
)
X = normal(5, 64)


def codes(dtype, *shape, count=16):
    drawn = np.random.default_rng([7, *shape]).integers(0, count, shape)
    return np.asarray(drawn - 8 * (dtype == INT4)).astype(dtype)


def scales(*shape):
    return np.asarray(np.random.default_rng([9, *shape]).uniform(0.02, 0.04, shape), np.float32)


def dequantizing(attrs, reader="y = MatMul(x, w)", **stored):
    attrs = f"<{attrs}>" if attrs else ""
    lines = f"w = DequantizeLinear{attrs}({', '.join(stored)})  {reader}"
    return parse_onnx(f"g (float[n, 64] x) => (float[] y) {{ {lines} }}", 21, **stored)


def n_bits(*operands, x=X, bits=4, block_size=32, columns=24, **attrs):
    depth, count = x.shape[-1], -(-x.shape[-1] // block_size)
    weight = codes(np.uint8, columns, count, block_size * bits // 8, count=256)
    steps = scales(columns * count) / (16 if bits == 8 else 1)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    return microsoft_node("MatMulNBits", x, weight, steps, *operands, **sizes, **attrs)


BLOCKED, GEMM = "axis = 0, block_size = 16", "y = Gemm<transB = 1>(x, w)"
CONV = "a = Constant<value_ints = [-1, 16, 4]>() i = Reshape(x, a) y = Conv(i, w)"
LAYERS = {
    "blocked": dequantizing(BLOCKED, q=codes(INT4, 64, 24), s=scales(4, 24)),
    "zero points": dequantizing(
        BLOCKED, q=codes(INT4, 64, 24), s=scales(4, 24), z=codes(INT4, 4, 24)
    ),
    "unsigned": dequantizing(
        BLOCKED, q=codes(UINT4, 64, 24), s=-scales(4, 24), z=codes(UINT4, 4, 24)
    ),
    "short block": dequantizing(
        "axis = 1, block_size = 48", GEMM, q=codes(UINT4, 9, 64), s=scales(9, 2)
    ),
    "per axis": dequantizing("axis = 1", q=codes(INT4, 64, 24), s=scales(24)),
    "per axis with zero points": dequantizing(
        "axis = 0", GEMM, q=codes(UINT4, 9, 64), s=scales(9), z=codes(UINT4, 9)
    ),
    "filters": dequantizing("axis = 0", CONV, q=codes(INT4, 6, 16, 3), s=scales(6)),
    "pointwise": dequantizing(
        "axis = 1, block_size = 8", CONV, q=codes(INT4, 6, 16, 1), s=scales(6, 2, 1)
    ),
    "unsigned filters": dequantizing("", CONV, q=codes(UINT4, 6, 16, 2), s=scales()),
    "per tensor": dequantizing("", q=codes(UINT4, 64, 24), s=scales(), z=codes(UINT4)),
    "per tensor, transposed": dequantizing("", GEMM, q=codes(INT4, 9, 64), s=scales()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_exact_and_stays_packed(name):
    mod = assert_matches_onnxruntime(LAYERS[name], {"x": X})
    assert [layer.weight_bits for layer in relayq.layers(mod)] == [4]


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "unsigned filters"])
def test_a_quantized_layer_keeps_four_bits(name, tmp_path):
    mod, params = from_onnx(LAYERS[name])
    relayq.save(relayq.quantize(mod, params, [normal(9, 64), normal(8, 64)]), tmp_path / "m.rq")
    qmod = relayq.load(tmp_path / "m.rq")
    [layer] = relayq.layers(qmod)
    assert (layer.precision, layer.weight_bits) == ("int8", 4)
    want, got = (relayq.build(each, target="reference")(X) for each in (mod, qmod))
    assert sqnr_db(want, got) > 30


def test_a_layer_whose_scales_round_badly_gets_eight_bits():
    uneven = scales(4, 24) * np.float32([[1], [0.1], [0.1], [0.1]])
    mod, params = from_onnx(dequantizing(BLOCKED, q=codes(INT4, 64, 24), s=uneven))
    data = [normal(n, 64) * (np.arange(64) >= 16) for n in (8, 9)]
    assert relayq.layers(relayq.quantize(mod, params, data))[0].weight_bits == 8


def test_a_skipped_layer_stays_packed_and_exact():
    mod, params = from_onnx(LAYERS["blocked"])
    qmod = relayq.quantize(mod, params, [X], skip=["y"])
    assert [(x.precision, x.weight_bits) for x in relayq.layers(qmod)] == [("float32", 4)]


@pytest.mark.parametrize(("multiples", "precision"), [(True, "int8"), (False, "float32")])
def test_a_qdq_layer_is_integer_only_if_that_is_exact(multiples, precision):
    steps = (
        scales(24) / 9 * (codes(np.float32, 4, 24, count=13) + 1) if multiples else scales(4, 24)
    )
    model = dequantizing(
        BLOCKED,
        "c = QuantizeLinear(x, step, zero) d = DequantizeLinear(c, step, zero) y = MatMul(d, w)",
        q=codes(INT4, 64, 24), s=steps,
    )  # fmt: skip
    extra = {"step": np.float32(0.03), "zero": np.uint8(120)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x), k) for k, x in extra.items()
    )
    mod = assert_matches_onnxruntime(model, {"x": X})
    assert [(x.precision, x.weight_bits) for x in relayq.layers(mod)] == [(precision, 4)]


@pytest.mark.parametrize(
    "model",
    [
        dequantizing("axis = 1, block_size = 16", q=codes(INT4, 64, 24), s=scales(64, 2)),
        dequantizing("axis = 1", "y = Add(x, w)", q=codes(UINT4, 1, 64), s=scales(64)),
        dequantizing(
            "axis = 1, block_size = 4",
            "a = Constant<value_ints = [-1, 8, 8]>() i = Reshape(x, a) y = Conv(i, w)",
            q=codes(INT4, 3, 8, 2), s=scales(3, 2, 2),
        ),
        parse_onnx(
            """g (float[n, 64] x) => (float[] y, float[] v) {
                c = QuantizeLinear(x, s, z)  y = DequantizeLinear(c, s, z)
                d = QuantizeLinear<output_dtype = 22>(x, s)  v = DequantizeLinear(d, s) }""",
            21, s=0.2, z=np.array(5, UINT4),
        ),
    ],
)  # fmt: skip
def test_other_readers_get_the_same_values(model):
    assert_matches_onnxruntime(model, {"x": X})


def test_arithmetic_on_four_bits_is_refused():
    model = parse_onnx("g (float[2] x) => (float[] y) { y = Add(q, q) }", 21, q=codes(INT4, 2))
    with pytest.raises(relayq.Error, match="an input of int4"):
        from_onnx(model)


@pytest.mark.parametrize(
    "node",
    [
        n_bits(),
        n_bits(None, None, normal(24), x=normal(2, 3, 64), block_size=16),
        n_bits(codes(np.uint8, 24, 2, count=256), x=normal(5, 70)),
        n_bits(codes(np.float32, 48) + 0.3),
        n_bits(None, np.int32(np.arange(64) % 2)),
        n_bits(bits=8),
        n_bits(codes(np.uint8, 24, 2, count=256), bits=8),
        n_bits(bits=2),
        n_bits(codes(np.uint8, 24, 1, count=256), bits=2),
    ],
)
def test_matmul_n_bits(node):
    assert_matches_onnxruntime(*node)


@pytest.mark.parametrize(
    ("table", "zero_points", "bits"),
    [
        (codes(INT4, 9, 40), None, 4),
        (codes(UINT4, 9, 40), codes(UINT4, 9, 3), 4),
        (codes(np.uint8, 9, 24, count=256), None, 4),
        (codes(np.uint8, 9, 24, count=256), codes(np.uint8, 9, 2, count=256), 4),
        (codes(np.uint8, 9, 48, count=256), None, 8),
    ],
)
def test_a_table_in_blocks(table, zero_points, bits):
    ids = np.int64([[0, 8, -2], [3, 3, 1]])
    operands = table, ids, scales(9, 3), zero_points
    model, _ = microsoft_node("GatherBlockQuantized", *operands, fed=0, block_size=16, bits=bits)
    del model.graph.initializer[1]
    model.graph.input.append(onnx.helper.make_tensor_value_info("x1", 7, ("b", 3)))
    mod = assert_matches_onnxruntime(model, {"x1": ids}, target="cpu")
    assert ("dequantize_int4" in op_names(mod)) == (bits == 4)


def test_packed_weights_export(tmp_path):
    relayq.export.to_onnx(from_onnx(LAYERS["unsigned"])[0], tmp_path / "m.onnx")
    want = relayq.build(*from_onnx(LAYERS["unsigned"]), target="reference")(X)
    got = run_onnxruntime(onnx.load(tmp_path / "m.onnx"), {"x": X})["y"]
    np.testing.assert_allclose(got, want, atol=2e-5)
