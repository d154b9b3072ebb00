"""Keeps hlokiln usable in a child that was forked while another thread was inside it, as data loaders do.

A child has only the thread that called `fork`, so a lock that any other thread held stays locked there for ever. Each
lock that hlokiln can hold is therefore handled in one of two ways:

- A lock that guards state which the child needs is never held across a fork. `fork` waits for the LLVM call in
  progress, and for any lazy import in progress.
- Any other lock, and anything that owns threads or sockets, is a `PerProcess` value, which the child makes afresh.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")

_gate = threading.Condition()
_postponing_threads: list[int] = []
_held_llvm_locks: list[Any] = []


class PerProcess(Generic[_Value]):
    """A value that each process makes for itself on first use.

    A child keeps its parent's value without touching it, because even a finaliser could wait for one of its locks.
    """

    def __init__(self, make: Callable[[], _Value]) -> None:
        self._make = make
        self._values: dict[int, _Value] = {}

    def get(self) -> _Value:
        process = os.getpid()
        if process not in self._values:
            self._values.setdefault(process, self._make())  # If two threads race here, both get the first one's value.
        return self._values[process]


@contextmanager
def postponed() -> Iterator[None]:
    """Make a `fork` in any other thread wait until this block ends.

    Every import inside a function belongs in such a block. Python locks a module while it is being imported, and a
    child would inherit both that lock and the half-made module.
    """
    thread = threading.get_ident()
    with _gate:
        _postponing_threads.append(thread)
    try:
        yield
    finally:
        with _gate:
            _postponing_threads.remove(thread)
            _gate.notify_all()


def _before_fork() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: set(_postponing_threads) <= {threading.get_ident()})
    # llvmlite holds this one lock during every call into LLVM, whoever makes it. With the lock in hand, no compile is
    # inside LLVM and the JIT is not halfway through linking or freeing a library.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        library._lock.__enter__()
        _held_llvm_locks.append(library._lock)


def _after_fork() -> None:
    if _held_llvm_locks:
        _held_llvm_locks.pop().__exit__()
    _gate.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
