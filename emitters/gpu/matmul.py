"""The GPU's schedule for `matmul`, the one operation that dots and convolutions are both rewritten to.

    for each tile of the result, as a block:
        for each slab, which is 16 steps of k:
            fetch the slab of each operand into shared memory
            barrier
            for each step of the slab: each thread adds an outer product to the sums in its registers
            barrier
        each thread applies the epilogue to its sums, and stores the results

Slabs are fetched by the elemental emitter, so whatever transposes, converts or takes windows of an operand is fused.
The epilogue is the elementwise work that was fused onto the product.

A run is four neighbouring rows or columns. Each thread sums one or two runs of rows by as many runs of columns.
Neighbouring threads have neighbouring runs, and a thread's second run comes after every thread's first, so that a warp
reads consecutive vectors of shared memory.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from emitters.gpu.context import GpuContext
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.team import Team, only_below, vector_at
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import Index, Indices, delinearize, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import ceil_div, ceil_power_of_two
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value, Variable
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop
from emitters.kernel.memory import Memory
from emitters.kernel.stage import StageBody

_T = TypeVar("_T")

_RUN_LENGTH = 4
"""The number of rows or columns in a run, which is one 128-bit vector of f32."""
_SLAB_DEPTH = 16
"""The number of steps of k that shared memory holds at a time."""
MAX_SUM_STEPS = 2048
"""A sum of more steps of k than this is added up in parts, which bounds its rounding error."""


@dataclass(frozen=True)
class _Side:
    """One side of the result, its rows or its columns, with the operand that runs along it."""

    operand: Instruction
    index: Callable[[Indices, Index, Index], Indices]
    """Returns the operand's index for a batch, a step of k and a position along this side."""
    extent: int
    threads: int
    """The number of a block's threads along this side."""
    runs: int
    """The number of runs that each thread has along this side."""

    @property
    def tile(self) -> int:
        """The length of a block's tile along this side, in elements."""
        return self.threads * self.runs * _RUN_LENGTH

    def run_start(self, run: Index | int, thread: Index) -> Index:
        """Return the position within the tile at which one of a thread's runs starts."""
        return thread * _RUN_LENGTH + run * (self.threads * _RUN_LENGTH)


def emit_matmul(context: GpuContext) -> None:
    _TiledMatmul(context).emit()


