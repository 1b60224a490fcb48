"""Files that a release wrote still open whole. `support.released` made them.

If one fails, an operator or a format has changed: raise its version, and convert on loading.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import relayq
from support import sqnr_db
from support.released import by_ranges, layer_facts

FIXTURES = Path(__file__).parent / "fixtures"
# Each release's folder has the name of its commit.
RELEASES = ["b9dc085"]
# Float kernels differ in their last bits, and attention's rounds to int16 as well.
INTEGER = {"residual", "partitioned", "shifts"}


def reported_now(file, layers):
    """Version 1 called attention float32, although it multiplied in int16."""
    return [
        [
            name,
            op,
            "int16" if (file, op) == ("attention.rq", "nn.batch_matmul") else precision,
            *rest,
        ]
        for name, op, precision, *rest in layers
    ]


def files(suffix):
    """Those that each release's record lists, so that a lost file is a failure."""
    found = []
    for release in RELEASES:
        record = json.loads((FIXTURES / release / "layers.json").read_text())
        found += [
            pytest.param(
                FIXTURES / release / name, reported_now(name, layers), id=f"{release}/{name}"
            )
            for name, layers in record.items()
            if name.endswith(suffix)
        ]
    return found


def outputs(mod, path, target):
    """Pairs of what the release gave, and what `mod` gives now."""
    model = relayq.build(mod, target=target, threads=1)
    with np.load(path.with_suffix(".npz")) as kept:
        results = model.run({"x": kept["x"]})
        assert ["x", *results] == list(kept)
        return [(kept[name], result) for name, result in results.items()]


@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(("path", "layers"), files(".rq"))
def test_a_model_gives_its_outputs_and_layers(path, layers, target):
    mod = relayq.load(path)
    assert layer_facts(mod) == layers
    for expected, actual in outputs(mod, path, target):
        assert actual.dtype == expected.dtype
        if path.stem in INTEGER or expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
        else:
            assert sqnr_db(expected, actual) >= 80


@pytest.mark.parametrize(("path", "layers"), files(".rq"))
def test_a_model_can_be_saved_again(path, layers, tmp_path):
    relayq.save(relayq.load(path), tmp_path / "again.rq")
    relayq.assert_structural_equal(relayq.load(tmp_path / "again.rq"), relayq.load(path))
    assert layer_facts(relayq.load(tmp_path / "again.rq")) == layers


@pytest.mark.parametrize(("path", "layers"), files(".yaml"))
def test_a_profile_gives_its_scales(path, layers):
    imported = relayq.frontend.from_onnx(path.with_suffix(".onnx"))
    rows = layer_facts(by_ranges(*imported, relayq.load_profile(path)))
    for row, expected in zip(rows, layers, strict=True):
        assert row == [pytest.approx(fact) for fact in expected]


@pytest.mark.parametrize(("path", "layers"), files(".yaml"))
def test_a_profile_and_its_samples_serve_the_default_mode(path, layers):
    mod, params = relayq.frontend.from_onnx(path.with_suffix(".onnx"))
    qmod = relayq.quantize(mod, params, profile=relayq.load_profile(path))
    assert [row.name for row in relayq.layers(qmod)] == [name for name, *_ in layers]
    assert "int8" in {row.precision for row in relayq.layers(qmod)}
    ((expected, actual),) = outputs(qmod, path, "reference")
    assert sqnr_db(expected, actual) >= 20
