"""Kernels for macOS and Windows, built here and read, and how Arm systems are asked."""

import ctypes
import platform
import re
import struct
import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.backend import building, compiler, cpu, targets
from relayq.host import system, windows
from relayq.kernels.cpu.isa import Isa, Neon, NeonDot, NeonI8mm
from relayq.ops import qnn
from relayq.runtime import elf, features
from support.kernels import module_of, rescaled, var, weights_for

MACOS, WINDOWS = "arm64-apple-darwin24.1.0", "x86_64-pc-windows-msvc"
WINDOWS_ON_ARM = "aarch64-pc-windows-msvc"
NEON_DOT = NeonDot(("dotprod", "neon"))
C_LIBRARY = {"memcpy", "memset", "sin", "cos", "powf", "floorf"}


def kernels_of_a_model(isa):
    """The step loops, an int8 convolution, and formulas with constants and with calls of libm."""
    rng, x, codes = np.random.default_rng(0), var("x", ("n", 64)), []
    image, weights = var("image", (1, 64, 8, 8), "uint8"), weights_for(rng, (64, 64, 1, 1), "uint8")
    layer = rescaled(rng, qnn.FORMS[ops.conv](image, weights, zero_point=3), (64, 1, 1))
    formula = ops.erf(ops.power(ops.sin(x) + ops.cos(x), ops.floor(ops.log(x))))
    with (
        mock.patch.object(building, "instruction_set", lambda target: isa),
        mock.patch.object(cpu.Cpu, "load", lambda self, code: codes.append(code) or 0),
        mock.patch.object(cpu, "Executor"),
    ):
        relayq.build(module_of([layer, formula]))
    return dict.fromkeys(codes)


def compiled_on(triple, isa):
    """Each kernel's object, and the assembly text of them all."""
    there = mock.Mock(wraps=llvm, get_process_triple=lambda: triple)  # Numba keeps the real one
    with mock.patch.object(compiler, "llvm", there):
        machine = compiler.target_machine(isa)
    modules = [compiler.optimized_module(c, isa, "entry", machine) for c in kernels_of_a_model(isa)]
    text = "".join(machine.emit_assembly(module.clone()) for module in modules)
    return [machine.emit_object(module) for module in modules], text


def mach_o_names(image):
    """The symbols that it exports, and those that it leaves undefined."""
    at = 32
    while (command := struct.unpack_from("<II", image, at))[0] != 2:  # LC_SYMTAB
        at += command[1]
    table, count, strings = struct.unpack_from("<III", image, at + 8)
    names = {0x0F: set(), 0x01: set()}
    for name, kind in struct.iter_unpack("<IB11x", image[table : table + 16 * count]):
        names.get(kind, set()).add(image[strings + name :].partition(b"\0")[0].decode())
    return names.values()


def undefined_in_elf(images):
    symbols = (symbol for image in images for symbol in elf.read(image)[1])
    return {symbol.name for symbol in symbols if symbol.name and not symbol.section}


@pytest.fixture(scope="module")
def on_macos():
    return compiled_on(MACOS, NEON_DOT)


def test_objects_for_apple_silicon_are_mach_o_and_need_only_its_c_library(on_macos):
    needed = set()
    for image in on_macos[0]:
        assert struct.unpack_from("<II4xI", image) == (0xFEEDFACF, 0x0100000C, 1)  # arm64 object
        exported, undefined = mach_o_names(image)
        assert exported == {"_entry"}
        needed |= undefined
    assert "_powf" in needed
    assert needed <= {f"_{name}" for name in (*C_LIBRARY, "bzero", "__sincos_stret")}


def test_code_for_apple_silicon_has_the_dot_product_and_leaves_x18_alone(on_macos):
    text = on_macos[1]
    assert re.search(r"\bsdot\b", text) and re.search(r"\bisb\b", text)
    assert re.search(r"\bx19\b", text) and not re.search(r"\b[xw]18\b", text)


@pytest.mark.skipif(sys.platform != "linux", reason="this borrows Linux's JITLink")
def test_llvms_linker_takes_the_objects_for_apple_silicon(on_macos):
    llvm.initialize_native_target()
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    for number, image in enumerate(on_macos[0]):
        builder = llvm.JITLibraryBuilder().add_object_img(image).export_symbol("_entry")
        for name in list(mach_o_names(image))[1]:
            builder.import_symbol(name, 1 << 40)  # further than a branch reaches
        assert builder.link(linker, f"kernel{number}")["_entry"]


def test_objects_for_windows_are_elf_with_its_calling_convention():
    images, text = compiled_on(WINDOWS, Isa(("sse2",)))
    assert all(map(elf.is_for_x86, images))
    for saved in r"pushq\s+%rsi", r"mov(aps|dqa)\s+%xmm15, .*\(%r[sb]p\)":  # only on Windows
        assert re.search(saved, text)
    assert {"powf"} <= undefined_in_elf(images) <= {*C_LIBRARY, "__chkstk"}


@pytest.mark.slow
def test_objects_for_windows_on_arm_are_elf_and_leave_x18_alone():
    images, text = compiled_on(WINDOWS_ON_ARM, NEON_DOT)
    assert {elf.FILE.unpack_from(image)[2] for image in images} == {elf.AARCH64}
    assert re.search(r"\bsdot\b", text) and not re.search(r"\b[xw]18\b", text)
    assert {"powf"} <= undefined_in_elf(images) <= {*C_LIBRARY, "__chkstk"}


def as_linux(monkeypatch, has):
    vector = {16: 0xFF | ("dotprod" in has) << 20, 26: 0xFF | ("i8mm" in has) << 13}
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(vector.__getitem__)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: {"getauxval": getauxval})


def as_macos(monkeypatch, has):
    names = {b"hw.optional.arm.FEAT_DotProd": "dotprod", b"hw.optional.arm.FEAT_I8MM": "i8mm"}

    def sysctlbyname(name, answer, size, new, new_size):
        assert (size._obj.value, new) == (4, None)
        answer._obj.value = names[name] in has

    monkeypatch.setattr(system, "IS_MACOS", True)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))


def as_windows(monkeypatch, has, python="win-arm64"):
    names = {43: "dotprod", 66: "i8mm"}
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent=lambda number: names[number] in has)
    monkeypatch.setattr(system, "IS_WINDOWS", True)
    monkeypatch.setattr(platform, "machine", lambda: "ARM64")
    monkeypatch.setattr(sysconfig, "get_platform", lambda: python)
    monkeypatch.setattr(windows, "_kernel32", lambda: kernel32)


@pytest.mark.parametrize("pretend", [as_linux, as_macos, as_windows])
@pytest.mark.parametrize(
    "expected", [Neon(("neon",)), NEON_DOT, NeonI8mm(("dotprod", "i8mm", "neon"))]
)
def test_on_arm_the_system_says_which_products_there_are(monkeypatch, pretend, expected):
    monkeypatch.setattr(system, "IS_WINDOWS", False)
    monkeypatch.setattr(system, "IS_MACOS", False)
    monkeypatch.setattr(targets, "host_features", features.host_features.__wrapped__)
    pretend(monkeypatch, expected.features)
    assert targets.instruction_set("cpu") == expected


def test_an_x86_python_that_windows_on_arm_emulates_gets_x86_kernels(monkeypatch):
    as_windows(monkeypatch, NEON_DOT.features, python="win-amd64")
    assert system.architecture() == "x86_64"
