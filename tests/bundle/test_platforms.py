"""Bundles for 32-bit Arm, WebAssembly, Windows and macOS."""

import subprocess

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.export import to_bundle
from support.bundles import WINE, Built, assert_same_bytes, on_x86, require_tools
from support.files import digits_data, quantized_digits
from support.kernels import module_of, var
from support.project import run


@pytest.mark.parametrize(
    "options",
    [
        {"target": "wasm32"},
        {"target": "cpu:armv7", "threads": 2},
        pytest.param({"target": "wasm32", "embed_weights": True}, marks=pytest.mark.slow),
        pytest.param({"system": "windows"}, marks=[pytest.mark.slow, on_x86]),
    ],
    ids=str,
)
def test_it_gives_the_interpreters_bytes_at_any_size(options, tmp_path, monkeypatch):
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    images, model = (
        digits_data()["images"][:9],
        relayq.build(quantized_digits(), target="reference"),
    )
    built = Built(quantized_digits(), tmp_path, max_shape=images.shape, **options)
    try:
        assert_same_bytes(built([images]), [model(images)])
        assert_same_bytes(built([images[:2]], "-s", "batch=2"), [model(images[:2])])
        refused = built.attempt([images], "-s", "batch=10")
        assert refused.returncode == 1 and "'batch' must be from 0 to 9" in refused.stderr
    finally:
        if built.emulator == [WINE]:
            subprocess.run([WINE.replace("wine64", "wineserver"), "-k"], check=False)


def test_the_script_for_webassembly_has_the_maths_that_kernels_call(tmp_path):
    x = var("x", (41,), "float64")
    mod = module_of([ops.erf(x), ops.gelu(x), ops.sin(x), ops.power(ops.exp(x), x), ops.tanh(x)])
    values = np.linspace(-5, 5, 41)
    expected = relayq.build(mod, target="reference")(values)
    np.testing.assert_allclose(
        Built(mod, tmp_path, target="wasm32")([values]), expected, 1e-9, 1e-14
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "system", "asks"),
    [
        ("cpu:neon-dot", "macos", "_sysctlbyname"),
        ("cpu:avx2", "macos", "_model_run"),
        ("cpu:neon-dot", "windows", "IsProcessorFeaturePresent"),
    ],
)
def test_llvms_linker_takes_the_objects_that_cannot_run_here(target, system, asks, tmp_path):
    require_tools("lld")
    to_bundle(quantized_digits(), tmp_path, shape=(1, 1, 8, 8), target=target, system=system)
    architecture = "arm64" if "neon" in target else "x86_64"
    command = {
        "macos": f"lld -flavor darwin -dylib -arch {architecture} -platform_version macos 11 11 "
        "-undefined dynamic_lookup -o linked",
        "windows": "lld -flavor link /dll /noentry /force:unresolved /export:model_run /out:linked",
    }
    run(*command[system].split(), "model.o", cwd=tmp_path)
    assert asks.encode() in (tmp_path / "model.o").read_bytes()
    assert b"model_run" in (tmp_path / "linked").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "wasm32", "threads": 2}, "wasm32 has one thread"),
        ({"target": "cpu:avx2", "system": "macos", "threads": 2}, "macOS on x86_64 has one thread"),
        ({"target": "cpu:armv7", "system": "windows"}, "must be 'linux', not 'windows'"),
        ({"target": "wasm32", "system": "linux"}, "must be left out"),
        ({"target": "wasm32", "shape": (1 << 28,)}, "has addresses for 2 GiB"),
    ],
)
def test_what_a_platform_lacks_is_refused(options, message, tmp_path):
    with pytest.raises(relayq.Error, match=message):
        to_bundle(module_of(-var("x", ("n",))), tmp_path, **{"shape": (3,), **options})
