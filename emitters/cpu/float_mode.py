"""The floating-point mode that generated code runs in."""

from collections.abc import Callable

from emitters.kernel.ir.builder import Builder
from emitters.kernel.ir.types import I32, I64

_DEFAULT_MXCSR = 0x1F80  # This x86 mode masks every exception, rounds to nearest and keeps subnormals.


def enter_ieee_mode(b: Builder) -> Callable[[], object]:
    """Switch to round-to-nearest with subnormals, and return a function that emits the return to the caller's mode.

    Frameworks turn on flush-to-zero in their threads, which would change our results. The pool's threads are started
    by code that runs in this mode, so they inherit it.
    """
    if b.machine.is_x86:
        saved, default = b.stack(4), b.table(I32, [_DEFAULT_MXCSR])
        b.call("llvm.x86.sse.stmxcsr", saved)
        b.call("llvm.x86.sse.ldmxcsr", default)
        return lambda: b.call("llvm.x86.sse.ldmxcsr", saved)
    saved = b.call("llvm.aarch64.get.fpcr", result=I64)
    b.call("llvm.aarch64.set.fpcr", b.constant(I64, 0))
    return lambda: b.call("llvm.aarch64.set.fpcr", saved)
