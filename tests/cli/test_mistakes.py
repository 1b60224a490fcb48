"""A mistake gets one line that names it, and leaves every file as it was."""

import re
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq.cli import build_parser
from support.files import taking
from support.systems import on_posix

COMMANDS = ["bench", "export", "inspect", "profile", "quantize", "run"]
QUANTIZE = "quantize float.onnx -o int8.rq --image-mode 0to1 --data digits"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inspect absent.onnx", r"absent\.onnx"),
        ("inspect absent-symbol.json", r"absent-symbol\.json"),
        ("inspect absent.pt2", r"(absent\.pt2|pip install)"),
        ("inspect half.onnx", r"half\.onnx.*truncated"),
        ("inspect half.rq", r"half\.rq.*truncated"),
        ("inspect pointer.rq", r"pointer\.rq.*Git LFS"),
        ("inspect models/absent.pth", r"absent\.pth.*No such file"),
        ("inspect int8.rq --params a.params", "for MXNet"),
        ("inspect int8.rq --shape 1,3,8,8", r"--shape gives \(1, 3, 8, 8\)"),
        ("inspect int8.rq --shape z=1,1,8,8", "no input 'z', only"),
        ("export int8.rq -o a.tflite", "must end in"),
        ("export int8.rq -o ./int8.rq", "is an input of this command too"),
        ("export int8.rq -o absent/a.dot", "no folder 'absent'"),
        (f"{QUANTIZE} bad.png --dump-profile a.yaml", r"bad\.png"),
        (f"{QUANTIZE} --skip nothing* --dump-profile a.yaml", r"nothing\*"),
        (f"{QUANTIZE} --calibrate-mode kl", "kl_divergence"),
        (f"{QUANTIZE} --dump-graph int8.rq", "another output"),
        (f"{QUANTIZE} --load-profile absent.yaml", r"absent\.yaml"),
        ("quantize float.onnx -o int8.rq --data nan.npy", "NaN"),
        ("quantize float.onnx -o int8.rq --data z=digits", "no input 'z'"),
        ("quantize float.onnx -o int8.rq --mean 3", "needs --data"),
        ("quantize int8.rq -o half.rq --data nan.npy", "quantized"),
        ("profile float.onnx -o a.yaml", "give --data"),
        ("run int8.rq --data digits --target gpu --image-mode 0to1", "'gpu' is not one of"),
        ("run int8.rq --data digits -o out.csv", r"\.npz or \.npy"),
        ("run open.rq --data nan.npy --top-k 1", "not a score for each class"),
        ("bench open.rq", "--shape x="),
        ("bench int8.rq --minibatch 999999999999", "the limit is half of the memory"),
    ],
)
def test_bad_input(cli, digits, words, message):
    Path("half.onnx").write_bytes(Path("float.onnx").read_bytes()[:9999])
    Path("half.rq").write_bytes(Path("int8.rq").read_bytes()[:9999])
    Path("pointer.rq").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("bad.png").write_text("<html>")
    np.save("nan.npy", digits * np.nan)
    relayq.save(taking(x=("n", 1, "h", "w")), "open.rq")
    before = contents()
    assert re.fullmatch(f"relayq: error: .*{message}.*\n", cli.fails(words))
    assert contents() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "COMMAND"),
        ("run a.rq", "--data"),
        ("run a.rq --data x --top-k 0", "positive whole number"),
        ("run a.rq --data x --mean a,b", "numbers such as"),
        ("run a.rq --data x --resize 1.5", "sizes such as"),
        ("inspect a.rq --shape x=", "a shape such as"),
    ],
)
def test_bad_usage(cli, words, message):
    assert message in cli.fails(words, status=2)


@on_posix
def test_names_and_labels_stay_text(cli):
    name = "x\x1b[2J\x9b\u202e%s{0}"
    shown = "x\\x1b[2J\\x9b\\u202e%s{0}"
    relayq.save(taking(**{name: (1, 2)}), "a.rq")
    np.save("x\n.npy", [np.nan, 1.0])
    Path("labels.txt").write_text(f"caf\u00e9\n{name}", encoding="utf-8")
    run = ("run a.rq --labels labels.txt --data", "x\n.npy")
    assert shown in cli("inspect a.rq")
    assert shown in cli("bench a.rq --runs 1")
    assert cli(*run).split() == ["x\\n.npy", "1", "2.0000", shown, "0", "nan", "caf\u00e9"]
    assert cli.json("inspect a.rq")["inputs"][0]["name"] == name
    top = cli.json(*run)["results"][0]["top"]
    assert [(entry["label"], entry["score"]) for entry in top] == [(name, 2), ("caf\u00e9", None)]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_example_in_the_help_parses(cli, command):
    examples = re.findall(rf"^ *relayq ({command} [^&|#\n]*)", cli(f"{command} --help"), re.M)
    assert examples
    for example in examples:
        build_parser().parse_args(example.split())
