"""Reads the 64-bit, little-endian ELF objects that LLVM writes."""

from __future__ import annotations

import struct
from typing import NamedTuple

IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
FILE = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")

X86_64, AARCH64 = 62, 183
SYMTAB, RELA, NOBITS = 2, 4, 8
WRITE, ALLOC = 1, 2


class Header(NamedTuple):
    name: int
    kind: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


class Section(NamedTuple):
    data: bytes
    flags: int
    alignment: int
    relocations: list[tuple[int, int, int, int]]  # offset, kind, number of the symbol, addend


class Symbol(NamedTuple):
    name: str
    info: int  # its binding and its kind
    section: int  # 0 if it is defined elsewhere
    offset: int
    size: int


def is_for_x86(image: bytes) -> bool:
    return image.startswith(IDENTITY) and FILE.unpack_from(image)[2] == X86_64


def read(image: bytes) -> tuple[dict[int, Section], list[Symbol]]:
    """The sections that run, by number. Unwind tables are left out: nothing throws through them."""
    *_, start, _, _, _, _, _, count, names = FILE.unpack_from(image)
    table = image[start : start + count * SECTION.size]
    headers = [Header(*fields) for fields in SECTION.iter_unpack(table)]

    def body(header: Header) -> bytes:
        stored = image[header.offset : header.offset + header.size]
        return bytes(header.size) if header.kind == NOBITS else stored

    def text(strings: int, offset: int) -> str:
        first = headers[strings].offset + offset
        return image[first : image.index(b"\0", first)].decode()

    sections = {
        number: Section(body(header), header.flags, max(header.alignment, 1), [])
        for number, header in enumerate(headers)
        if header.flags & ALLOC and text(names, header.name) != ".eh_frame"
    }
    for header in headers:
        if header.kind == RELA and header.info in sections:
            sections[header.info].relocations.extend(RELOCATION.iter_unpack(body(header)))
    [listing] = [header for header in headers if header.kind == SYMTAB]
    symbols = [
        Symbol(text(listing.link, name), info, section, offset, size)
        for name, info, _, section, offset, size in SYMBOL.iter_unpack(body(listing))
    ]
    return sections, symbols
