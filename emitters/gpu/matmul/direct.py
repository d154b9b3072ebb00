"""The schedule of products that are too small to fill a tile, and of those that run on one thread.

Each thread sums a few neighbouring results, straight from global memory. A block then holds many products of a batch,
and the cache shares their operands among its threads.
"""

import math

from emitters.gpu.context import GpuContext
from emitters.gpu.matmul.product import Product
from emitters.gpu.slabs import Operand
from emitters.gpu.team import Team, only_below, vector_at
from emitters.indexing.algebra import Index, Indices, delinearize
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.loops import counted_loop

_RUN = 4
"""The most columns that a thread has, and the most steps that it takes at a time."""


def emit_direct(context: GpuContext, product: Product) -> None:
    b = context.builder
    width, depth = math.gcd(product.epilogue_width, _RUN), math.gcd(product.k, _RUN)
    dims = (*product.batch_dims, product.m, product.n // width)
    turns, turns_in_part = product.k // depth, ceil_div(product.part_steps, depth)

    def elements(operand: Operand, batch: Indices, turn: Index, run: Index, length: int) -> list[list[Value]]:
        """Return the operand's elements at one turn's steps and in one run of positions, by step and then position."""
        lines, count = operand.fast_last(depth, length)
        first, vector = operand.fast_last(turn, run)
        lanes, along = vector_at(b, vector, count)
        indices = [operand.index(batch, *operand.fast_last(first * lines + line, along)) for line in range(lines)]
        loaded = [context.emitter(lanes).value(operand.instruction, index) for index in indices]
        wide = [formats.convert(value, operand.element, product.element) for value in loaded]
        places = [[operand.fast_last(step, position) for position in range(length)] for step in range(depth)]
        return [[b.extract(wide[line], lane) for line, lane in of_step] for of_step in places]

    with Team.of_grid(context.grid, math.prod(dims)).each(math.prod(dims)) as number:
        *index, row, run = delinearize(number, dims)
        batch, zeros = tuple(index), b.splat(product.zero, width)
        total = b.variable(zeros)
        with counted_loop(b, ceil_div(turns, turns_in_part)) as part:
            partial = b.variable(zeros)
            with counted_loop(b, turns_in_part) as within, only_below(b, part * turns_in_part + within, turns) as turn:
                left, right = (
                    elements(product.left, batch, turn, row, 1),
                    elements(product.right, batch, turn, run, width),
                )
                sums = partial.get()
                for (x,), columns in zip(left, right):
                    for lane, y in enumerate(columns):
                        sums = b.insert(sums, lane, product.add_product(x, y, b.extract(sums, lane)))
                partial.set(sums)
            total.set(total.get() + partial.get())
        lanes, column = vector_at(b, run, width)
        product.finish(lanes, batch, row, column, total.get())
