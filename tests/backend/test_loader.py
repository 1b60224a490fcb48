"""Linking objects and asking the processor, without LLVM and with it."""

import ctypes

import pytest

from relayq import Error
from relayq.backend.compiler import compile_linked, triple_of
from relayq.host import system
from relayq.kernels.cpu.isa import Isa
from relayq.runtime import features, loader

IS_LINKED_HERE = system.architecture() == "x86_64" and not system.IS_MACOS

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


def load(name, kind="constant", store="", callee="strlen"):
    text = FUNCTION.replace("NAME", name).replace("KIND", kind).replace("STORE", store)
    text = text.replace("strlen", callee)
    loader.load(name, compile_linked(text, (), triple_of(Isa(())), (), {name}).object)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(loader.address_of(name))


@pytest.mark.skipif(not IS_LINKED_HERE, reason="LLVM does it all here")
def test_a_plain_object_is_linked_without_llvm(monkeypatch):
    monkeypatch.setattr(loader, "_link_with_llvm", None)
    assert list(map(load("plain"), [b"", b"a"])) == [7, 1234]


def test_other_systems_use_llvm(monkeypatch):
    monkeypatch.setattr(loader, "_link_plain", lambda symbol, image: None)
    assert list(map(load("portable"), [b"", b"a"])) == [7, 1234]


def test_an_object_with_variables_works_too():
    function = load("variable", "global", "store volatile i64 5, ptr %at")
    assert [function(b""), function(b"")] == [7, 5]


def test_a_frame_of_many_pages_is_probed():
    """Windows grows a stack a page at a time, so the code calls the system's probe."""
    store = "%frame = alloca [100000 x i8]\nstore volatile i8 1, ptr %frame"
    assert load("deep", store=store)(b"a") == 1234


def test_a_function_that_the_system_lacks_is_an_error():
    with pytest.raises(Error, match="cannot be loaded on this system"):
        load("lacking", callee="no_such_function")


@pytest.mark.skipif(not system.IS_LINUX_ON_X86, reason="only LLVM is asked here")
def test_the_processor_tells_us_what_it_tells_llvm():
    asked = set(features.CPUID_BITS) - {"osxsave"}
    assert features.host_features() & asked == features._ask_llvm() & asked
