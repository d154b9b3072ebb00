"""Combines object files into one, as `ld -r` followed by `objcopy --keep-global-symbols` would.

Every section stays a section of its own, since ELF lets several have one name. So no code or data moves, and no
relocation has to be understood: the user's linker applies them all. That is why one routine serves every architecture.
"""

from collections.abc import Mapping, Sequence

from emitters.cpu.elf import DATA_OBJECT, Binding, ObjectFile, Section, SectionFlags, SectionType, Symbol

_CACHE_LINE = 64


def constant(name: str, contents: bytes | memoryview) -> Symbol:
    """Return the definition of read-only data."""
    return _data(name, Section(".rodata", SectionType.PROGBITS, SectionFlags.ALLOC, contents, _CACHE_LINE))


def variable(name: str, size: int) -> Symbol:
    """Return the definition of `size` writable bytes that start as zeros."""
    flags = SectionFlags.ALLOC | SectionFlags.WRITE
    return _data(name, Section(".bss", SectionType.NOBITS, flags, bytes(size), _CACHE_LINE))


def _data(name: str, section: Section) -> Symbol:
    return Symbol(name, Binding.GLOBAL, DATA_OBJECT, section, size=len(section.contents))


def combine(
    objects: Sequence[ObjectFile], data: Sequence[Symbol], visible: Mapping[str, tuple[str, Binding]]
) -> ObjectFile:
    """Return one object made from the parts of `objects` and `data`, which it modifies.

    `visible` gives a new name and a binding to each definition that other objects may see. Every other definition
    becomes local, so that it cannot clash with another model's. A symbol that nothing here defines stays undefined.
    """
    sections = [section for each in objects for section in each.sections]
    sections += [symbol.section for symbol in data if symbol.section]
    symbols = [*(symbol for each in objects for symbol in each.symbols), *data]
    local = [symbol for symbol in symbols if symbol.binding == Binding.LOCAL]
    undefined = {symbol.name: symbol for symbol in symbols if not symbol.section}
    defined = {symbol.name: symbol for symbol in symbols if symbol.section and symbol.binding != Binding.LOCAL}

    resolved = undefined | defined
    for section in sections:
        for relocation in section.relocations:
            if not relocation.symbol.section:
                relocation.symbol = resolved[relocation.symbol.name]
    for name, symbol in defined.items():
        symbol.name, symbol.binding = visible.get(name, (name, Binding.LOCAL))
    return ObjectFile(objects[0].architecture, sections, [*local, *resolved.values()])
