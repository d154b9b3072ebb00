"""Maps object files into this process with LLVM's JIT linker."""

import ctypes
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

# Freeing a library unmaps its code, but the JIT keeps about 9 KB of tables for it until the JIT itself goes, which is
# when its last library does. So each JIT links only this many. A JIT for each library would cost 150 KB apiece.
_LIBRARIES_PER_JIT = 32

_serial_numbers = itertools.count()


class Library:
    """Object files that are linked together and export `symbol`. The code stays mapped while this object lives."""

    def __init__(self, object_file: bytes, symbol: str, dependencies: Iterable[bytes] = ()) -> None:
        builder = llvm.JITLibraryBuilder()
        for image in (object_file, *dependencies):
            builder.add_object_img(image)
        self._link(builder, [symbol])

    @classmethod
    def from_source(cls, path: Path, symbols: Iterable[str], *, is_hot: bool = False) -> "Library":
        """Compile one of this package's own files of LLVM text. It is never freed, since any thread may be in it.

        A first call waits for this, so code is compiled without optimisation unless it `is_hot`.
        """
        library, builder, text = cls.__new__(cls), llvm.JITLibraryBuilder(), path.read_text(encoding="utf-8")
        library._link(builder.add_ir(text) if is_hot else builder.add_object_img(_compile_quickly(text)), symbols)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        return library

    def _link(self, builder: Any, symbols: Iterable[str]) -> None:
        for symbol in symbols:
            builder.export_symbol(symbol)
        number = next(_serial_numbers)
        self._tracker = builder.add_current_process().link(_jit(number // _LIBRARIES_PER_JIT), f"hlokiln.{number}")

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])


def _compile_quickly(text: str) -> bytes:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        opt=0, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return bytes(machine.emit_object(module))


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    """Return the JIT of this generation. An earlier JIT stays alive only as long as one of its libraries does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object's sections together. The older linker aborts if they land more than 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)
