"""Gives each module that JAX compiles a name that its author would recognise, in the dashboard and in reports."""

import os
from pathlib import Path

import jax
from jax._src import source_info_util
from jaxlib import _jax

from hlokiln.adapters.jax.seam import SourceFunction
from hlokiln.names import EAGER_OPERATIONS

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_LARGEST_EAGER_OPERATION = 8192
"""In bytes of StableHLO bytecode. A larger function of JAX's own, such as a `scan`, holds the user's code."""


def module_name(function: SourceFunction | None, size: int) -> str:
    """Return the name of a module of `size` bytes that was traced from `function`."""
    if function is None:
        return "jit"
    if function.file.startswith(jax.__path__[0] + os.sep):
        return EAGER_OPERATIONS if size <= _LARGEST_EAGER_OPERATION else f"{function.name} at {_short(*_user_line())}"
    if function.name.startswith("<"):
        return f"{function.name.strip('<>')} at {_short(*(function[1:] if function.file else _user_line()))}"
    return function.name


def calling_place(function: SourceFunction | None) -> str:
    """Return the function that is being compiled and the line of the user's code that asked for it."""
    file, line = _user_line()
    return f"{function.name if function else 'a module'} ({file}:{line})"


def _user_line() -> tuple[str, int]:
    """Return the innermost line of the stack that is neither JAX's nor hlokiln's."""
    frames = source_info_util.user_frames(_jax.Traceback.get_traceback())
    frame = next((frame for frame in frames if not frame.file_name.startswith(_PACKAGE)), None)
    return (frame.file_name, frame.start_line) if frame else ("unknown", 0)


def _short(file: str, line: int) -> str:
    """Leave the folder out, so that the name is the same in every checkout."""
    return f"{os.path.basename(file)}:{line}"
