"""A file of another kind is named for what it is, by whatever is given it."""

import io
import json
import pickle
import struct
import zipfile

import pytest

import relayq
from relayq import frontend
from relayq.cli import main
from support.onnx_models import parse_onnx

READERS = [getattr(frontend, name) for name in frontend.__all__] + [relayq.load]
RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"


def zipped(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return data.getvalue()


def field(key, body):
    return key + bytes([len(body)]) + body


HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
NODE = field(b"\x0a", field(b"\x0a", b"input") + field(b"\x12", b"Placeholder"))
DESCRIBED = b"\x08\x01" + field(b"\x12", field(b"\x0a", field(b"\x22", b"serve")))
# What each holds, or the files of a folder, and what the message must say.
KINDS = {
    "h5": (b"\x89HDF\r\n\x1a\n" + bytes(64), "Keras.*format='onnx'"),
    "keras": (zipped("metadata.json", "config.json", "model.weights.h5"), "Keras"),
    "unzipped keras": (["config.json", "model.weights.h5"], "Keras"),
    "saved model": (["saved_model.pb"], "SavedModel.*tf2onnx.*--saved-model"),
    "saved_model.pb": (DESCRIBED, "SavedModel"),
    "frozen graph": (NODE * 40, "TensorFlow graph.*--graphdef"),
    "tfjs": (b'{"format": "graph-model", "modelTopology": {}}', "TensorFlow.js.*--tfjs"),
    "gguf": (b"GGUF\x03\0\0\0" + bytes(64), "GGUF.*from_transformers"),
    "state dict": (zipped("m/data.pkl", "m/data/0"), "state dict.*nn.Module"),
    "old state dict": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "state dict"),
    "safetensors": (struct.pack("<Q", len(HEADER)) + HEADER + bytes(4), "state dict"),
    "torchscript": (zipped("m/data.pkl", "m/constants.pkl"), "TorchScript.*torch.onnx.export"),
    "mlmodel": (DESCRIBED + field(b"\xa2\x1f", b"\x0a\x00"), "Core ML"),
    "mlpackage": (["Manifest.json"], "Core ML"),
    "openvino": (b'<?xml version="1.0"?>\n<net name="m" version="11">', "OpenVINO"),
    "ort": (b"\x14\0\0\0ORTM" + bytes(64), r"ONNX Runtime's own format.*\.onnx"),
    "pickle": (pickle.dumps({"a": 1}), "pickled.*skl2onnx"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.fixture(params=KINDS)
def other(request, tmp_path):
    """Under a name that tells nothing."""
    (contents, message), path = KINDS[request.param], tmp_path / "model"
    if isinstance(contents, bytes):
        path.write_bytes(contents)
    else:
        path.mkdir()
        for name in contents:
            (path / name).write_text("{}")
    return path, message


def test_every_reader_names_the_kind(other):
    path, message = other
    for read in READERS:
        with pytest.raises(relayq.Error, match=message):
            read(path)


def test_the_commands_name_the_kind(other, capsys):
    path, message = other
    for command, *rest in ["inspect"], ["bench"], ["generate", "Hello"]:
        assert main([command, str(path), *rest]) != 0
        assert message.split(".*")[0] in capsys.readouterr().err


def test_bytes_are_named_too():
    with pytest.raises(relayq.Error, match="the data is a GGUF file"):
        frontend.from_onnx(KINDS["gguf"][0])


def test_a_large_file_is_refused_unread(tmp_path, monkeypatch):
    with open(path := tmp_path / "model", "wb") as stream:
        stream.write(b"GGUF")
        stream.truncate(2**26)
    monkeypatch.setattr(type(path), "read_bytes", None)
    with pytest.raises(relayq.Error, match="GGUF"):
        frontend.from_onnx(path)


def test_a_kind_that_we_read_leads_to_its_reader(tmp_path):
    (path := tmp_path / "model.pb").write_bytes(parse_onnx(RELU).SerializeToString())
    with pytest.raises(relayq.Error, match=r"is an ONNX model; use relayq\.frontend\.from_onnx"):
        relayq.load(path)
    relayq.save(frontend.from_onnx(path)[0], saved := tmp_path / "saved.onnx")
    with pytest.raises(relayq.Error, match=r"use relayq\.load"):
        frontend.from_onnx(saved)
    assert main(["inspect", str(path)]) == main(["inspect", str(saved)]) == 0


def test_a_models_own_fault_is_not_blamed_on_its_name_or_its_producer(tmp_path):
    model = parse_onnx(RELU.replace("Relu", "Odd"))
    model.producer_name = "ORTModule"  # where that format has its mark
    (path := tmp_path / "model.bin").write_bytes(model.SerializeToString())
    with pytest.raises(relayq.Error, match=r"Odd \(1x\)"):
        frontend.from_onnx(path)
