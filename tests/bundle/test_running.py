"""The example program gives the bytes that the Python runtime does."""

import json
import shutil

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.export.bundle import to_bundle
from relayq.ir import const
from support.bundles import Built, assert_same_bytes, float_instructions, on_x86, require_tools
from support.files import DIGITS, quantized_digits
from support.kernels import draw, module_of, on_every_target, var
from support.project import run, run_python


@pytest.fixture(scope="module")
def expected(images):
    return [relayq.build(quantized_digits(), threads=1)(images)]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_any_number_of_threads_gives_the_same_bytes(digits, images, expected, threads):
    assert_same_bytes(digits([images], "-t", threads, "-r", 20), expected)


@on_every_target
def test_a_named_target_gives_the_same_bytes(target, images, expected, tmp_path):
    built = Built(quantized_digits(), tmp_path, shape=images.shape, target=target)
    assert_same_bytes(built([images]), expected)


def test_an_arm_bundle_gives_the_same_bytes(images, expected, tmp_path):
    options = {"shape": images.shape, "target": "cpu:neon-dot", "threads": 2}
    built = Built(quantized_digits(), tmp_path, **options)
    assert built.bundle.architecture == "aarch64"
    assert_same_bytes(built([images]), expected)


def test_a_float_module_takes_its_weights_as_params(images, tmp_path):
    mod, params = relayq.frontend.from_onnx(DIGITS / "model.onnx")
    built = Built(mod, tmp_path, shape=images.shape, params=params)
    assert_same_bytes(built([images]), [relayq.build(mod, params)(images)])


def test_embedded_weights_need_no_file(images, expected, tmp_path):
    built = Built(quantized_digits(), tmp_path, shape=images.shape, embed_weights=True)
    assert not list(tmp_path.glob("*.bin"))
    assert_same_bytes(built([images]), expected)


def test_odd_inputs_and_outputs(tmp_path):
    """Scalars, an empty tensor, an input that nothing reads, and outputs that need no work."""
    scalar, flags = var("scalar", (), "int64"), var("flags", (3,), "bool")
    empty, unread = var("empty", (0, 4)), var("unread", (2,), "float16")
    doubled = scalar + scalar
    outputs = [doubled, doubled, flags, empty + empty, const([1.5, 2.5]), ops.bitwise_not(flags)]
    mod = relayq.IRModule.from_expr(relayq.Function([scalar, flags, empty, unread], outputs))
    rng = np.random.default_rng(0)
    arrays = [draw(rng, param.shape, param.dtype) for param in mod.main.params]
    assert_same_bytes(Built(mod, tmp_path)(arrays), relayq.build(mod)(*arrays))


def test_a_model_with_no_input(tmp_path):
    mod = relayq.IRModule.from_expr(relayq.Function([], const([3, 4], "int32")))
    assert_same_bytes(Built(mod, tmp_path)([]), [np.int32([3, 4])])


def test_the_header_s_scales_turn_integers_into_the_model_s_floats(images, expected, tmp_path):
    built = Built(quantized_digits(), tmp_path, shape=images.shape, integer_io=True)
    [source], [result] = built.bundle.inputs, built.bundle.outputs
    model = relayq.build(quantized_digits())
    assert (source.name, source.dtype) == (model.inputs[0].name, "uint8")
    assert (result.name, result.dtype, result.scale_axis) == (model.outputs[0].name, "int32", 1)
    codes = np.rint(images / np.float32(source.scales)) + source.zero_point
    [sums] = built([codes.clip(0, 255).astype(np.uint8)])
    floats = (sums - result.zero_point).astype(np.float32) * np.float32(result.scales)
    assert_same_bytes([floats], expected)


def test_the_core_of_a_partitioned_module_is_a_model_too(images, tmp_path):
    core = quantized_digits(partition_conversions="fully_integral")["quantized_main"]
    by_hand = to_bundle(core, tmp_path / "core", shape=images.shape)
    whole = to_bundle(quantized_digits(), tmp_path / "all", shape=images.shape, integer_io=True)
    for ours, theirs in (by_hand.inputs + whole.inputs), (by_hand.outputs + whole.outputs):
        assert ours.scales == pytest.approx(theirs.scales, rel=1e-6)
        assert (ours.zero_point, ours.scale_axis) == (theirs.zero_point, theirs.scale_axis)


@on_x86
@pytest.mark.parametrize("target", ["cpu:avx512vnni", "cpu:avx2", "cpu:generic", "cpu:neon-dot"])
def test_an_integer_bundle_has_no_floating_point(target, images, tmp_path):
    options = {"shape": images.shape, "target": target}
    assert float_instructions(to_bundle(quantized_digits(), tmp_path, **options))
    assert not float_instructions(
        to_bundle(quantized_digits(), tmp_path, integer_io=True, **options)
    )


