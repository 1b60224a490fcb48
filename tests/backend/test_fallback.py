"""Inputs far beyond the calibrated range."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayq
from relayq.ir import symbol
from support import sqnr_db

pytestmark = pytest.mark.filterwarnings("error::relayq.PerformanceWarning")


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def convolutions(batch=None):
    x = relayq.var("x", shape=(batch or symbol("N"), 3, 8, 8))
    hidden = relayq.nn.relu(relayq.nn.conv2d(x, relayq.const(normal(1, 16, 3, 3, 3) / 5)))
    return relayq.IRModule.from_expr(
        relayq.nn.conv2d(hidden, relayq.const(normal(2, 4, 16, 3, 3) / 12))
    )


def perceptron(width=32, gains=1):
    x = relayq.var("x", shape=(symbol("N"), width))
    hidden = relayq.nn.relu(relayq.nn.dense(x, relayq.const(normal(1, 256, width) / gains)))
    return relayq.IRModule.from_expr(relayq.nn.dense(hidden, relayq.const(normal(2, 256, 256))))


def beyond():
    return pytest.warns(relayq.PerformanceWarning, match="'x' is far beyond the range")


DATA, FRESH = normal(3, 64, 3, 8, 8), normal(4, 200, 3, 8, 8)


@pytest.fixture(scope="module")
def qmod():
    return relayq.quantize(convolutions(), dataset=DATA)


@pytest.fixture(scope="module")
def exact():
    return relayq.build(convolutions())


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    "x",
    [2 * FRESH, 255 * FRESH, FRESH + 3, FRESH - 3, FRESH * np.float32([1, 4, 1])[:, None, None]],
    ids=["twice", "unscaled", "raised", "lowered", "one channel"],
)
def test_a_far_input_gets_a_right_result(qmod, exact, x, target):
    with beyond():
        assert sqnr_db(exact(x), relayq.build(qmod, target=target)(x)) > 35


@pytest.mark.parametrize("count", [2, 4, 16, 64])
def test_ordinary_inputs_take_the_integer_path(count):
    qmod = relayq.quantize(convolutions(), dataset=DATA[:count])
    bare = relayq.IRModule.from_expr(qmod.main)
    assert np.array_equal(relayq.build(qmod)(FRESH[:50]), relayq.build(bare)(FRESH[:50]))


def test_a_sample_does_not_depend_on_its_batch(qmod, exact):
    model, x = relayq.build(qmod), FRESH[:8].copy()
    x[5] *= 10
    with beyond():
        result = model(x)
    assert sqnr_db(exact(x)[5], result[5]) > 35
    assert np.array_equal(result[:5], model(x[:5]))


def test_infinity_is_still_the_end_of_the_range(qmod):
    x = FRESH[:2].copy()
    x[:, 0, 0, 0] = np.inf, -np.inf
    assert np.isfinite(relayq.build(qmod)(x)).all()


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_nan_is_not_hidden(qmod, exact, target):
    x = FRESH[:2].copy()
    x[1, 2, 3, 4] = np.nan
    with beyond():
        result = relayq.build(qmod, target=target)(x)
    assert np.isnan(result).any()
    assert np.array_equal(np.isnan(result), np.isnan(exact(x)))


def test_nan_is_ordinary_where_the_data_had_it():
    x = relayq.var("x", shape=(symbol("N"), 32))
    filled = relayq.where(relayq.equal(x, x), x, relayq.const(0.0))
    mod = relayq.IRModule.from_expr(relayq.nn.dense(filled, relayq.const(normal(1, 256, 32))))
    data = np.where(normal(5, 64, 32) > 1, np.nan, normal(6, 64, 32))
    qmod = relayq.quantize(mod, dataset=data, row_scales=False)
    assert sqnr_db(relayq.build(mod)(data), relayq.build(qmod)(data)) > 30


def test_bounds_that_were_saved_without_a_word_on_nan_still_hold(qmod, tmp_path):
    older = qmod.with_attrs(input_bounds=[row[:9] for row in qmod.attrs["input_bounds"]])
    relayq.save(older, tmp_path / "model.rq")
    with beyond():
        relayq.build(relayq.load(tmp_path / "model.rq"))(9 * FRESH)


def test_a_batch_of_one_is_tested_sample_by_sample(exact):
    model = relayq.build(relayq.quantize(convolutions(1), dataset=DATA))
    x = FRESH[:2] * np.float32([1, 5]).reshape(2, 1, 1, 1)
    with beyond():
        assert sqnr_db(exact(x), model(x)) > 30


def test_a_small_column_has_bounds_of_its_own():
    gains = np.geomspace(1, 8, 32, dtype=np.float32)
    mod, x = perceptron(gains=gains), normal(6, 100, 32) * gains
    model = relayq.build(relayq.quantize(mod, dataset=normal(5, 64, 32) * gains))
    model(x)
    x[:, 0] = 12  # an ordinary value for the last column
    with beyond():
        assert sqnr_db(relayq.build(mod)(x), model(x)) > 35


def test_data_about_a_large_mean_is_bounded_about_it():
    mod = perceptron()
    model = relayq.build(relayq.quantize(mod, dataset=100 + normal(5, 64, 32)))
    model(100 + normal(6, 100, 32))
    x = 120 + normal(6, 100, 32)
    with beyond():
        assert sqnr_db(relayq.build(mod)(x), model(x)) > 35


def test_a_corrupt_sample_does_not_widen_the_bounds(exact):
    data = DATA.copy()
    data[7] *= 255
    with pytest.warns(relayq.AccuracyWarning):
        model = relayq.build(relayq.quantize(convolutions(), dataset=data))
    with beyond():
        assert sqnr_db(exact(2 * FRESH), model(2 * FRESH)) > 35


def test_the_fallback_survives_whatever_keeps_the_model(qmod, tmp_path):
    relayq.save(qmod, tmp_path / "model.rq")
    modules = [
        relayq.load(tmp_path / "model.rq"),
        relayq.parse(str(qmod)),
        relayq.transform.Simplify()(qmod),
        relayq.transform.FoldConstant()(qmod),
        relayq.cut(qmod, outputs=qmod.main.output_names),
    ]
    with beyond():
        expected = relayq.build(qmod)(3 * FRESH)
    for model in [*map(relayq.build, modules), pickle.loads(pickle.dumps(relayq.build(qmod)))]:
        with beyond():
            assert np.array_equal(model(3 * FRESH), expected)


def test_another_main_does_not_get_the_old_fallback(qmod):
    negated = qmod.with_main(qmod.main.with_outputs([-qmod.main.body]))
    bare = relayq.IRModule.from_expr(qmod.main)
    assert np.array_equal(relayq.build(negated)(3 * FRESH), -relayq.build(bare)(3 * FRESH))


def test_threads_may_all_need_the_fallback_at_once(qmod, exact):
    model, inputs = relayq.build(qmod), [FRESH * gain for gain in (3, 1, 4, 5)]
    with beyond(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, inputs))
    assert min(sqnr_db(exact(x), y) for x, y in zip(inputs, results, strict=True)) > 28


@pytest.mark.parametrize(
    "options",
    [{"calibrate_mode": "max"}, {"weight_scale": "power2"}, {"partition_conversions": "enabled"}],
)
def test_options_that_fix_the_arithmetic_still_clip(exact, options):
    model = relayq.build(relayq.quantize(convolutions(), dataset=DATA, **options))
    assert sqnr_db(exact(9 * FRESH), model(9 * FRESH)) < 10


def test_the_fallback_shares_the_int8_weights(tmp_path):
    qmod = relayq.quantize(perceptron(256), dataset=normal(5, 64, 256))
    relayq.save(qmod, tmp_path / "whole.rq")
    relayq.save(relayq.IRModule.from_expr(qmod.main), tmp_path / "bare.rq")
    whole, bare = ((tmp_path / f"{name}.rq").stat().st_size for name in ("whole", "bare"))
    assert bare < whole < 1.03 * bare
