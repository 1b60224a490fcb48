"""What Calibrate learns from data: scales, what shares them, and what int8 would ruin."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import assert_structural_equal, substitute
from relayq.ops import control, qnn
from relayq.passes.quantization.calibration import calibrate
from relayq.passes.quantization.config import QConfig
from relayq.transform import Calibrate
from relayq.tuning.observe import observe
from support.graphs import module, weights
from support.quantizing import (
    IMAGE,
    ROWS,
    agreement_db,
    calibrated,
    conv,
    dataset,
    dense,
    nodes_of,
    outputs,
    precisions,
    realized,
    residual_network,
)


def with_outlier_channel(tail="{}"):
    """The second layer's input has one channel a thousand times the rest, which it ignores."""
    rng = np.random.default_rng(0)
    gains = np.array([1000, 1, 1, 1, 1, 1, 1, 1])
    matrices = [rng.normal(size=(8, 8)) * gains[:, None], rng.normal(size=(8, 8)) / gains]
    first, second = (f"float32[8, 8]({', '.join(map(str, m.flat))})" for m in matrices)
    text = f"%wide = nn.dense(%x, {first})  %victim = nn.dense(%wide, {second})"
    return module(ROWS, f"{text}  %y = {tail.format(dense('%victim'))}  return %y")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"calibrate_mode": "max"}, "0.125, uint8[](8)"),
        (
            {"calibrate_mode": "max", "weight_scale": "power2", "symmetric": True},
            "0.25, uint8[](128)",
        ),
        ({"calibrate_mode": "global_scale", "global_scale": 64}, "0.5, uint8[](128)"),
    ],
)
def test_quantizers_get_their_scales(options, expected):
    before = module("%x: float32[2]", "simulated_quantize(%x, 1.0, uint8[](0))")
    function = module("%x: float32[2]", "nn.relu(%x)").main
    profile = observe(function, [], [[-1.0, 2.0], [0.0, 30.875]])
    after = calibrate.Calibrate(profile, QConfig(**options))(before)
    assert_structural_equal(
        after.main, module("%x: float32[2]", f"simulated_quantize(%x, {expected})").main
    )


def test_calibrating_again_changes_nothing():
    mod = module(IMAGE, conv("%x"))
    once = calibrated(mod)
    assert_structural_equal(Calibrate(dataset(mod))(once), once)


def test_a_rounding_before_a_move_covers_only_what_is_read_after_it():
    first = "begin=[0, 0], shape=[3, 1], steps=[1, 1]"
    text = f"strided_slice(nn.dense(%x, {weights(2, 8)}), {first})"
    mod = module(
        ROWS,
        dense(
            f"strided_slice(add(nn.dense(%x, {weights(2, 8)}), float32[2](0, 900)), {first})",
            inputs=1,
        ),
    )
    [kept] = outputs(module(ROWS, text), dataset(mod))
    qmod = realized(mod, calibrate_mode="max")
    [rescale] = nodes_of(qmod, qnn.requantize)
    assert rescale.attrs["out_scale"] == pytest.approx(np.ptp(kept) / 255)


def test_the_parts_of_a_concatenation_are_rounded_once():
    joined = f"concatenate(nn.relu({conv('%y', 1)}), %y, {conv('%y', 2)}, axis=1)"
    mod = module(IMAGE, f"%y = {conv('%x')}  return {conv(joined, inputs=12)}")
    qmod = realized(mod)
    parts = nodes_of(qmod, ops.concatenate)[0].inputs
    assert len({part.attrs["out_scale"] for part in parts}) == 1
    assert agreement_db(mod, qmod) > 28


@pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")  # 500 leaves its variation few codes
def test_a_quiet_part_keeps_its_own_scale_for_its_other_readers():
    joined = f"concatenate(%y, add({conv('%x', 1)}, 500.0), axis=1)"
    mod = module(IMAGE, f"%y = {conv('%x')}  return {conv(joined, inputs=8)}, {conv('%y', 2)}")
    qmod = realized(mod, calibrate_mode="max")
    assert len(nodes_of(qmod, qnn.requantize)) == 3
    assert agreement_db(mod, qmod) > 33


@pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")  # likewise
@pytest.mark.parametrize("mode", ["auto", "max"])
def test_boxes_and_scores_that_part_again_never_share_a_scale(mode):
    def part(first):
        extent = "shape=[1, 4, 6, 6], steps=[1, 1, 1, 1]"
        return f"strided_slice(%both, begin=[0, {first}, 0, 0], {extent})"

    both = f"concatenate(add({conv('%x')}, 640.0), {conv('%x', 1)}, axis=1)"
    mod = module(IMAGE, f"%both = {both}  return {conv(part(0), 2)}, {conv(part(4), 3)}")
    qmod = realized(mod, calibrate_mode=mode)
    assert precisions(qmod)[-1] == "int8"
    assert agreement_db(mod, qmod) > 33


def test_auto_takes_off_the_mean_error_of_rounded_weights():
    mod = module("%x: float32[1, 4, 6, 6]", f"nn.conv(%x, {weights(6, 2, 3, 3)}, groups=2)")
    feeds = [
        {"x": feed["x"] + np.arange(4, dtype="f4")[:, None, None] * 5} for feed in dataset(mod)
    ]
    plain = realized(mod, feeds, nbit_weight=6, calibrate_mode="max")
    corrected = realized(mod, feeds, nbit_weight=6)
    assert precisions(corrected) == ["int8"]
    assert agreement_db(mod, corrected, feeds) > agreement_db(mod, plain, feeds) + 10


def test_auto_keeps_only_the_ruined_layer_in_float_and_says_why():
    mod = with_outlier_channel()
    qmod = realized(mod)
    assert precisions(qmod) == ["int8", "float32", "int8"]
    assert "A coarser format would miss the goal of 25 dB" in relayq.layers(qmod)[1].reason
    assert agreement_db(mod, qmod) > 30


def test_a_model_that_ends_in_a_choice_is_validated_on_its_scores():
    qmod = realized(with_outlier_channel("argmax({}, axis=1)"))
    assert precisions(qmod) == ["int8", "float32", "int8"]


def test_auto_keeps_what_was_skipped():
    qmod = realized(with_outlier_channel(), skip="wide")
    assert precisions(qmod) == ["float32", "float32", "int8"]
    assert "skip" in relayq.layers(qmod)[0].reason


def test_a_named_mode_moves_nothing_and_warns():
    advice = r"'y' at .* dB.*the layers 'victim'.*calibrate_mode='auto'.*skip=\['victim'\]"
    with pytest.warns(relayq.AccuracyWarning, match=advice):
        qmod = realized(with_outlier_channel(), calibrate_mode="max")
    assert set(precisions(qmod)) == {"int8"}


@pytest.mark.parametrize("mode", ["auto", "max", "kl_divergence"])
@pytest.mark.parametrize("junk", [np.nan, np.inf, np.finfo(np.float32).min])
def test_junk_that_never_reaches_an_output_does_no_harm(mode, junk):
    layers = dense(f"nn.relu({dense('%x')})", 1)
    mod = module(ROWS, f"where(bool[3, 1](True, True, False), {layers}, float32[](0))")
    feeds = dataset(mod, 200)
    for feed in feeds:
        feed["x"][2] = junk
    qmod = realized(mod, feeds, calibrate_mode=mode)
    assert precisions(qmod) == ["int8", "int8"]
    assert agreement_db(mod, qmod, feeds) > 25


@pytest.mark.parametrize("size", [0.01, 1, 100])
def test_with_no_data_every_layer_has_run_time_scales(size):
    transposed = f"nn.conv_transpose(%x, {weights(4, 4, 3, 3)}, strides=[2, 2])"
    for mod in residual_network(), module(IMAGE, transposed):
        qmod, feeds = relayq.quantize(mod), [{"x": feed["x"] * size} for feed in dataset(mod)]
        assert {row.input_scale for row in relayq.layers(qmod)} == {None}
        assert "float32" not in precisions(qmod)
        assert agreement_db(mod, qmod, feeds) > 30
        assert relayq.accuracy(qmod) == {}


