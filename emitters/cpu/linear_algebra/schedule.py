"""The schedules of `factorize` and `matrix-routine`, which find each task's matrices and scratch, and call a routine.

A task is one panel of one matrix, or a whole matrix where its panels depend on each other. A factorisation is the
exception: each of a matrix's tasks joins its relay, and returns once no panel is left to claim.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from emitters.cpu.context import ENOUGH_TASKS, CpuContext
from emitters.cpu.linear_algebra import eigenvectors, qr, tridiagonal
from emitters.cpu.linear_algebra.bisection import bisect
from emitters.cpu.linear_algebra.blocks import load_panel, solve, store_panel
from emitters.cpu.linear_algebra.cholesky import cholesky
from emitters.cpu.linear_algebra.lu import lu
from emitters.cpu.linear_algebra.panels import SPARE_ROWS, Arithmetic, Matrix, Panel, Vector, panel_width
from emitters.cpu.linear_algebra.tridiagonal_solve import solve_tridiagonal
from emitters.hlo.module import Instruction
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64
from emitters.machine import Machine
from emitters.planning.values import storage

_CYCLES_PER_COLUMN = 50
"""The latency of a column's pivot or reflector, which is most of the time that a small matrix takes."""
_CYCLES_PER_UNKNOWN = 8
"""The time of a tridiagonal solve, most of which goes on copying the bands into panels."""


def emit_linear_algebra(context: CpuContext) -> int:
    """Emit a `factorize` or a `matrix-routine`, and return the number of tasks."""
    kernel = _Kernel(context)
    _ROUTINES[context.kernel.hero.attributes["routine"]](kernel)
    return kernel.tasks


def linear_algebra_cycles(hero: Instruction, machine: Machine) -> float:
    """Return the cycles that a `factorize` or a `matrix-routine` takes on one core, to within a small factor."""
    first, routine = hero.operands[0].array, hero.attributes["routine"]
    batch, *sides = first.dims
    lanes = machine.vector_bytes // first.element.size
    if routine == "bisect":
        return batch * first.element.bits * sides[0] ** 2 / lanes
    if routine == "tridiagonal-solve":
        return hero.operands[3].array.size * _CYCLES_PER_UNKNOWN
    if routine == "solve":
        products = sides[0] * max(math.prod(hero.operands[1].array.dims[1:]), sides[0] * lanes) / 2
    else:
        products = math.prod(sides) * min(sides)
    return batch * (products / lanes + _CYCLES_PER_COLUMN * min(sides))


