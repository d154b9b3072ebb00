"""Registers `handler.ll` with XLA, and keeps each program loaded for as long as an executable of XLA's refers to it."""

import contextlib
import ctypes
import functools
import secrets
import threading
from collections.abc import Iterator
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path

import jax

from hlokiln.forks import PerProcess
from hlokiln.format.abi import Frame
from hlokiln.names import WRAPPER_TARGET
from hlokiln.runtime.host.structures import Host
from hlokiln.runtime.linker import Library
from hlokiln.runtime.program import LoadedProgram

_CACHE_LINE = 64


class _Program(ctypes.Structure):
    """What the handler needs in order to run a program. `handler.ll` describes the fields."""

    _fields_ = (
        ("users", c_int64),
        ("entry", c_void_p),
        ("is_hosted", c_int64),
        ("arena_bytes", c_int64),
        ("workspace_bytes", c_int64),
        ("takes_seed", c_int64),
        ("frame", c_void_p * len(Frame)),
        ("host", Host),
    )


class _TypeInfo(ctypes.Structure):
    """`XLA_FFI_TypeInfo`, which tells XLA how to release a handler's state."""

    _fields_ = (("struct_size", c_size_t), ("extension_start", c_void_p), ("deleter", c_void_p))


class _Registry:
    """The programs that wrappers may run, by the names that the wrappers carry."""

    def __init__(self) -> None:
        symbols = ("instantiate", "execute", "release", "retain", "find_program", "seed", "type_id", "releases")
        self._library = library = Library.from_source(Path(__file__).with_suffix(".ll"), symbols, is_hot=True)
        self._programs: dict[bytes, tuple[_Program, LoadedProgram]] = {}
        self._retain = ctypes.PYFUNCTYPE(None, c_void_p)(library.address("retain"))
        self._release = ctypes.PYFUNCTYPE(None, c_void_p)(library.address("release"))
        self._releases, self._releases_seen = c_int64.from_address(library.address("releases")), 0
        # A callback written in Python could be ended by Ctrl-C, and ctypes would then return an arbitrary address.
        # This one runs no bytecode, and takes no lock while XLA holds its own.
        self._addresses: dict[bytes, int] = {}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._addresses.get)
        c_void_p.from_address(library.address("find_program")).value = ctypes.cast(self._find, c_void_p).value
        ctypes.c_uint64.from_address(library.address("seed")).value = secrets.randbits(64)
        self._type_info = _TypeInfo(ctypes.sizeof(_TypeInfo), None, library.address("release"))
        _register(library, self._type_info)
        # XLA's threads may still be running a program while the interpreter shuts down, so none may be freed then.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @contextlib.contextmanager
    def offering(self, name: str, program: LoadedProgram) -> Iterator[None]:
        """Let wrappers that XLA compiles within this block find `program`. It stays loaded while any of them lives."""
        with _lock.get():
            self._unload_unused()
            described, _ = self._programs.setdefault(name.encode(), (_describe(program), program))
            self._addresses[name.encode()] = ctypes.addressof(described)
            self._retain(ctypes.addressof(described))
        try:
            yield
        finally:
            self._release(ctypes.addressof(described))

    def loaded(self, name: str) -> LoadedProgram | None:
        return self._programs.get(name.encode(), (None, None))[1]

    def _unload_unused(self) -> None:
        if self._releases.value != self._releases_seen:
            self._releases_seen = self._releases.value
            unused = [name for name, (described, _) in self._programs.items() if not described.users]
            for name in unused:
                del self._addresses[name]
            # Freeing a program's callbacks may run any code, even a compile, so both tables are updated before that.
            self._programs = {name: pair for name, pair in self._programs.items() if name in self._addresses}


_lock = PerProcess(threading.RLock)


def offering(name: str, program: LoadedProgram) -> contextlib.AbstractContextManager[None]:
    """Return a block within which XLA can compile a wrapper that runs `program` by its `name`."""
    with _lock.get():
        return _registry().offering(name, program)


def loaded(name: str) -> LoadedProgram | None:
    """Return the program of this name, if it is still loaded."""
    with _lock.get():
        return _registry().loaded(name)


@functools.cache
def _registry() -> _Registry:
    return _Registry()


def _register(library: Library, type_info: _TypeInfo) -> None:
    def capsule(address: int) -> object:
        return jax.ffi.pycapsule(address)

    state = {"type_id": capsule(library.address("type_id")), "type_info": capsule(ctypes.addressof(type_info))}
    jax.ffi.register_ffi_type("hlokiln_program", state, platform="cpu")
    stages = {stage: capsule(library.address(stage)) for stage in ("instantiate", "execute")}
    jax.ffi.register_ffi_target(WRAPPER_TARGET, stages, platform="cpu")


def _describe(program: LoadedProgram) -> _Program:
    arena_bytes, scratch_bytes = (-size % _CACHE_LINE + size for size in (program.arena_bytes, program.scratch_bytes))
    return _Program(
        entry=program.entry,
        is_hosted=program.host is not None,
        arena_bytes=arena_bytes,
        workspace_bytes=arena_bytes + scratch_bytes,
        takes_seed=program.takes_seed,
        frame=tuple(program.frame.get(word, 0) for word in Frame),
        host=program.host or Host(),
    )
