"""Each operator against MXNet itself."""

import json
import random

import numpy as np
import pytest

import relayq
from relayq.frontend.mxnet import from_mxnet
from support import sqnr_db
from support.mxnet_models import FLOAT_DB, assert_agrees, real_mxnet, run_symbol

mx = real_mxnet()

IMAGE, SEQUENCE = (2, 4, 7, 6), (5, 3, 4)
K3 = {"kernel": (3, 3), "num_filter": 6}
LENGTHS = np.float32([5, 1, 3])


def case(op, *inputs, **attrs):
    """An input is a shape, for normal noise, or an array. MXNet infers the weights' shapes."""
    words = [op, *(f"{key}={value}".replace(" ", "") for key, value in attrs.items())]
    return pytest.param(op, inputs or (IMAGE,), attrs, id="-".join(words))


def between(low, high, shape=(3, 8)):
    return np.random.default_rng(1).uniform(low, high, shape).astype("float32")


def whole(low, high, shape=(3, 8), seed=2):
    return np.random.default_rng(seed).integers(low, high, shape).astype("float32")


def boxes(*shape):
    start = np.random.default_rng(3).uniform(0, 0.5, (*shape, 2))
    return np.concatenate([start, start + between(0.2, 0.5, (*shape, 2))], -1).astype("float32")


DETECTIONS = np.concatenate(
    [whole(-1, 3, (2, 40, 1)), between(-0.2, 1, (2, 40, 1)), boxes(2, 40)], -1
)
REGIONS = np.concatenate([np.float32([[0], [1], [1], [0]]), boxes(4) * 12], 1)

WINDOWS = [
    case("Convolution", **K3),
    case("Convolution", **K3, stride=(2, 1), pad=(1, 2), dilate=(1, 2), num_group=2, no_bias=True),
    case("Convolution", kernel=(3, 3), num_filter=8, num_group=4),
    case("Convolution", (2, 3, 9), kernel=3, num_filter=2, pad=1),
    case("Convolution", (1, 2, 4, 5, 6), kernel=(2, 3, 2), num_filter=3),
    case("Deconvolution", **K3),
    case("Deconvolution", **K3, stride=(2, 3), pad=(1, 1), adj=(1, 2), num_group=2, no_bias=False),
    case("Deconvolution", **K3, dilate=(2, 2)),
    case("Deconvolution", (2, 3, 5), kernel=4, num_filter=2, stride=2),
    *(
        case("Pooling", pool_type=kind, pooling_convention=rule, kernel=k, stride=s, pad=p)
        for kind in ("max", "avg", "sum")
        for rule in ("valid", "full")
        for k, s, p in [
            ((3, 3), (2, 2), (0, 0)),
            ((3, 2), (2, 1), (1, 1)),
            ((2, 2), (2, 2), (1, 1)),
        ]
    ),
    case("Pooling", pool_type="avg", kernel=(3, 3), pad=(1, 1), count_include_pad=False),
    *(case("Pooling", pool_type="lp", p_value=p, kernel=(2, 2)) for p in (1, 2, 3)),
    *(case("Pooling", pool_type=kind, global_pool=True) for kind in ("max", "avg", "sum")),
    case("Pooling", kernel=(2, 2), layout="NHWC"),
    *(
        case(
            "Pooling_v1",
            pool_type=kind,
            pooling_convention=rule,
            kernel=(3, 2),
            stride=(2, 2),
            pad=p,
        )
        for kind in ("max", "avg", "sum")
        for rule, p in [("valid", (1, 1)), ("full", (0, 0)), ("full", (1, 0))]
    ),
    *(case("_contrib_AdaptiveAvgPooling2D", output_size=size) for size in (1, (3, 4))),
    case("UpSampling", scale=3, sample_type="nearest"),
    *(
        case("UpSampling", (1, 2, 4, 6), (1, 2, 2, 3), scale=2, sample_type="nearest", **mode)
        for mode in ({}, {"multi_input_mode": "sum"})
    ),
    *(
        case("UpSampling", IMAGE, (4, 1, k, k), scale=s, sample_type="bilinear", num_filter=4)
        for s, k in ((2, 4), (3, 5))
    ),
    case("_contrib_BilinearResize2D", height=10, width=4),
    case("_contrib_BilinearResize2D", height=10, width=4, align_corners=False),
    case("_contrib_BilinearResize2D", height=1, width=4, align_corners=False),
    case("_contrib_BilinearResize2D", height=3, width=3, scale_width=2.0),
    case("_contrib_BilinearResize2D", scale_height=1.5, scale_width=2.0),
    case("_contrib_BilinearResize2D", IMAGE, (2, 1, 9, 9), mode="like"),
]

