"""Error feedback, smoothing and equalization: each helps where it should, and only there."""

import warnings

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import assert_structural_equal
from relayq.ops import qnn
from relayq.ops.bounds import INT32_MAX, accumulator_bounds
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.realization.realize import Realize
from relayq.tuning import running
from relayq.tuning.methods import balancing, error_feedback, layer_rows
from relayq.tuning.methods.error_feedback import round_with_feedback
from relayq.tuning.methods.standalone import (
    CorrectBias,
    Equalize,
    RoundWeights,
    Smooth,
)
from support.quantizing import (
    agreement_db,
    calibrated,
    dataset,
    float_steps,
    nodes_of,
    outputs,
    precisions,
    realized,
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def module_of(output):
    return relayq.IRModule.from_expr(output)


def correlated(mod, seed):
    """Feeds whose values nearly repeat along every axis but the first two. None is clipped."""
    return [
        {"x": np.clip((x[..., :1] if x.ndim == 3 else x[..., :1, :1]) + x / 20, -1, 1)}
        for x in (feed["x"] for feed in dataset(mod, seed=seed))
    ]


def dense_layer():
    return module_of(ops.dense(relayq.var("x", shape=(1, 24, 32)), relayq.const(normal(12, 32))))


def conv_layer(groups):
    x, weight = relayq.var("x", shape=(2, 4, 8, 8)), normal(8, 4 // groups, 3, 3)
    return module_of(ops.conv(x, relayq.const(weight), groups=groups))


def after_layer_norm(gains):
    """Two dense layers and a residual read a norm whose gains the weights undo."""
    x = relayq.var("x", shape=(1, 24, 32))
    normed = (ops.layer_norm(x) * relayq.const(gains)).replace(name="normed")
    first, second = (
        ops.dense(normed, relayq.const(normal(32, 32, seed=seed) / gains)).replace(name=name)
        for seed, name in enumerate(["first", "second"])
    )
    return module_of(first + second + normed / relayq.const(gains))


def separable(gains, between=ops.relu):
    """A pointwise convolution with uneven channels, and a depthwise one that evens them again."""
    x, gains = relayq.var("x", shape=(1, 4, 8, 8)), gains.reshape(-1, 1, 1, 1)
    wide = between(ops.conv(x, relayq.const(np.sign(normal(8, 4, 1, 1)) * gains))).replace(
        name="wide"
    )
    return module_of(ops.conv(wide, relayq.const(np.sign(normal(8, 1, 3, 3)) / gains), groups=8))


LOUD_CHANNEL = np.float32([40] + [1] * 31)
UNEVEN = np.geomspace(1, 60, 8, dtype=np.float32)


@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"strides": (2, 1), "padding": ((1, 0), (2, 2)), "dilation": (1, 2)},
        {"channels_last": True, "padding": ((1, 1), (1, 1))},
    ],
    ids=str,
)
def test_rows_times_weights_are_the_convolution(attrs):
    x, weight = np.rint(normal(3, 10, 10, 10) * 16) / 16, normal(5, 10, 3, 2)
    layer = ops.conv(relayq.var("x", shape=x.shape), relayq.const(weight), **attrs)
    function = module_of(layer).main
    [(_, rows)] = layer_rows.draw_rows(function, {layer: 9999}, [Sample((x,), ())])
    [expected] = ops.interpret(function, [x])
    expected = expected if attrs.get("channels_last") else np.moveaxis(expected, 1, -1)
    actual = np.concatenate([rows.fitting, rows.held_out]) @ weight.reshape(5, -1).T
    np.testing.assert_allclose(actual, expected.reshape(-1, 5), atol=1e-4)


def test_the_ends_of_a_channel_count_values_that_no_row_holds_but_not_masks():
    x = np.clip(normal(1, 2, 64, 64), -1, 1)
    x[0, 0, 9, 9], x[0, 1, 3, 3:5] = 50, (np.nan, np.finfo(np.float32).min)
    layer = ops.conv(relayq.var("x", shape=x.shape), relayq.const(normal(3, 2, 1, 1)))
    function = module_of(layer).main
    [(_, rows)] = layer_rows.draw_rows(function, {layer: 96}, [Sample((x,), ())])
    assert max(rows.fitting.max(), rows.held_out.max()) == 1
    assert rows.ends.tolist() == [[-1, -1], [50, 1]]


