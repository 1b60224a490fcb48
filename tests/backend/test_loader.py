"""Linking objects and asking the processor, without LLVM and with it."""

import ctypes

import pytest

from relayq.backend.compiler import compile_text, triple_of
from relayq.kernels.cpu.isa import Isa
from relayq.runtime import features, loader, system

on_linux_x86 = pytest.mark.skipif(not system.IS_LINUX_ON_X86, reason="LLVM does it all here")

# It reads a constant and calls the C library, as kernels do.
FUNCTION = """
@words = internal KIND [2 x i64] [i64 7, i64 1234]
declare i64 @strlen(ptr)
define i64 @NAME(ptr %text) {
  %length = call i64 @strlen(ptr %text)
  %at = getelementptr i64, ptr @words, i64 %length
  %word = load volatile i64, ptr %at
  STORE
  ret i64 %word
}"""


def load(name, kind="constant", store=""):
    text = FUNCTION.replace("NAME", name).replace("KIND", kind).replace("STORE", store)
    loader.load(name, compile_text(text, triple_of(Isa(()))))
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(loader.address_of(name))


@on_linux_x86
def test_a_plain_object_is_linked_without_llvm(monkeypatch):
    monkeypatch.setattr(loader, "_link_with_llvm", None)
    assert list(map(load("plain"), [b"", b"a"])) == [7, 1234]


def test_other_systems_use_llvm(monkeypatch):
    monkeypatch.setattr(system, "IS_LINUX_ON_X86", False)
    assert list(map(load("portable"), [b"", b"a"])) == [7, 1234]


def test_an_object_with_variables_works_too():
    function = load("variable", "global", "store volatile i64 5, ptr %at")
    assert [function(b""), function(b"")] == [7, 5]


@on_linux_x86
def test_the_processor_tells_us_what_it_tells_llvm():
    asked = set(features.CPUID_BITS) - {"osxsave"}
    assert features.host_features() & asked == features._ask_llvm() & asked