def test_only_the_c_library_is_needed(digits, images, tmp_path):
    require_tools("nm")

    def symbols(path, which):
        return {line.split()[-1] for line in run("nm", which, path).splitlines()}

    to_bundle(quantized_digits(), tmp_path, shape=images.shape)
    alone = {"memcpy", "memset", "getauxval"}
    threads = {"pthread_create", "pthread_join", "sched_yield"}
    threads |= {f"sem_{verb}" for verb in ("init", "wait", "post", "destroy")}
    assert symbols(tmp_path / "model.o", "-u") <= alone
    assert symbols(digits.folder / "digits.o", "-u") - alone == threads
    exported = symbols(digits.folder / "digits.o", "-g") - threads - alone
    assert exported == {f"digits_{f}" for f in ("run", "check", "start_threads", "stop_threads")}


def test_making_a_bundle_needs_no_tool_and_is_repeatable(digits, images, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("RELAYQ_CACHE_DIR", str(tmp_path / "empty cache"))
    to_bundle(quantized_digits(), tmp_path / "a/b", name="digits", shape=images.shape, threads=3)
    files = {path.name: path.read_bytes() for path in (tmp_path / "a/b").iterdir()}
    assert set(files) == {"digits.o", "digits.h", "digits.weights.bin", "main.c", "Makefile"}
    assert [name for name in files if files[name] != (digits.folder / name).read_bytes()] == []


def test_the_program_finds_its_weights_wherever_it_is_moved(digits, images, expected, tmp_path):
    home = tmp_path / "a new place"
    shutil.copytree(digits.folder, home)
    images.tofile(tmp_path / "x")
    run(home / "digits", "x", "y", cwd=tmp_path)
    assert (tmp_path / "y").read_bytes() == expected[0].tobytes()


@pytest.mark.parametrize("name", ["main", "mnist-8.v2", "3d", "x", "int"])
def test_awkward_names_of_bundles(name, tmp_path):
    x = var("x", (2,))
    built = Built(module_of(x + x), tmp_path, name=name)
    (tmp_path / "main.c").touch()  # make must not take `main.o` for its product
    run("make", cwd=tmp_path)
    assert_same_bytes(built([np.float32([1, 2])]), [np.float32([2, 4])])


def test_the_command_writes_what_the_function_does(digits, images, tmp_path):
    relayq.save(quantized_digits(), tmp_path / "digits.rq")
    shape = ",".join(map(str, images.shape))
    words = ["bundle", tmp_path / "digits.rq", "-o", tmp_path / "out", "--name", "digits"]
    printed = run_python("-m", "relayq", *words, "--shape", shape, "--threads", 3)
    assert f"float32{list(images.shape)}" in printed
    run("make", cwd=tmp_path / "out")
    images.tofile(tmp_path / "x")
    run("out/digits", "-t", 3, "x", "y", cwd=tmp_path)
    assert (tmp_path / "y").read_bytes() == digits([images])[0].tobytes()
    facts = json.loads(
        run_python("-m", "relayq", *words, "--shape", shape, "--integer-io", "--json")
    )
    assert facts["inputs"][0]["dtype"] == "uint8"


def test_a_cut_module_keeps_the_scales_of_its_border(images, tmp_path):
    qmod = quantized_digits()
    middle = [n.name for n in qmod.main.nodes if n.dtype == "uint8" and n.rank == 4][2]
    head = relayq.cut(qmod, outputs=middle)
    first = Built(head, tmp_path / "head", shape=images.shape)
    [codes], [border] = first([images]), relayq.build(head).outputs
    second = Built(relayq.cut(qmod, inputs=middle), tmp_path / "tail", shape=codes.shape)
    assert_same_bytes(second([codes]), [relayq.build(qmod)(images)])
    for tensor in first.bundle.outputs[0], second.bundle.inputs[0]:
        assert (tensor.scales, tensor.zero_point) == (
            (np.float32(border.scale),),
            border.zero_point,
        )


@pytest.mark.parametrize("core_only", [False, True])
def test_scales_follow_the_channels_when_other_axes_are_as_long(core_only, tmp_path):
    rng = np.random.default_rng(0)
    x, sample = var("x", (1, 4, 4, 4)), draw(rng, (1, 4, 4, 4))
    y = relayq.nn.bias_add(relayq.nn.conv2d(x, const(draw(rng, (4, 4, 1, 1)))), const([1.0] * 4))
    options = {"calibrate_mode": "max", "partition_conversions": "enabled"}
    qmod = relayq.quantize(module_of(y), None, [sample, -sample], **options)
    built = Built(qmod["quantized_main"] if core_only else qmod, tmp_path, integer_io=not core_only)
    [result] = built.bundle.outputs
    assert result.scale_axis == 1
    [sums] = built([relayq.build(qmod["quantize_inputs"])(sample)])
    floats = sums * np.reshape(result.scales, (4, 1, 1))
    np.testing.assert_allclose(floats, relayq.build(qmod)(sample), rtol=1e-6)


def test_one_sample_far_beyond_the_calibrated_range_gives_a_status(digits, images):
    far = images.copy()
    far[-1] *= 3
    result = digits.attempt([far])
    assert result.returncode == 1
    assert "far beyond the calibrated range" in result.stderr
    assert "(status 8)" in result.stderr