def test_a_channel_that_fires_in_few_samples_is_expected_to_reach_further():
    x = np.ones((8, 1, 3, 8, 8), np.float32) * np.float32([100, 1, 1])[:, None, None]
    x[:, :, 2] *= np.float32([3, 1, 1, 1, 1, 1, 1, 1])[:, None, None, None]
    layer = ops.conv(relayq.var("x", shape=x.shape[1:]), relayq.const(normal(3, 3, 1, 1)))
    samples = [Sample((each,), ()) for each in x]
    [(_, rows)] = layer_rows.draw_rows(module_of(layer).main, {layer: 96}, samples)
    assert rows.ends[1].tolist() == [100, 1, 27]


def test_rows_that_exceed_the_memory_bound_come_from_parts_that_run_once(monkeypatch):
    x = relayq.var("x", shape=("n", 24, 32))
    for seed in range(4):
        x = x + ops.relu(ops.dense(x, relayq.const(normal(32, 32, seed=seed))))
    mod, parts = module_of(x), []
    wanted = dict.fromkeys(nodes_of(mod, ops.dense), 128)
    samples = [Sample((feed["x"],), ()) for feed in dataset(mod)]
    at_once = dict(layer_rows.draw_rows(mod.main, wanted, samples))
    monkeypatch.setattr(layer_rows, "_BYTES", 128 * 32 * 2)
    compiled = running.compiled
    monkeypatch.setattr(
        running, "compiled", lambda part, *n: parts.append(part) or compiled(part, *n)
    )
    drawn = layer_rows.draw_rows(mod.main, wanted, samples)
    np.testing.assert_equal(dict(drawn), at_once)
    assert [len(nodes_of(module_of(part), ops.dense)) for part in parts] == [1, 1, 1]


@pytest.mark.parametrize("length", [5, 100, 1300])
def test_feedback_cancels_the_errors_of_inputs_that_move_together(length):
    steps = normal(2, 20, length) * 20
    rows = normal(2, 3000, 1, seed=1) + normal(2, 3000, length, seed=2) / 100
    codes = round_with_feedback(steps, rows, (-127, 127))
    assert np.array_equal(codes, np.rint(codes))
    new, old = (np.square((q - steps) @ rows.swapaxes(1, 2)).sum() for q in (codes, np.rint(steps)))
    assert new < old * 3 / length


@pytest.mark.parametrize(
    "options", [{}, {"per_channel": False}, {"weight_scale": "power2"}], ids=str
)
@pytest.mark.parametrize("mod", [dense_layer(), conv_layer(1), conv_layer(2)], ids=["dense", 1, 2])
def test_error_feedback_helps_on_unseen_data(mod, options):
    seen, unseen = correlated(mod, 0), correlated(mod, 1)
    options = {**options, "nbit_weight": 7}
    plain = realized(mod, seen, error_feedback=False, **options)
    refined = realized(mod, seen, **options)
    assert precisions(refined) == ["int8"]
    assert agreement_db(mod, refined, unseen) > agreement_db(mod, plain, unseen) + 1


def test_error_feedback_leaves_a_layer_whose_inputs_are_independent():
    mod = dense_layer()
    assert_structural_equal(realized(mod).main, realized(mod, error_feedback=False).main)


def test_a_layer_that_error_feedback_mends_stays_in_int8():
    mod = dense_layer()
    feeds = correlated(mod, 0)
    assert precisions(realized(mod, feeds, nbit_weight=3, error_feedback=False)) == ["float32"]
    assert precisions(realized(mod, feeds, nbit_weight=3)) == ["int8"]


def test_the_chosen_codes_reach_the_integer_layer_and_fit_int32():
    inner = ops.relu(dense_layer().main.outputs[0])
    mod = module_of(ops.dense(inner, relayq.const(normal(3, 12))))
    feeds = correlated(mod, 0)
    nearest = calibrated(mod, feeds, error_feedback=False)
    simulation = RoundWeights(feeds)(nearest)
    assert (
        agreement_db(mod, simulation, feeds) > agreement_db(mod, calibrated(mod, feeds), feeds) - 1
    )
    assert_structural_equal(fake_quant.strip(simulation.main)[0], fake_quant.strip(nearest.main)[0])

    chosen = fake_quant.weights_of(nodes_of(simulation, ops.dense)[0].inputs[1])
    layer, before = (nodes_of(Realize()(m), qnn.dense)[0] for m in (simulation, nearest))
    codes = layer.inputs[1].value
    assert not np.array_equal(codes, before.inputs[1].value)
    np.testing.assert_allclose(codes * layer.attrs["weight_scale"][:, None], chosen.values, 1e-6)
    assert np.abs(accumulator_bounds(codes, layer.attrs["zero_point"])).max() <= INT32_MAX


