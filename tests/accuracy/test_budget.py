import itertools
import warnings

import numpy as np
import pytest

import relayq
from relayq.tuning.constants import MARGIN_DB
from relayq.tuning.methods import error_feedback
from support import sqnr_db
from support.comparing import chain, float_layers, rows, run
from support.hard_cases import CASES


def quantized(mod, data=None, **options):
    data = rows() if data is None else data
    return relayq.quantize(mod, None, data, **{"calibrate_mode": "max", **options})


def reached(mod, qmod, seed=0):
    return sqnr_db(run(mod, rows(seed=seed)), run(qmod, rows(seed=seed)))


def test_only_the_guilty_layers_leave_int8_and_say_why():
    mod = chain((16,) * 6, fragile=[1, 4])
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # those of the trials that were dropped are not true
        qmod = quantized(mod, (row[None] for row in rows(256)), min_sqnr_db=25)
    assert float_layers(qmod) == ["dense_1", "dense_4"]
    assert min(reached(mod, qmod), reached(mod, qmod, seed=1)) >= 25
    assert "A coarser format would miss min_sqnr_db=25" in relayq.layers(qmod)[1].reason


def test_a_budget_that_is_met_already_changes_nothing():
    mod = chain()
    relayq.assert_structural_equal(quantized(mod, min_sqnr_db=20), quantized(mod))


def test_the_float_work_is_the_least_of_any_choice():
    mod, budget = chain((64, 32, 8)), 34
    names = [row.name for row in relayq.layers(mod)]

    def work(qmod):
        return sum(row.macs for row in relayq.layers(qmod) if row.precision == "float32")

    choices = (skip for count in range(4) for skip in itertools.combinations(names, count))
    every = [quantized(mod, skip=skip) for skip in choices]
    least = min(work(qmod) for qmod in every if relayq.accuracy(qmod)["y"] >= budget + MARGIN_DB)
    assert 0 < work(quantized(mod, min_sqnr_db=budget)) == least < work(every[-1])


def test_a_metric_is_kept_in_few_trials():
    mod, x, models = chain((16,) * 8, fragile=[5]), rows(seed=1), []
    expected = run(mod, x)

    def closeness(model):
        models.append(model)
        return -np.linalg.norm(model(x) - expected) / np.linalg.norm(expected)

    with relayq.qconfig(metric=closeness):
        qmod = quantized(mod, max_drop=0.05)
    assert len(models) <= 7
    assert all(isinstance(model, relayq.Model) for model in models)
    assert float_layers(qmod) == ["dense_5"]
    assert closeness(relayq.build(qmod)) >= -0.05


def test_trials_reuse_what_the_methods_found_and_leave_the_warning_filters_alone(monkeypatch):
    mod, fitted, filters = chain((16,) * 8, batch=64), [], []
    improved, outer = error_feedback._improved, warnings.filters

    def counted(weights, rows, corrected):
        fitted.append((weights.stored.tobytes(), weights.scale.tobytes(), corrected))
        filters.append(warnings.filters)
        return improved(weights, rows, corrected)

    monkeypatch.setattr(error_feedback, "_improved", counted)
    qmod = relayq.quantize(mod, None, [rows(seed=seed) for seed in range(4)], min_sqnr_db=38)
    assert "int16" in [row.precision for row in relayq.layers(qmod)]
    assert 8 <= len(fitted) == len(set(fitted))
    assert all(seen is outer for seen in filters)


def test_a_budget_that_cannot_be_met_gives_the_best_figure():
    with pytest.raises(relayq.Error, match=r"min_sqnr_db=200 cannot be met.* is 1\d\d\.\d dB at"):
        quantized(chain(), min_sqnr_db=200)
    scores = itertools.chain([1.0, 0.2, 0.7], itertools.repeat(0.5))
    with pytest.raises(relayq.Error, match=r"score of 1 cannot be met.* is a score of 0\.7,"):
        quantized(chain(), metric=lambda model: next(scores), max_drop=0.1)


def test_a_budget_that_only_float_meets_says_so():
    with pytest.warns(relayq.PerformanceWarning, match="leaves no layer in int8"):
        assert len(float_layers(quantized(chain(), min_sqnr_db=90))) == 4


def test_a_damaged_result_keeps_its_warning():
    with pytest.warns(relayq.AccuracyWarning):
        quantized(chain(), nbit_weight=2, min_sqnr_db=-20)


def test_a_budget_works_with_a_profile_with_skip_and_with_a_simulation():
    mod = chain(fragile=[2])
    options = {"calibrate_mode": "max", "skip": "dense_0", "min_sqnr_db": 28}
    profile = relayq.profile(mod, None, rows())
    qmod = relayq.quantize(mod, profile=profile, **options)
    assert float_layers(qmod) == ["dense_0", "dense_2"]
    assert "in skip" in relayq.layers(qmod)[0].reason
    simulated = relayq.quantize(mod, profile=profile, do_simulation=True, **options)
    assert any(node.op.name == "simulated_quantize" for node in simulated.main.nodes)
    assert reached(mod, simulated) >= 28


@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
@pytest.mark.parametrize("name", ["if_branches", "lstm_between_dense"])
def test_branches_and_recurrences_can_leave_int8(name):
    case = CASES[name]()
    mod, params = relayq.frontend.from_onnx(case.model)
    qmod = relayq.quantize(mod, params, case.calibration, min_sqnr_db=48)
    assert min(x.sqnr_db for x in relayq.compare(mod, params, qmod, case.evaluation).outputs) >= 48


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_sqnr_db": "30"}, "min_sqnr_db must be a finite number"),
        ({"min_sqnr_db": float("nan")}, "min_sqnr_db must be a finite number"),
        ({"metric": "top1", "max_drop": 1}, "metric must be a function"),
        ({"metric": len, "max_drop": -1}, "max_drop must be zero or more"),
        ({"metric": len}, "pass both"),
        ({"max_drop": 0.01}, "pass both"),
        ({"metric": len, "max_drop": 1, "min_sqnr_db": 30}, "only one"),
        ({"metric": lambda model: None, "max_drop": 1}, "one number, not NoneType"),
        ({"metric": lambda model: np.nan, "max_drop": 1}, "nan for the float model"),
    ],
)
def test_bad_budgets_are_refused(options, message):
    with pytest.raises(relayq.Error, match=message):
        quantized(chain(), **options)


@pytest.mark.parametrize("budget", [None, 25])
def test_an_option_that_is_a_generator_is_read_once(budget):
    qmod = quantized(chain(), skip=(name for name in ["dense_1"]), min_sqnr_db=budget)
    assert float_layers(qmod) == ["dense_1"]


def test_a_budget_is_never_ignored():
    with pytest.raises(relayq.Error, match="needs data"):
        relayq.quantize(chain(), min_sqnr_db=30)
    with relayq.qconfig(min_sqnr_db=30), pytest.raises(relayq.Error, match=r"relayq\.quantize"):
        relayq.transform.Calibrate(rows())
