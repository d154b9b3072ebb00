"""Picks out the lanes that a mask leaves on, so that a loop can append them to an array with no branch."""

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, I64, U16


def count_true(mask: Value) -> Value:
    """Return how many lanes of a mask of at most 16 are true."""
    b = mask.builder
    padded = b.shuffle(mask, [min(lane, mask.lanes) for lane in range(16)], b.constant(BOOL, 0, mask.lanes))
    return b.intrinsic("ctpop", padded.bitcast(U16).to(I64))


def compressed(vector: Value, mask: Value) -> Value:
    """Return a vector that starts with the lanes of `vector` where `mask` is true.

    The vector must fit in one register, because LLVM 22 makes code that crashes for a wider one.
    """
    b = vector.builder
    return b.pure("call", vector.type, vector, mask, vector, data="llvm.experimental.vector.compress")
