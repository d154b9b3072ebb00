"""The eigenvalues of the tridiagonal matrix that `tridiagonal.py` makes, by bisection, with one in each lane."""

from emitters.cpu.linear_algebra.panels import Arithmetic, Vector
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64, SIGNED

_BISECTION = RoutineSet("bisection")


def ordered(bits: Value) -> Value:
    """Turn a float's bits into a signed integer that has the floats' total order, or turn such an integer back."""
    top = bits.type.bits - 1
    return bits ^ ((bits >> top) & ((1 << top) - 1))


@_BISECTION.routine(Vector, I64, I64, Vector)
def bisect(on: Arithmetic, bands: Vector, n: Value, first: Value, values: Vector) -> None:
    """Find a panel's width of the ascending eigenvalues, from number `first` on.

    The eigenvalues below x are as many as the negative pivots of the matrix less x. A pivot of zero makes the next one
    infinite, which leaves that count right. Each bisection decides one bit of the result, so that a small eigenvalue is
    as accurate as the bands allow.
    """
    b, integer = on.b, SIGNED[on.type.bits]
    numbers = on.lanes_from(first)
    lower_bound = b.variable(b.constant(integer, -1 << (integer.bits - 1), on.width))
    with b.loop(0, integer.bits) as step:
        middle = lower_bound.get() + (b.constant(integer, 1) << (integer.bits - 1 - step).to(integer))
        x = ordered(middle).bitcast(on.type)
        pivot, spare = b.variable(bands.get(0) - x), b.variable(numbers.to(integer))
        with b.loop(0, n) as row:
            spare.set(spare.get() + (pivot.get().bitcast(integer) >> (integer.bits - 1)))
            coupling, shifted = bands.get(n + row), bands.get(row + 1) - x
            square = coupling * coupling
            with b.when(square.eq(0), rarely=True):
                pivot.set(1)  # The matrix splits here, and a pivot of zero must not make a NaN.
            pivot.set(shifted - square / pivot.get())
        lower_bound.set(b.select(spare.get() >= 0, middle, lower_bound.get()))
    found = ordered(lower_bound.get()).bitcast(on.type) * bands.get(n * 2 - 1)
    b.store(values.after(first).base, found, numbers < n.to(I32))
