"""The operators that ONNX Runtime's optimizers write, against ONNX Runtime."""

import numpy as np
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

X, GAIN, BIAS = normal(2, 5, 16), normal(16), normal(1, 16)[0]
IMAGE, FILTERS = normal(2, 4, 6, 5), normal(6, 2, 3, 3)
WINDOW = {"group": 2, "pads": [1, 0, 1, 1], "strides": [2, 1]}
WORDS, PLACES, SEGMENTS = normal(9, 16), normal(7, 16), normal(2, 16)
IDS = np.int32([[1, 8, 3, 0, 2], [4, 4, 7, 1, 0]])
FLAGS = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
QKV, QKV_BIAS = normal(16, 48) / 4, normal(48)
PAST, OTHER_PAST, LONG_FLAGS = (
    normal(2, 4, 3, 4),
    -(normal(2, 4, 3, 4) ** 2),
    np.pad(FLAGS, [(0, 0), (3, 0)], constant_values=1),
)
KEYS, VALUES = normal(2, 7, 16), normal(2, 7, 24)
COS, SIN = np.cos(normal(12, 8)), np.sin(normal(12, 8))


def codes(x, dtype):
    return (np.clip(x * 40, -63, 63) + (dtype == np.uint8) * 128).astype(dtype)


def case(op_type, *operands, **attrs):
    return pytest.param(op_type, operands, attrs, id=op_type)


def fused_conv(kind, *params):
    more = {"activation_params": params} if params else {}
    return case("FusedConv", IMAGE, FILTERS, normal(6), activation=kind, **more, **WINDOW)


def fused_gemm(kind, **params):
    more = {f"activation_{key}": value for key, value in params.items()}
    operands = X[0], normal(3, 16), normal(3)
    return case("FusedGemm", *operands, transB=1, alpha=0.5, beta=2.0, activation=kind, **more)


def attention(*operands, **attrs):
    return case("Attention", X, QKV, QKV_BIAS, *operands, num_heads=4, **attrs)


def multi_head(*operands, **attrs):
    return case("MultiHeadAttention", X, *operands, num_heads=4, **attrs)


