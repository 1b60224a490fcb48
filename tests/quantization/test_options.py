"""Options, and the rows of `relayq.layers` that show their effect."""

import threading

import numpy as np
import pytest

import relayq
from relayq import ops, transform
from relayq.ir import assert_structural_equal
from support.graphs import module, op_names, weights
from support.hard_cases import CASES
from support.quantizing import (
    ROWS,
    dataset,
    dense,
    float_steps,
    outputs,
    precisions,
    realized,
    residual_network,
)

NAMED = module(
    "%x: float32[n, 2, 4, 4]",
    f"""
    %c = nn.conv(%x, {weights(2, 2, 1, 1)}) from Conv "stem[0]" "/stem/Conv"
    %act = nn.relu(%c) from Relu "act"
    %d = nn.conv(%act, {weights(2, 2, 3, 3)}) from Conv "stem0" "/block/Conv"
    %p = nn.max_pool(%d, window=[2, 2]) from MaxPool "p"
    %y = nn.dense(reshape(%p, shape=[<n>, 2]), {weights(3, 2)}) from Gemm "head"
    return %y
    """,
)


@pytest.mark.parametrize(
    ("options", "floats"),
    [
        ({}, []),
        ({"skip": "head"}, ["head"]),
        ({"skip": ["/block/Conv"]}, ["stem0"]),
        ({"skip": ["act"]}, ["stem[0]"]),
        ({"skip": ["stem[0]"]}, ["stem[0]"]),
        ({"skip": ["stem*"]}, ["stem[0]", "stem0"]),
        ({"skip": ["/stem/*", "h?ad"]}, ["stem[0]", "head"]),
        *(({"skip": [kind]}, ["stem[0]", "stem0"]) for kind in ("Conv", "nn.conv2d", "conv2d")),
        *(({"skip": [kind]}, ["head"]) for kind in ("Gemm", "nn.dense", "dense")),
        ({"skip": ["MaxPool"]}, []),
        ({"skip_conv_layers": [1]}, ["stem0"]),
        ({"skip_conv_layers": None, "skip_dense_layer": True}, ["head"]),
        ({"debug_enabled_ops": ["nn.dense", "add"]}, ["stem[0]", "stem0"]),
    ],
    ids=str,
)
def test_what_stays_float(options, floats):
    rows = relayq.layers(realized(NAMED, **options))
    assert [row.name for row in rows if row.precision == "float32"] == floats
    assert all(next(reversed(options)) in row.reason for row in rows if row.name in floats)