def test_with_no_data_and_no_run_time_scales_auto_warns_and_uses_the_global_scale():
    with pytest.warns(relayq.AccuracyWarning, match="no calibration data"):
        qmod = relayq.quantize(residual_network(), row_scales=False)
    scales = {(row.input_scale, row.input_zero_point) for row in relayq.layers(qmod)}
    assert scales == {(1 / 16, 128)}


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_layer_that_one_scale_ruins_first_tries_a_scale_for_each_sample(channels_last):
    window = f"padding=[[2, 1]], strides=[2], channels_last={channels_last}"
    mod = module(
        "%x: float32[n, 6, 6]",
        f"nn.layer_norm(nn.conv(%x, {weights(6, 6, 3)}, {window}), epsilon=0.0)",
    )
    gains = np.array([1e-3, 1, 1e3], np.float32)[:, None, None]
    feeds = [{"x": (feed["x"] + 1) * gains} for feed in dataset(mod)]
    qmod = realized(mod, feeds, error_feedback=False)
    [row] = relayq.layers(qmod)
    assert (row.precision, row.input_scale) == ("int8", None)
    assert agreement_db(mod, qmod, feeds) > 33


def in_a_branch(body):
    """A module that runs another's graph when its second input is true."""
    x, flag = relayq.var("x", shape=(3, 8)), relayq.var("flag", shape=(), dtype="bool")
    branches = {"then": body.main, "otherwise": module(ROWS, "negative(%x)").main}
    branch = control.if_(flag, x, **branches, results=(x.tensor,))
    return relayq.IRModule.from_expr(relayq.Function([x, flag], branch[0]))


@pytest.mark.parametrize(
    ("body", "options", "precision", "reason"),
    [
        (module(ROWS, dense("%x")), {}, "int8", "at run time"),
        (module(ROWS, dense("%x")), {"calibrate_mode": "max"}, "float32", "inside a branch"),
        (module(ROWS, dense("%x")), {"skip": "dense"}, "float32", "skip"),
    ],
)
def test_layers_in_a_branch(body, options, precision, reason):
    mod = in_a_branch(body)
    qmod = realized(mod, **options)
    row = relayq.layers(qmod)[-1]
    assert row.precision == precision
    assert reason in row.reason
    assert agreement_db(mod, qmod) > 35


def test_layers_in_a_branch_are_validated_one_by_one():
    assert precisions(realized(in_a_branch(with_outlier_channel()))) == ["int8", "float32", "int8"]


def test_a_skipped_embedding_stays_float_when_other_decisions_change():
    ruined = with_outlier_channel().main
    ids = relayq.var("ids", shape=(3,), dtype="int64")
    table = relayq.const(np.random.default_rng(0).normal(size=(200, 8)), "float32")
    mod = relayq.IRModule.from_expr(
        substitute(ruined.outputs, {ruined.params[0]: ops.take(table, ids, axis=0)})
    )
    feeds = [{"ids": np.arange(3) + first} for first in range(16)]
    qmod = realized(mod, feeds, skip="take")
    assert "float32" in precisions(qmod)
    assert [node.dtype for node in nodes_of(qmod, ops.take)] == ["float32"]


def test_error_that_is_spread_thinly_is_mended_without_float():
    rng = np.random.default_rng(0)
    y = relayq.var("x", shape=(4, 8))
    for _ in range(60):
        y = relayq.nn.dense(y, relayq.const(np.linalg.qr(rng.normal(size=(8, 8)))[0], "float32"))
    mod = relayq.IRModule.from_expr(y)
    qmod = realized(mod)
    assert 25 < agreement_db(mod, qmod, dataset(mod, seed=1)) < 29
    assert set(precisions(qmod)) == {"int8", "int16"}
