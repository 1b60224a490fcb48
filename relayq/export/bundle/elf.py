"""Joins ELF objects into one, as `ld -r` would, so that making a bundle needs no linker."""

from __future__ import annotations

import enum
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from relayq.errors import Error
from relayq.runtime import elf
from relayq.runtime.program import ALIGNMENT

# Each architecture's number, and that of its relocation for a whole address.
_MACHINES = {"x86_64": (elf.X86_64, 1), "aarch64": (elf.AARCH64, 257)}
_RELOCATABLE = 1
_NO_TYPE, _OBJECT, _FUNCTION = 0, 1, 2
_GLOBAL = 0x10


class Section(enum.Enum):
    CODE = (".text", elf.ALLOC | elf.EXECUTE)
    CONSTANTS = (".rodata", elf.ALLOC)
    ADDRESSES = (".data.rel.ro", elf.ALLOC | elf.WRITE)  # read-only once the program is loaded
    VARIABLES = (".data", elf.ALLOC | elf.WRITE)


@dataclass(eq=False)
class _Symbol:
    name: str
    section: Section | None = None  # None for what the C library defines
    offset: int = 0
    size: int = 0
    kind: int = _NO_TYPE


class _Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: _Symbol
    addend: int


@dataclass
class _Contents:
    data: bytearray = field(default_factory=bytearray)
    alignment: int = 1
    relocations: list[_Relocation] = field(default_factory=list)

    def append(self, data: bytes, alignment: int) -> int:
        self.alignment = max(self.alignment, alignment)
        self.data += bytes(-len(self.data) % max(alignment, 1))
        self.data += data
        return len(self.data) - len(data)


class ObjectFile:
    def __init__(self, architecture: str) -> None:
        self._machine, self._address_relocation = _MACHINES[architecture]
        self._sections = {section: _Contents() for section in Section}
        self._named: dict[str, _Symbol] = {}
        self._private: list[_Symbol] = []

    def size_of(self, section: Section) -> int:
        return len(self._sections[section].data)

    def define(
        self, name: str, section: Section, data: bytes, addresses: Mapping[int, str] | None = None
    ) -> None:
        """`addresses` are the offsets in `data` that hold the addresses of other symbols."""
        contents, symbol = self._sections[section], self._symbol(name)
        symbol.section, symbol.size = section, len(data)
        symbol.offset = contents.append(data, ALIGNMENT)
        symbol.kind = _FUNCTION if section is Section.CODE else _OBJECT
        contents.relocations += (
            _Relocation(symbol.offset + offset, self._address_relocation, self._symbol(target), 0)
            for offset, target in (addresses or {}).items()
        )

    def add(self, image: bytes) -> None:
        """Take in an object from LLVM."""
        if not image.startswith(elf.IDENTITY):
            raise Error("a bundle is an ELF object: make it on Linux")
        parts, listed = elf.read(image)
        places: dict[int, tuple[Section, int]] = {}
        for number, part in parts.items():
            section = _section_for(part.flags)
            places[number] = section, self._sections[section].append(part.data, part.alignment)
        symbols = [self._add_symbol(symbol, places) for symbol in listed]
        for number, (section, base) in places.items():
            self._sections[section].relocations += (
                _Relocation(base + offset, kind, symbols[index], addend)
                for offset, kind, index, addend in parts[number].relocations
            )

    def _add_symbol(self, given: elf.Symbol, places: Mapping[int, tuple[Section, int]]) -> _Symbol:
        is_named, kind = given.info >= _GLOBAL, given.info & 15
        symbol = (self._symbol if is_named else _Symbol)(given.name)
        if given.section in places:
            symbol.section, base = places[given.section]
            symbol.offset, symbol.size = base + given.offset, given.size
            # A section's own symbol becomes a nameless label at the place where it went.
            symbol.kind = kind if kind <= _FUNCTION else _NO_TYPE
            if not is_named:
                self._private.append(symbol)
        return symbol

    def _symbol(self, name: str) -> _Symbol:
        return self._named.setdefault(name, _Symbol(name))

    def tobytes(self, exported: Container[str]) -> bytes:
        """All other definitions become local, so that they clash with no other bundle's."""
        shared = [s for s in self._named.values() if s.name in exported or s.section is None]
        local = [_Symbol(""), *self._private, *(s for s in self._named.values() if s not in shared)]
        numbers = {symbol: number for number, symbol in enumerate([*local, *shared])}
        file = _Writer()
        homes: dict[Section | None, int] = {None: 0}
        for section, contents in self._sections.items():
            name, flags = section.value
            homes[section] = file.section(
                name, elf.PROGBITS, contents.data, flags, contents.alignment
            )
        file.section(".note.GNU-stack", elf.PROGBITS, b"")  # or the stack would be executable
        rows = b"".join(
            elf.SYMBOL.pack(
                *(file.string(s.name), s.kind | _GLOBAL * (number >= len(local)), 0),
                *(homes[s.section], s.offset, s.size),
            )
            for s, number in numbers.items()
        )
        listing = file.table(".symtab", elf.SYMTAB, rows, elf.SYMBOL.size, file.STRINGS, len(local))
        for section, contents in self._sections.items():
            if rows := b"".join(
                elf.RELOCATION.pack(offset, kind, numbers[symbol], addend)
                for offset, kind, symbol, addend in contents.relocations
            ):
                name = f".rela{section.value[0]}"
                file.table(name, elf.RELA, rows, elf.RELOCATION.size, listing, homes[section])
        return file.finish(self._machine)


class _Writer:
    STRINGS = 1  # the section that holds the names of sections and symbols alike

    def __init__(self) -> None:
        self._file = _Contents(bytearray(elf.FILE.size))
        self._strings = _Contents(bytearray(1))
        self._headers = [
            elf.Header(0, 0, alignment=0),
            elf.Header(self.string(".strtab"), elf.STRTAB),
        ]

    def string(self, text: str) -> int:
        return self._strings.append(text.encode() + b"\0", 1) if text else 0

    def section(
        self, name: str, kind: int, data: bytes | bytearray, flags: int = 0, alignment: int = 1
    ) -> int:
        offset = self._file.append(bytes(data), alignment)
        header = elf.Header(
            self.string(name), kind, flags, 0, offset, len(data), alignment=alignment
        )
        self._headers.append(header)
        return len(self._headers) - 1

    def table(self, name: str, kind: int, rows: bytes, width: int, link: int, info: int) -> int:
        index = self.section(name, kind, rows, elf.INFO_LINK if kind == elf.RELA else 0, 8)
        self._headers[index] = self._headers[index]._replace(link=link, info=info, entry_size=width)
        return index

    def finish(self, machine: int) -> bytes:
        headers, strings = self._headers, bytes(self._strings.data)
        offset = self._file.append(strings, 1)
        headers[self.STRINGS] = headers[self.STRINGS]._replace(offset=offset, size=len(strings))
        start = self._file.append(b"".join(elf.SECTION.pack(*header) for header in headers), 8)
        self._file.data[: elf.FILE.size] = elf.FILE.pack(
            *(elf.IDENTITY, _RELOCATABLE, machine, 1, 0, 0, start, 0, elf.FILE.size, 0, 0),
            *(elf.SECTION.size, len(headers), self.STRINGS),
        )
        return bytes(self._file.data)


def _section_for(flags: int) -> Section:
    if flags & elf.EXECUTE:
        return Section.CODE
    return Section.VARIABLES if flags & elf.WRITE else Section.CONSTANTS
