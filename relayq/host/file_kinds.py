"""Telling what kind of model a file holds, so that a refusal can say what to do with it."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from relayq.errors import Error
from relayq.host.files import PathLike, open_input, quoted


class Kind(NamedTuple):
    """The last four are regular expressions, of which any one may tell the kind."""

    name: str
    advice: str
    start: bytes = b""  # of its bytes
    member: str = ""  # the path of a file in its folder or its zip archive
    fields: str = ""  # the outline of its protobuf
    suffix: str = ""  # of its name, which counts only if no kind knows its contents


_SOURCE = "export the model that it was made from to ONNX"
_HUB = "give from_transformers, or a command, the name or the folder of"
_TF2ONNX = "convert it with `python -m tf2onnx.convert --output model.onnx {}`"

ONNX = Kind("an ONNX model", "use relayq.frontend.from_onnx", fields=r"1=( [2-6]\S*)* 7\(")
TFLITE = Kind("a TensorFlow Lite model", "use relayq.frontend.from_tflite", rb".{4}TFL3")
RELAYQ = Kind("a module that relayq saved", "use relayq.load", rb"\x89RELAYQ\n")
MXNET = Kind(
    "a part of an MXNet model",
    "give relayq.frontend.from_mxnet the -symbol.json file, with the .params file beside it",
    rb'\x12\x01\0{14}|\s*\{\s*"nodes"\s*:\s*\[\s*\{\s*"op"',
)
PT2 = Kind(
    "a program from torch.export",
    "use relayq.frontend.from_pytorch",
    member=r"([^/]*/)?(models/[^/]*|serialized_exported_program)\.json",
)
TRANSFORMERS = Kind(
    "a Hugging Face model's folder",
    "use relayq.frontend.from_transformers, or name a model's file in it",
    member=r"config\.json",
)
# The first that fits counts.
KINDS = (
    ONNX,
    TFLITE,
    RELAYQ,
    MXNET,
    Kind(
        "a Keras model or its weights",
        "load it in Keras, and write ONNX with model.export('model.onnx', format='onnx')",
        rb"\x89HDF\r\n",
        member=r"model\.weights\.(h5|npz)",
        suffix=r"keras|h5|hdf5",
    ),
    Kind(
        "a TensorFlow SavedModel",
        _TF2ONNX.format("--saved-model FOLDER") + ", or to .tflite with tf.lite.TFLiteConverter",
        member=r"saved_model\.pb(txt)?",
        fields=r"(1= )?(2\([12]\(\S*\) )+$",
    ),
    Kind(
        "a TensorFlow graph in protobuf",
        _TF2ONNX.format("--graphdef FILE --inputs NAME:0 --outputs NAME:0"),
        fields=r"1\(1\(\)2\(",
        suffix=r"pb|pbtxt",
    ),
    Kind(
        "a TensorFlow.js model",
        _TF2ONNX.format("--tfjs FILE"),
        rb'\s*\{.*"(modelTopology|weightsManifest)"',
    ),
    Kind(
        "a Hugging Face model's configuration",
        f"{_HUB} the whole model",
        rb'\s*\{.*"(architectures|model_type)"\s*:',
    ),
    Kind(
        "a Core ML model",
        f"{_SOURCE}, or pass that to from_pytorch",
        member=r"(.*/)?(Manifest\.json|coremldata\.bin)",
        fields=r"1= 2\S* (\S+ )?\d{3,4}\(",
        suffix=r"mlmodel",
    ),
    Kind(
        "a GGUF file",
        f"{_HUB} the Hugging Face model that it was made from",
        rb"GGUF",
        suffix="gguf",
    ),
    Kind(
        "a TorchScript archive",
        "pass the nn.Module that it came from to from_pytorch, or convert it with "
        "torch.onnx.export(torch.jit.load(FILE), example_inputs, 'model.onnx', dynamo=False)",
        member=r"[^/]*/constants\.pkl",
    ),
    PT2,
    Kind(
        "a checkpoint, such as a state dict: weights with no graph",
        "load it into its nn.Module, and pass that to from_pytorch, or write a .pt2 file with "
        f"torch.export.save. For a Hugging Face model, {_HUB} the whole model",
        rb'\x80\x02\x8a\x0a\x6c\xfc\x9c\x46|.{4}\0{4}\{\s*"',  # PyTorch's old pickles; safetensors
        member=r"[^/]*/data\.pkl",
        suffix=r"pt|pth|ckpt|safetensors",
    ),
    Kind(
        "a pickled Python object",
        "load it yourself if you trust it, and export it to ONNX: skl2onnx.to_onnx does that for "
        "scikit-learn",
        rb"\x80[\x02-\x05][\x95c}\](]",
        suffix=r"pkl|pickle|joblib",
    ),
    Kind("a model in OpenVINO's IR", _SOURCE, rb"\s*(<\?xml[^>]*>\s*)?<net\b"),
    Kind(
        "a model in ONNX Runtime's own format",
        "use the .onnx file that it was made from",
        rb".{4}ORTM",
        suffix="ort",
    ),
    Kind(
        "an ExecuTorch program",
        "pass the nn.Module that it came from to from_pytorch",
        rb".{4}ET\d\d",
        suffix="pte",
    ),
    Kind("a TensorRT engine", _SOURCE, rb"[fp]trt", suffix=r"engine|plan|trt"),
    Kind(
        "a PaddlePaddle model", "convert it to ONNX with paddle2onnx", suffix=r"pdmodel|pdi?params"
    ),
    Kind(
        "a compressed archive", "unpack it, and name the model in it", suffix=r"zip|tar|t?gz|xz|7z"
    ),
    Kind(
        "a file of weights with no graph, such as a state dict or a half of OpenVINO's IR",
        _SOURCE,
        suffix=r"bin|npz|msgpack|onnx_data|data",
    ),
    TRANSFORMERS,
)

_START_BYTES = 4096
_MOST_FIELDS = 16
# A file of this size is looked at before it is read, to spare the time and the memory.
_LARGE_BYTES = 2**26


@contextlib.contextmanager
def expecting(kind: Kind, source: object) -> Iterator[None]:
    """If the block refuses a path or bytes, and they are of another kind, say that instead."""
    if _size(source) >= _LARGE_BYTES:
        _refuse_other(kind, source, by_name=False)
    try:
        yield
    except Error:
        _refuse_other(kind, source, by_name=True)
        raise


def _size(source: object) -> int:
    with contextlib.suppress(OSError, ValueError):
        return os.path.getsize(source) if isinstance(source, str | os.PathLike) else 0
    return 0


def _refuse_other(expected: Kind, source: object, by_name: bool) -> None:
    found = kind_of(source, by_name)
    if found is not None and found is not expected:
        what = quoted(source) if isinstance(source, str | os.PathLike) else "the data"
        raise Error(f"{what} is {found.name}; {found.advice}") from None


def kind_of(source: object, by_name: bool = True) -> Kind | None:
    """Nothing in the source is run. A pipe is left unread."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _of_contents(io.BytesIO(source))
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        with contextlib.suppress(OSError, ValueError):
            if path.is_dir():
                return _with_members(os.listdir(path))
            if path.is_file():
                with open_input(path, "the model") as stream:
                    return _of_contents(stream) or (kind_of_suffix(path) if by_name else None)
    return None


