"""What cannot be bundled, and what a bundle will not run on."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.export.bundle import to_bundle
from relayq.export.bundle.native import Status
from relayq.kernels.cpu.isa import INSTRUCTION_SETS, Isa
from relayq.runtime.features import DETECTABLE
from support.bundles import Built, on_x86, require_tools
from support.files import quantized_digits, taking
from support.kernels import module_of, uncompiled, var


def assert_fails(result, text):
    assert result.returncode == 1, result.stderr  # a signal would be negative
    assert text in result.stderr


def test_operators_without_kernels_are_named(tmp_path):
    x = var("x", (3, 4))
    best = uncompiled(x + x, axes=[1]).replace(name="best")
    worst = uncompiled(x, axes=[0]).replace(name="worst")
    with pytest.raises(
        relayq.Error, match=r"test.slow at 'best', test.slow at 'worst'; .* relayq.cut"
    ):
        to_bundle(module_of([best, worst]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"no value: n \(axis 0 of 'a'\), n \(axis 0 of 'b'\), m \(axis 1 of 'b'\)"),
        ({"shape": {"a": (2, 3)}}, r"no value: m \(axis 1 of 'b'\); give shape"),
        ({"shape": {"a": (2, 4)}}, r"\(2, 4\) for the input 'a', which takes \(2, 3\)"),
        ({"shape": {"a": (2, 3), "b": (5, 1)}}, r"input 'b', which takes \(2, 1\)"),
        ({"shape": {"a": (2, 3, 1)}}, "which takes"),
        ({"shape": {"aa": (2, 3)}}, "did you mean 'a'"),
        ({"shape": {"a": ("n", 3)}}, "whole numbers"),
        ({"shape": {"a": (-1, 3)}}, "negative"),
        ({"shape": (2, 3)}, "must name its input"),
        ({"target": "cpu:avx"}, "did you mean 'cpu:avx2'"),
        ({"target": "cuda"}, "target is one of"),
        ({"threads": 0}, "threads must be .* from 1 to 256"),
        ({"threads": 2.0}, "threads must be .* from 1 to 256"),
        ({"name": "../up"}, "a bundle's name"),
        ({"name": "a b"}, "a bundle's name"),
        ({"name": "-o"}, "a bundle's name"),
        ({"name": "Makefile"}, "cannot be named"),
        ({"shape": {"b": (2, 1)}, "integer_io": True}, "float operators"),
    ],
)
def test_bad_options_are_explained(options, message, tmp_path):
    with pytest.raises(relayq.Error, match=message):
        to_bundle(taking(a=("n", 3), b=("n", "m")), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_file_in_the_folder_s_place(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(relayq.Error, match="cannot make the folder"):
        to_bundle(taking(a=(1,)), tmp_path / "out")


def test_a_failed_write_leaves_the_earlier_bundle_whole(tmp_path):
    to_bundle(taking(a=(1,)), tmp_path, embed_weights=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "model.weights.bin").mkdir()
    with pytest.raises(relayq.Error, match=r"cannot write .*weights"):
        to_bundle(taking(a=(2,)), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_weights_of_another_build_are_refused(digits, images, tmp_path):
    other = quantized_digits(calibrate_mode="percentile")
    to_bundle(other, tmp_path, name="digits", shape=images.shape, threads=3)
    own = (digits.folder / "digits.weights.bin").read_bytes()
    foreign = (tmp_path / "digits.weights.bin").read_bytes()[: len(own)].ljust(len(own), b"\0")
    for contents in foreign, own[:-1], own + b"\0", b"", own[:-1] + bytes([own[-1] ^ 1]):
        (tmp_path / "bad.bin").write_bytes(contents)
        assert_fails(digits.attempt([images], "-w", tmp_path / "bad.bin"), "another build")
    assert_fails(digits.attempt([images], "-w", tmp_path / "absent.bin"), "No such file")


def test_the_program_explains_its_arguments(digits, images):
    assert_fails(digits.attempt([images[1:]]), f"expected {images.nbytes} bytes")
    for result in digits.attempt([]), digits.attempt([images], "-t", 4):
        assert result.returncode == 2
        assert f"{images.nbytes} bytes" in result.stderr


@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_out_of_range_names_its_step(threads, tmp_path):
    rows = ops.take(var("table", (5, 300)), var("ids", (4000,), "int64"), axis=0)
    built = Built(module_of(rows.replace(name="rows")), tmp_path, threads=threads)
    result = built.attempt([np.ones((5, 300), np.float32), np.arange(4000) // 3999 * 5])
    assert_fails(result, f"at 'rows': an index is out of range (status {Status.BAD_VALUE:d})")


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize(
    ("target", "lacking", "having"),
    [
        ("cpu:avx2", ["qemu64", "Nehalem", "max,-avx2", "max,-fma", "max,-xsave"], "max"),
        ("cpu:avxvnni", ["qemu64", "max,-avx-vnni"], None),
        ("cpu:avx512vnni", ["qemu64", "max,-avx512f"], None),
        ("cpu:generic", [], "qemu64"),
        ("cpu:neon-dot", ["cortex-a53", "cortex-a72"], "cortex-a76"),
        ("cpu:neon-i8mm", ["cortex-a72", "cortex-a76"], "max"),
        ("cpu:neon", [], "cortex-a72"),
    ],
)
def test_a_processor_without_the_instructions(target, lacking, having, images, tmp_path):
    emulator = "qemu-aarch64" if "neon" in target else "qemu-x86_64"
    require_tools(emulator)
    built = Built(quantized_digits(), tmp_path, shape=images[:1].shape, target=target)
    for cpu in lacking:
        result = built.attempt([images[:1]], under=[emulator, "-cpu", cpu])
        assert_fails(result, f"(status {Status.WRONG_PROCESSOR:d})")
    if having:
        [logits] = built([images[:1]], under=[emulator, "-cpu", having])
        np.testing.assert_array_equal(logits, relayq.build(quantized_digits())(images[:1]))


def test_every_feature_that_kernels_may_use_can_be_checked():
    used = {feature for isa in (Isa, *INSTRUCTION_SETS) for feature in isa.required | isa.optional}
    assert used <= DETECTABLE
