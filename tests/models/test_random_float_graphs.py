"""Random ONNX graphs give ONNX Runtime's results: imported, rewritten, compiled and exported."""

import numpy as np
import pytest

import relayq
from relayq import transform
from support import seeds
from support.random_onnx import draw
from support.random_onnx.builder import SIZES, is_usable, session
from support.random_onnx.results import assert_close, run, run_exported, saved_and_loaded

pytestmark = pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")


def simplified(mod, params):
    return transform.Simplify()(transform.BindParams(params)(mod))


def assert_right(what, built, d, outputs):
    for size in (*range(SIZES), 0):  # the first again, since a model keeps plans
        assert_close(what, [d.values[y][size] for y in outputs], run(built, d.feed(size)))


def assert_right_or_refused_at_other_sizes(built, d, outputs):
    """At sizes that the graph was not drawn for."""
    rng, original = np.random.default_rng(0), session(d.model(outputs))
    for _ in range(4):
        sizes = {name: rng.choice([1, 1, 2, 3, 7, 12, 33]) for name in d.sizes[0]}
        shapes = {name: [sizes.get(n, n) for n in shape] for name, shape in d.inputs.items()}
        if np.prod(shapes["x"]) > 4000:
            continue
        feed = {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}
        twin = {name: x + 3e-6 * rng.standard_normal(x.shape, "f4") for name, x in feed.items()}
        try:
            results = run(built, feed)
        except relayq.Error:
            continue
        try:
            expected, twins = original.run(None, feed), original.run(None, twin)
        except Exception:  # its refusals share no narrower class
            continue
        if all(map(is_usable, expected, twins)):
            assert_close(f"the sizes {shapes['x']}", expected, results)


@pytest.mark.parametrize("seed", seeds(30, 200))
def test_rewrites_and_files_keep_the_results(seed, tmp_path):
    d, outputs = draw(seed)
    imported = relayq.frontend.from_onnx(d.model(outputs))
    assert_right("import", relayq.build(*imported, target="reference"), d, outputs)
    simple = saved_and_loaded(simplified(*imported), tmp_path / "model.rq")
    assert_right("Simplify", relayq.build(simple, target="reference"), d, outputs)
    lowered = transform.ConvertLayout()(transform.ComputeUsedRows()(simple))
    built = relayq.build(lowered, target="reference")
    assert_right("lowering", built, d, outputs)
    assert_right_or_refused_at_other_sizes(built, d, outputs)

    shapes = {name: x.shape for name, x in d.feed(2).items()}
    fixed = simplified(*relayq.frontend.from_onnx(d.model(outputs), shapes))
    results = run(relayq.build(fixed, target="reference"), d.feed(2))
    assert_close("fixed shape", [d.values[y][2] for y in outputs], results)

    exported = run_exported(simple, tmp_path / "model.onnx", map(d.feed, range(SIZES)))
    for size, results in enumerate(exported):
        assert_close("export", [d.values[y][size] for y in outputs], results)


@pytest.mark.parametrize("seed", seeds(4, 24))
def test_kernels_give_the_results(seed):
    d, outputs = draw(seed)
    built = relayq.build(*relayq.frontend.from_onnx(d.model(outputs)), threads=1)
    assert_right("cpu", built, d, outputs)
    assert_right_or_refused_at_other_sizes(built, d, outputs)
