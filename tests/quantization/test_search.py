"""The formats that `quantize` chooses, those that a user fixes, and the accuracy that it claims."""

import numpy as np
import pytest

import relayq
from relayq import nn
from relayq.ops.formats import FLOAT32, ROW_UINT8, STATIC_INT16, STATIC_UINT8
from relayq.passes.quantization.annotation.annotate import Annotate
from relayq.passes.quantization.annotation.candidates import Candidates
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import name_layers
from relayq.passes.quantization.recipe import choices_of
from relayq.transform import Calibrate, Realize, Sequential
from relayq.tuning.data_split import split_data
from support import sqnr_db
from support.comparing import chain, rows, run
from support.quantizing import precisions

pytestmark = pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")

# Measurements in units that differ by up to 60 dB, as in a table.
UNITS = np.float32([900, 400, 650, 300, 0.5, 1, 0.2, 0.8])


def constant(seed, *shape):
    values = np.random.default_rng(seed).normal(size=shape) / np.sqrt(np.prod(shape[1:]))
    return relayq.const(values, "float32")


def table(count=200, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 8)).astype(np.float32) * UNITS


def table_network(ending=lambda scores: scores):
    """Static uint8 rounds the small measurements to nothing."""
    x = relayq.var("x", shape=("n", 8))
    first = relayq.const(constant(1, 32, 8).value / UNITS)
    y = ending(nn.dense(nn.relu(nn.dense(x, first)), constant(2, 8, 32)))
    return relayq.IRModule.from_expr(relayq.Function([x], y, ["y"]))


def test_a_model_that_is_accurate_in_uint8_stays_there():
    qmod = relayq.quantize(chain(), None, rows())
    assert {choice.input for choice in choices_of(qmod).values()} == {STATIC_UINT8}


def test_only_the_layer_that_needs_it_gets_a_slower_format():
    qmod = relayq.quantize(table_network(), None, table())
    first, second = choices_of(qmod).values()
    assert first.input != STATIC_UINT8 and "the goal of 25 dB" in first.reason
    assert second.input == STATIC_UINT8
    assert sqnr_db(run(table_network(), table(seed=1)), run(qmod, table(seed=1))) > 25


@pytest.mark.parametrize(
    "ending",
    [
        lambda y: y + relayq.const(288.0),
        lambda y: relayq.greater(y, relayq.const(0.0)),
        lambda y: relayq.cast(relayq.sigmoid(y) * relayq.const(255.0), "uint8"),
        lambda y: relayq.where(relayq.const(np.arange(8) < 6), y, relayq.const(-1e4)),
    ],
    ids=["offset", "bool", "integer", "mask"],
)
def test_an_ending_does_not_hide_ruin(ending):
    qmod = relayq.quantize(table_network(ending), None, table())
    assert next(iter(choices_of(qmod).values())).input != STATIC_UINT8
    assert 25 < relayq.accuracy(qmod)["y"] < 60


@pytest.mark.parametrize("count", [8, 24, 64, 200])
@pytest.mark.parametrize("options", [{}, {"calibrate_mode": "max"}, {"nbit_weight": 5}])
def test_the_estimate_is_at_most_3_db_above_fresh_data(count, options):
    mod, fresh = chain((32, 32, 16)), rows(500, seed=1)
    qmod = relayq.quantize(mod, None, rows(count), **options)
    reached = sqnr_db(run(mod, fresh), run(qmod, fresh))
    assert relayq.accuracy(qmod)["y"] < reached + 3
    # On scant data, one sample that clips can make it far too low.
    assert relayq.accuracy(qmod)["y"] > reached - 12 or count < 64


def test_the_estimate_and_the_recipe_are_saved(tmp_path):
    qmod = relayq.quantize(table_network(), None, table())
    relayq.save(qmod, tmp_path / "m.rq")
    loaded = relayq.load(tmp_path / "m.rq")
    assert relayq.accuracy(loaded) == relayq.accuracy(qmod) != {}
    assert choices_of(loaded) == choices_of(qmod)