LAYERS = [
    case("FullyConnected", num_hidden=5),
    case("FullyConnected", num_hidden=5, flatten=False, no_bias=True),
    case("dot", (2, 3, 4), (4, 5, 2)),
    case("dot", (4, 2, 3), (5, 2, 4), transpose_a=True, transpose_b=True),
    case("dot", (4,), (4,)),
    case("batch_dot", (2, 3, 4), (2, 4, 5)),
    case("batch_dot", (2, 4, 3), (2, 5, 4), transpose_a=True, transpose_b=True),
    case("_linalg_gemm2", (2, 3, 4), (2, 5, 4), transpose_b=True, alpha=0.5),
    case("Embedding", whole(-2, 12), input_dim=10, output_dim=4),
    case("BatchNorm"),
    case("BatchNorm", fix_gamma=False, eps=0.1, axis=-1),
    case("_contrib_SyncBatchNorm", key="norm", fix_gamma=False),
    case("LayerNorm"),
    case("LayerNorm", axis=1, eps=0.1),
    case("InstanceNorm"),
    case("GroupNorm", num_groups=2),
    *(case("L2Normalization", mode=mode) for mode in ("instance", "channel", "spatial")),
    case("LRN", nsize=3),
    case("LRN", nsize=5, alpha=2.0, beta=0.6, knorm=1.5),
    *(
        case("RNN", SEQUENCE, mode=mode, state_size=6, state_outputs=True, **shape)
        for mode in ("rnn_relu", "rnn_tanh", "gru", "lstm")
        for shape in ({"num_layers": 1}, {"num_layers": 2, "bidirectional": True})
    ),
    *(case(op, SEQUENCE) for op in ("SequenceMask", "SequenceLast", "SequenceReverse")),
    *(
        case(op, SEQUENCE, LENGTHS, use_sequence_length=True)
        for op in ("SequenceMask", "SequenceLast", "SequenceReverse")
    ),
    case("SequenceMask", (3, 5, 2), LENGTHS, use_sequence_length=True, axis=1, value=-2),
    case("SequenceLast", (3, 5, 2), LENGTHS, use_sequence_length=True, axis=1),
]

ACTIVATIONS = [
    *(case("Activation", act_type=a) for a in ("relu", "sigmoid", "tanh", "softrelu", "softsign")),
    *(case("LeakyReLU", act_type=a) for a in ("leaky", "prelu", "elu", "selu", "gelu")),
    case("LeakyReLU", IMAGE, (1,), act_type="prelu"),
    case("softmax"),
    case("softmax", axis=1, temperature=2.0),
    case("softmax", (3, 5), np.int32([5, 0, 2]), use_length=True),
    case("log_softmax", axis=2, temperature=0.5),
    *(case("SoftmaxActivation", mode=mode) for mode in ("instance", "channel")),
    case("SoftmaxOutput", (3, 8)),
    case("SoftmaxOutput", multi_output=True, use_ignore=True, normalization="valid"),
    case("SoftmaxOutput", preserve_shape=True),
    *(case(f"{kind}RegressionOutput") for kind in ("Linear", "Logistic", "MAE")),
    *map(case, ["hard_sigmoid", "Dropout", "BlockGrad", "identity", "MakeLoss", "relu", "sigmoid"]),
    case("SVMOutput", (3, 4)),
]

