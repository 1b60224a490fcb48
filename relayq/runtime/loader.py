"""Links object files into this process. It needs neither Numba nor a C compiler.

LLVM's linker can do it on any system, but loading LLVM takes 40 MB and longer than most models
do. So the plain objects of Linux and Windows on x86-64 are linked here.
"""

import functools
import struct
from typing import Any

from relayq.errors import Error
from relayq.host import system
from relayq.runtime import elf
from relayq.runtime.program import round_up

_RELATIVE = {2, 4}  # R_X86_64_PC32 and R_X86_64_PLT32
_JUMP = b"\xff\x25\0\0\0\0"  # to the address in the eight bytes that follow

_addresses: dict[str, int] = {}


def is_loaded(symbol: str) -> bool:
    return symbol in _addresses


def address_of(symbol: str) -> int:
    return _addresses[symbol]


def load(symbol: str, image: bytes) -> None:
    """Loaded code stays until the process ends. Only one thread may load at a time."""
    address = _link_plain(symbol, image) if elf.is_for_x86(image) else None
    _addresses[symbol] = address or _link_with_llvm(symbol, image)


def _link_plain(entry: str, image: bytes) -> int | None:
    """None unless it has only code and constants, which find each other by relative addresses."""
    sections, symbols = elf.read(image)
    code, starts = bytearray(), {}
    for number, section in sections.items():
        if section.flags & elf.WRITE or {r[1] for r in section.relocations} - _RELATIVE:
            return None
        starts[number] = round_up(len(code), section.alignment)
        code = code.ljust(starts[number], b"\0") + section.data
    places = {n: starts[s.section] + s.offset for n, s in enumerate(symbols) if s.section in starts}
    for number, section in sections.items():
        for offset, _, target, addend in section.relocations:
            if target not in places:  # the C library may be further away than 32 bits reach
                if not (function := system.c_function(symbols[target].name)):
                    return None
                places[target] = len(code)
                code += _JUMP + struct.pack("<Q", function)
            at = starts[number] + offset
            struct.pack_into("<i", code, at, places[target] + addend - at)
    [start] = (place for number, place in places.items() if symbols[number].name == entry)
    return system.executable_copy(code) + start


def _link_with_llvm(symbol: str, image: bytes) -> int:
    import llvmlite.binding as llvm  # noqa: PLC0415 - large, and seldom needed

    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    try:
        library = builder.export_symbol(symbol).link(_linker(llvm), symbol)
    except RuntimeError as problem:
        raise Error(
            f"a kernel cannot be loaded on this system ({problem}); use target='reference'"
        ) from None
    return int(system.keep_forever(library)[symbol])


@functools.cache
def _linker(llvm: Any) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object's sections together. LLVM's older linker may put constants further
    # from their code than an instruction reaches, and then aborts; but Windows has only that one.
    return system.keep_forever(llvm.create_lljit_compiler(use_jit_link=not system.IS_WINDOWS))
