"""Helpers that tests of every area use."""

import os
from contextlib import contextmanager

import onnx
import pytest

from benchmarks import zoo
from benchmarks.scores import sqnr_db
from benchmarks.zoo import REPOSITORY

__all__ = [
    "REPOSITORY",
    "run_onnxruntime",
    "seeds",
    "shared_path",
    "skip_if_unavailable",
    "sqnr_db",
    "zoo_model",
]


@contextmanager
def skip_if_unavailable():
    """Skip the test, with the reason, when a model or its data is not here."""
    try:
        yield
    except zoo.Unavailable as reason:
        pytest.skip(str(reason))


def shared_path(relative):
    """A third-party model or data file in `../shared`."""
    with skip_if_unavailable():
        return zoo.require(zoo.SHARED / relative)


def zoo_model(name):
    """The path of a benchmark model. A reference model is exported if need be: slow tests only."""
    with skip_if_unavailable():
        return zoo.model_path(name)


def seeds(quick, total):
    """Parameters for a seeded test, of which only the first are quick."""
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))
    return [*range(quick), *slow]


def run_onnxruntime(model, feed):
    """ONNX Runtime's outputs by name, in order. `model` is a path or a `ModelProto`.

    A file that relayq wrote gets the default session, in which it must be right.
    """
    ort = pytest.importorskip("onnxruntime")
    if isinstance(model, onnx.ModelProto):
        source = model.SerializeToString()
    else:
        source, model = os.fspath(model), onnx.load(model, load_external_data=False)

    def start(unsigned_weights):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        if unsigned_weights:  # without VNNI, its uint8 by int8 products saturate
            options.add_session_config_entry("session.x64quantprecision", "1")
        if model.producer_name != "relayq":  # or it rounds the input of a layer with 4-bit weights
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    try:
        session = start(unsigned_weights=model.producer_name != "relayq")
    except ort.capi.onnxruntime_pybind11_state.NotImplemented:  # it has no int8 by uint8
        session = start(unsigned_weights=False)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))