COMPARISONS = ["equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal"]
COMPARISONS += ["logical_and", "logical_or", "logical_xor"]
ARITHMETIC = [
    *map(case, ["abs", "arcsinh", "arctan", "cos", "cosh", "erf", "exp", "expm1", "negative"]),
    *map(
        case, ["reciprocal", "sin", "sinh", "softsign", "square", "tanh", "_contrib_div_sqrt_dim"]
    ),
    *(case(op, between(-1, 1)) for op in ("arccos", "arcsin", "arctanh", "tan")),
    *(
        case(op, between(1, 9))
        for op in ("arccosh", "log", "log10", "log1p", "log2", "rsqrt", "sqrt")
    ),
    *(
        case(op, np.arange(-3, 3, 0.25, dtype="float32"))
        for op in ("ceil", "fix", "floor", "logical_not", "round", "sign", "trunc")
    ),
    *(case(f"elemwise_{op}", IMAGE, IMAGE) for op in ("add", "sub", "mul", "div")),
    *(
        case(f"broadcast_{op}", between(0.5, 3), whole(-2, 3, (1, 8)))
        for op in ("add", "sub", "mul", "mod", "power", "maximum", "minimum", "hypot")
    ),
    *(case(f"broadcast_{op}", whole(0, 3), whole(0, 3, (1, 8), seed=4)) for op in COMPARISONS),
    *(case(f"_{op}_scalar", whole(0, 3), scalar=1) for op in COMPARISONS),
    *(
        case(f"_{op}_scalar", between(0.5, 3), scalar=1.5)
        for op in "plus minus rminus mul div rdiv mod rmod power rpower maximum minimum".split()  # noqa: SIM905
    ),
    case("add_n", IMAGE, IMAGE, IMAGE),
    case("clip", a_min=-0.5, a_max=1),
    case("where", whole(0, 2), (3, 8), (3, 8)),
    case("where", np.float32([1, 0, 2]), (3, 3), (3, 3)),
    case("Cast", between(-9, 9), dtype="int32"),
    case("ones_like"),
    case("shape_array"),
    case("size_array"),
    case("one_hot", whole(-1, 5), depth=4, on_value=2, off_value=-1),
    case("_contrib_arange_like", axis=2, start=1, step=0.5),
    case("_contrib_arange_like"),
    *(case(op, axis=(1, -1)) for op in ("sum", "mean", "max", "min", "prod", "norm")),
    case("sum"),
    case("mean", axis=1, exclude=True, keepdims=True),
    case("norm", ord=1, axis=1, keepdims=True),
    case("argmax", axis=-1),
    case("argmin", axis=1, keepdims=True),
    case("topk", k=3, axis=1, ret_typ="both"),
    case("topk", k=2, is_ascend=True, dtype="int32"),
    case("sort", axis=2),
    case("argsort", is_ascend=False),
]

MOVEMENT = [
    *(
        case("Reshape", shape=codes)
        for codes in [(0, -1), (-2,), (0, -3, -2), (0, -4, -1, 2, -2), (-1, 0, 3), (-3, -3)]
    ),
    case("Reshape", shape=(-1, 0), reverse=True),
    case("Reshape", target_shape=(4, 0, 3)),
    case("Reshape", target_shape=(9, 0), keep_highest=True),
    case("reshape_like", IMAGE, (8, 42)),
    case("reshape_like", IMAGE, (9, 2, 14), lhs_begin=1, lhs_end=-1, rhs_begin=1),
    case("Flatten"),
    case("expand_dims", axis=-2),
    case("squeeze", (2, 1, 3, 1), axis=1),
    case("transpose"),
    case("transpose", axes=(0, 2, 3, 1)),
    case("SwapAxis", dim1=1, dim2=3),
    case("depth_to_space", (2, 12, 3, 2), block_size=2),
    case("space_to_depth", (2, 3, 6, 4), block_size=2),
    case("Concat", IMAGE, (2, 1, 7, 6)),
    case("Concat", IMAGE, IMAGE, dim=-1),
    case("stack", IMAGE, IMAGE, axis=2),
    case("SliceChannel", num_outputs=3, axis=-1),
    case("SliceChannel", num_outputs=4, squeeze_axis=True),
    case("split_v2", indices_or_sections=(1, 5), axis=2),
    case("split_v2", indices_or_sections=2, axis=1),
    case("slice", begin=(None, 1, -2), end=(None, 3, None)),
    case("slice", begin=(0, None, 5), end=(2, None, 0), step=(None, -1, -2)),
    case("slice_axis", axis=-1, begin=-4, end=None),
    case("slice_like", IMAGE, (1, 9, 3, 2), axes=(2, -1)),
    case("slice_like", IMAGE, (1, 2, 3, 2)),
    case("Crop", h_w=(3, 2), offset=(1, 2)),
    case("Crop", IMAGE, (2, 1, 4, 3), center_crop=True),
    case("reverse", axis=(1, 3)),
    *(
        case("Pad", mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), constant_value=2)
        for mode in ("constant", "edge", "reflect")
    ),
    case("repeat", repeats=2, axis=-2),
    case("repeat", repeats=3),
    case("tile", reps=(2, 3)),
    case("tile", (2, 3), reps=(2, 1, 2)),
    case("broadcast_to", (2, 1, 3), shape=(0, 4, 3)),
    case("broadcast_axis", (2, 1, 1), axis=(1, 2), size=(2, 3)),
    case("broadcast_like", (2, 1, 7, 1), IMAGE),
    case("broadcast_like", (2, 1), IMAGE, lhs_axes=(1,), rhs_axes=(2,)),
    *(case("take", IMAGE, whole(-9, 9), axis=2, mode=mode) for mode in ("clip", "wrap")),
    *(case("pick", (3, 8, 5), whole(-2, 7), mode=mode) for mode in ("clip", "wrap")),
    case("pick", (3, 5, 8), whole(0, 5), axis=1, keepdims=True),
    case("gather_nd", IMAGE, whole(0, 2, (2, 5))),
]

