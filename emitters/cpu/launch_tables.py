"""A program's tables of launches, as an object file of their own that LLVM never sees.

LLVM takes milliseconds over even an empty module. Without its tables, the entry function of a program with no control
flow is the same in nearly every module, so it is compiled once, and a small module gives LLVM only its kernels.
"""

import struct
from collections.abc import Sequence

from emitters.cpu import elf
from emitters.machine import Machine
from hlokiln.format.compiled_unit import CompiledUnit

KERNELS = "hlokiln.kernels"
"""The symbol of the array of kernel functions, which the tables refer to by position."""

_WORD_BYTES = 8
_X86_64, _AARCH64 = 62, 183  # The numbers that ELF gives the architectures.
_ADDRESS_RELOCATIONS = {_X86_64: 1, _AARCH64: 257}  # R_X86_64_64 and R_AARCH64_ABS64


class LaunchTables:
    """The tables of one program. Each has its number of rows, and then the rows that `runtime.py` describes."""

    def __init__(self) -> None:
        self._kernels: dict[str, int] = {}
        self._tables: dict[str, list[int]] = {}

    def number_of(self, kernel: str) -> int:
        """Return the position in `KERNELS` of the function with this name."""
        return self._kernels.setdefault(kernel, len(self._kernels))

    def add(self, rows: Sequence[Sequence[int]]) -> str:
        """Add a table, and return its symbol."""
        name = f"hlokiln.launches.{len(self._tables)}"
        self._tables[name] = [len(rows), *(word for row in rows for word in row)]
        return name

    def compiled(self, machine: Machine) -> CompiledUnit:
        """Return the object file, with LLVM text that defines the same data for the listing."""
        return CompiledUnit(self._text(machine), self._object_file(_X86_64 if machine.is_x86 else _AARCH64), {}, {})

    def _text(self, machine: Machine) -> str:
        def array(name: str, type: str, entries: Sequence[object]) -> str:
            return f"@{name} = constant [{len(entries)} x {type}] [{', '.join(f'{type} {each}' for each in entries)}]"

        lines = [f'target triple = "{machine.triple}"', array(KERNELS, "ptr", [f"@{name}" for name in self._kernels])]
        lines += [array(name, "i64", words) for name, words in self._tables.items()]
        return "\n".join([*lines, *(f"declare void @{name}(ptr, i64, i64, ptr)" for name in self._kernels), ""])

    def _object_file(self, architecture: int) -> bytes:
        flags = elf.SectionFlags.ALLOC | elf.SectionFlags.WRITE
        section = elf.Section(".data.rel.ro", elf.SectionType.PROGBITS, flags, b"", _WORD_BYTES)
        symbols = [elf.Symbol(name, elf.Binding.GLOBAL, elf.NO_TYPE, None) for name in self._kernels]
        section.relocations = [
            elf.Relocation(number * _WORD_BYTES, _ADDRESS_RELOCATIONS[architecture], symbol, 0)
            for number, symbol in enumerate(symbols)
        ]
        words: list[int] = []
        for name, table in {KERNELS: [0] * len(self._kernels), **self._tables}.items():
            offset, size = len(words) * _WORD_BYTES, len(table) * _WORD_BYTES
            symbols.append(elf.Symbol(name, elf.Binding.GLOBAL, elf.DATA_OBJECT, section, offset, size))
            words += table
        section.contents = struct.pack(f"<{len(words)}q", *words)
        return elf.write(elf.ObjectFile(architecture, [section], symbols))
