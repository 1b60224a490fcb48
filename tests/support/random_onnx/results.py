"""Running a random graph in its several forms, and comparing what they give."""

import numpy as np

import relayq
from support import run_onnxruntime, sqnr_db


def run(model, feed):
    return list(model.run(feed).values())


def run_exported(mod, path, feeds):
    """The outputs for each feed, in a default ONNX Runtime session."""
    relayq.export.to_onnx(mod, path)
    return [list(run_onnxruntime(path, feed).values()) for feed in feeds]


def saved_and_loaded(mod, path):
    relayq.save(mod, path)
    loaded = relayq.load(path)
    relayq.assert_structural_equal(mod, loaded)
    return loaded


def are_close(want, got, tolerance):
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return False
    error = np.abs(want.astype(np.float64) - got).max(initial=0)
    return error <= tolerance * max(np.abs(want).max(initial=0), 0.1)


def assert_close(what, expected, actual, tolerance=3e-4):
    """The outputs for one feed."""
    for want, got in zip(expected, actual, strict=True):
        assert are_close(want, got, tolerance), what


def assert_near(what, expected, actual, floor_db):
    """Each output, over the outputs for all feeds."""
    outputs = (zip(*side, strict=True) for side in (expected, actual))
    for wanted, given in zip(*outputs, strict=True):
        assert [x.shape for x in wanted] == [x.shape for x in given], what
        want, got = (np.concatenate([x.ravel() for x in side]) for side in (wanted, given))
        # Decibels mean nothing for an output that is zero but for rounding.
        if np.isfinite(want).all() and not are_close(want, got, 1e-5):
            assert sqnr_db(want, got) >= floor_db, what
