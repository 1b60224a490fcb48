"""Exported layers are exact on processors where uint8 by int8 sums saturate."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import relayq
from relayq.cli import main
from support import REPOSITORY, qdq, run_onnxruntime, sqnr_db
from support.onnx_models import op_names, parse_onnx

SHAPE = (2, 32, 4, 32)
# Large codes meet large weights of one sign, so that many pairs of products pass 16 bits.
FEEDS = [{"x": x} for x in np.random.default_rng(0).random((4, *SHAPE), np.float32)]
STATIC = {"calibrate_mode": "max"}
CONV, MATMUL = "a = Conv <pads = [1, 1, 1, 1]> (x, square)", "a = MatMul(x, matrix)"

# Each form's steps, which give `a`, and how it is quantized.
OURS = {
    "conv": (CONV, STATIC),
    "symmetric": (CONV, {**STATIC, "symmetric": True}),
    "per tensor": (CONV, {**STATIC, "per_channel": False}),
    "7 bits": (CONV, {**STATIC, "nbit_weight": 7}),
    "grouped": ("a = Conv <group = 2> (x, halves)", STATIC),
    "depthwise": ("a = Conv <group = 32> (x, planes)", STATIC),
    "transposed": ("a = ConvTranspose <strides = [2, 1]> (x, square)", STATIC),
    "matmul": (MATMUL, STATIC),
    "gemm": ("f = Reshape(x, rows) g = Gemm(f, matrix) a = Reshape(g, shape)", STATIC),
    "two activations": ("b = Conv(x, point) t = Transpose <perm = [0, 1, 3, 2]> (b) "
                        "a = MatMul(b, t)", STATIC),
    "branch": ("m = ReduceMax <keepdims = 0> (x) go = Greater(m, zero) a = If (go) <"
               "then_branch = t () => (float[] b) { b = Conv(x, point) }, "
               "else_branch = e () => (float[] c) { c = Neg(x) }>", STATIC),
    "scales for rows": ("n = LayerNormalization(x, gain) a = MatMul(n, matrix)", {}),
}  # fmt: skip
THEIRS = {
    "QDQ": {"form": "QDQ", "activation_type": "QInt8"},
    "QOperator": {"form": "QOperator", "activation_type": "QUInt8"},
    "dynamic": {},
}
FORMS = [*OURS, *THEIRS]

SESSIONS = """
import pathlib, sys
import benchmarks
import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*/exported*.onnx"):
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    np.save(path.with_suffix(".npy"), session.run(None, {"x": np.load(folder / "x.npy")})[0])
"""


def network(steps):
    def large(*shape):
        rng = np.random.default_rng(shape)
        sizes = rng.uniform(0.7, 1, shape) / np.prod(shape[1:]) ** 0.5
        return np.float32(sizes * rng.choice([-1, 1], shape))

    filters = {"square": (32, 32, 3, 3), "halves": (32, 16, 3, 3), "planes": (32, 1, 3, 3)}
    shapes = {**filters, "point": (32, 32, 1, 1), "matrix": (32, 32), "gain": (32,)}
    weights = {name: large(*shape) for name, shape in shapes.items()}
    text = f"g (float{list(SHAPE)} x) => (float[] y) {{ {steps} y = Conv(a, last) }}"
    last = np.eye(32, dtype=np.float32)[..., None, None]
    return parse_onnx(text, **weights, last=last, rows=[-1, 32], shape=SHAPE, zero=0.0)


def quantized(form, folder):
    if form in OURS:
        steps, options = OURS[form]
        return relayq.quantize(*relayq.frontend.from_onnx(network(steps)), FEEDS, **options)
    model = network("b = MatMul(x, matrix) a = Conv(b, point)")
    feeds = FEEDS if THEIRS[form] else None
    source = qdq.quantized_by_onnxruntime(model, folder, feeds, **THEIRS[form])
    return relayq.frontend.from_onnx(source)[0]


def result(mod):
    return relayq.build(mod, target="reference")(**FEEDS[0])


@pytest.mark.parametrize("form", FORMS)
def test_the_peers_and_relayq_read_the_file_right(form, tmp_path):
    qmod, path = quantized(form, tmp_path), tmp_path / "exported.onnx"
    assert ("qnn.quantize_rows" in op_names(qmod)) == (form == "scales for rows")
    relayq.export.to_onnx(qmod, path)
    again, expected = relayq.frontend.from_onnx(path)[0], result(qmod)
    assert [row.precision for row in relayq.layers(again)] == [
        row.precision for row in relayq.layers(qmod)
    ]
    assert sqnr_db(expected, result(again)) >= 50
    assert sqnr_db(expected, run_onnxruntime(path, FEEDS[0])["y"]) >= 50
    assert sqnr_db(expected, qdq.compile_with_openvino(path)[0](FEEDS[0])[0]) >= 50


@pytest.mark.slow
def test_on_a_processor_without_vnni_only_signed_weights_saturate(tmp_path):
    pytest.importorskip("onnxruntime")
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64, on Linux on x86-64")
    np.save(tmp_path / "x.npy", FEEDS[0]["x"])
    expected = {}
    for form in FORMS:
        (folder := tmp_path / form).mkdir()
        qmod = quantized(form, folder)
        expected[form] = result(qmod)
        relayq.export.to_onnx(qmod, folder / "exported.onnx")
        relayq.export.to_onnx(qmod, folder / "exported signed.onnx", signed_weights=True)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", SESSIONS, tmp_path]
    subprocess.run(command, cwd=REPOSITORY, check=True)

    def below(decibels, file):
        results = {form: np.load(tmp_path / form / file) for form in FORMS}
        return {form for form in FORMS if sqnr_db(expected[form], results[form]) < decibels}

    assert below(50, "exported.npy") == set()
    saturating = {"conv", "symmetric", "grouped", "matmul", "gemm", "scales for rows", *THEIRS}
    assert below(25, "exported signed.npy") >= saturating


@pytest.mark.parametrize("types", [("int8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
def test_a_convolution_of_two_computed_tensors_of_codes_is_exact(types, tmp_path):
    text = f"""g ({types[0]}[1, 32, 4, 4] x, {types[1]}[8, 32, 3, 3] w) => (int32[] y) {{
        y = ConvInteger <pads = [1, 1, 1, 1]> (x, w, zero_point)
    }}"""
    mod, params = relayq.frontend.from_onnx(parse_onnx(text, zero_point=np.array(9, types[0])))
    relayq.export.to_onnx(mod, tmp_path / "model.onnx", params)
    rng = np.random.default_rng(0)
    feed = {x.name: rng.integers(0, 256, x.shape).astype(x.dtype) for x in mod.main.params}
    ours = relayq.build(mod, params, target="reference")(**feed)
    np.testing.assert_array_equal(run_onnxruntime(tmp_path / "model.onnx", feed)["y"], ours)


@pytest.mark.parametrize(
    ("bits", "signed", "dtype"), [(8, False, "uint8"), (8, True, "int8"), (7, False, "int8")]
)
def test_weights_are_signed_where_that_is_safe_or_asked_for(bits, signed, dtype, tmp_path):
    imported, path = relayq.frontend.from_onnx(network(CONV)), tmp_path / "model.onnx"
    qmod = relayq.quantize(*imported, FEEDS, nbit_weight=bits, **STATIC)
    relayq.export.to_onnx(qmod, path, signed_weights=signed)
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert [array.dtype for array in stored if array.ndim == 4] == [dtype, dtype]
    assert qdq.scales(relayq.frontend.from_onnx(path)[0]) == qdq.scales(qmod)


def test_signed_weights_is_true_or_false(tmp_path):
    with pytest.raises(relayq.Error, match="signed_weights must be True or False, not 'no'"):
        relayq.export.to_onnx(quantized("conv", tmp_path), tmp_path / "a.onnx", signed_weights="no")


def test_the_commands_take_signed_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(CONV), "float.onnx")
    quantize = ["quantize", "float.onnx", "--calibrate-mode", "global_scale"]
    assert main([*quantize, "-o", "model.rq"]) == 0
    relayq.export.to_onnx(relayq.load("model.rq"), "signed.onnx", signed_weights=True)
    for index, command in enumerate([quantize, ["export", "model.rq"]]):
        assert main([*command, "-o", f"{index}.onnx", "--signed-weights"]) == 0
        assert onnx.load(f"{index}.onnx") == onnx.load("signed.onnx")
        assert main([*command, "-o", "other.rq", "--signed-weights"]) == 1
        assert "--signed-weights is for a .onnx file" in capsys.readouterr().err
