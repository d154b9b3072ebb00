"""The Cholesky factorisation, which is mostly a triangular solve."""

from emitters.cpu.linear_algebra.blocks import BLOCKS, load_panel, solve_rows, store_panel, subtract_product
from emitters.cpu.linear_algebra.panels import Arithmetic, Matrix, Panel
from emitters.cpu.linear_algebra.relay import Relay
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I64, POINTER

_CHOLESKY = RoutineSet("cholesky", needs=[BLOCKS])


@_CHOLESKY.routine(Matrix, I64, POINTER, Panel)
def cholesky(on: Arithmetic, a: Matrix, n: Value, status: Value, x: Panel) -> None:
    """Replace the lower triangle of `a` by its factor L, as LAPACK's `potrf` does.

    The panels are those of Lᵀ. Above its diagonal block, each solves a system whose matrix is the rows of L so far.
    """
    b, relay = on.b, Relay(on, status)
    with relay.panels(n) as (first, count):
        band, block = a.corner(first, 0).transposed(), x.after(first)
        load_panel(on, x, band, first + count, count)
        with b.loop(0, first, on.width) as earlier:
            relay.wait_for(earlier)
            solve_rows(on, a, x, earlier, on.width, False)
        subtract_product(on, block, count, x.matrix.transposed(), x, first)
        with b.loop(0, count) as k:
            square = block.matrix.get(k, k)
            with b.when(~(square > 0), rarely=True):
                relay.report_failure(first + k)
            root = b.intrinsic("sqrt", square)
            row = block.get(k) * (1 / root)
            block.set(k, row)
            a.set(first + k, first + k, root)
            with b.loop(k + 1, count) as later:
                element = block.matrix.get(k, later)
                block.set(later, on.multiply_add(-element, row, block.get(later)))
                a.set(first + later, first + k, element)
        store_panel(on, x, band, first, count)
        relay.finish(first)
