"""Building bundles with the C tools, and running them."""

import ctypes
import json
import math
import mmap
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

import relayq
from relayq.export.bundle import to_bundle
from relayq.runtime.shapes import named_sizes
from support.project import run
from support.sizes import feed_for

STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
IS_X86 = platform.machine() == "x86_64"
on_x86 = pytest.mark.skipif(not IS_X86, reason="this is about x86-64 processors")

# Arithmetic, comparisons and conversions. Integer code may use the float moves and shuffles.
FLOAT_MNEMONICS = {
    "x86_64": r"v?(add|sub|mul|div|sqrt|min|max|round|rnd|rcp|cmp|u?comi|fn?m(add|sub))\w*[sp][sdh]"
    r"|v?cvt\w+|f\w+",
    "aarch64": r"f(?!mov)\w+|[su]cvtf",
}


def require_tools(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")


WINE = "/usr/lib/wine/wine64"
# For a target or a system: the tool that links its program, and the one that runs it.
FOREIGN = {
    "cpu:neon": ("aarch64-linux-gnu-gcc", "qemu-aarch64"),
    "cpu:armv7": ("arm-linux-gnueabihf-gcc", "qemu-arm"),
    "wasm32": ("wasm-ld", "node"),
    "windows": ("x86_64-w64-mingw32-gcc", WINE),
    "cortex": ("arm-none-eabi-gcc", "qemu-system-arm"),
}


class Built:
    """A bundle and its example program. One for another machine runs under an emulator."""

    def __init__(self, mod, folder, make=(), **options):
        kind = (options.get("system") or options.get("target", "cpu")).partition("-")[0]
        linker, *self.emulator = FOREIGN.get(kind if IS_X86 or kind != "cpu:neon" else "", ["cc"])
        require_tools("make", linker, *self.emulator)
        self.bundle = to_bundle(mod, folder, **options)
        program = {"wasm32": "main.mjs", "windows": f"{self.bundle.name}.exe"}
        self.folder, self.program = folder, folder / program.get(kind, self.bundle.name)
        flags = [f"CFLAGS=-O1 -std=c99 {' '.join(STRICT)}", *make]
        run("make", *flags, *["LDFLAGS=-static"] * ("-linux-" in linker), cwd=folder)

    def attempt(self, arrays, *options, under=None):
        """The finished process. `under` is the command that runs the program."""
        inputs = [self.folder / f"in{index}.raw" for index in range(len(arrays))]
        for path, array in zip(inputs, arrays, strict=True):
            path.write_bytes(array.tobytes())
        for path in self._outputs():
            path.unlink(missing_ok=True)
        command = [*(under or self.emulator), self.program, *options, *inputs, *self._outputs()]
        if self.bundle.stack_size:
            files = " ".join(path.name for path in (*inputs, *self._outputs()))
            command = ["make", "-s", "-C", self.folder, "run", f"FILES={files}"]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)

    def __call__(self, arrays, *options, under=None):
        result = self.attempt(arrays, *options, under=under)
        assert result.returncode == 0, result.stdout + result.stderr
        assert not result.stderr or self.emulator == [WINE]
        shapes = [tensor.shape for tensor in self.bundle.outputs]
        if self.bundle.gives_shapes:
            shapes = map(json.loads, re.findall(r": (\[.*\])$", result.stdout, re.MULTILINE))
        ends = zip(self._outputs(), self.bundle.outputs, shapes, strict=True)
        return [np.fromfile(path, tensor.dtype).reshape(shape) for path, tensor, shape in ends]

    def _outputs(self):
        return [self.folder / f"out{index}.raw" for index in range(len(self.bundle.outputs))]


class RefusedError(Exception):
    """`args` are a status and its text."""


def fenced(nbytes, alignment=64):
    """Bytes of rubbish, which end as close to a page that faults as their alignment allows."""
    length = -(-nbytes // alignment) * alignment
    end = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), 1, 0)
    pages[:end] = 0xA5
    return pages[end - length :][:nbytes]


def _fenced_like(shape, dtype):
    itemsize = np.dtype(dtype).itemsize
    return fenced(math.prod(shape) * itemsize, itemsize).view(dtype).reshape(shape)


