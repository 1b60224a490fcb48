"""No command replaces its own input, or a file that relayq did not write."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import relayq
from support.files import taking
from support.systems import on_linux

DATA = "--data digits --image-mode 0to1"
WRITERS = {
    "a.rq": "export int8.rq -o a.rq",
    "a.onnx": "export int8.rq -o a.onnx",
    "a.txt": "export int8.rq -o a.txt",
    "a.dot": "inspect int8.rq --dump-graph a.dot",
    "a.npy": f"run int8.rq {DATA} --target reference -o a.npy",
    "a.npz": f"run int8.rq {DATA} --target reference -o a.npz",
    "a.html": f"compare float.onnx int8.rq {DATA} -o a.html",
    "a.yaml": f"profile float.onnx {DATA} -o a.yaml",
    "a.yaml.samples": f"profile float.onnx {DATA} -o a.yaml",
}


def write_the_users(name):
    if name.endswith((".npy", ".npz", ".samples")):
        with open(name, "wb") as stream:
            (np.save if name.endswith(".npy") else np.savez)(stream, np.ones(3))
    else:
        Path(name).write_bytes(Path("float.onnx").read_bytes() if "onnx" in name else b"# mine\n")
    return Path(name).read_bytes()


@pytest.mark.parametrize("name", WRITERS)
def test_only_what_relayq_wrote_is_replaced(cli, digits, name):
    Path(name).touch()
    cli(WRITERS[name])
    cli(WRITERS[name])
    own = write_the_users(name)
    assert f"{name!r} exists, and relayq did not write it" in cli.fails(WRITERS[name])
    assert Path(name).read_bytes() == own


def test_an_input_is_not_replaced_though_relayq_wrote_it(cli, digits):
    relayq.save(taking(x=("n", 3)), "double.rq")
    np.save("x.npy", np.ones((2, 3)))
    cli("run double.rq --data x.npy -o y.npy")
    cli(f"profile float.onnx {DATA} -o a.yaml")
    os.link("y.npy", "link.npy")
    Path("list.txt").write_text("y.npy")
    for words in [
        "run double.rq --data y.npy -o y.npy",
        "run double.rq --data list.txt -o link.npy",
        "profile float.onnx --load-profile a.yaml -o a.yaml",
        "quantize float.onnx --load-profile a.yaml --dump-profile a.yaml -o a.rq",
    ]:
        assert "is an input of this command too" in cli.fails(words)
    assert np.load("y.npy").tolist() == np.load("y.npy", "r").tolist() == [[2, 2, 2]] * 2


@on_linux
def test_a_bundle_leaves_the_users_program_and_files(cli):
    relayq.save(taking(x=(1, 3)), "a.rq")
    Path("Makefile").write_text("my own")
    assert cli.json("bundle a.rq -o .")["kept"] == ["Makefile"]
    cli("bundle a.rq -o . --name other")
    assert "other.h" in Path("main.c").read_text()
    Path("main.c").write_text(changed := Path("main.c").read_text() + "/* more */")
    assert "main.c is your own, or changed" in cli("bundle a.rq -o .")
    assert (Path("main.c").read_text(), Path("Makefile").read_text()) == (changed, "my own")
    for name in "first.h", "second.o", "third.weights.bin":
        Path(name).write_text("my own")
        assert f"{name}' exists" in cli.fails("bundle a.rq -o . --name", name.partition(".")[0])
        assert Path(name).read_text() == "my own"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_the_samples_of_a_profile_are_private(cli, digits):
    cli(f"profile float.onnx {DATA} -o a.yaml")
    assert Path("a.yaml.samples").stat().st_mode & 0o777 == 0o600


def test_pictures_need_their_range_or_the_models_own_file(cli, digits):
    assert "--image-mode neg1to1" in cli.fails("quantize float.onnx --data digits -o a.rq")
    Path("preprocessor_config.json").write_text(json.dumps({"do_rescale": True}))
    cli("run int8.rq --data digits --target reference -o a.npy")
    assert "preprocessor_config.json" in cli.err
    expected = relayq.build(relayq.load("int8.rq"), target="reference")(digits)
    np.testing.assert_array_equal(np.load("a.npy"), expected)
