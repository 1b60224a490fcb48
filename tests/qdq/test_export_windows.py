"""Pools and convolutions of every geometry mean the same to a default ONNX Runtime session."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper

import relayq
from support import qdq, run_onnxruntime, seeds, sqnr_db
from support.onnx_models import normal, one_node
from support.quantizing import realized

CHANNELS = 8
KINDS = ["MaxPool", "AveragePool", "Conv", "ConvTranspose"]
HALVING = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}
# Each of these was once refused, wrong, or more than ONNX Runtime would load.
HARD = [
    ("AveragePool", {**HALVING, "count_include_pad": 1}),
    ("AveragePool", {**HALVING, "count_include_pad": 1, "pads": [0, 1, 0, 0]}),
    ("AveragePool", {"kernel_shape": [2, 2], "dilations": [2, 2]}),
    ("MaxPool", {"kernel_shape": [2, 2], "dilations": [3, 3], "auto_pad": "SAME_UPPER"}),
    ("MaxPool", {**HALVING, "kernel_shape": [2, 3], "pads": [1, 1, 1, 1]}),
]


def random_window(kind, rng):
    """Attributes, and the spatial sizes of two inputs that the window fits."""
    rank = rng.choice([1, 2, 2, 3])
    taps, strides = rng.integers(1, 4, (2, rank))
    dilations = rng.integers(1, rng.choice([2, 2, 4]), rank)
    attrs = {"kernel_shape": taps, "strides": strides, "dilations": dilations}
    padding = rng.choice(["none", "narrow", "narrow", "wide", "SAME_UPPER", "SAME_LOWER"])
    if padding.startswith("SAME"):
        attrs["auto_pad"] = str(padding)
    elif padding != "none":
        attrs["pads"] = rng.integers(0, np.tile(taps, 2) + 2 * (padding == "wide"))
    if kind.endswith("Pool"):
        attrs["ceil_mode"] = rng.integers(2)
    else:
        attrs["group"] = rng.choice([1, 2, CHANNELS])
    # The front end refuses an overhang whose divisor the specification leaves open.
    if kind == "AveragePool" and not (attrs["ceil_mode"] and dilations.max() > 1):
        attrs["count_include_pad"] = rng.integers(2)
    least = (taps - 1) * dilations + 1
    if kind == "ConvTranspose":
        attrs["output_padding"], least = rng.integers(0, strides), 9
    spaces = (least + rng.integers(0, 5, (2, rank))).tolist()
    return {name: np.asarray(value).tolist() for name, value in attrs.items()}, spaces


def between_layers(kind, attrs, shape):
    groups, point = attrs.get("group", 1), (1,) * (len(shape) - 2)
    weights = {
        "mix": normal(CHANNELS, CHANNELS, *point) / 3,
        "filters": normal(CHANNELS, CHANNELS // groups, *attrs["kernel_shape"]),
        "bias": normal(CHANNELS),
    }
    operands = ["filters", "bias"] if "Conv" in kind else []
    nodes = [
        helper.make_node("Conv", ["x", "mix"], ["a"]),
        helper.make_node(kind, ["a", *operands], ["b"], **attrs),
        # A maximum of padding alone is minus infinity, which no layer can take.
        helper.make_node("Max", ["b", "floor"], ["c"]),
        helper.make_node("Conv", ["c", "mix"], ["y"]),
    ]
    if kind != "MaxPool" or not may_miss_the_data(attrs):
        nodes[2] = helper.make_node("Identity", ["b"], ["c"])
    stored = map(numpy_helper.from_array, [*weights.values(), np.float32(-2)], [*weights, "floor"])
    inputs = [helper.make_tensor_value_info("x", 1, shape)]
    graph = helper.make_graph(nodes, "g", inputs, [helper.make_empty_tensor_value_info("y")])
    graph.initializer.extend(stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])


def may_miss_the_data(attrs):
    pairs = zip(attrs.get("pads", ()), itertools.cycle(attrs["kernel_shape"]))
    return any(pad >= taps for pad, taps in pairs)


def assert_exports(kind, attrs, spaces, path):
    """With more than one of `spaces`, the sizes are symbolic."""
    free = [f"size{axis}" for axis in range(len(spaces[0]))]
    model = between_layers(kind, attrs, [2, CHANNELS, *(free if spaces[1:] else spaces[0])])
    feeds = [feed for space in spaces for feed in qdq.samples(2, CHANNELS, *space, count=2)]
    mod, params = relayq.frontend.from_onnx(model)
    mod = relayq.transform.BindParams(params)(mod)
    relayq.export.to_onnx(mod, path)
    assert qdq.agreement(mod, path, feeds) >= 100
    qmod = realized(relayq.transform.Simplify()(mod), feeds, calibrate_mode="max")
    assert {row.precision for row in relayq.layers(qmod)} == {"int8"}
    relayq.export.to_onnx(qmod, path)
    # An average is often a tie between two codes, and either is right.
    assert qdq.agreement(qmod, path, feeds) >= (36 if kind == "AveragePool" else 45)
    assert qdq.scales(relayq.frontend.from_onnx(path)[0]) == qdq.scales(qmod)
    return qmod, feeds


@pytest.mark.parametrize("spaces", [[(5, 5)], [(5, 6)], [(5, 6), (8, 7)]], ids=str)
@pytest.mark.parametrize(("kind", "attrs"), HARD)
def test_hard_pools(kind, attrs, spaces, tmp_path):
    assert_exports(kind, attrs, spaces, tmp_path / "model.onnx")


@pytest.mark.parametrize("seed", seeds(10, 60))
@pytest.mark.parametrize("kind", KINDS)
def test_random_windows(kind, seed, tmp_path):
    attrs, spaces = random_window(kind, np.random.default_rng([seed, KINDS.index(kind)]))
    assert_exports(kind, attrs, spaces[: 1 + seed % 2], tmp_path / "model.onnx")


def test_padding_that_counts_in_an_average_is_zero_in_openvino_too(tmp_path):
    attrs = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}
    qmod, (feed, _) = assert_exports("AveragePool", attrs, [(5, 5)], tmp_path / "model.onnx")
    theirs, _ = qdq.compile_with_openvino(tmp_path / "model.onnx")
    assert sqnr_db(relayq.build(qmod, target="reference")(**feed), theirs(feed)[0]) >= 36


def test_a_strided_projection_of_any_size_stays_integer(tmp_path):
    attrs = {"kernel_shape": [1, 1], "strides": [2, 2], "auto_pad": "SAME_UPPER"}
    assert_exports("Conv", attrs, [(5, 6), (8, 7)], tmp_path / "model.onnx")
    assert qdq.onnxruntime_operators(tmp_path / "model.onnx")["QLinearConv"] == 2


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int8"])
def test_the_maximum_of_padding_alone_is_the_lowest_value(dtype, tmp_path):
    x = np.abs(normal(1, 2, 4, 3) * 30).astype(dtype)
    model, feed = one_node("MaxPool", x, kernel_shape=[2, 2], pads=[2, 0, 0, 3])
    mod, _ = relayq.frontend.from_onnx(model)
    relayq.export.to_onnx(mod, tmp_path / "model.onnx")
    (theirs,) = run_onnxruntime(tmp_path / "model.onnx", feed).values()
    ours = relayq.build(mod, target="reference")(x)
    assert (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape)
    np.testing.assert_array_equal(theirs, ours)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_common_pool_that_rounds_up_stays_one_integer_operator(kind, tmp_path):
    model = between_layers(kind, {**HALVING, "kernel_shape": [3, 3]}, [2, CHANNELS, "h", "w"])
    qmod = relayq.quantize(*relayq.frontend.from_onnx(model), qdq.samples(2, CHANNELS, 8, 8))
    relayq.export.to_onnx(qmod, tmp_path / "model.onnx")
    fused = qdq.onnxruntime_operators(tmp_path / "model.onnx")
    assert (fused["MaxPool"] + fused["QLinearAveragePool"], fused["QuantizeLinear"]) == (1, 1)