class _Kernel:
    """The kernel of one operation. `dims` are those of its first result, without the batch."""

    def __init__(self, context: CpuContext) -> None:
        b, hero = context.builder, context.kernel.hero
        self._context, self.tasks = context, 0
        self.flags = hero.attributes.get("flags", ())
        self.operands, self.results = hero.operands, context.kernel.outputs
        self.batch, *self.dims = self.results[0].array.dims
        self.dims = self.dims[::-1] if "transposed-b" in self.flags else self.dims
        type = formats.memory_type(self.results[0].array.element)
        unusual = {"tridiagonalize": self.dims[-1] // 2, "tridiagonal-solve": max(self.batch, self.dims[-1])}
        self.columns = unusual.get(hero.attributes["routine"], self.dims[-1])
        """The columns that are divided into panels."""
        self.on = Arithmetic(b, type, panel_width(b.machine, type, self.columns), b.unit.allow_contraction)
        self.panels = ceil_div(self.columns, self.on.width)

    @contextmanager
    def each_task(self, per_matrix: int = 1, matrices: int = 0) -> Iterator[tuple[Value, Value]]:
        """Emit the loop over tasks. Yield the number of each one's matrix, and the first column of its panel."""
        self.tasks = (matrices or self.batch) * per_matrix
        with self.on.b.loop(*self._context.task_range or (0, self.tasks)) as task:
            yield task / per_matrix, task % per_matrix * self.on.width

    @contextmanager
    def each_relay(self) -> Iterator[tuple[Value, Value]]:
        """Emit a factorisation's loop over tasks. Yield the number of each one's matrix, and its status."""
        with self.each_task(min(self.panels, ceil_div(ENOUGH_TASKS, self.batch))) as (number, _):
            yield number, self.vector(self.results[1], number).base

    def columns_from(self, first: Value) -> Value:
        """Return the number of columns in the panel that starts at `first`."""
        return self.on.b.minimum(self.columns - first, self.on.width)

    def vector(self, array: Instruction, number: Value) -> Vector:
        """Return the elements of one member of a stack."""
        memory, shape = self._context.memory[storage(array)], array.array
        return Vector(formats.memory_type(shape.element), memory.pointer).after(number * math.prod(shape.dims[1:]))

    def matrix(self, array: Instruction, number: Value, is_transposed: bool = False) -> Matrix:
        stored = Matrix(self.on.type, self.vector(array, number).base, array.array.dims[2], 1)
        return stored.transposed() if is_transposed else stored

    def scratch_vector(self, size: int) -> Vector:
        return Vector(self.on.type, self._context.scratch.take(size * self.on.type.size))

    def scratch_panel(self, rows: int, count: int = 1) -> Panel:
        size = count * (rows + SPARE_ROWS) * self.on.width
        return Panel(self.on.type, self.on.width, self.scratch_vector(size).base)

    def reflection_work(self, rows: int) -> Panel:
        return self.scratch_panel(qr.work_rows(self.on.width, rows))


def _cholesky(k: _Kernel) -> None:
    n, _ = k.dims
    with k.each_relay() as (number, status):
        cholesky(k.on, k.matrix(k.results[0], number), n, status, k.scratch_panel(n))


def _lu(k: _Kernel) -> None:
    m, n = k.dims
    with k.each_relay() as (number, status):
        lu(k.on, k.vector(k.results[0], number), m, n, status, k.scratch_panel(m))


def _qr(k: _Kernel) -> None:
    m, n = k.dims
    with k.each_relay() as (number, status):
        a, taus = k.matrix(k.results[0], number), k.vector(k.results[2], number)
        qr.qr(k.on, a, m, n, status, taus, k.scratch_panel(m), k.reflection_work(m))


def _solve(k: _Kernel) -> None:
    n, _ = k.dims
    with k.each_task(k.panels) as (number, first):
        a = k.matrix(k.operands[0], number, "transposed-a" in k.flags)
        right, result = (
            k.matrix(array, number, "transposed-b" in k.flags).corner(0, first)
            for array in (k.operands[1], k.results[0])
        )
        if "upper" in k.flags:
            # Reversing both the rows and the columns of an upper triangle makes it a lower one.
            a = _reversed_rows(_reversed_rows(a, n).transposed(), n).transposed()
            right, result = _reversed_rows(right, n), _reversed_rows(result, n)
        solve(k.on, a, right, result, n, k.columns_from(first), "unit" in k.flags, k.scratch_panel(n))


def _reversed_rows(a: Matrix, rows: int) -> Matrix:
    return a.corner(rows - 1, 0)._replace(row_stride=-a.row_stride)


def _tridiagonal_solve(k: _Kernel) -> None:
    """The lanes run along the right-hand sides or the batch, whichever is longer, and the tasks cover the rest."""
    (n, systems), on, b = k.dims, k.on, k.on.b
    along_batch = k.batch > systems
    others, panels, infos = min(k.batch, systems), [k.scratch_panel(n) for _ in k.operands], b.stack(4 * on.width)
    with k.each_task(k.panels, others) as (other, first):
        number, system, count = *((first, other) if along_batch else (other, first)), k.columns_from(first)
        bands = [Matrix(on.type, k.vector(band, number).base, 1, n if along_batch else 0) for band in k.operands[:3]]
        right, result = (
            k.matrix(array, number).corner(0, system)._replace(column_stride=n * systems if along_batch else 1)
            for array in (k.operands[3], k.results[0])
        )
        for panel, source in zip(panels, [*bands, right]):
            load_panel(on, panel, source, n, count)
        solve_tridiagonal(on, *panels, n, infos)
        store_panel(on, panels[3], result, n, count)
        with b.when(system.eq(0)), b.loop(0, count if along_batch else 1) as lane:
            k.vector(k.results[1], number).set(lane, Vector(I32, infos).get(lane))


def _householder_product(k: _Kernel) -> None:
    (m, _), (stored, taus, *start) = k.dims, k.operands
    b, x, reflectors = k.on.b, k.scratch_panel(m), taus.array.dims[1]
    with k.each_task(k.panels) as (number, first):
        count = b.constant(I64, reflectors)
        if start:
            rows, source = start[0].array.dims[2], k.matrix(start[0], number, is_transposed=True)
            load_panel(k.on, x, source.corner(0, first), rows, k.columns_from(first))
            with b.loop(rows, m) as row:
                x.set(row, 0)
        else:
            qr.fill_with_identity(k.on, x, m, first)
            count = b.minimum(count, first + k.on.width)  # No later reflector changes these columns of the identity.
        qr.multiply_by_q(k.on, k.matrix(stored, number), k.vector(taus, number), m, count, x, k.reflection_work(m))
        store_panel(k.on, x, k.matrix(k.results[0], number).corner(0, first), m, k.columns_from(first))


def _reduce(k: _Kernel, number: Value, bands: Vector, keeps_reflectors: bool) -> tuple[Vector, Matrix, Panel]:
    """Tridiagonalise one matrix into `bands`. Return the taus, the reflectors, and the panels, which are free again."""
    n, width = k.columns, k.on.width
    padded = k.panels * width
    stride = padded + width if keeps_reflectors else 0
    taus, vectors = k.scratch_vector(n), k.scratch_vector(n * stride + padded + 1)
    square, work = k.scratch_panel(n, k.panels), k.scratch_vector(tridiagonal.WORK_VECTORS * padded)
    tridiagonal.tridiagonalize(k.on, k.matrix(k.operands[0], number), n, bands, taus, vectors, stride, square, work)
    return taus, Matrix(k.on.type, vectors.base, 1, stride), square


def _tridiagonalize(k: _Kernel) -> None:
    with k.each_task() as (number, _):
        _reduce(k, number, k.vector(k.results[0], number), keeps_reflectors=False)


def _bisect(k: _Kernel) -> None:
    with k.each_task(k.panels) as (number, first):
        bisect(k.on, k.vector(k.operands[0], number), k.columns, first, k.vector(k.results[0], number))


def _eigh(k: _Kernel) -> None:
    n, (vectors, values) = k.columns, k.results
    bands, scalars = k.scratch_vector(2 * n), k.scratch_vector(eigenvectors.SCALAR_VECTORS * n * 8 // k.on.type.size)
    with k.each_task() as (number, _):
        taus, reflectors, square = _reduce(k, number, bands, keeps_reflectors=True)
        results = k.vector(values, number), k.matrix(vectors, number)
        eigenvectors.diagonalize(k.on, bands, taus, reflectors, n, *results, square, k.reflection_work(n), scalars.base)


_ROUTINES: dict[str, Callable[[_Kernel], None]] = {
    "bisect": _bisect,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "householder-product": _householder_product,
    "lu": _lu,
    "qr": _qr,
    "solve": _solve,
    "tridiagonal-solve": _tridiagonal_solve,
    "tridiagonalize": _tridiagonalize,
}
