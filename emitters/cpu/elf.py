"""Reads and writes relocatable ELF objects of the kind that LLVM makes for our targets: 64-bit and little-endian.

The file refers to sections, symbols and names by their indices in tables. In memory they refer to each other directly,
so that the parts of several objects can be mixed without renumbering anything. The names and numbers here are those of
the System V ABI's chapter on object files.
"""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from hlokiln.errors import ArtifactError

_IDENTIFICATION = b"\x7fELF\x02\x01\x01"  # The magic number, 64-bit, little-endian, version 1.
_RELOCATABLE = 1
_UNDEFINED = 0  # The section index of a symbol that another object defines.
_TABLE_ALIGNMENT = 8
NO_TYPE, DATA_OBJECT = 0, 1
"""The types of a symbol that another object defines, and of one that names data."""

# ident, type, machine, version, entry, phoff, shoff, flags, ehsize, phentsize, phnum, shentsize, shnum, shstrndx
_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")  # name, binding and type, visibility, section, value, size
_RELOCATION = struct.Struct("<QIIq")  # offset, type, symbol, addend


class SectionType(enum.IntEnum):
    PROGBITS = 1
    SYMTAB = 2
    STRTAB = 3
    RELA = 4
    NOBITS = 8


class SectionFlags(enum.IntFlag):
    WRITE = 0x1
    ALLOC = 0x2
    INFO_LINK = 0x40


class Binding(enum.IntEnum):
    LOCAL = 0
    GLOBAL = 1
    WEAK = 2


@dataclass(eq=False)
class Section:
    """A run of code or data, with the relocations that a linker applies to it."""

    name: str
    type: int
    flags: int
    contents: bytes | memoryview
    """A NOBITS section holds zeros here, although the file stores only their number."""
    alignment: int
    entry_size: int = 0
    relocations: list[Relocation] = field(default_factory=list)


@dataclass(eq=False)
class Symbol:
    """A named place in a section, or with no section, a reference to a place that another object defines."""

    name: str
    binding: int
    type: int
    section: Section | None
    offset: int = 0
    size: int = 0
    visibility: int = 0


@dataclass(eq=False)
class Relocation:
    """A place in a section that the linker patches with the address of `symbol` plus `addend`."""

    offset: int
    type: int
    symbol: Symbol
    addend: int


class ObjectFile(NamedTuple):
    """The sections that a program loads from an object file, and the symbols that they define or need."""

    architecture: int
    sections: list[Section]
    symbols: list[Symbol]


class _SectionHeader(NamedTuple):
    name: int = 0
    type: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_size: int = 0


def read(data: bytes) -> ObjectFile:
    """Parse an object file. Sections that a program does not load, such as notes, are left out."""
    if not data.startswith(_IDENTIFICATION):
        raise ArtifactError("the artifact's code is not a 64-bit, little-endian ELF object")
    _, _, architecture, _, _, _, start, *_, count, section_names = _FILE_HEADER.unpack_from(data)
    table = data[start : start + count * _SECTION_HEADER.size]
    headers = [_SectionHeader(*fields) for fields in _SECTION_HEADER.iter_unpack(table)]

    def contents(header: _SectionHeader) -> bytes:
        is_stored = header.type != SectionType.NOBITS
        return data[header.offset : header.offset + header.size] if is_stored else bytes(header.size)

    def string(table: int, offset: int) -> str:
        first = headers[table].offset + offset
        return data[first : data.index(0, first)].decode()

    sections = {
        index: Section(string(section_names, h.name), h.type, h.flags, contents(h), h.alignment, h.entry_size)
        for index, h in enumerate(headers)
        if h.flags & SectionFlags.ALLOC
    }
    (symbol_table,) = (header for header in headers if header.type == SectionType.SYMTAB)
    symbols = {}
    for index, entry in enumerate(_SYMBOL.iter_unpack(contents(symbol_table))):
        name_offset, info, visibility, home, offset, size = entry
        name = string(symbol_table.link, name_offset)
        if home in sections or (home == _UNDEFINED and name):
            symbols[index] = Symbol(name, info >> 4, info & 0xF, sections.get(home), offset, size, visibility)
    for header in headers:
        if header.type == SectionType.RELA and header.info in sections:
            sections[header.info].relocations = [
                Relocation(offset, type, symbols[symbol], addend)
                for offset, type, symbol, addend in _RELOCATION.iter_unpack(contents(header))
            ]
    return ObjectFile(architecture, list(sections.values()), list(symbols.values()))


def write(object_file: ObjectFile) -> bytes:
    """Return the bytes of an object file."""
    file, strings, headers = bytearray(_FILE_HEADER.size), bytearray(1), [_SectionHeader()]

    def add_string(text: str) -> int:
        offset = len(strings)
        strings.extend(text.encode() + b"\0")
        return offset

    def add_section(name: str, type: int, contents: bytes | bytearray | memoryview, **fields: int) -> int:
        header = _SectionHeader(add_string(name), type, size=len(contents), **{"alignment": _TABLE_ALIGNMENT, **fields})
        file.extend(bytes(-len(file) % max(header.alignment, 1)))
        headers.append(header._replace(offset=len(file)))
        if type != SectionType.NOBITS:
            file.extend(contents)
        return len(headers) - 1

    section_indices = {
        s: add_section(s.name, s.type, s.contents, flags=s.flags, alignment=s.alignment, entry_size=s.entry_size)
        for s in object_file.sections
    }
    # Without this empty section, GNU ld would give the whole program an executable stack.
    add_section(".note.GNU-stack", SectionType.PROGBITS, b"")

    # The symbol table starts with a null entry, and has its local symbols before all others.
    symbols = sorted(object_file.symbols, key=lambda symbol: symbol.binding != Binding.LOCAL)
    symbol_indices = {symbol: index for index, symbol in enumerate(symbols, 1)}
    entries = bytearray(_SYMBOL.size)
    for s in symbols:
        home = section_indices[s.section] if s.section else _UNDEFINED
        entries += _SYMBOL.pack(add_string(s.name), s.binding << 4 | s.type, s.visibility, home, s.offset, s.size)
    first_global = 1 + sum(symbol.binding == Binding.LOCAL for symbol in symbols)
    symbol_table = add_section(".symtab", SectionType.SYMTAB, entries, info=first_global, entry_size=_SYMBOL.size)

    for section, index in section_indices.items():
        if section.relocations:
            add_section(
                f".rela{section.name}",
                SectionType.RELA,
                b"".join(
                    _RELOCATION.pack(r.offset, r.type, symbol_indices[r.symbol], r.addend) for r in section.relocations
                ),
                flags=SectionFlags.INFO_LINK,
                link=symbol_table,
                info=index,
                entry_size=_RELOCATION.size,
            )

    # One string table names both the sections and the symbols, so it comes last, when it holds every name.
    string_table = add_section(".strtab", SectionType.STRTAB, strings)
    headers[symbol_table] = headers[symbol_table]._replace(link=string_table)

    file.extend(bytes(-len(file) % _TABLE_ALIGNMENT))
    _FILE_HEADER.pack_into(
        file, 0, _IDENTIFICATION, _RELOCATABLE, object_file.architecture, 1, 0, 0, len(file), 0,
        _FILE_HEADER.size, 0, 0, _SECTION_HEADER.size, len(headers), string_table,
    )  # fmt: skip
    file.extend(b"".join(_SECTION_HEADER.pack(*header) for header in headers))
    return bytes(file)
