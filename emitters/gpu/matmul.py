"""`matmul`, which serves dots and convolutions: tiles in shared memory and in registers, and the fused epilogue.

A block computes one tile of the result. For each few steps of k it fetches a slab of each operand through that
operand's generator, so whatever transposes, converts or takes windows of it is fused. Each thread then adds outer
products into its own registers: up to two runs of four rows by two runs of four columns. The runs lie a team's width
apart, so that a warp reads consecutive vectors of shared memory.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from emitters.gpu.context import Context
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

_RUN = 4
_SLAB = 16  # Steps of k.
LONGEST_SUM = 2048  # Steps of k that go into one accumulator, which bounds the rounding error.


@dataclass(frozen=True)
class _Side:
    """The rows or the columns, and the operand that has them."""

    operand: Instruction
    index: Callable[[Indices, Index, Index], Indices]
    """The operand's index, for a batch, a step of k and a position along this side."""
    extent: int
    threads: int
    runs: int

    @property
    def tile(self) -> int:
        return self.threads * self.runs * _RUN

    def run_start(self, run: Index | int, thread: Index) -> Index:
        """Within the tile."""
        return thread * _RUN + run * (self.threads * _RUN)


def emit_matmul(context: Context) -> None:
    _Matmul(context).emit()


class _Matmul:
    def __init__(self, context: Context) -> None:
        self.context, self.b, self.grid = context, context.builder, context.grid
        matmul = context.kernel.hero
        (lhs, rhs), batch, depth = matmul.operands, matmul.attributes["batch"], matmul.attributes["depth"]
        self.batch_dims, k_dims = lhs.array.dims[:batch], lhs.array.dims[-depth:]
        self.m_dims, self.n_dims = lhs.array.dims[batch:-depth], rhs.array.dims[batch + depth :]
        m, n, self.k = map(math.prod, (self.m_dims, self.n_dims, k_dims))
        self.element = matmul.array.element
        self.zero = self.b.constant(formats.register_type(self.element), 0, _RUN)

        def left(batch: Indices, step: Index, row: Index) -> Indices:
            return (*batch, *delinearize(row, self.m_dims), *delinearize(step, k_dims))

        def right(batch: Indices, step: Index, column: Index) -> Indices:
            return (*batch, *delinearize(step, k_dims), *delinearize(column, self.n_dims))

        down, across, runs = self._shape_of_block(m, n)
        self.rows, self.columns = _Side(lhs, left, m, down, runs), _Side(rhs, right, n, across, runs)
        self.team = Team(self.grid, down * across)

    def _shape_of_block(self, m: int, n: int) -> tuple[int, int, int]:
        """Its threads down and across, and their runs each way. Larger tiles load less, but must fill the device."""
        side, batches = math.isqrt(BLOCK_THREADS), math.prod(self.batch_dims)

        def fills_device(tile: int) -> bool:
            return batches * ceil_div(m, tile) * ceil_div(n, tile) >= self.b.machine.multiprocessors

        widest = side if fills_device(side * _RUN) else side // 2
        across = min(widest, self.grid.most_threads, ceil_power_of_two(ceil_div(n, _RUN)))
        threads = self.grid.threads_for(across * min(max(across, side // 2), ceil_power_of_two(ceil_div(m, _RUN))))
        has_registers = self.element.size == 4 and self.k <= LONGEST_SUM
        is_large = threads == BLOCK_THREADS and min(m, n) >= 2 * side * _RUN and fills_device(2 * side * _RUN)
        return threads // across, across, 2 if has_registers and is_large else 1

    def emit(self) -> None:
        b, grid, rows, columns = self.b, self.grid, self.rows, self.columns
        tiles = (*self.batch_dims, ceil_div(rows.extent, rows.tile), ceil_div(columns.extent, columns.tile))
        slabs = ceil_div(self.k, _SLAB)
        sums = ceil_div(self.k, max(LONGEST_SUM, _SLAB * math.isqrt(slabs)))
        with grid.blocks(math.prod(tiles), self.team.size) as block:
            *batch, row_tile, column_tile = delinearize(block, tiles)
            # The padding spreads a transposing fetch over the banks, and keeps the vectors aligned.
            left, right = (grid.tile(self.element, _SLAB, side.tile + _RUN) for side in (rows, columns))
            totals = self._accumulators()
            with counted_loop(b, sums) as part:
                partial = totals if sums == 1 else self._accumulators()
                with counted_loop(b, ceil_div(slabs, sums)) as slab:
                    first = (part * ceil_div(slabs, sums) + slab) * _SLAB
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
        """By run of rows, by row, and by run of columns."""
        return [self.b.variable(self.zero) for _ in range(self.rows.runs * _RUN * self.columns.runs)]

    def _fetch(self, side: _Side, slab: Memory, batch: Indices, first_step: Index, first: Index) -> None:
        """Threads and lanes run whichever way the operand is contiguous. What lies past its edges is zero."""
        b, context = self.b, self.context
        probed = variables_for((self.k, side.extent))
        read = side.operand, side.index(variables_for(self.batch_dims), *probed)
        loads = Footprint.of([read], context.memory).loads
        along_k, along_side = (sum(_runs_along(at, variable) for at in loads) for variable in probed)

        def fast_last(of_k: _T, of_side: _T) -> tuple[_T, _T]:
            """Its own inverse."""
            return (of_side, of_k) if along_k > along_side else (of_k, of_side)

        (slow, fast), (slow_extent, fast_extent) = fast_last(_SLAB, side.tile), fast_last(self.k, side.extent)
        (slow_first, fast_first), width = fast_last(first_step, first), math.gcd(fast_extent, _RUN)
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
        b, lanes = self.b, Lanes.of(self.b, _RUN)

        def runs(side: _Side, slab: Memory, step: Index, thread: Index) -> list[Value]:
            return [slab.read(lanes, (step, side.run_start(run, thread) + lanes.index)) for run in range(side.runs)]

        down, across = self._place()
        with counted_loop(b, _SLAB) as step:
            factors = [b.extract(run, lane) for run in runs(self.rows, left, step, down) for lane in range(_RUN)]
            for total, (x, y) in zip(sums, itertools.product(factors, runs(self.columns, right, step, across))):
                total.set(b.muladd(x, y, total.get()) if b.unit.allow_contraction else x * y + total.get())

    def _epilogue(self, batch: Indices, first_row: Index, first_column: Index, sums: list[Variable]) -> None:
        """Registers cannot be indexed, so the sums move up a place each turn: the epilogue's code appears once."""
        b, context, n = self.b, self.context, self.columns.extent
        down, across = self._place()
        with counted_loop(b, len(sums), unroll=False) as turn:
            row_run, offset, column_run = delinearize(turn, (self.rows.runs, _RUN, self.columns.runs))
            own_row = first_row + self.rows.run_start(row_run, down) + offset
            own_run = (first_column + self.columns.run_start(column_run, across)) // _RUN
            with only_below(b, own_row, self.rows.extent) as row, only_below(b, own_run, ceil_div(n, _RUN)) as at:
                lanes, column = vector_at(b, at, _RUN)
                emitter = context.emitter(lanes.where(lanes.value(column) < n) if n % _RUN else lanes)
                emitter.held[context.kernel.hero] = sums[0].get()
                index = (*batch, *delinearize(row, self.m_dims), *delinearize(column, self.n_dims))
                StageBody(context, context.kernel.stages[0]).point(emitter, index)
            for total, following in itertools.pairwise(sums):
                total.set(following.get())

    def _place(self) -> Indices:
        return delinearize(self.team.member, (self.rows.threads, self.columns.threads))


def _runs_along(position: Index, variable: Index) -> bool:
    """Whether `variable`, or its last digit, moves `position` by one."""
    atom = variable.as_atom()
    return any(coefficient == 1 and (term is atom or atom in term.inputs) for term, coefficient in position.terms)