def test_with_nothing_to_check_on_there_is_no_estimate():
    assert relayq.accuracy(relayq.quantize(chain())) == relayq.accuracy(chain()) == {}


def test_held_out_samples_set_no_range():
    mod = relayq.transform.Simplify()(name_layers(chain()))
    split = split_data(relayq.profile(mod, None, rows(24)), mod.main, QConfig())
    fitting, held_out = ({s.key for s in part} for part in (split.fitting, split.held_out))
    assert (len(fitting), len(held_out)) == (16, 8) and fitting.isdisjoint(held_out)
    seen = np.concatenate([sample.inputs[0] for sample in split.fitting])
    assert split.profile.tensors["x"].range == (seen.min(), seen.max())


def test_the_same_inputs_give_the_same_file(tmp_path):
    for name, data in (("a.rq", table()), ("b.rq", table()[::-1])):
        relayq.save(relayq.quantize(table_network(), None, data), tmp_path / name)
    assert (tmp_path / "a.rq").read_bytes() == (tmp_path / "b.rq").read_bytes()


def test_precision_fixes_layers_and_the_last_pattern_wins():
    wanted = {"dense_*": "int16", "dense_1": "float32", "dense_3": "int8"}
    qmod = relayq.quantize(chain(), None, rows(), precision=wanted)
    assert precisions(qmod) == ["int16", "float32", "int16", "int8"]
    assert [row.weight_bits for row in relayq.layers(qmod)] == [8, 32, 8, 8]


def test_the_search_leaves_a_fixed_layer_alone():
    with pytest.warns(relayq.AccuracyWarning, match="dense_0"):
        qmod = relayq.quantize(table_network(), None, table(), precision={"*": "int8"})
    assert precisions(qmod) == ["int8", "int8"]


@pytest.mark.parametrize(
    ("precision", "message"),
    [({"dense_0": "int4"}, "a dict from patterns"), ({"nothing": "int8"}, "nothing"), (3, "dict")],
)
def test_a_bad_precision_is_an_error(precision, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.quantize(chain(), None, rows(), precision=precision)


def test_16_bits_leave_only_the_error_of_the_weights():
    mod, fresh = chain(), rows(seed=1)
    narrow, wide = (relayq.quantize(mod, None, rows(), nbit_input=n) for n in (8, 16))
    assert precisions(wide) == ["int16"] * 4
    reached = [sqnr_db(run(mod, fresh), run(qmod, fresh)) for qmod in (narrow, wide)]
    assert reached[1] > reached[0] + 3


def test_annotate_does_what_a_recipe_says():
    mod = name_layers(chain())
    formats = {"dense_0": STATIC_INT16, "dense_1": ROW_UINT8, "dense_2": FLOAT32}
    recipe = (
        Candidates(mod.main, QConfig()).first_recipe().with_inputs(formats, "It was asked for.")
    )
    chosen = {name: choice.input for name, choice in choices_of(Annotate(recipe)(mod)).items()}
    assert chosen == {**formats, "dense_3": STATIC_UINT8}


def test_the_options_of_annotate_hold_through_calibrate():
    passes = [relayq.transform.Annotate(per_channel=False), Calibrate(rows()), Realize()]
    layers = relayq.layers(Sequential(passes)(chain()))
    assert [np.unique(row.weight_scale).size for row in layers] == [1] * 4


def test_the_mean_error_of_the_whole_model_comes_off_the_last_bias():
    """An input that never moves from between two codes errs the same way in every sample."""
    mod, data, fresh = chain(), rows(), rows(500, seed=1)
    data[:, 4:] = fresh[:, 4:] = np.linspace(0.1, 0.9, 12)

    def mean_share(**options):
        errors = run(relayq.quantize(mod, None, data, **options), fresh) - run(mod, fresh)
        return np.square(errors.mean(0)).sum() / np.square(errors).mean(0).sum()

    assert mean_share() < 0.1 < mean_share(bias_correction=False)
