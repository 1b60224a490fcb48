"""What Realize makes of simulated quantization."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import assert_structural_equal
from relayq.ops import qnn
from relayq.passes.lowering import UnpackWeights
from relayq.passes.quantization.realization.realize import Realize
from support.graphs import module, op_names, weights
from support.hard_cases import Net
from support.quantizing import (
    IMAGE,
    ROWS,
    agreement_db,
    calibrated,
    conv,
    dataset,
    dense,
    float_steps,
    nodes_of,
    outputs,
    realized,
    residual_network,
)

VECTOR = "%x: float32[1, 2]"
WEIGHTS = (
    "simulated_quantize(float32[2, 2](0.25, -0.5, 1, 2), float32[](0.25), uint8[](0), "
    'kind="weight", bounds=[-127, 127])'
)
LAYER = f"add(nn.dense(simulated_quantize(%x, 0.5, uint8[](3)), {WEIGHTS}), float32[2](1, -2))"
INTEGER_LAYER = """add(qnn.dense(qnn.quantize(%x, 0.5, uint8[](3)), int8[2, 2](1, -2, 4, 8),
    zero_point=3, input_scale=0.5, weight_scale=float32[](0.25)), int32[2](8, -16))"""
SCALE_MODES = [
    {},
    {"calibrate_mode": "max", "rounding": "TONEAREST"},
    {"per_channel": False, "symmetric": True},
    {"weight_scale": "power2"},
    {"weight_scale": "power2", "per_channel": False, "calibrate_mode": "mse"},
    {"weight_scale": "power2", "activation_scale": "max"},
    {"activation_scale": "power2"},
]


def test_a_last_layer_dequantizes_straight_from_its_accumulator():
    expected = f"qnn.dequantize({INTEGER_LAYER}, float32[2](0.125, 0.125))"
    assert_structural_equal(Realize()(module(VECTOR, LAYER)), module(VECTOR, expected))


def test_bias_clamp_and_rescale_become_one_shift():
    before = f"simulated_quantize(clip({LAYER}, a_min=0.0, a_max=6.0), 1.0, uint8[](10))"
    codes = f"""qnn.requantize({INTEGER_LAYER}, int32[2](0, 0), int32[2](3, 3), zero_points=[0],
        out_zero_point=10, out_scale=1.0, bounds=[10, 16], method="shift")"""
    after = Realize(weight_scale="power2")(module(VECTOR, before))
    assert_structural_equal(
        after, module(VECTOR, f"qnn.dequantize({codes}, float32[](1), zero_point=10)")
    )


def test_a_graph_with_no_quantizers_is_left_alone():
    mod = residual_network()
    assert Realize()(mod).main is mod.main


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 2, 0, -1, 1]),
        ({"rounding": "TONEAREST"}, [1, 2, -1, -2, 1]),
        ({"weight_scale": "power2"}, [1, 2, 0, -1, 1]),
        ({"weight_scale": "power2", "rounding": "TONEAREST"}, [1, 2, -1, -2, 1]),
        ({"weight_scale": "power2", "round_for_shift": False}, [0, 1, -1, -2, 0]),
    ],
)
def test_ties(options, expected):
    text = "simulated_quantize(simulated_quantize(%x, 0.25, uint8[](99)), 1.0, uint8[](50))"
    mod = Realize(**options)(module("%x: float32[5]", text))
    x = np.array([0.5, 1.5, -0.5, -1.5, 0.75], np.float32)
    assert ops.interpret(mod.main, [x])[0].tolist() == expected


@pytest.mark.parametrize("options", SCALE_MODES, ids=str)
def test_a_residual_network_is_integer_throughout_and_as_simulated(options, monkeypatch):
    monkeypatch.setattr("relayq.tuning.tuner.DEFAULT_DB", 0)  # every layer keeps its first format
    mod = residual_network()
    simulation = calibrated(mod, **options)
    qmod = Realize(**options)(simulation)
    assert float_steps(qmod) == ["qnn.dequantize"]
    # One rescale for each convolution, and one for the average: none for adds, pools or reshapes.
    assert len(nodes_of(qmod, qnn.requantize)) == 6
    assert agreement_db(mod, qmod) > 30
    assert agreement_db(simulation, qmod) > 42


def test_with_power2_every_scale_is_a_power_of_two_and_every_rescale_a_shift():
    qmod = realized(residual_network(), weight_scale="power2")
    rescales = nodes_of(qmod, qnn.requantize)
    scales = [node.attrs["out_scale"] for node in rescales]
    scales += [s for row in relayq.layers(qmod) for s in (row.input_scale, *row.weight_scale)]
    assert set(np.frexp(scales)[0]) == {0.5}
    assert {node.attrs["method"] for node in rescales} == {"shift"}


@pytest.mark.parametrize("options", SCALE_MODES[:5], ids=str)
def test_rescales_fit_32_bit_lanes(options):
    lowered = relayq.transform.LowerRescales()(realized(residual_network(), **options))
    assert "int64" not in {node.dtype for node in lowered.main.nodes}


def test_multipliers_are_exact_and_shifts_as_large_as_fit():
    qmod = realized(module(IMAGE, conv(conv("%x"), 1)), calibrate_mode="max")
    [rescale], layer = nodes_of(qmod, qnn.requantize), nodes_of(qmod, qnn.conv)[0]
    total, multiplier, shift = rescale.inputs
    ratio = layer.attrs["input_scale"] * layer.attrs["weight_scale"] / rescale.attrs["out_scale"]
    np.testing.assert_allclose((multiplier.value / 2.0**shift.value).ravel(), ratio, rtol=1e-6)

    signs = layer.inputs[1].value.reshape(4, 4) > 0
    extremes = np.concatenate([signs, ~signs]).astype(np.uint8).reshape(8, 4, 1, 1) * 255
    sums = layer.op.evaluate(extremes, layer.inputs[1].value, **layer.attrs) + total.inputs[1].value
    room = (rescale.attrs["out_zero_point"] + 0.5) * 2.0**shift.value
    peak = np.abs(sums * multiplier.value).max(0) + room
    assert ((peak > 0.99 * 2**30) & (peak < 2**31)).all()


@pytest.mark.parametrize("options", SCALE_MODES, ids=str)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.filterwarnings("ignore:the calibration inputs are constant")
def test_a_long_sum_cannot_overflow(options, last):
    x = relayq.var("x", shape=(1, 100_000))
    y = relayq.nn.dense(x, relayq.const(np.outer([1e-5, -3e-5], np.ones(100_000)), "float32"))
    mod = relayq.IRModule.from_expr(
        y if last else relayq.nn.dense(y, relayq.const(np.eye(2), "f4"))
    )
    feeds = [{"x": np.full((1, 100_000), value, np.float32)} for value in (1, 0.8)]
    qmod = realized(mod, feeds, **options)
    assert nodes_of(qmod, qnn.dense)
    assert agreement_db(mod, qmod, feeds) > 30


@pytest.mark.parametrize("options", SCALE_MODES, ids=str)
@pytest.mark.parametrize("bias", ["-1e9", "-inf", "-3.4e38"])
def test_a_bias_that_silences_one_channel_costs_the_others_nothing(options, bias):
    masked = f"nn.relu(add(nn.dense(%x, {weights(3, 8)}), float32[3](0.5, {bias}, 1)))"
    mod = module(ROWS, dense(masked, inputs=3))
    qmod = realized(mod, **options)
    assert len(nodes_of(qmod, qnn.dense)) == 2
    assert agreement_db(mod, qmod) > 30


@pytest.mark.parametrize(
    "function",
    [
        "sigmoid(%y)",
        "multiply(%y, sigmoid(%y))",
        "multiply(multiply(%y, clip(add(%y, 3.0), a_min=0.0, a_max=6.0)), 0.16667)",
        "where(less(%y, 0.0), subtract(exp(%y), 1.0), %y)",
    ],
)
def test_a_pointwise_function_of_codes_is_one_table(function):
    mod = module(IMAGE, f"%y = {conv('%x')}  return {conv(function, 1)}")
    qmod = realized(mod, weight_scale="power2")
    assert op_names(qmod)[3:6] == ["qnn.requantize", "qnn.lookup", "qnn.conv"]
    assert float_steps(qmod) == ["qnn.dequantize"]
    assert agreement_db(mod, qmod) > 28


@pytest.mark.parametrize("options", [{"weight_scale": "power2"}, {"calibrate_mode": "max"}])
@pytest.mark.parametrize(
    "step",
    [
        f"multiply(%y, sigmoid({conv('mean(%y, axes=[2, 3])', 2)}))",
        f"nn.relu(add(multiply(%y, {weights(4, 1, 1)}), {weights(4, 1, 1, seed=1)}))",
        f"subtract(%y, {conv('%y', 2)})",
        f"add(nn.leaky_relu({conv('%y', 2)}, alpha=0.1), %y)",
        "nn.avg_pool(%y, window=[2, 2])",
    ],
    ids=["gate", "batch norm", "difference", "darknet", "average"],
)
def test_an_integer_network_stays_integer(step, options):
    mod = module(IMAGE, f"%y = {conv('%x')}  return {conv(step, 1)}")
    qmod = realized(mod, **options)
    assert float_steps(qmod) == ["qnn.dequantize"]
    assert agreement_db(mod, qmod) > 25


@pytest.mark.parametrize("value", [0.0, 9.0, -20.0])
def test_padding_gets_the_code_of_its_value(value):
    padding = f"pad_width=[[0, 0], [0, 0], [1, 1], [2, 0]], pad_value={value}"
    mod = module(IMAGE, conv(f"nn.pad({conv('%x')}, {padding})", 1))
    qmod = realized(mod, calibrate_mode="max")
    assert nodes_of(qmod, ops.pad)[0].dtype == "uint8"
    assert agreement_db(mod, qmod) > 30


def test_row_scales_keep_quiet_rows_beside_loud_ones():
    mod = module(ROWS, f"nn.dense(abs(%x), {weights(8, 8)})")
    gains = np.array([[1e-3], [1], [1e3]], np.float32)
    feeds = [{"x": feed["x"] * gains} for feed in dataset(mod)]
    [expected], [actual] = outputs(mod, feeds), outputs(realized(mod, feeds), feeds)
    assert relayq.layers(realized(mod, feeds))[0].precision == "int8"
    np.testing.assert_allclose(actual / gains, expected / gains, atol=0.08)


def test_an_embedding_table_is_int8_with_a_scale_for_each_row():
    table = np.random.default_rng(0).normal(size=(200, 16)) * np.geomspace(1e-3, 1e3, 200)[:, None]
    ids = relayq.var("ids", shape=(2, 3), dtype="int64")
    mod = relayq.IRModule.from_expr(ops.take(relayq.const(table, "float32"), ids, axis=0))
    feeds = [{"ids": np.array([[0, 199, -1], [7, 100, 3]])}]
    qmod = realized(mod, feeds, per_channel=False)
    assert sum(node.value.nbytes for node in qmod.main.nodes if node.is_const) == 200 * (16 + 4)
    [expected], [actual] = outputs(mod, feeds), outputs(qmod, feeds)
    assert (np.abs(actual - expected) <= np.abs(expected).max(-1, keepdims=True) / 253).all()


@pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")
@pytest.mark.parametrize("bits", [2, 4, 7])
def test_fewer_bits(bits):
    qmod = realized(residual_network(), calibrate_mode="max", nbit_input=bits, nbit_weight=bits)
    rounding = nodes_of(qmod, qnn.quantize) + nodes_of(qmod, qnn.requantize)
    assert {node.attrs["bounds"][1] for node in rounding} == {2**bits - 1}
    convs = nodes_of(UnpackWeights(all=True)(qmod), qnn.conv)
    assert max(node.inputs[1].value.max() for node in convs) == 2 ** (bits - 1) - 1
    least = min(node.inputs[1].value.min() for node in convs)
    assert least >= 1 - 2 ** (bits - 1) - (bits == 4)  # packed weights use all sixteen codes


def test_codes_keep_the_names_of_their_tensors():
    named = {node.name: node.dtype for node in realized(residual_network()).main.nodes}
    assert [named[name] for name in ("first", "second", "logits")] == ["uint8", "uint8", "float32"]


@pytest.mark.parametrize("options", [{}, {"per_channel": False, "calibrate_mode": "max"}])
@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_has_int8_weights_in_both_directions(kind, gates, options):
    net = Net(0)
    inward, recurrent = (net.weight(2, gates * 8, size) * 3 for size in (6, 8))
    y = net.op(
        kind, net.input((5, 2, 6)), inward, recurrent, hidden_size=8, direction="bidirectional"
    )
    case = net.case(y, int8=1)
    mod, params = relayq.frontend.from_onnx(case.model)
    mod = relayq.transform.Simplify()(relayq.transform.BindParams(params)(mod))
    qmod = realized(mod, case.calibration, **options)
    [row] = relayq.layers(qmod)
    assert (row.op, row.precision) == (f"nn.{kind.lower()}", "int8")
    assert row.macs == 2 * 5 * 2 * gates * 8 * (6 + 8)
    assert op_names(qmod).count(f"qnn.{kind.lower()}") == 2
    assert agreement_db(mod, qmod, case.evaluation) > 30
