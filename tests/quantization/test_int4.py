"""`nbit_weight=4`: what is packed, which layers keep 8 bits, and what a rotation gains."""

import numpy as np
import pytest

import relayq
from benchmarks.scores import kl_divergence
from relayq import nn, ops
from relayq.ops import int4
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.weights import fitted
from support import formats, sqnr_db
from support.language import WORDS, tiny
from support.quantizing import agreement_db, calibrated, dataset, nodes_of, realized

pytestmark = pytest.mark.filterwarnings("error::relayq.PerformanceWarning")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def bits_of(qmod):
    return [row.weight_bits for row in relayq.layers(qmod)]


def branches(gains, width=1024):
    """The sum of several layers. One's share of the noise goes with its gain."""
    x = relayq.var("x", shape=(8, width))
    layers = (nn.dense(x, relayq.const(normal(2, width, seed=n) * g)) for n, g in enumerate(gains))
    return relayq.IRModule.from_expr(sum(layers, start=relayq.const(0.0)))


def fitted_int4(weights, **options):
    reader = ops.take(relayq.const(weights), relayq.const(0), axis=0)
    return fitted(weights, reader, QConfig(nbit_weight=4, **options), is_int4=True)


@pytest.mark.parametrize("size", [16, 32, 256])
@pytest.mark.parametrize("shape", [(7, 300), (5, 3, 3, 3)])
def test_groups_follow_their_own_weights(shape, size):
    weights = normal(*shape)
    weights[0] = 0
    rounded = fitted_int4(weights, group_size=size)
    codes = rounded.codes()
    np.testing.assert_array_equal(int4.codes_of(rounded.node(codes)), codes)
    assert sqnr_db(weights, codes * rounded.scale) > 18.5


def test_a_large_weight_harms_only_its_group():
    weights = normal(64, 512)
    weights[:, 0] = 12

    def others_db(**options):
        rounded = fitted_int4(weights, **options)
        return sqnr_db(weights[:, 32:], (rounded.codes() * rounded.scale)[:, 32:])

    assert others_db(calibrate_mode="max") < 8 < 20 < others_db()


def test_a_group_size_needs_four_bits():
    with pytest.raises(relayq.Error, match="group_size is for nbit_weight=4"):
        relayq.quantize(branches([1]), group_size=32)
    with pytest.raises(relayq.Error, match="group_size must be"):
        relayq.quantize(branches([1]), nbit_weight=4, group_size=24)


def test_the_file_holds_half_a_byte_for_each_weight(tmp_path):
    x = relayq.var("x", shape=(3, 1024))
    mod = relayq.IRModule.from_expr(nn.dense(x, relayq.const(normal(256, 1024))))
    relayq.save(relayq.quantize(mod, nbit_weight=4), path := tmp_path / "model.rq")
    assert 4.25 < 8 * path.stat().st_size / (256 * 1024) < 4.4
    model, feed = relayq.build(qmod := relayq.load(path)), {"x": normal(3, 1024, seed=1)}
    assert bits_of(qmod) == [4]
    assert "dense int8 by int4" in [step.kernel for step in model.profile(feed, 1).steps]
    assert 20 < sqnr_db(relayq.build(mod)(**feed), model(**feed)) < 23


def test_spare_bits_go_where_the_noise_is():
    mod = branches([1] * 11 + [8] + [1] * 20)
    qmod = relayq.quantize(mod, dataset=dataset(mod, 4), nbit_weight=4)
    assert bits_of(qmod) == [4] * 11 + [8] + [4] * 20


def test_a_budget_widens_no_more_weights_than_it_needs():
    mod = branches([1, 30, 1, 20], width=64)
    qmod = relayq.quantize(mod, dataset=dataset(mod, 4), nbit_weight=4, min_sqnr_db=32)
    assert bits_of(qmod) == [4, 8, 4, 8]
    assert agreement_db(mod, qmod, dataset(mod, 4, seed=1)) > 32


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nbit_input": 16},
        {"calibrate_mode": "max"},
        {"weight_scale": "power2", "group_size": 16},
    ],
)
@pytest.mark.filterwarnings("ignore::relayq.AccuracyWarning")
def test_every_kind_of_layer_is_what_its_simulation_says(options):
    mod = relayq.api.quantization.simplified(*formats.network())
    with relayq.qconfig(nbit_weight=4, **options):
        simulated = calibrated(mod, formats.FEEDS)
        qmod = relayq.transform.Realize()(simulated)
    assert bits_of(qmod).count(4) >= 3
    assert agreement_db(simulated, qmod, formats.FEEDS) > 30
    feed = formats.FEEDS[0]
    results = (relayq.build(qmod, target=x).run(feed)["y"] for x in ("reference", "cpu"))
    assert sqnr_db(*results) > 60


