"""The ONNX back end interface, and ONNX's node tests."""

from collections import Counter

import numpy as np
import onnx
import pytest

import relayq
from relayq import onnx_backend
from support import onnx_suite
from support.onnx_models import normal, parse_onnx


def test_an_input_that_holds_axes_may_change_between_runs():
    prepared = onnx_backend.prepare(
        parse_onnx("g (float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    )
    x = normal(2, 3)
    for axis in (0, 1, 0):
        y = prepared.run({"x": x, "axes": np.array([axis])})["y"]
        np.testing.assert_allclose(y, x.sum(axis, keepdims=True), rtol=1e-5)


def test_an_input_without_a_shape_takes_any():
    prepared = onnx_backend.prepare(parse_onnx("g (float[] x) => (float[] y) { y = Neg(x) }"))
    for x in (normal(3), normal(2, 2)):
        np.testing.assert_array_equal(prepared.run(x)[0], -x)


def test_one_node_runs_alone_and_keeps_its_type():
    x = np.float16([-1, 2])
    [y] = onnx_backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [x])
    assert (y.dtype, y.tolist()) == (np.float16, [0, 2])


def test_other_devices_and_random_models_are_refused():
    model = parse_onnx("g (float[99] x) => (float[] y) { y = RandomUniformLike<low = 0.5>(x) }")
    with pytest.raises(relayq.Error, match="'CUDA'"):
        onnx_backend.prepare(model, "CUDA")
    with pytest.raises(relayq.Error, match="random numbers"):
        onnx_backend.prepare(model)
    built = relayq.build(*relayq.frontend.from_onnx(model), target="reference")
    first, second = built(normal(99)), built(normal(99))
    assert 0.5 <= first.min() < first.max() <= 1
    assert (first != second).any()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_onnxs_node_tests_pass_or_are_refused(target):
    results = onnx_suite.outcomes(target)
    assert [name for name, outcome in results.items() if outcome == "wrong"] == []
    counts = Counter(results.values())
    assert counts["own"] + counts["fallback"] >= 0.98 * len(results)
    assert counts["own"] >= 0.9 * len(results)


@pytest.mark.slow
def test_the_operator_table_is_current():
    _, table = onnx_suite.PAGE.read_text(encoding="utf-8").split(onnx_suite.MARKER)
    if onnx_suite.version() not in table:
        pytest.skip(f"the table was not made with this version of onnx, {onnx_suite.version()}")
    assert table == onnx_suite.report(), "run `python -m support.onnx_suite` in tests/"
