"""Maps object files into this process with LLVM's JIT linker."""

import itertools
from collections.abc import Iterable

import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
# JITLink keeps an object's sections together. The older linker aborts if they land more than 2 GiB apart.
_JIT = llvm.create_lljit_compiler(use_jit_link=True)
_serial = itertools.count()


class Library:
    """Linked code. It stays mapped for as long as this object lives."""

    def __init__(self, object_file: bytes, symbol: str, dependencies: Iterable[bytes] = ()) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process().export_symbol(symbol)
        for image in (object_file, *dependencies):
            builder.add_object_img(image)
        self._tracker = builder.link(_JIT, f"hlokiln.{next(_serial)}")

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])