DETECTION = [
    case("_contrib_MultiBoxPrior", sizes=(0.3, 0.6), ratios=(1, 2, 0.5)),
    case("_contrib_MultiBoxPrior", ratios=(2, 1), clip=True, steps=(0.1, 0.2), offsets=(0.3, 0.6)),
    case("_contrib_box_decode", (2, 9, 4), boxes(1, 9), std0=0.1, std2=0.2, clip=0.3),
    case("_contrib_box_decode", (2, 9, 4), boxes(1, 9), format="corner"),
    case("_contrib_box_nms", DETECTIONS),
    case("_contrib_box_nms", DETECTIONS[0], in_format="center", out_format="center"),
    case("_contrib_box_nms", DETECTIONS, id_index=0, topk=20, overlap_thresh=0.3, valid_thresh=0.1),
    case("_contrib_box_nms", DETECTIONS, id_index=0, background_id=1, force_suppress=True),
    case("_contrib_box_nms", DETECTIONS, valid_thresh=2),
    case("_contrib_ROIAlign", IMAGE, REGIONS, pooled_size=(2, 3), spatial_scale=0.5),
    case("_contrib_ROIAlign", IMAGE, REGIONS, pooled_size=(2, 2), spatial_scale=0.5, aligned=True),
]


def make(op, inputs, attrs):
    """The symbol, its feed and its parameters."""
    rng = np.random.default_rng(0)

    def noise(shape):
        return rng.normal(size=shape).astype("float32")

    feed = {f"x{n}": noise(v) if isinstance(v, tuple) else v for n, v in enumerate(inputs)}
    homes = {"_contrib_": mx.sym.contrib, "_linalg_": mx.sym.linalg, "_": mx.sym._internal}
    prefix = next((prefix for prefix in homes if op.startswith(prefix)), "")
    constructor = getattr(homes.get(prefix, mx.sym), op if prefix == "_" else op[len(prefix) :])
    symbol = constructor(*map(mx.sym.var, feed), **attrs)
    arguments, _, states = symbol.infer_shape(**{name: x.shape for name, x in feed.items()})
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    shapes = zip(names, arguments + states, strict=True)
    weights = {name: noise(shape) / 2 for name, shape in shapes if name not in feed}
    return (
        symbol,
        feed,
        {name: abs(w) if name.endswith("_var") else w for name, w in weights.items()},
    )


def imported(symbol, feed, weights, shapes=None):
    shapes = shapes or {name: x.shape for name, x in feed.items()}
    return from_mxnet(symbol, shapes, {name: x.dtype for name, x in feed.items()}, weights)


CASES = [*WINDOWS, *LAYERS, *ACTIVATIONS, *ARITHMETIC, *MOVEMENT, *DETECTION]


@pytest.mark.parametrize(("op", "inputs", "attrs"), CASES)
def test_an_operator_agrees_with_mxnet(op, inputs, attrs):
    symbol, feed, weights = make(op, inputs, attrs)
    model = assert_agrees(
        run_symbol(symbol, feed | weights), *imported(symbol, feed, weights), feed
    )
    assert [output.name for output in model.outputs] == symbol.list_outputs()