class Loaded:
    """A bundle in a shared library, to call many times. All its memory is fenced."""

    def __init__(self, mod, folder, **options):
        require_tools("cc")
        self.bundle = to_bundle(mod, folder, embed_weights=True, **options)
        text = "const char *text_of(int status) { return model_status_text(status); }"
        (folder / "text.c").write_text(f'#include "model.h"\n{text}\n')
        flags = "-shared", "-fPIC", "-Wl,-z,text", *STRICT
        run("cc", *flags, "text.c", "model.o", "-lm", "-o", "model.so", cwd=folder)
        self._library = ctypes.CDLL(str(folder / "model.so"))
        self._library.text_of.restype = ctypes.c_char_p
        self._workspace = space = fenced(self.bundle.workspace_size)
        self.memory = np.array([0, 0, space.ctypes.data, len(space), 0], np.int64)
        self._tensors = [*self.bundle.inputs, *self.bundle.outputs]

    @staticmethod
    def up_to(most, mod, folder, others=()):
        names = named_sizes(param.type for param in mod.main.params)
        return Loaded(mod, folder, max_shape=dict.fromkeys(names, most) | dict(others))

    def call(self, name, *arguments):
        words = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments)
        if status := getattr(self._library, f"model_{name}")(*map(ctypes.c_void_p, words)):
            raise RefusedError(status, self._library.text_of(status).decode())

    def run(self, feed, sizes=None, state=None):
        """The outputs by name. Given a state, it is a step."""
        bundle, words = self.bundle, np.zeros(sum(len(t.shape) or 1 for t in self._tensors), int)
        given = [np.array([(sizes or {}).get(name, 0) for name in bundle.sizes], np.int64)]
        rooms = [tensor.shape for tensor in bundle.outputs]
        if bundle.sizes and state is None:
            self.call("shapes_for", *given, words)
            rooms = self._output_shapes(words)
        outputs = {
            tensor.name: _fenced_like(shape, tensor.dtype)
            for tensor, shape in zip(bundle.outputs, rooms, strict=True)
            if state is None or tensor.name not in bundle.state
        }
        inputs = []
        for array in (feed[tensor.name] for tensor in bundle.inputs if tensor.name in feed):
            inputs.append(_fenced_like(array.shape, array.dtype))
            inputs[-1][...] = array
        first = ("run", self.memory) if state is None else ("step", self.memory, state)
        last = [words] * bundle.gives_shapes
        self.call(*first, *given[: len(bundle.sizes)], *inputs, *outputs.values(), *last)
        shapes = self._output_shapes(words) if bundle.gives_shapes else rooms
        return {
            tensor.name: np.ndarray(shape, tensor.dtype, outputs[tensor.name].ravel()).copy()
            for tensor, shape in zip(bundle.outputs, shapes, strict=True)
            if tensor.name in outputs
        }

    def new_state(self):
        self.call("reset_state", state := fenced(self.bundle.state_size))
        return state

    def read(self, state):
        found = {}
        for index, tensor in enumerate(self.bundle.inputs):
            if tensor.name in self.bundle.state.values():
                shape = np.zeros(len(tensor.shape), np.int64)
                self.call("read_state", state, index, None, shape)
                found[tensor.name] = _fenced_like(shape.tolist(), tensor.dtype)
                self.call("read_state", state, index, found[tensor.name], None)
        return found

    def agrees(self, model, feed, sizes=None):
        """Whether the bundle and the model give results. If not, both must refuse."""
        try:
            expected = model.run(feed)
        except relayq.Error:
            with pytest.raises(RefusedError, match=r"^\(\d\d+, .(?!unknown)"):
                self.run(feed, sizes)
            return False
        assert_same_bytes(self.run(feed, sizes).values(), expected.values())
        return True

    def agrees_at_random_sizes(self, mod, trials=60):
        """At how many there were results. Sizes often repeat, since most graphs need some equal."""
        model, rng, count = relayq.build(mod, threads=1), np.random.default_rng(0), 0
        for trial in range(trials):
            choices = [*rng.choice([0, 1, 2, 3, 4, 6, 8, 9, 9], 1 + trial % 3), *[1][: trial % 2]]
            sizes = {name: int(rng.choice(choices)) for name in self.bundle.sizes}
            count += self.agrees(model, feed_for(mod, sizes, rng), sizes)
        return count

    def _output_shapes(self, words):
        parts = np.split(words, np.cumsum([len(tensor.shape) or 1 for tensor in self._tensors]))
        shapes = [x[: len(t.shape)].tolist() for x, t in zip(parts, self._tensors, strict=False)]
        return shapes[len(self.bundle.inputs) :]


def float_instructions(bundle):
    if bundle.stack_size:  # without an FPU, floats are calls
        require_tools("arm-none-eabi-nm")
        called = run("arm-none-eabi-nm", "-u", bundle.folder / f"{bundle.name}.o")
        return set(re.findall(r"__aeabi_(?:c?[fd]\w+|u?[il]2[fd])", called))
    require_tools(objdump := f"{bundle.architecture}-linux-gnu-objdump")
    listing = run(objdump, "-d", "--no-show-raw-insn", bundle.folder / f"{bundle.name}.o")
    mnemonics = set(re.findall(r"^ *[0-9a-f]+:\t(?:\{\w+\} )?(\w+)", listing, re.MULTILINE))
    return {word for word in mnemonics if re.fullmatch(FLOAT_MNEMONICS[bundle.architecture], word)}


def in_order(mod, feed):
    return [feed[param.label] for param in mod.main.params]


def assert_same_bytes(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, want)
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def run_c(folder, source, *objects, compiler="cc", flags=("-std=c99",)):
    """What a program prints. It finds the bundles' files in its working folder."""
    require_tools(compiler)
    path = folder / ("test.cpp" if compiler == "c++" else "test.c")
    path.write_text(source, encoding="utf-8")
    run(compiler, *flags, *STRICT, "-pthread", path, *objects, "-lm", "-o", "test", cwd=folder)
    return run(folder / "test", cwd=folder)