def test_an_operator_that_is_no_layer_can_be_skipped():
    assert "nn.max_pool" not in float_steps(realized(NAMED))
    assert "nn.max_pool" in float_steps(realized(NAMED, skip="nn.max_pool2d"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate_mod": "max"}, "did you mean 'calibrate_mode'"),
        ({"calibrate_mode": "kl_divergance"}, "did you mean 'kl_divergence'"),
        ({"weight_scale": 2}, "'max' or 'power2'"),
        ({"nbit_input": 12}, "nbit_input must be"),
        ({"nbit_activation": 16}, "must be 32"),
        ({"dtype_input": "uint8"}, "must be 'int8'"),
        ({"global_scale": 0}, "positive"),
        ({"global_scale": float("nan")}, "positive"),
        ({"per_channel": "no"}, "True or False"),
        ({"skip": [0]}, "list of strings"),
        ({"skip_conv_layers": [-1]}, "from 0"),
        ({"skip": ["haed"]}, "matches no layer.*did you mean 'head'"),
        ({"debug_enabled_ops": ["convolve"]}, "no operator"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.quantize(NAMED, dataset=dataset(NAMED), **options)


def test_blocks_nest_end_and_belong_to_their_thread():
    elsewhere = []
    with relayq.qconfig(symmetric=True, nbit_weight=7), relayq.qconfig(nbit_weight=4):
        thread = threading.Thread(target=lambda: elsewhere.append(relayq.current_qconfig()))
        thread.start()
        thread.join()
        assert (relayq.current_qconfig().symmetric, relayq.current_qconfig().nbit_weight) == (1, 4)
    assert elsewhere == [relayq.current_qconfig()]
    assert not relayq.current_qconfig().symmetric


def test_the_public_passes_in_order_are_quantize():
    mod = residual_network()
    feeds = dataset(mod)
    with relayq.qconfig(weight_scale="power2", calibrate_chunk_by=3, dtype_weight="int8"):
        passes = [transform.Simplify(), transform.Annotate(), transform.Calibrate(feeds)]
        whole = transform.Sequential(
            [*passes, transform.Realize(), transform.FoldConstant()], verify=True
        )
        assert_structural_equal(whole(mod), relayq.quantize(mod, dataset=feeds))
        simulation = relayq.quantize(mod, dataset=feeds, do_simulation=True)
    assert_structural_equal(transform.Sequential(passes)(mod), simulation)
    assert not any(name.startswith("qnn.") for name in op_names(simulation))


def test_rows_have_scales_and_work_and_survive_as_text():
    feeds = [np.random.default_rng(0).uniform(-1, 3, (5, 2, 4, 4))]
    qmod = relayq.quantize(NAMED, dataset=feeds, calibrate_mode="max", skip="head")
    for mod in (qmod, relayq.parse(str(qmod))):
        first, _, last = rows = relayq.layers(mod)
        assert [(row.op, row.macs) for row in rows] == [
            ("nn.conv2d", 5 * 16 * 4),
            ("nn.conv2d", 5 * 4 * 36),
            ("nn.dense", 5 * 6),
        ]
        assert first.input_scale == pytest.approx(np.ptp(feeds) / 255)
        assert first.input_zero_point == round(-feeds[0].min() / first.input_scale)
        largest = np.abs(NAMED.main.nodes[1].value).max((1, 2, 3))
        np.testing.assert_allclose(first.weight_scale, largest / 127, rtol=1e-3)
        assert (last.weight_scale, last.input_scale, last.input_zero_point) == (None,) * 3
        assert "'head' in skip" in repr(rows).splitlines()[-1]


def test_layers_built_by_hand_have_the_same_names_before_and_after():
    mod = residual_network()
    names = [row.name for row in relayq.layers(mod)]
    assert names == [*(f"conv2d_{index}" for index in range(5)), "dense_0"]
    qmod = relayq.quantize(mod, dataset=dataset(mod), skip="conv2d_3")
    assert [row.name for row in relayq.layers(qmod)] == names
    assert precisions(qmod).index("float32") == 3


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ("finfo_min_mask", ["nn.dense"] * 3 + ["nn.batch_matmul"] * 2 + ["nn.dense"]),
        ("lstm_between_dense", ["nn.dense", "nn.lstm", "nn.dense"]),
        ("if_branches", ["nn.conv2d"] * 4),
    ],
)
def test_each_layer_of_the_source_has_one_row(case, kinds):
    case = CASES[case]()
    qmod = relayq.quantize(*relayq.frontend.from_onnx(case.model), case.calibration)
    rows = relayq.layers(relayq.parse(str(qmod)))
    assert [row.op for row in rows] == kinds
    assert len({row.name for row in rows}) == len(rows)
    assert all(row.reason.endswith(".") and row.macs for row in rows)


@pytest.mark.parametrize(
    ("params", "body", "reason"),
    [
        (f"{ROWS}, %w: float32[2, 8]", "nn.dense(%x, %w)", "both computed at run time"),
        ("%x: float64[1, 1]", "nn.dense(%x, float64[1, 1](2))", "float64"),
        ("%x: float32[1, 1]", "nn.dense(%x, float32[2, 1](2, inf))", "NaN or infinity"),
    ],
)
def test_a_layer_that_cannot_be_integer_says_why(params, body, reason):
    [row] = relayq.layers(realized(module(params, body)))
    assert row.precision == "float32"
    assert reason in row.reason


@pytest.mark.parametrize("mode", ["enabled", "fully_integral"])
def test_the_three_partitions_chained_are_the_model(mode):
    mod = residual_network()
    feeds = dataset(mod)
    qmod = relayq.parse(str(relayq.quantize(mod, dataset=feeds, partition_conversions=mode)))
    assert not any("float" in node.dtype for node in qmod["quantized_main"].nodes)
    values = [feeds[0]["x"]]
    for name in ("quantize_inputs", "quantized_main", "dequantize_outputs"):
        values = ops.interpret(qmod[name], values)
    np.testing.assert_array_equal(values[0], outputs(qmod, feeds[:1])[0][0])


def test_fully_integral_names_the_float_operator():
    mod = module(ROWS, dense(f"nn.softmax({dense('%x')}, axis=1)", 1))
    with pytest.raises(relayq.Error, match=r"nn\.softmax"):
        relayq.quantize(mod, dataset=dataset(mod), partition_conversions="fully_integral")
