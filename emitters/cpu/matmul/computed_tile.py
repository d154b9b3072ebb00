"""A register tile whose right operand is computed in registers, for narrow weights that only one tile of rows reads.

Packing such weights would store each in its wide type only to load it once. Here each vector is widened or dequantised
and multiplied at once, so the product is bound by the narrow bytes. The code depends on the module, so unlike a
micro-kernel it is part of its kernel.
"""

import math

from emitters.cpu.matmul.microkernel import Arguments, Arithmetic, TileSums
from emitters.cpu.matmul.panels import Block, Panels, Slab
from emitters.cpu.matmul.product import Column, Depth
from emitters.cpu.matmul.steps import MOST_UNROLLED, step_loop
from emitters.cpu.matmul.weights import traced
from emitters.indexing.algebra import ZERO, Index
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop

_UNROLLED_STEPS = 4
_FEWEST_SUMS = 4
"""A tile with fewer sums would wait for each addition, so its unrolled steps take turns among copies of them."""


def emit_computed_tile(
    panels: Panels, block: Block, slab: Slab, panel: Value, arguments: Arguments, arithmetic: Arithmetic
) -> None:
    """Do what a micro-kernel would with the `arguments`, for all the rows and one `panel` of the block."""
    b, product, tile, scalar = panels.b, panels.product, panels.tile, panels.scalar
    copies = [TileSums(b, tile, arithmetic) for _ in range(ceil_div(_FEWEST_SUMS, tile.rows * tile.vectors))]
    lanes = Lanes.of(b, tile.lanes)
    first = scalar.value(block.number * panels.blocking.vectors) + panel * tile.vectors
    columns = [_columns(panels, lanes, first + vector) for vector in range(tile.vectors)]
    stride, periods = tile.lanes if tile.is_inner else 1, product.periods
    finest = math.gcd(product.run_length, panels.blocking.run_length, *periods)
    if finest > MOST_UNROLLED * stride:
        periods = [*periods, math.gcd(finest, _UNROLLED_STEPS * stride)]

    def take_step(segment: Index, step: Index) -> None:
        _prefetch_ahead(panels, block, first, Depth(segment, step))
        depth = Depth(segment, step + lanes.index if tile.is_inner else step)
        right = [
            panels.context.emitter(inside).value(product.rhs, product.right_index(block.batch, depth, column))
            for inside, column in columns
        ]
        sums = copies[step.constant // stride % len(copies)]
        for row in range(tile.rows):
            memory, position = product.locate_left(block.batch, ZERO + row, Depth(segment, step))
            sums.add(row, b.load(memory.address(scalar, position), tile.type, stride), right)

    with counted_loop(b, product.segments, *slab.segments) as segment:
        step_loop(product.run_length, slab.steps, periods, lambda step: take_step(segment, step), stride)
    for copy in copies[1:]:
        copies[0].absorb(copy)
    copies[0].store(arguments)


def _prefetch_ahead(panels: Panels, block: Block, first: Value, depth: Depth) -> None:
    """Prefetch a step of the panel after the one that starts at the vector `first`, once for each cache line."""
    b, product, tile = panels.b, panels.product, panels.tile
    assert product.weights
    if not (product.is_prepacked or tile.is_inner):  # The hardware follows the rows of a plain matrix.
        return
    source = product.weights.source
    step_bytes = source.array.nbytes / (product.batches * panels.vectors * product.depth)
    if depth.step.constant * step_bytes % CACHE_LINE >= step_bytes:  # The constant counts the unrolled steps.
        return
    for vector in range(tile.vectors, 2 * tile.vectors):
        column = Column(ZERO, index_below(panels.vectors + 2 * tile.vectors, first + vector) * tile.vector_columns)
        _, index = traced(product.rhs, product.right_index(block.batch, depth, column), [source])
        memory = panels.context.memory[source]
        b.prefetch(memory.address(panels.scalar, memory.position(index)), locality=2)


def _columns(panels: Panels, lanes: Lanes, vector: Value) -> tuple[Lanes, Column]:
    """Return the lanes that are on in a vector of the matrix, and their columns. One past the end repeats the last."""
    b, tile, width = panels.b, panels.tile, panels.product.width
    if panels.vectors % tile.vectors:
        vector = b.minimum(vector, panels.vectors - 1)
    position = index_below(panels.vectors, vector) * tile.vector_columns
    if tile.is_inner:
        return lanes, Column(ZERO, position)
    if panels.overlaps:
        position = index_below(width - tile.lanes + 1, b.minimum(lanes.value(position), width - tile.lanes))
    elif width % tile.lanes:
        lanes = lanes.where(lanes.value(position + lanes.index) < width)
    return lanes, Column(ZERO, position + lanes.index)