CASES = [
    case("Gelu", X),
    case("BiasGelu", X, BIAS),
    case("FastGelu", X),
    case("FastGelu", X, BIAS),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    *map(fused_conv, ("Relu", "Tanh", "Sigmoid")),
    fused_conv("LeakyRelu", 0.2),
    fused_conv("Clip", -1.0, 2.0),
    fused_conv("HardSigmoid", 0.1, 0.4),
    case("FusedConv", IMAGE, FILTERS, None, normal(2, 6, 3, 4), activation="Relu", **WINDOW),
    *map(fused_gemm, ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
    *(fused_gemm(kind, alpha=0.3) for kind in ("LeakyRelu", "Elu", "ThresholdedRelu")),
    fused_gemm("HardSigmoid", alpha=0.3, beta=0.4),
    fused_gemm("Selu", alpha=1.3, gamma=0.9),
    case("FusedMatMul", X, normal(3, 16), transB=1, alpha=0.25),
    case("FusedMatMul", X, normal(2, 5, 3), transA=1),
    case("FusedMatMul", normal(3, 2, 4, 5), normal(5, 2, 4, 6), transBatchA=1, transBatchB=1),
    case("FusedMatMul", normal(5, 2, 4, 3), normal(2, 4, 6, 5), transBatchA=1, transA=1, transB=1),
    case("SkipLayerNormalization", X, X[::-1], GAIN),
    case("SkipLayerNormalization", X, X[0], GAIN, BIAS, -GAIN, epsilon=0.1, outputs=[0, 3]),
    case("SkipSimplifiedLayerNormalization", X, X[::-1], GAIN),
    case("SkipSimplifiedLayerNormalization", X, X[:1], GAIN, BIAS, epsilon=0.1, outputs=[0, 3]),
    case("EmbedLayerNormalization", IDS, None, WORDS, PLACES, None, GAIN, BIAS, outputs=[0, 1]),
    case(
        "EmbedLayerNormalization",
        IDS,
        IDS % 2,
        WORDS,
        PLACES,
        SEGMENTS,
        GAIN,
        BIAS,
        FLAGS,
        IDS[:1] % 7,
        epsilon=0.1,
        outputs=[0, 1, 2],
    ),
    case(
        "QEmbedLayerNormalization",
        IDS,
        IDS % 2,
        *(codes(x, np.uint8) for x in (WORDS, PLACES, SEGMENTS, GAIN, BIAS)),
        FLAGS,
        *np.float32([0.02, 0.03, 0.01, 0.04, 0.05]),
        *np.uint8([128, 120, 130, 99, 140]),
        outputs=[0, 1],
    ),
    attention(),
    attention(np.int32([5, 2])),
    attention(np.int32([5, 4, 1, 2])),
    attention(FLAGS, scale=0.3, mask_filter_value=-2.0),
    attention(np.int32(normal(2, 5, 5) > -1), None, normal(1, 4, 5, 5)),
    attention(unidirectional=1),
    attention(LONG_FLAGS, np.stack([PAST, OTHER_PAST]), unidirectional=1, outputs=[0, 1]),
    case(
        "Attention", X, normal(16, 56) / 4, normal(56), num_heads=4, qkv_hidden_sizes=[16, 16, 24]
    ),
    case(
        "QAttention",
        codes(X, np.uint8),
        codes(QKV, np.int8),
        QKV_BIAS,
        np.float32(0.02),
        np.abs(QKV_BIAS) / 40,
        FLAGS,
        np.uint8(120),
        np.zeros(48, np.int8),
        num_heads=4,
    ),
    case(
        "QAttention",
        codes(X, np.uint8),
        codes(QKV, np.uint8),
        QKV_BIAS,
        np.float32(0.02),
        np.float32(0.03),
        None,
        np.uint8(120),
        np.uint8(125),
        np.stack([PAST, OTHER_PAST]),
        num_heads=4,
        unidirectional=1,
        outputs=[0, 1],
    ),
    multi_head(KEYS, VALUES),
    multi_head(KEYS, VALUES, normal(56), np.int32([7, 3]), scale=0.2),
    multi_head(KEYS, VALUES, None, np.int32(normal(2, 7) > -1), normal(2, 1, 5, 7)),
    multi_head(-X, X, unidirectional=1),
    multi_head(PAST, OTHER_PAST, QKV_BIAS),
    multi_head(
        -X, X**2, QKV_BIAS, LONG_FLAGS, None, PAST, OTHER_PAST, unidirectional=1, outputs=[0, 1, 2]
    ),
    case("RotaryEmbedding", normal(2, 5, 32), np.int64(IDS), COS, SIN),
    case("RotaryEmbedding", normal(2, 5, 32), np.int64([3]), COS, SIN, interleaved=1),
    case("RotaryEmbedding", normal(2, 3, 5, 16), np.int64(IDS), COS, SIN),
    case(
        "RotaryEmbedding",
        normal(2, 5, 48),
        np.int64(IDS),
        COS,
        SIN,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
]


@pytest.mark.parametrize(("op_type", "operands", "attrs"), CASES)
def test_an_operator_matches_onnxruntime(op_type, operands, attrs):
    mod = assert_matches_onnxruntime(*microsoft_node(op_type, *operands, **attrs))
    assert ("nn.attention" in op_names(mod)) == op_type.endswith("Attention")


def result(model, feed):
    return relayq.build(*from_onnx(model), target="reference").run(feed)["y0"]


@pytest.mark.parametrize(
    ("op_type", "operands", "attrs", "standard"),
    [
        ("BiasAdd", (X, BIAS, -X / 2), {}, "y = Sum(x, c0, c1)"),
        (
            "GemmFastGelu",
            (X, QKV, QKV_BIAS),
            {},
            'a = MatMul(x, c0) b = Add(a, c1) y = Gelu<approximate = "tanh">(b)',
        ),
        (
            "BiasSplitGelu",
            (X, BIAS),
            {},
            """s = Add(x, c0) a, b = Split<axis = 2, num_outputs = 2>(s)
            g = Gelu(b) y = Mul(a, g)""",
        ),
        (
            "NhwcConv",
            (IMAGE, normal(3, 2, 3, 5), normal(3)),
            {"strides": [2, 1]},
            """a = Transpose<perm = [0, 3, 1, 2]>(x) w = Transpose<perm = [0, 3, 1, 2]>(c0)
            b = Conv<strides = [2, 1]>(a, w, c1) y = Transpose<perm = [0, 2, 3, 1]>(b)""",
        ),
        (
            "GroupNorm",
            (IMAGE, GAIN[:4], BIAS[:4]),
            {"groups": 2, "activation": 0, "channels_last": 0},
            "y = GroupNormalization<num_groups = 2>(x, c0, c1)",
        ),
        (
            "SkipGroupNorm",
            (normal(2, 3, 2, 16), GAIN, BIAS, normal(2, 1, 1, 16), -GAIN),
            {"groups": 4, "activation": 1},
            """s = Sum(x, c2, c3) a = Transpose<perm = [0, 3, 1, 2]>(s)
            n = GroupNormalization<num_groups = 4>(a, c0, c1) g = Sigmoid(n) b = Mul(n, g)
            y = Transpose<perm = [0, 2, 3, 1]>(b)""",
        ),
    ],
)
def test_an_operator_for_gpus_matches_its_standard_spelling(op_type, operands, attrs, standard):
    x, stored = operands[0], {f"c{n}": value for n, value in enumerate(operands[1:])}
    plain = parse_onnx(f"g (float{list(x.shape)} x) => (float[] y) {{ {standard} }}", 21, **stored)
    got = result(*microsoft_node(op_type, *operands, **attrs))
    np.testing.assert_allclose(got, run_onnxruntime(plain, {"x": x})["y"], rtol=1e-4, atol=2e-5)


def test_packed_heads_give_what_separate_ones_do():
    parts = X, -X, X**2
    packed = np.stack([x.reshape(2, 5, 4, 4) for x in parts], 3)
    want = run_onnxruntime(*microsoft_node("MultiHeadAttention", *parts, num_heads=4))["y0"]
    for operands in [packed], [X, packed[:, :, :, 1:]]:
        got = result(*microsoft_node("MultiHeadAttention", *operands, num_heads=4))
        np.testing.assert_allclose(got, want, atol=2e-5)


def grouped(tokens=3, held=4, lengths=(7,), packed=False, more=(), **attrs):
    """Four heads of 16 features in two groups. Lengths and the past are given at run time."""
    batch = len(lengths)
    parts = np.split(normal(batch, tokens, 128), [64, 96], 2)
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    past = [None, None] if held is None else list(normal(2, batch, 2, held, 16))
    if held is not None:  # ONNX Runtime clears what lies beyond a sample's tokens
        is_held = np.arange(held)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - tokens
        past = [x * is_held for x in past]
    total = np.int32(attrs.pop("total", max(lengths)))
    operands = *parts, *past, np.int32(lengths) - 1, total, *more
    return microsoft_node(
        "GroupQueryAttention",
        *operands,
        fed=7,
        outputs=[0, 1, 2],
        num_heads=4,
        kv_num_heads=2,
        **attrs,
    )


ROTARY = {"more": (COS, SIN), "do_rotary": 1}
GROUPED = {
    "chunk": {},
    "no past": {"held": None, "lengths": (3, 3)},
    "prompt": {"held": 0, "lengths": (3, 3), **ROTARY},
    "ragged step": {"tokens": 1, "lengths": (5, 2, 4), **ROTARY},
    "buffer": {"held": 10, "lengths": (6,), **ROTARY},
    "prompt in a buffer": {"held": 10, "lengths": (3,), **ROTARY},
    "packed": {"packed": True, "scale": 0.1, **ROTARY},
    "interleaved": {"rotary_interleaved": 1, **ROTARY},
    "window": {"local_window_size": 2},
    "softcap": {"softcap": 0.7, "more": (None, None, None, normal(1, 4, 3, 7))},
    "positions": {"do_rotary": 1, "more": (COS, SIN, np.int64([[9, 2, 5]]))},
    "first positions": {
        "held": 0,
        "lengths": (3,),
        "do_rotary": 1,
        "more": (COS, SIN, np.int64([[4, 2, 5]])),
    },
    "smooth": {"smooth_softmax": 1},
    "sinks": {"softcap": 2.0, "more": (None, None, None, None, normal(4))},
    "both ways": {"causal": 0},
}


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_attention_matches_onnxruntime(name):
    target = "cpu" if name == "ragged step" else "reference"
    assert_matches_onnxruntime(*grouped(**GROUPED[name]), target=target)


def test_a_padded_prompt_matches_where_it_has_tokens():
    model, feed = grouped(held=0, lengths=(3, 2), **ROTARY)
    real = np.arange(3) < [[3], [2]]
    want = run_onnxruntime(model, feed)["y0"]
    np.testing.assert_allclose(result(model, feed)[real], want[real], atol=2e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (grouped(lengths=(9,)), "a total length beyond its past"),
        (grouped(held=10, total=5), "out of range"),
        (grouped(k_quant_type="PER_TENSOR"), "a quantized cache"),
        (grouped(sliding_window_cache=1), "sliding_window_cache"),
        (microsoft_node("Attention", X, QKV, num_heads=4, do_rotary=1), "do_rotary"),
        (microsoft_node("Attention", X, QKV, num_heads=4, novel=1), "novel"),
        (microsoft_node("Attention", X, QKV, None, np.zeros(8, np.int32), num_heads=4), "a mask"),
        (
            microsoft_node("MultiHeadAttention", X, KEYS, KEYS, num_heads=4, unidirectional=1),
            "is unidirectional",
        ),
        (microsoft_node("FusedConv", IMAGE, FILTERS, group=2, activation="Exp"), "'Exp'"),
    ],
)
def test_what_cannot_be_computed_is_refused(model, message):
    with pytest.raises(relayq.Error, match=message):
        result(*model)


def test_a_fused_encoder_becomes_int8():
    model = parse_onnx(
        """g (int32[b, n] ids, int32[b, n] mask) => (float[] y) {
            h, lengths = com.microsoft.EmbedLayerNormalization(
                ids, "", words, places, "", gain, bias, mask)
            a = com.microsoft.Attention<num_heads = 4>(h, qkv, qkv_bias, lengths)
            p = MatMul(a, w)  y = com.microsoft.SkipLayerNormalization(p, h, gain, bias, bias) }""",
        words=WORDS, places=PLACES, gain=GAIN, bias=BIAS,
        qkv=QKV / 2, qkv_bias=QKV_BIAS, w=normal(16, 16) / 4,
    )  # fmt: skip
    *seen, feed = ({"ids": (IDS + n) % 9, "mask": FLAGS} for n in range(6))
    qmod = relayq.quantize(*from_onnx(model), seen)
    assert [x.precision for x in relayq.layers(qmod) if x.op == "nn.dense"] == ["int8"] * 2
    got = relayq.build(qmod, target="reference").run(feed)["y"]
    assert sqnr_db(run_onnxruntime(model, feed)["y"], got) > 30


def test_a_file_in_one_processors_layout_is_refused_with_the_way_out():
    model = parse_onnx("g (float[1, 16, 2, 2] x) => (y) { y = Relu(x) }")
    model.graph.node[0].op_type, model.graph.node[0].domain = "ReorderInput", "com.microsoft.nchwc"
    with pytest.raises(relayq.Error, match=r"ReorderInput \(1x\).*ORT_ENABLE_EXTENDED"):
        from_onnx(model)
