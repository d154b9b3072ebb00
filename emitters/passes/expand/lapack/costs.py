"""Decides whether a call to LAPACK is worth inlining, is worth one of our own routines, or is left to the library.

On a small matrix, LAPACK's time goes on checking arguments, finding a workspace and calling the BLAS for each column,
and hardly at all on arithmetic. Unrolled code has none of that overhead, but it grows with the cube of the matrix's
size. Our routines have little overhead and a fixed size, and threads share a batch. Both have to be compiled, so a call
is replaced if the time that this saves would repay the time to compile within `_RUNS` runs of the module. The figures
are cycles, and are right only to within a factor of two or so, which is why inlined code must also be expected to be at
least twice as fast.
"""

from typing import NamedTuple

_LEAST_SPEED_UP = 2
_RUNS = 1000
"""How often a module is assumed to run."""
_TURNS = 1000
"""How often a call inside a loop is assumed to run, in one run of its module."""
_MOST_INSTRUCTIONS = 3000
"""The most code for one call, however much it would save. This takes a few tenths of a second to compile."""
_MOST_INSTRUCTIONS_BESIDE_A_ROUTINE = 1200
"""Longer code is hardly faster than a routine, where the call has one."""
_COMPILE_CYCLES_PER_INSTRUCTION = 200_000
_INSTRUCTIONS_PER_ELEMENT = 8
"""The code that takes one element out of an operand and puts one into a result."""
_CYCLES_PER_ELEMENT = 4
"""The time that this code takes. It gains little from vectors, because the lanes' elements lie a matrix apart."""
_LANES = 8
_LIBRARY_OPERATIONS_PER_CYCLE = 2

_LIBRARY_PRODUCTS_PER_CYCLE = 6
_ROUTINE_SPEED_UP = 3
_ROUTINE_COMPILE_CYCLES = 50_000_000
"""About half of the time that one call's routines take to compile, since other calls and modules share them."""
_MOST_PRODUCTS = 1 << 35
"""On larger matrices the library is assumed to make better use of many cores."""
_MOST_ROWS_PER_COLUMN = 12
"""The routines' lanes run along a row and the library's along a column, which suits a skinnier matrix better."""
_MOST_ROWS_OF_ANY_SHAPE = 64


class Calls(NamedTuple):
    """How often a call's work is done."""

    matrices: int
    is_in_loop: bool

    def repay(self, saved_per_matrix: float, compile_cycles: float) -> bool:
        return saved_per_matrix * self.matrices * _RUNS * (_TURNS if self.is_in_loop else 1) >= compile_cycles


class Work(NamedTuple):
    """The work that a routine does on one matrix."""

    overhead: int
    """The cycles that the library takes besides its arithmetic."""
    operations: int
    """The scalar operations in the unrolled code."""
    elements: int
    """The elements that the unrolled code reads."""
    products: int
    """The multiply-adds of the library's blocked algorithm, with slow ones counted several times."""
    repeats: int = 1
    """How often that code runs for each matrix, such as once for each right-hand side."""
    shape: tuple[int, int] = (1, 1)
    """The rows and columns of the matrix that is factored, if it need not be square."""

    def on_complex_numbers(self) -> "Work":
        return self._replace(operations=4 * self.operations, elements=2 * self.elements)


def is_worth_inlining(work: Work, calls: Calls, has_routine: bool) -> bool:
    instructions = work.operations + _INSTRUCTIONS_PER_ELEMENT * work.elements
    lanes = min(calls.matrices * work.repeats, _LANES)
    library = work.overhead + work.repeats * work.operations / _LIBRARY_OPERATIONS_PER_CYCLE
    inlined = work.repeats * work.operations / lanes + _CYCLES_PER_ELEMENT * work.elements
    is_repaid = calls.repay(library - inlined, instructions * _COMPILE_CYCLES_PER_INSTRUCTION)
    is_short = instructions <= (_MOST_INSTRUCTIONS_BESIDE_A_ROUTINE if has_routine else _MOST_INSTRUCTIONS)
    return is_repaid and is_short and library >= _LEAST_SPEED_UP * inlined


def is_worth_a_routine(work: Work, calls: Calls) -> bool:
    rows, columns = work.shape
    library = work.overhead + work.products / _LIBRARY_PRODUCTS_PER_CYCLE
    is_skinny = rows > max(_MOST_ROWS_OF_ANY_SHAPE, _MOST_ROWS_PER_COLUMN * columns)
    is_repaid = calls.repay(library * (1 - 1 / _ROUTINE_SPEED_UP), _ROUTINE_COMPILE_CYCLES)
    return is_repaid and not is_skinny and work.products <= _MOST_PRODUCTS