@pytest.mark.parametrize("mod", [dense_layer(), conv_layer(2)], ids=["dense", "conv"])
def test_bias_correction_alone_is_what_calibration_does_and_is_done_once(mod):
    feeds = [{"x": feed["x"] / 4 + 1} for feed in dataset(mod)]
    options = {"error_feedback": False, "nbit_weight": 6}
    plain = calibrated(mod, feeds, bias_correction=False, **options)
    corrected = CorrectBias(feeds)(plain)
    assert agreement_db(mod, corrected, feeds) > agreement_db(mod, plain, feeds) + 6
    assert agreement_db(calibrated(mod, feeds, **options), corrected, feeds) > 50
    assert_structural_equal(CorrectBias(feeds)(corrected), corrected)
    with pytest.raises(relayq.Error, match="CorrectBias needs annotated weights"):
        CorrectBias(feeds)(mod)


def test_bias_correction_measures_chosen_codes_against_the_float_weights():
    mod = dense_layer()
    feeds = [{"x": feed["x"] + 1} for feed in correlated(mod, 0)]
    rounded = calibrated(mod, feeds, bias_correction=False, nbit_weight=6)
    assert fake_quant.weights_of(nodes_of(rounded, ops.dense)[0].inputs[1]).step is not None
    corrected = CorrectBias(feeds)(rounded)
    [exact], [before], [after] = (outputs(module, feeds) for module in (mod, rounded, corrected))
    offsets = [np.abs((y - exact).mean((0, 1, 2))).max() for y in (before, after)]
    assert offsets[1] < offsets[0] / 4


def test_an_option_keeps_every_scale_static():
    mod = after_layer_norm(np.ones(32, "f4"))
    on, off = (relayq.layers(realized(mod, row_scales=x)) for x in (True, False))
    assert [row.input_scale is None for row in (*on, *off)] == [True, True, False, False]
    assert [row.precision for row in off] == ["int8", "int8"]


def test_smoothing_mends_a_loud_channel():
    mod = after_layer_norm(LOUD_CHANNEL)
    unseen = dataset(mod, seed=1)
    assert precisions(realized(mod)) == ["int8", "int8"]
    assert agreement_db(mod, realized(mod), unseen) > 38
    plain = Realize()(relayq.transform.Annotate()(mod))
    assert agreement_db(mod, plain, unseen) < 25


@pytest.mark.parametrize(
    ("between", "is_integer"),
    [
        (ops.relu, True),
        (lambda x: x + relayq.const(UNEVEN.reshape(-1, 1, 1)), True),
        (lambda x: ops.max_pool(ops.relu(x), window=(2, 2)), True),
        (lambda x: ops.clip(x, a_min=0.0, a_max=200.0), False),
    ],
    ids=["relu", "bias", "max-pool", "clip"],
)
def test_equalizing_mends_uneven_channels(between, is_integer):
    mod = separable(UNEVEN, between)
    qmod = realized(mod)
    assert (float_steps(qmod) == ["qnn.dequantize"]) == is_integer
    assert [row.input_scale is not None for row in relayq.layers(qmod)] == [True, True]
    with warnings.catch_warnings(action="ignore", category=relayq.AccuracyWarning):
        plain = realized(mod, calibrate_mode="max")
    unseen = dataset(mod, seed=1)
    assert agreement_db(mod, qmod, unseen) > agreement_db(mod, plain, unseen) + 8


@pytest.mark.parametrize(
    ("method", "mod", "names"),
    [
        (Smooth, after_layer_norm(LOUD_CHANNEL), ["normed", "first", "second"]),
        (Equalize, separable(UNEVEN), ["wide"]),
    ],
    ids=["smooth", "equalize"],
)
def test_named_tensors_keep_their_values(method, mod, names):
    changed = method(dataset(mod))(mod)
    assert len(changed.main.nodes) > len(mod.main.nodes)
    assert agreement_db(mod, changed) > 100
    assert agreement_db(relayq.cut(mod, outputs=names), relayq.cut(changed, outputs=names)) > 100


