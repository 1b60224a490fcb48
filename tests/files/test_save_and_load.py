"""`.rq` files: what is saved comes back, and nothing else loads."""

import hashlib
import json
import re
import struct
import typing
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from typing_extensions import TypeAliasType

import relayq
from relayq.ir.attributes import declared, require_kinds
from relayq.ir.node import operators
from relayq.ir.printer import text_and_arrays
from relayq.ops.fallback import reference
from relayq.storage import container
from support import zoo_model
from support.files import DIGITS, assorted_module, digits_data, quantized_digits

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mod\u00e8le 1.rq"


def sealed(body):
    return body + hashlib.sha256(body).digest()


def write_unchecked(path, mod):
    with path.open("wb") as stream:
        container.write(stream, *text_and_arrays(mod))


@pytest.mark.parametrize(
    "options", [{}, {"do_simulation": True}, {"partition_conversions": "enabled"}], ids=str
)
def test_a_loaded_model_is_the_saved_one(path, options):
    qmod = quantized_digits(**options)
    relayq.save(qmod, path)
    loaded = relayq.load(str(path))
    assert str(loaded) == str(qmod)
    assert repr(relayq.layers(loaded)) == repr(relayq.layers(qmod))
    images = digits_data()["images"][:9]
    np.testing.assert_array_equal(relayq.build(loaded)(images), relayq.build(qmod)(images))


def test_every_kind_of_attribute_survives(path):
    relayq.save(assorted_module(), path)
    assert str(relayq.load(path)) == str(assorted_module())
    relayq.assert_structural_equal(relayq.load(path), assorted_module())


def test_a_file_is_a_quarter_of_the_float_one_and_reproducible(path):
    relayq.save(quantized_digits(), path)
    first = path.read_bytes()
    assert len(first) < 0.3 * (DIGITS / "model.onnx").stat().st_size
    relayq.save(relayq.load(path), path)
    assert path.read_bytes() == first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_whole_networks_take_a_quarter_of_the_space(path, name):
    source = zoo_model(name)
    qmod = relayq.quantize(*relayq.frontend.from_onnx(source), calibrate_mode="global_scale")
    relayq.save(qmod, path)
    assert path.stat().st_size < 0.27 * Path(source).stat().st_size
    relayq.assert_structural_equal(relayq.load(path), qmod)


@pytest.mark.parametrize("target", ["reference", "cpu", "cpu:generic"])
def test_a_file_of_version_1_still_gives_its_results(target):
    """If this fails, an operator has changed: raise the version, and convert on loading."""
    expected = json.loads((FIXTURES / "version1.json").read_text())
    model = relayq.build(relayq.load(FIXTURES / "version1.rq"), target=target)
    np.testing.assert_array_equal(model(expected["input"]), np.float32(expected["output"]))


@pytest.mark.parametrize("target", ["reference", "cpu", "cpu:generic"])
def test_a_file_of_version_2_still_gives_its_results(target):
    """It has a recipe, estimates, an int16 layer and a fallback."""
    expected = json.loads((FIXTURES / "version2.json").read_text())
    qmod = relayq.load(FIXTURES / "version2.rq")
    assert relayq.accuracy(qmod) == expected["accuracy"]
    assert [row.precision for row in relayq.layers(qmod)] == ["int8", "int16"]
    assert "'second' in precision" in relayq.layers(qmod)[1].reason
    model, x = relayq.build(qmod, target=target), np.float32(expected["input"])
    np.testing.assert_array_equal(model(x), np.float32(expected["output"]))
    with pytest.warns(relayq.PerformanceWarning, match="far beyond"):
        np.testing.assert_allclose(model(10 * x), expected["output at ten times"], atol=1e-3)


def test_a_flipped_bit_or_a_truncation_is_noticed_at_every_byte(path):
    x = relayq.var("x", shape=(9,))
    relayq.save(relayq.IRModule.from_expr(x + np.arange(9)), path)
    whole = path.read_bytes()
    number = int.from_bytes(whole)
    flipped = [(number ^ 1 << 8 * i + i % 8).to_bytes(len(whole)) for i in range(len(whole))]
    for damaged in [*flipped, *(whole[:size] for size in range(len(whole))), whole + b"\n"]:
        path.write_bytes(damaged)
        with pytest.raises(relayq.Error, match=r"le 1\.rq.*damaged"):
            relayq.load(path)


