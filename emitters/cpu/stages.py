"""The schedule of kernels that are made of elementwise loops and reductions.

A kernel of one stage is a single vectorised loop nest. A kernel of several, such as a softmax, runs them all on one row
before it moves on, so that what they pass to each other stays in cache:

    for each row, as a task:
        for each stage:
            the stage's loop nest over this row, which keeps in scratch the values that only later stages read

Short rows go through the stages in blocks. The rows of a block are one more axis of each nest, so the lanes may run
along them.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.lane_choice import MAX_TILE_LANES
from emitters.cpu.stage_loops import CpuStage
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.memory import Memory
from emitters.planning.kernels import Kernel

_SHORT_ROW = 128
"""The stages of a row of at most this many elements would wait for each other, so each runs on a block of rows."""
_SMALL_ROW, _SHORT_REDUCTION = 512, 32
"""So does a row of up to the first length, if one of its reductions has at most the second."""
_BLOCK_ROWS = range(16, 65)
_ROW_PADDING = 64
"""This many spare elements follow each row in scratch, so that a ragged end can be loaded without a mask."""


def emit_stages(context: CpuContext) -> int:
    """Emit a kernel's stages, and return the number of tasks."""
    kernel, b = context.kernel, context.builder
    if len(kernel.stages) == 1:
        return CpuStage(context, kernel.stages[0]).emit()
    block = _block_rows(kernel)
    whole, rest = divmod(kernel.rows, block)
    blocks = [whole + (rest > 0)]
    scratch = {
        value: context.scratch.take(_block_size(kernel, value, block) * value.array.element.size)
        for value in kernel.row_values
    }
    with parallel_loop(context, blocks) as (number,):
        if not rest:
            _emit_block(context, scratch, number * block, block)
        else:
            counter = Lanes(b).value(number)
            with b.when(counter < whole):
                _emit_block(context, scratch, index_below(whole, counter) * block, block)
            with b.otherwise():
                _emit_block(context, scratch, ZERO + whole * block, rest)
    return task_count(blocks)


def _block_rows(kernel: Kernel) -> int:
    """Return how many rows each stage takes at a time. A divisor of the rows spares the last block its own code."""
    longest = max(stage.size for stage in kernel.stages) // kernel.rows
    sums = (math.prod(stage.domain[axis] for axis in stage.reduced) for stage in kernel.stages if stage.reduced)
    if longest > _SHORT_ROW and not (longest <= _SMALL_ROW and any(length <= _SHORT_REDUCTION for length in sums)):
        return 1
    divisors = [size for size in _BLOCK_ROWS if kernel.rows % size == 0]
    return min(divisors, key=lambda size: -size % MAX_TILE_LANES / size, default=min(kernel.rows, _BLOCK_ROWS.start))


def _block_size(kernel: Kernel, value: Instruction, count: int) -> int:
    """Return the elements of scratch that `count` rows of `value` take, with those that a last tile covers."""
    rows = 1 if count == 1 else ceil_div(count, MAX_TILE_LANES) * MAX_TILE_LANES
    return rows * value.array.size // kernel.rows + _ROW_PADDING


def _emit_block(context: CpuContext, scratch: Mapping[Instruction, Value], first: Index, count: int) -> None:
    """Emit every stage for `count` rows. `scratch` has the address of each value that only later stages read."""
    kernel, region, memory = context.kernel, context.builder.region, dict(context.memory)
    # A stage reads an output only after an earlier stage has finished the row, so those loads can be shared.
    for value in kernel.outputs:
        memory[value] = replace(memory[value], invariant_within=region)
    for value, pointer in scratch.items():
        origin = first * (value.array.size // kernel.rows)
        memory[value] = Memory(pointer, value.array, _block_size(kernel, value, count), origin, region)
    slowest = max(kernel.stages, key=lambda stage: stage.size * stage.cost)
    has_long_rows = _block_rows(kernel) == 1
    for stage in kernel.stages:
        emitter = CpuStage(replace(context, memory=memory, task_range=None), stage, first, kernel.rows, count)
        emitter.prefetches_next_row = stage is slowest and has_long_rows
        emitter.emit()
