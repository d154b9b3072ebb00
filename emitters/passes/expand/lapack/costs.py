"""Decides whether a call to LAPACK is worth inlining.

On a small matrix, LAPACK's time goes on checking arguments, finding a workspace and calling the BLAS for each column,
and hardly at all on arithmetic. Unrolled code has none of that overhead, but it grows with the cube of the matrix's
size, and it has to be compiled. So a call is inlined if the time that this saves would repay the time to compile it
within `_RUNS` runs of the module. The figures are cycles, and are right only to within a factor of two or so, which is
why the inlined code must also be expected to be at least twice as fast.
"""

from typing import NamedTuple

_LEAST_SPEED_UP = 2
_RUNS = 1000
"""How often a module is assumed to run."""
_TURNS = 1000
"""How often a call inside a loop is assumed to run, in one run of its module."""
_MOST_INSTRUCTIONS = 3000
"""The most code for one call, however much it would save. This takes a few tenths of a second to compile."""
_COMPILE_CYCLES_PER_INSTRUCTION = 200_000
_INSTRUCTIONS_PER_ELEMENT = 8
"""The code that takes one element out of an operand and puts one into a result."""
_CYCLES_PER_ELEMENT = 4
"""The time that this code takes. It gains little from vectors, because the lanes' elements lie a matrix apart."""
_LANES = 8
_LIBRARY_OPERATIONS_PER_CYCLE = 2


class Work(NamedTuple):
    """The work that a routine does on one matrix."""

    overhead: int
    """The cycles that the library takes besides its arithmetic."""
    operations: int
    """The scalar operations in the unrolled code."""
    elements: int
    """The elements that the unrolled code reads."""
    repeats: int = 1
    """How often that code runs for each matrix, such as once for each right-hand side."""

    def on_complex_numbers(self) -> "Work":
        return self._replace(operations=4 * self.operations, elements=2 * self.elements)


def is_worth_inlining(work: Work, matrices: int, is_in_loop: bool) -> bool:
    instructions = work.operations + _INSTRUCTIONS_PER_ELEMENT * work.elements
    lanes = min(matrices * work.repeats, _LANES)
    library = work.overhead + work.repeats * work.operations / _LIBRARY_OPERATIONS_PER_CYCLE
    inlined = work.repeats * work.operations / lanes + _CYCLES_PER_ELEMENT * work.elements
    saved = (library - inlined) * matrices * _RUNS * (_TURNS if is_in_loop else 1)
    is_repaid = saved >= instructions * _COMPILE_CYCLES_PER_INSTRUCTION
    return is_repaid and library >= _LEAST_SPEED_UP * inlined and instructions <= _MOST_INSTRUCTIONS