@pytest.mark.parametrize(
    ("method", "mod"),
    [(Smooth, after_layer_norm(np.ones(32, "f4"))), (Equalize, separable(np.ones(8, "f4")))],
    ids=["smooth", "equalize"],
)
def test_even_channels_are_left_alone(method, mod):
    assert len(method(dataset(mod))(mod).main.nodes) == len(mod.main.nodes)


@pytest.mark.parametrize(
    ("option", "mod"),
    [("smooth", after_layer_norm(LOUD_CHANNEL)), ("equalize", separable(UNEVEN))],
    ids=["smooth", "equalize"],
)
def test_an_option_turns_the_method_off(option, mod):
    on, off = (fake_quant.strip(calibrated(mod, **{option: x}).main)[0] for x in (True, False))
    assert len(on.nodes) > len(off.nodes) == len(mod.main.nodes)


def test_error_feedback_that_harms_the_outputs_is_dropped(monkeypatch):
    mod, improved = dense_layer(), error_feedback._improved

    def harmful(*arguments, **named):
        found = improved(*arguments, **named)
        return found._replace(codes=found.codes // 2)

    monkeypatch.setattr(error_feedback, "_improved", harmful)
    feeds = correlated(mod, 0)
    assert_structural_equal(realized(mod, feeds), realized(mod, feeds, error_feedback=False))


def test_equalizing_that_harms_the_outputs_is_dropped(monkeypatch):
    monkeypatch.setattr(balancing._Trial, "best", lambda trial: balancing.Balance(UNEVEN**2))
    rows = relayq.layers(realized(separable(UNEVEN**0.4)))
    assert [np.ndim(row.input_scale) for row in rows] == [0, 0]


def test_a_gain_after_a_residual_joins_the_rescale_and_leaves_the_scales_in_source_units():
    x, gain = relayq.var("x", shape=(1, 8, 6, 6)), relayq.const(UNEVEN.reshape(-1, 1, 1) ** 0.2)
    first, second, third = (relayq.const(normal(8, 8, 1, 1, seed=seed) / 3) for seed in range(3))
    y = ops.conv(x, first)
    mod = module_of(ops.conv(ops.relu(ops.conv(y, second) + y) * gain, third))
    qmod = realized(mod, equalize=False)
    assert float_steps(qmod) == ["qnn.dequantize"]
    assert agreement_db(mod, qmod) > 33
    expected = np.abs(second.value).max((1, 2, 3)) / 127
    np.testing.assert_allclose(relayq.layers(qmod)[1].weight_scale, expected, rtol=0.05)


def test_a_saved_profile_gives_the_same_refined_model(tmp_path):
    mod = after_layer_norm(LOUD_CHANNEL)
    feeds = correlated(mod, 0)
    relayq.profile(mod, {}, feeds[::-1]).save(tmp_path / "profile.yaml")
    profile = relayq.load_profile(tmp_path / "profile.yaml")
    direct = relayq.quantize(mod, {}, feeds)
    assert_structural_equal(relayq.quantize(mod, profile=profile), direct)
    assert_structural_equal(*(relayq.transform.Smooth(data)(mod) for data in (profile, feeds)))


def test_rounding_a_float_module_is_refused():
    mod = dense_layer()
    with pytest.raises(relayq.Error, match="between Calibrate and Realize"):
        relayq.transform.RoundWeights(dataset(mod))(mod)


@pytest.mark.parametrize(
    "between", [ops.relu, lambda x: ops.max_pool(ops.relu(x), window=(2, 2))], ids=["relu", "pool"]
)
def test_an_equalized_tensor_is_shown_in_the_source_units(between, tmp_path):
    mod = separable(UNEVEN, between)
    relayq.save(realized(mod), tmp_path / "model.rq")
    qmod, (feed, *_) = relayq.load(tmp_path / "model.rq"), dataset(mod)
    front, back = (relayq.build(relayq.cut(qmod, **{end: "wide"})) for end in ("outputs", "inputs"))
    (end,), codes = front.outputs, front(**feed)
    np.testing.assert_array_equal(back(codes), relayq.build(qmod)(**feed))
    np.testing.assert_allclose(relayq.layers(qmod)[1].input_scale, end.scale.ravel(), rtol=1e-6)
    exact = relayq.build(relayq.cut(mod, outputs="wide"))(**feed)
    errors = np.abs(codes * end.scale - exact).max((0, 2, 3))
    assert (errors < exact.max((0, 2, 3)) / 10).all()