@pytest.mark.parametrize(("op", "inputs", "attrs"), CASES)
def test_an_operator_takes_symbolic_sizes(op, inputs, attrs):
    """The first axis of the data, and the sides of an image."""
    symbol, feed, weights = make(op, inputs, attrs)
    shapes = {name: x.shape for name, x in feed.items()}
    shapes["x0"] = ("n", *shapes["x0"][1:])
    if feed["x0"].shape == IMAGE and attrs.get("output_size", 1) == 1:
        shapes["x0"] = ("n", 4, "h", "w")
    assert_agrees(
        run_symbol(symbol, feed | weights), *imported(symbol, feed, weights, shapes), feed
    )


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        case("Deconvolution", **K3, stride=(2, 2), target_shape=(14, 11)),
        case("SoftmaxOutput"),
    ],
)
def test_where_mxnets_own_kernels_differ_the_documented_meaning_holds(op, inputs, attrs):
    """In float32 MXNet calls oneDNN, which gets these wrong; in float64 it cannot."""
    symbol, feed, weights = make(op, inputs, attrs)
    doubles = {name: value.astype("float64") for name, value in (feed | weights).items()}
    expected = [output.astype("float32") for output in run_symbol(symbol, doubles)]
    assert_agrees(expected, *imported(symbol, feed, weights), feed)


@pytest.mark.parametrize(
    "attrs", [{}, {"nms_topk": 12, "threshold": 0.6}, {"force_suppress": True, "clip": False}]
)
@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
def test_ssd_keeps_the_same_detections_in_the_same_rows(attrs, target):
    inputs = (between(0, 1, (2, 4, 30)), (2, 120), boxes(1, 30))
    symbol, feed, _ = make("_contrib_MultiBoxDetection", inputs, attrs)
    (expected,) = run_symbol(symbol, feed)
    actual = relayq.build(*imported(symbol, feed, {}), target=target, threads=1)(**feed)
    kept = expected[..., 0] >= 0
    assert 0 < kept.sum() < kept.size
    np.testing.assert_array_equal(actual[..., 0], expected[..., 0])
    assert sqnr_db(expected[kept], actual[kept]) >= FLOAT_DB


@pytest.mark.parametrize(
    "made",
    [
        lambda: mx.sym.zeros((1, 6)),
        lambda: mx.sym.ones((0, 6)),
        lambda: mx.sym.full((1, 6), 2.5),
        lambda: mx.sym.arange(6).reshape((1, 6)),
        lambda: mx.sym.arange(4, 1, -1, repeat=2).reshape((1, 6)),
    ],
)
def test_tensors_made_from_attributes(made):
    symbol, feed = mx.sym.var("x") + made(), {"x": between(1, 2, (1, 6))}
    assert_agrees(run_symbol(symbol, feed), *imported(symbol, feed, {}), feed)


def test_randomized_relu_takes_its_mean_slope():
    symbol, feed, _ = make("LeakyReLU", [IMAGE], {"act_type": "rrelu", "upper_bound": 0.5})
    assert_agrees(run_symbol(symbol[0], feed), *imported(symbol[0], feed, {}), feed)
    with pytest.raises(relayq.Error, match=r"result 1 of the LeakyReLU node .* does not give"):
        imported(symbol, feed, {})  # the random slopes


@pytest.mark.slow
def test_odd_attributes_and_shapes_raise_nothing_but_errors(tmp_path):
    odd = ["0", "-1", "-7", "99999999999", "None", "()", "(0,0)", "(-1,2,3)", "nan", "inf", "True"]
    rng, path, refused = random.Random(0), tmp_path / "odd-symbol.json", 0
    for each in CASES:
        symbol, feed, weights = make(*each.values)
        for _ in range(12):
            document, shapes = json.loads(symbol.tojson()), {n: x.shape for n, x in feed.items()}
            attrs = document["nodes"][-1].get("attrs")
            if attrs and rng.random() < 0.7:
                attrs[rng.choice(list(attrs))] = rng.choice(odd)
            else:
                shapes[rng.choice(list(feed))] = rng.choices([1, 4, "n"], k=rng.randrange(6))
            path.write_text(json.dumps(document))
            try:
                imported(path, feed, weights, shapes)
            except relayq.Error:
                refused += 1
    assert 0 < refused < 12 * len(CASES)