class _TiledMatmul:
    def __init__(self, context: GpuContext) -> None:
        self.context, self.b, self.grid = context, context.builder, context.grid
        matmul = context.kernel.hero
        (lhs, rhs), batch, depth = matmul.operands, matmul.attributes["batch"], matmul.attributes["depth"]
        self.batch_dims, k_dims = lhs.array.dims[:batch], lhs.array.dims[-depth:]
        self.m_dims, self.n_dims = lhs.array.dims[batch:-depth], rhs.array.dims[batch + depth :]
        m, n, self.k = map(math.prod, (self.m_dims, self.n_dims, k_dims))
        self.element = matmul.array.element
        self.zero = self.b.constant(formats.register_type(self.element), 0, _RUN_LENGTH)

        def left(batch: Indices, step: Index, row: Index) -> Indices:
            return (*batch, *delinearize(row, self.m_dims), *delinearize(step, k_dims))

        def right(batch: Indices, step: Index, column: Index) -> Indices:
            return (*batch, *delinearize(step, k_dims), *delinearize(column, self.n_dims))

        down, across, runs = self._shape_of_block(m, n)
        self.rows, self.columns = _Side(lhs, left, m, down, runs), _Side(rhs, right, n, across, runs)
        self.team = Team(self.grid, down * across)

    def _shape_of_block(self, m: int, n: int) -> tuple[int, int, int]:
        """Return a block's number of threads down and across, and the number of runs that a thread has each way.

        A larger tile loads less for each multiply-add, but is chosen only if there is still a tile for every
        multiprocessor.
        """
        side, batches = math.isqrt(BLOCK_THREADS), math.prod(self.batch_dims)

        def fills_device(tile: int) -> bool:
            return batches * ceil_div(m, tile) * ceil_div(n, tile) >= self.b.machine.multiprocessors

        widest = side if fills_device(side * _RUN_LENGTH) else side // 2
        across = min(widest, self.grid.max_block_threads, ceil_power_of_two(ceil_div(n, _RUN_LENGTH)))
        wanted_down = min(max(across, side // 2), ceil_power_of_two(ceil_div(m, _RUN_LENGTH)))
        threads = self.grid.threads_for(across * wanted_down)
        # Two runs each way are 64 sums. There is no room for so many 64-bit sums, or for a second set of totals.
        has_registers = self.element.size == 4 and self.k <= MAX_SUM_STEPS
        large_tile = 2 * side * _RUN_LENGTH
        is_large = threads == BLOCK_THREADS and min(m, n) >= large_tile and fills_device(large_tile)
        return threads // across, across, 2 if has_registers and is_large else 1

    def emit(self) -> None:
        b, grid, rows, columns = self.b, self.grid, self.rows, self.columns
        tiles = (*self.batch_dims, ceil_div(rows.extent, rows.tile), ceil_div(columns.extent, columns.tile))
        slabs = ceil_div(self.k, _SLAB_DEPTH)
        # A long sum is added up in parts. In a very long sum they grow, to about as many slabs as there are parts.
        parts = ceil_div(self.k, max(MAX_SUM_STEPS, _SLAB_DEPTH * math.isqrt(slabs)))
        with grid.blocks(math.prod(tiles), self.team.size) as block:
            *batch, row_tile, column_tile = delinearize(block, tiles)
            # Padding each row by a run spreads a transposing fetch over the banks, and keeps the vectors aligned.
            left, right = (
                grid.shared_array(self.element, _SLAB_DEPTH, side.tile + _RUN_LENGTH) for side in (rows, columns)
            )
            totals = self._accumulators()
            with counted_loop(b, parts) as part:
                partial = totals if parts == 1 else self._accumulators()
                with counted_loop(b, ceil_div(slabs, parts)) as slab:
                    first = (part * ceil_div(slabs, parts) + slab) * _SLAB_DEPTH
                    self._fetch(rows, left, tuple(batch), first, row_tile * rows.tile)
                    self._fetch(columns, right, tuple(batch), first, column_tile * columns.tile)
                    grid.barrier()
                    self._multiply(left, right, partial)
                    grid.barrier()
                if partial is not totals:
                    for total, value in zip(totals, partial):
                        total.set(total.get() + value.get())
            self._epilogue(tuple(batch), row_tile * rows.tile, column_tile * columns.tile, totals)

    def _accumulators(self) -> list[Variable]:
        """Return a thread's sums, zeroed: a vector for each run of rows, row of that run, and run of columns."""
        return [self.b.variable(self.zero) for _ in range(self.rows.runs * _RUN_LENGTH * self.columns.runs)]

    def _fetch(self, side: _Side, slab: Memory, batch: Indices, first_step: Index, first: Index) -> None:
        """Fill `slab` from one operand, starting at step `first_step` of k and at position `first` along `side`.

        Threads and lanes run along whichever of k and the side is contiguous in memory. Elements past the operand's
        edges are stored as zero, so that the multiplication needs no bounds checks.
        """
        b, context = self.b, self.context
        probed = variables_for((self.k, side.extent))
        read = side.operand, side.index(variables_for(self.batch_dims), *probed)
        loads = Footprint.of([read], context.memory).loads
        along_k, along_side = (sum(_is_contiguous_along(at, variable) for at in loads) for variable in probed)

        def fast_last(of_k: _T, of_side: _T) -> tuple[_T, _T]:
            """Order a pair with the contiguous axis's item last. Applying this twice restores the pair."""
            return (of_side, of_k) if along_k > along_side else (of_k, of_side)

        slow, fast = fast_last(_SLAB_DEPTH, side.tile)
        slow_extent, fast_extent = fast_last(self.k, side.extent)
        slow_first, fast_first = fast_last(first_step, first)
        width = math.gcd(fast_extent, _RUN_LENGTH)
        with self.team.each(slow * fast // width) as number:
            line, vector = delinearize(number, (slow, fast // width))
            value = b.variable(b.constant(self.zero.type, 0, width))
            with (
                only_below(b, slow_first + line, slow_extent) as outer,
                only_below(b, fast_first // width + vector, fast_extent // width) as inner,
            ):
                lanes, position = vector_at(b, inner, width)
                value.set(context.emitter(lanes).value(side.operand, side.index(batch, *fast_last(outer, position))))
            lanes, position = vector_at(b, vector, width)
            slab.write(lanes, fast_last(line, position), value.get())

    def _multiply(self, left: Memory, right: Memory, sums: list[Variable]) -> None:
        """Add the product of the two slabs to this thread's `sums`."""
        b, lanes = self.b, Lanes.of(self.b, _RUN_LENGTH)

        def runs(side: _Side, slab: Memory, step: Index, thread: Index) -> list[Value]:
            return [slab.read(lanes, (step, side.run_start(run, thread) + lanes.index)) for run in range(side.runs)]

        down, across = self._thread_position()
        with counted_loop(b, _SLAB_DEPTH) as step:
            row_runs = runs(self.rows, left, step, down)
            factors = [b.extract(run, lane) for run in row_runs for lane in range(_RUN_LENGTH)]
            column_runs = runs(self.columns, right, step, across)
            for total, (x, y) in zip(sums, itertools.product(factors, column_runs)):
                total.set(b.muladd(x, y, total.get()) if b.unit.allow_contraction else x * y + total.get())

    def _epilogue(self, batch: Indices, first_row: Index, first_column: Index, sums: list[Variable]) -> None:
        """Run the kernel's stage on each of this thread's `sums`.

        The stage's code should appear only once, in a loop, but registers cannot be indexed by a loop's counter. So
        each iteration takes the first sum, and then moves the others up one place.
        """
        b, context, n = self.b, self.context, self.columns.extent
        down, across = self._thread_position()
        with counted_loop(b, len(sums), unroll=False) as turn:
            row_run, offset, column_run = delinearize(turn, (self.rows.runs, _RUN_LENGTH, self.columns.runs))
            own_row = first_row + self.rows.run_start(row_run, down) + offset
            own_run = (first_column + self.columns.run_start(column_run, across)) // _RUN_LENGTH
            with (
                only_below(b, own_row, self.rows.extent) as row,
                only_below(b, own_run, ceil_div(n, _RUN_LENGTH)) as at,
            ):
                lanes, column = vector_at(b, at, _RUN_LENGTH)
                emitter = context.emitter(lanes.where(lanes.value(column) < n) if n % _RUN_LENGTH else lanes)
                emitter.held[context.kernel.hero] = sums[0].get()
                index = (*batch, *delinearize(row, self.m_dims), *delinearize(column, self.n_dims))
                StageBody(context, context.kernel.stages[0]).point(emitter, index)
            for total, following in itertools.pairwise(sums):
                total.set(following.get())

    def _thread_position(self) -> Indices:
        """Return this thread's row and column among the threads of its block."""
        return delinearize(self.team.member, (self.rows.threads, self.columns.threads))


def _is_contiguous_along(position: Index, variable: Index) -> bool:
    """Return whether `position` has a stride of one in `variable`, or in a quotient or a remainder of it."""
    atom = variable.as_atom()
    return any(coefficient == 1 and (term is atom or atom in term.inputs) for term, coefficient in position.terms)
