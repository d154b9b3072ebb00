"""Works out how well each address in a GPU function is aligned.

A GPU reads or writes a vector in one access only if LLVM is told that the address is aligned, and it faults if that is
untrue. The analysis follows an address back through its arithmetic, tracking the largest power of two that divides each
term. A CPU's vectors need no more alignment than their elements do, so they need no analysis.
"""

from emitters.kernel.ir.operations import Function, Operation
from emitters.kernel.ir.types import POINTER, Type

# A power of two that divides every operand of one of these operations also divides its result.
_KEEPS_LOW_BITS = frozenset({"add", "sub", "sext", "zext", "trunc"})


class Alignments:
    """The alignments in one function. A kernel's buffers, its stack and its shared memory are aligned to `widest`."""

    def __init__(self, function: Function, widest: int) -> None:
        self._is_kernel, self._widest = function.block_threads > 0, widest
        self._factors: dict[Operation, int] = {}

    def of_access(self, address: Operation, type: Type) -> int:
        """Return the alignment that the GPU's code promises for an access to elements of `type` at `address`."""
        return max(type.size, self.factor(address))

    def factor(self, value: Operation) -> int:
        """Return the largest power of two, up to `widest`, that is sure to divide an integer or an address."""
        if value not in self._factors:
            op, factor = value.op, 1
            if op == "constant":
                lowest_set_bit = value.data & -value.data
                factor = lowest_set_bit or self._widest
            elif op in ("alloca", "shared") or (op == "parameter" and value.type is POINTER and self._is_kernel):
                factor = self._widest
            elif op == "getelementptr":
                factor = min(self.factor(value.args[0]), self.factor(value.args[1]) * value.data.size)
            elif op == "mul":
                factor = self.factor(value.args[0]) * self.factor(value.args[1])
            elif op in _KEEPS_LOW_BITS:
                factor = min(map(self.factor, value.args))
            self._factors[value] = min(factor, self._widest)
        return self._factors[value]
