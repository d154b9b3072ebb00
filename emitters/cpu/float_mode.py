"""The floating-point mode that generated code runs in."""

from collections.abc import Iterator
from contextlib import contextmanager

from emitters.kernel.ir.builder import Builder
from emitters.kernel.ir.types import I32, I64

_DEFAULT_MXCSR = 0x1F80  # This x86 mode masks every exception, rounds to nearest and keeps subnormals.


@contextmanager
def ieee_mode(b: Builder) -> Iterator[None]:
    """Run the enclosed code with round-to-nearest and subnormals, then restore the caller's floating-point mode.

    Frameworks turn on flush-to-zero in their threads, which would change our results. The pool's threads are started
    from inside the enclosed code, so they inherit this mode.
    """
    if b.machine.is_x86:
        saved, default = b.stack(4), b.table(I32, [_DEFAULT_MXCSR])
        b.call("llvm.x86.sse.stmxcsr", saved)
        b.call("llvm.x86.sse.ldmxcsr", default)
        yield
        b.call("llvm.x86.sse.ldmxcsr", saved)
    else:
        saved = b.call("llvm.aarch64.get.fpcr", result=I64)
        b.call("llvm.aarch64.set.fpcr", b.constant(I64, 0))
        yield
        b.call("llvm.aarch64.set.fpcr", saved)