def crafted(graph, version=1):
    packed = zlib.compress(graph if isinstance(graph, bytes) else json.dumps(graph).encode())
    head = struct.pack("<8sII", b"\x89RELAYQ\n", version, len(packed)) + packed
    return sealed(head + bytes(-len(head) % 8) + b"\2" * 8)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: (DIGITS / "model.onnx").read_bytes(), "is an ONNX model"),
        (lambda: b"<html>Not found</html>", "not a .rq file"),
        (lambda: crafted({}, version=3), "version 3.*upgrade relayq"),
        (lambda: crafted(b" " * (container.MAX_GRAPH_BYTES + 1)), "graph is over"),
        (lambda: crafted(b"[" * 10**5), "cannot be decoded"),
        (lambda: crafted({"text": "", "arrays": [["object", [1]]]}), "array types"),
        (lambda: crafted({"text": "", "arrays": [["int8", [10**15]]]}), "past the end"),
        (lambda: crafted({"text": "", "arrays": [["int8", [0, 10**30]]]}), "impossible"),
        (lambda: crafted({"text": "", "arrays": [["bool", [8]]]}), "neither 0 nor 1"),
        (lambda: crafted({"text": "", "arrays": []}), "size is not"),
        (
            lambda: crafted(
                {"text": "def @main() { return os.system() }", "arrays": [["int8", [8]]]}
            ),
            "no operator 'os.system'",
        ),
    ],
)
def test_bad_files_are_named(path, contents, message):
    path.write_bytes(contents())
    with pytest.raises(relayq.Error, match=rf"le 1\.rq.*{message}"):
        relayq.load(path)


def test_wrong_arguments(path):
    with pytest.raises(relayq.Error, match="No such file"):
        relayq.load(path)
    with pytest.raises(relayq.Error, match="expected an IRModule"):
        relayq.save(path, quantized_digits())
    with pytest.raises(relayq.Error, match="path of a file, not int"):
        relayq.load(0)


def external_tensor():
    tensor = onnx.TensorProto(data_type=2, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="notes.txt")
    return tensor


@pytest.mark.parametrize(
    ("kind", "attrs", "message"),
    [
        ("Constant", {"value": external_tensor()}, "names a file"),
        (
            "Constant",
            {"sparse_value": onnx.SparseTensorProto(values=external_tensor())},
            "not numbers or text",
        ),
        ("If", {"then_branch": onnx.GraphProto(name="g")}, "not numbers or text"),
        ("Abs", {"domain": "com.example"}, "not a standard"),
        ("__import__", {}, "not a standard"),
        ("ImageDecoder", {}, "picture decoders"),
    ],
)
def test_a_fallback_node_cannot_name_files_or_code(path, kind, attrs, message):
    proto = onnx.helper.make_node(kind, [], ["y"], **attrs)
    node = np.frombuffer(proto.SerializeToString(), np.uint8)
    results = [relayq.TensorType((1,), "uint8")]
    inner = relayq.Function([], reference(kind=kind, opset=20, node=node, results=results)[0])
    flag = relayq.var("flag", shape=(), dtype="bool")
    branch = relayq.ops.control.if_(flag, then=inner, otherwise=inner, results=results)
    mod = relayq.IRModule.from_expr(branch[0])
    with pytest.raises(relayq.Error, match=message):
        relayq.save(mod, path)
    write_unchecked(path, mod)
    with pytest.raises(relayq.Error, match=message):
        relayq.load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"out_scale=[\d.e-]+", 'out_scale="a"'),
        (r"zero_point=\d+", "zero_point=1.5"),
        (r"weight_scale=\$\d+", "weight_scale=[1]"),
        (r"strides=\[1, 1\]", "strides=[1, 1], channels_last=None"),
        (r"calibrated_sizes = .*", "calibrated_sizes = [1]"),
        (r"calibrated_sizes = .*", "border = [1]"),
        (r"calibrated_sizes = .*", 'border = [["x", "wide", 0]]'),
        (r"zero_point=\d+", "zero_point=<n>"),
        (r"strides=\[1, 1\]", "strides=[<n>, 1]"),
    ],
)
def test_an_attribute_of_the_wrong_kind_is_refused(path, old, new):
    text, arrays = text_and_arrays(quantized_digits())
    with path.open("wb") as stream:
        container.write(stream, re.sub(old, new, text, count=1), arrays)
    with pytest.raises(relayq.Error, match=r"its attribute '\w+' cannot be"):
        relayq.load(path)


def test_a_kind_is_seen_through_an_alias():
    element = typing.TypeVar("element")
    alias = TypeAliasType("alias", np.ndarray[typing.Any, element], type_params=(element,))
    require_kinds({"scale": np.ones(2)}, {"scale": alias[float]})
    with pytest.raises(relayq.Error, match="its attribute 'scale' cannot be"):
        require_kinds({"scale": "wide"}, {"scale": alias[float]})


def test_the_defaults_of_every_operator_are_of_their_declared_kinds():
    for op in operators():
        require_kinds(op.defaults, declared(op))
        assert op.defaults.keys() <= declared(op).keys()
