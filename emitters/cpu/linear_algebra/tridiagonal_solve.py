"""Solves tridiagonal systems by elimination with partial pivoting, as LAPACK's `gtsv` does, with one in each lane."""

from emitters.cpu.linear_algebra.panels import Arithmetic, Panel, Vector, magnitude
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64, POINTER

_TRIDIAGONAL_SOLVE = RoutineSet("tridiagonal_solve")


@_TRIDIAGONAL_SOLVE.routine(Panel, Panel, Panel, Panel, I64, POINTER)
def solve_tridiagonal(
    on: Arithmetic, below: Panel, middle: Panel, above: Panel, x: Panel, n: Value, info: Value
) -> None:
    """Replace `x` by the solutions, and give each lane's `info`. Row i of each of the three bands is in equation i.

    The bands become the three diagonals of U, from left to right. An exchange of rows is what fills the third.
    """
    b, panels = on.b, (below, middle, above, x)
    above.set(n - 1, 0)
    # The equation that is still to be eliminated from, which has two coefficients and its right-hand side.
    carried = [b.variable(panel.get(0)) for panel in panels[1:]]
    with b.loop(1, n) as row:
        first, second, right = (variable.get() for variable in carried)
        old, new = (first, second, on.zeros(), right), [panel.get(row) for panel in panels]
        stays = magnitude(first) >= magnitude(new[0])
        pivots = [b.select(stays, *pair) for pair in zip(old, new)]
        others = [b.select(stays, *pair) for pair in zip(new, old)]
        negated = -(others[0] / pivots[0])
        for panel, element in zip(panels, pivots):
            panel.set(row - 1, element)
        for variable, pivot, other in zip(carried, pivots[1:], others[1:]):
            variable.set(on.multiply_add(negated, pivot, other))
    for panel, element in zip(panels, (carried[0].get(), on.zeros(), on.zeros(), carried[2].get())):
        panel.set(n - 1, element)

    nearer, farther = b.variable(on.zeros()), b.variable(on.zeros())
    failure = b.variable(b.constant(I32, 0, on.width))
    with b.loop(0, n) as step:
        row = n - 1 - step
        remainder = on.multiply_add(-above.get(row), farther.get(), x.get(row))
        pivot, remainder = below.get(row), on.multiply_add(-middle.get(row), nearer.get(), remainder)
        farther.set(nearer.get())
        nearer.set(remainder / pivot)
        x.set(row, nearer.get())
        failure.set(b.select(pivot.eq(0), (row + 1).to(I32), failure.get()))
    Vector(I32, info).set(0, failure.get())
