"""Lets Ctrl-C stop a compiled loop, on whichever thread it runs.

Python handles a signal only between bytecodes, so by itself it would wait for the loop for ever. A compiled loop
therefore polls the native code in `interrupts.ll`, about once in a tenth of a millisecond. The rules are:

- If SIGINT has Python's usual handler, a call that is still running 0.3 s after Ctrl-C is stopped. The delay lets a
  training step finish, since stopping it would lose the weights that were donated to it.
- If the program has its own handler, perhaps to save a checkpoint, the first Ctrl-C is left to that handler.
- A second Ctrl-C during one call always stops it.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import ctypes
import functools
import signal
from pathlib import Path

from hlokiln.runtime.linker import Library

# A callback written in Python would run the pending signal's handler, and ctypes would swallow its KeyboardInterrupt.
# This one runs no bytecode.
_get_handler = ctypes.CFUNCTYPE(ctypes.py_object)(functools.partial(_signal.getsignal, signal.SIGINT))


@functools.cache
def poll_function() -> int:
    """Return the address of the function that compiled loops poll, and start counting presses of Ctrl-C."""
    symbols = ("poll", "install", "get_handler", "default_handler", "is_exiting")
    library = Library.from_source(Path(__file__).with_suffix(".ll"), symbols)

    def set_global(name: str, value: int | None) -> None:
        ctypes.c_void_p.from_address(library.address(name)).value = value

    set_global("get_handler", ctypes.cast(_get_handler, ctypes.c_void_p).value)
    set_global("default_handler", id(signal.default_int_handler))
    atexit.register(set_global, "is_exiting", 1)
    ctypes.CFUNCTYPE(None)(library.address("install"))()
    return library.address("poll")
