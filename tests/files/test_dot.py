"""Graphs, as Graphviz itself reads them."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import relayq
from relayq.ops import interpret
from relayq.passes.quantization.encodings import encodings
from support import sqnr_db
from support.files import DIGITS, assorted_module, digits_data, quantized_digits
from support.onnx_models import normal, one_node


def rendered(mod, folder, kind):
    if shutil.which("dot") is None:
        pytest.skip("Graphviz is not installed")
    relayq.export.to_dot(mod, folder / "a.dot")
    result = subprocess.run(["dot", f"-T{kind}", folder / "a.dot"], capture_output=True, check=True)
    return result.stdout


def texts(mod, folder):
    svg = ElementTree.fromstring(rendered(mod, folder, "svg"))
    return [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_the_edge_into_each_layer_has_its_scale_and_zero_point(tmp_path):
    qmod = quantized_digits(calibrate_mode="max")
    relayq.export.to_dot(qmod, tmp_path / "a.dot")
    edges = [line for line in (tmp_path / "a.dot").read_text().splitlines() if " -> " in line]
    for row in relayq.layers(qmod):
        parts = ("uint8[", f"scale {row.input_scale:.4g}\\l", f"point {row.input_zero_point}\\l")
        assert any(all(part in edge for part in parts) for edge in edges), row


def test_the_scales_shown_turn_codes_into_the_float_models_values():
    images = digits_data()["images"][:8]
    mod, params = relayq.frontend.from_onnx(DIGITS / "model.onnx")
    exact, quantized = relayq.transform.BindParams(params)(mod).main, quantized_digits().main
    sources = {node.name: node for node in exact.nodes if node.name}
    known = encodings(quantized)
    assert all(node in known for node in quantized.nodes if node.inputs and node.dtype == "uint8")
    named = [node for node in known if node.name in sources and not node.is_const]
    assert len(named) > 3
    for node in named:
        [codes] = interpret(relayq.Function(quantized.params, node), [images])
        [expected] = interpret(relayq.Function(exact.params, sources[node.name]), [images])
        scale, zero_point = known[node]
        assert sqnr_db(expected, (codes.astype(int) - zero_point) * scale) > 20, node


def test_int8_and_float_layers_have_different_colours(tmp_path):
    graph = json.loads(rendered(quantized_digits(skip_conv_layers=(0,)), tmp_path, "json"))
    colours = {node["label"].split("\\n")[0]: node["fillcolor"] for node in graph["objects"]}
    assert colours["qnn.conv"] == colours["qnn.requantize"]
    assert len({colours["nn.conv"], colours["qnn.conv"], colours["qnn.quantize"]}) == 3


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((name, name) for name in ['a"]; b -> c ["', "a\\N\\", "<b>&amp;{x|y}", "\u00e9\u732b"]),
        ("a\nb\x1b[0m\0\ud800", "a\\nb\\x1b[0m\\x00\\ud800"),
    ],
)
def test_a_name_stays_text(tmp_path, name, shown):
    x = relayq.var(name, shape=(name,))
    assert (
        texts(relayq.IRModule.from_expr(relayq.Function([x], -x, [name])), tmp_path).count(shown)
        == 2
    )


def test_the_bodies_of_branches_are_drawn(tmp_path):
    assert {"control.if", "then of branch", "negative", "Det"} <= set(
        texts(assorted_module(), tmp_path)
    )


def test_a_recurrent_layer_shows_the_scales_of_its_weights(tmp_path):
    x, recurrent = normal(5, 1, 16), normal(1, 64, 16) / 4
    model, _ = one_node("LSTM", x, normal(1, 64, 16), recurrent, hidden_size=16)
    qmod = relayq.quantize(*relayq.frontend.from_onnx(model), [x], calibrate_mode="max")
    scales = np.abs(recurrent[0]).max(1) / 127
    shown = {"qnn.lstm", f"scale {scales.min():.4g} to {scales.max():.4g}"}
    assert shown <= set(texts(qmod, tmp_path))