def test_error_feedback_keeps_to_the_groups():
    mixing, x = normal(8, 64, seed=1), relayq.var("x", shape=(64, 64))
    mod = relayq.IRModule.from_expr(nn.dense(x, relayq.const(normal(32, 64))))
    feeds = [{"x": normal(64, 8, seed=n) @ mixing} for n in range(12)]
    plain, fed = (realized(mod, feeds[:8], nbit_weight=4, error_feedback=x) for x in (False, True))
    assert bits_of(plain) == bits_of(fed) == [4]
    assert agreement_db(mod, fed, feeds[8:]) > agreement_db(mod, plain, feeds[8:]) + 6


def test_a_table_unpacks_only_the_rows_that_are_read():
    table, ids = normal(300, 44), relayq.var("ids", shape=(2, "n"), dtype="int64")
    mod = relayq.IRModule.from_expr(ops.take(relayq.const(table), ids, axis=0))
    qmod = relayq.quantize(mod, nbit_weight=4)
    assert sum(x.value.nbytes for x in qmod.main.nodes if x.is_const) < 0.75 * table.size
    rounded, picks = fitted_int4(table), [[0, 299, -1], [7, 7, 8]]
    expected = (rounded.codes() * rounded.scale)[picks]
    np.testing.assert_array_equal(relayq.build(qmod)(picks), expected)


def test_a_recurrent_layer_is_packed_too():
    text = """g (float[5, 1, 32] x) => (float[5, 1, 1, 16] y) {
        y = GRU <hidden_size = 16, linear_before_reset = 1> (x, w, r)
    }"""
    weights = {"w": normal(1, 48, 32) / 6, "r": normal(1, 48, 16) / 4}
    mod, params = relayq.frontend.from_onnx(formats.parse_onnx(text, 17, **weights))
    qmod, x = relayq.quantize(mod, params, nbit_weight=4), normal(5, 1, 32)
    assert len(nodes_of(qmod, int4.unpack)) == 2
    model = relayq.build(qmod)
    assert "interpreter" not in [step.kernel for step in model.profile({"x": x}, 1).steps]
    assert sqnr_db(relayq.build(mod, params)(x), model(x)) > 17


def test_a_language_model_keeps_its_four_bits_and_reports_their_cost():
    ids = np.random.default_rng(0).integers(WORDS, size=(24, 1, 48))
    qmod = relayq.quantize(tiny(), dataset=list(ids[8:]), nbit_weight=4)
    assert set(bits_of(qmod)) == {4, None}
    found = kl_divergence(*(relayq.build(x)(ids[:8, 0]) for x in (tiny(), qmod)))
    estimate = relayq.passes.decoding.kl_divergence(relayq.accuracy(qmod)["logits"])
    assert found / 2 < estimate < 2 * found
    assert relayq.accuracy(qmod)["logits"] < 15  # which would be ruin for any other model


def test_a_rotation_saves_rows_whose_peaks_move():
    """No gain can even out those, and a row's scale spends its codes on them."""
    x = relayq.var("x", shape=(64, 128))
    mod = relayq.IRModule.from_expr(nn.dense(ops.sin(x * 1e-4), relayq.const(normal(32, 128))))
    feeds = [{"x": normal(64, 128, seed=n) ** 5} for n in range(12)]
    # The budget brings the weights back to 8 bits, where the input's noise shows.
    options = {"nbit_weight": 4, "min_sqnr_db": 30, "precision": {"*": "int8"}}
    plain, rotated = (relayq.quantize(mod, None, feeds[:8], rotate=x, **options) for x in (0, 1))
    assert [len(nodes_of(x, ops.hadamard)) for x in (plain, rotated)] == [0, 1]
    assert agreement_db(mod, rotated, feeds[8:]) > agreement_db(mod, plain, feeds[8:]) + 2
