"""Recurrent layers, with their state hidden and exposed."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_onnx
from support import shared_path
from support.onnx_models import normal, one_node

X = normal(9, 2, 4)


def layer(op_type, gates, *state, directions=1, **attrs):
    shapes = (3 * gates, 4), (3 * gates, 3), (6 * gates,)
    weights = (normal(directions, *shape) for shape in shapes)
    model, _ = one_node(op_type, X, *weights, None, *state, hidden_size=3, name="cell", **attrs)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    return model


def build(model, **options):
    return relayq.build(*from_onnx(model, **options), target="reference")


@pytest.mark.parametrize(
    ("op_type", "gates", "names"),
    [("RNN", 1, ["cell.h"]), ("GRU", 3, ["cell.h"]), ("LSTM", 4, ["cell.h", "cell.c"])],
)
def test_chunks_equal_the_whole_from_the_files_initial_state(op_type, gates, names):
    state = {name: normal(1, 2, 3) + index for index, name in enumerate(names)}
    model = layer(op_type, gates, *state.values())
    streaming, chunks = build(model, expose_state=True), []
    for chunk in np.split(X, [4, 5]):
        results = streaming.run({"x": chunk, **state})
        state = {name: results[f"{name}_next"] for name in names}
        chunks.append(results["y0"])
    np.testing.assert_allclose(np.concatenate(chunks), build(model)(X), rtol=1e-5, atol=1e-6)


def test_the_projection_and_the_recurrence_are_one_source_layer():
    nodes = from_onnx(layer("LSTM", 4), {"x": X.shape})[0].main.nodes
    dense, lstm = (node for node in nodes if node.op.macs)
    assert (dense.op.name, lstm.op.name) == ("nn.dense", "nn.lstm")
    assert dense.origin == lstm.origin == ("y0", "LSTM", "cell")
    assert (dense.op.macs(dense), lstm.op.macs(lstm)) == (9 * 2 * 12 * 4, 9 * 2 * 12 * 3)


def test_exposing_a_layer_that_runs_backwards_warns():
    with pytest.warns(relayq.AccuracyWarning, match="backwards"):
        from_onnx(layer("GRU", 3, directions=2, direction="bidirectional"), expose_state=True)


def test_a_model_that_exposes_its_state_already_is_unchanged():
    path = shared_path("models/onnx/silero_vad_16k_sequence.onnx")
    relayq.assert_structural_equal(from_onnx(path, expose_state=True)[0], from_onnx(path)[0])


@pytest.mark.parametrize(("op_type", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_an_import_remembers_the_state_that_it_exposed(op_type, gates):
    model = layer(op_type, gates)
    stream = build(model, expose_state=True).stream()
    chunks = [stream(chunk) for chunk in np.split(X, [4, 5])]
    np.testing.assert_allclose(np.concatenate(chunks), build(model)(X), rtol=1e-5, atol=1e-6)
