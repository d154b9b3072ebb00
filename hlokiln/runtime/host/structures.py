"""The C structures that this folder's Python and LLVM code share. `format/abi.py` has the part that artifacts see."""

import ctypes
import enum
from ctypes import c_int64, c_void_p

_libc = ctypes.CDLL(None)
_libc.free.argtypes = [c_void_p]


class Host(ctypes.Structure):
    """The second argument of a hosted entry function. Each call has one of its own, which starts as a copy."""

    _fields_ = (
        ("poll", c_void_p),
        ("imports", c_void_p),
        ("xla_api", c_void_p),
        ("xla_context", c_void_p),
        ("poll_state", c_int64 * 3),
    )


class Code(enum.IntEnum):
    """The kinds of failure that hlokiln itself reports, numbered as in `XLA_FFI_Error_Code`."""

    CANCELLED = 1
    INTERNAL = 13


class CallFailure(ctypes.Structure):
    """Why a call ended early. The status that an entry function returns is the address of one, on C's heap."""

    _fields_ = (("code", c_int64), ("message", c_void_p))


def take_failure(address: int) -> tuple[int, str]:
    """Return the code and the message of the failure at `address`, and free it."""
    failure = CallFailure.from_address(address)
    code, message = failure.code, ctypes.string_at(failure.message).decode(errors="replace")
    _libc.free(failure.message)
    _libc.free(address)
    return code, message