def kind_of_suffix(path: PathLike) -> Kind | None:
    suffix = Path(path).suffix[1:].lower()
    return next((k for k in KINDS if k.suffix and re.fullmatch(k.suffix, suffix)), None)


def _with_members(names: list[str]) -> Kind | None:
    kinds = (k for k in KINDS if k.member and any(re.fullmatch(k.member, n) for n in names))
    return next(kinds, None)


def _of_contents(stream: BinaryIO) -> Kind | None:
    start = stream.read(_START_BYTES)
    if start.startswith(b"PK\x03\x04"):
        import zipfile  # noqa: PLC0415 - slow to load, and every process loads this file

        with contextlib.suppress(ValueError, NotImplementedError, zipfile.BadZipFile):
            members = zipfile.ZipFile(stream).infolist()
            # A truncated archive may end in one that it holds, which is then the one that is found.
            is_whole = any(member.header_offset == 0 for member in members)
            kind = _with_members([member.filename for member in members]) if is_whole else None
            return None if kind is TRANSFORMERS else kind
    outline = "".join(f"{field} " for field in _outline(stream, 0, stream.seek(0, os.SEEK_END), 2))
    for kind in KINDS:
        is_marked = kind.start and re.match(kind.start, start, re.DOTALL)
        if is_marked or (kind.fields and re.match(kind.fields, outline)):
            return kind
    return None


def _outline(stream: BinaryIO, at: int, end: int, depth: int) -> Iterator[str]:
    """A protobuf's first fields: `1=` for a number, `2(...)` for a message or a string."""
    for _ in range(_MOST_FIELDS):
        if at >= end or not depth:
            return
        stream.seek(at)
        (number, wire_type), value = divmod(_varint(stream), 8), _varint(stream)
        if wire_type not in (0, 2):
            yield "?"
            return
        body = stream.tell()
        at = body + value * bool(wire_type)
        inner = "".join(_outline(stream, body, min(at, end), depth - 1))
        yield f"{number}({inner})" if wire_type else f"{number}="


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1) or b"\0"
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
