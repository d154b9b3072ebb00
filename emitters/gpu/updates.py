"""The GPU's schedules for `dynamic-update-slice` and `scatter`, which work in place and visit only their updates.

A scatter normally has a thread for each element of its updates. If its windows may overlap, each thread combines its
element atomically: with one of the GPU's atomic operations where that gives the right result, and otherwise in a
compare-and-swap loop. No atomic operation spans several arrays, so if the combiner ties several together, one block
applies the windows that may overlap in order.
"""

import math
from collections.abc import Callable

from emitters.gpu.context import GpuContext
from emitters.gpu.maps import map_loops
from emitters.gpu.team import Team
from emitters.hlo.module import Computation, Instruction
from emitters.indexing.algebra import add_indices, delinearize
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, F64, UNSIGNED
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import loop_nest
from emitters.kernel.nested import evaluate
from emitters.kernel.updates import ScatterBatches, ScatterWindow, SliceUpdate, scatter_window_dims

# Each HLO opcode maps to LLVM's atomic operations for unsigned and for signed integers.
_INTEGER_ATOMICS = {
    "add": ("add", "add"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "maximum": ("umax", "max"),
    "minimum": ("umin", "min"),
}


def emit_update_slice(context: GpuContext) -> None:
    update = SliceUpdate(context)
    map_loops(context, Team.of_grid(context.grid, math.prod(update.dims)), update.dims, update.probe, update.write)


def emit_scatter(context: GpuContext) -> None:
    scatter = context.kernel.hero
    batches = ScatterBatches.of(scatter)
    may_overlap = any(batches.dims[axis] > 1 for axis in batches.ordered_axes)
    if may_overlap and len(context.kernel.outputs) > 1 and not _is_separable(scatter.calls[0]):
        _scatter_in_order(context)
    else:
        _scatter_at_once(context, is_atomic=may_overlap and context.grid.max_block_threads > 1)


def _scatter_at_once(context: GpuContext, is_atomic: bool) -> None:
    """Emit a scatter with a thread for each element of the updates."""
    b, scatter, scalar = context.builder, context.kernel.hero, Lanes(context.builder)
    (combiner,) = scatter.calls
    batch_dims, count = ScatterBatches.of(scatter).dims, scatter.operands[-1].array.size
    with Team.of_grid(context.grid, count).each(count) as number:
        index = delinearize(number, [*batch_dims, *scatter_window_dims(scatter)])
        window, within = ScatterWindow(context, index[: len(batch_dims)]), index[len(batch_dims) :]
        with b.when(window.fits):
            if not is_atomic:
                window.combine(scalar, within)
                return
            source, target = window.place(within)
            updates = context.emitter().values(window.updates, source)
            for at, (output, update) in enumerate(zip(window.outputs, updates)):
                _combine_atomically(context, combiner, at, output.address(scalar, output.position(target)), update)


def _combine_atomically(context: GpuContext, combiner: Computation, number: int, address: Value, update: Value) -> None:
    """Atomically combine `update` into the element at `address`, which is in the output numbered `number`."""
    b, result = context.builder, combiner.root.operands[number]
    old, new = combiner.parameters[number :: len(combiner.root.operands)]
    operator = result.opcode if set(result.operands) == {old, new} and len(result.operands) == 2 else None
    element = result.array.element
    if result is new:
        b.store(address, formats.to_memory(update, element))
    elif element.is_integer and element.bits >= 32 and operator in _INTEGER_ATOMICS:
        b.effect("atomicrmw", update.type, address, update, data=_INTEGER_ATOMICS[operator][update.type.is_signed])
    elif update.type is F64 and operator == "add":
        # The atomic addition for f32 flushes subnormals to zero, so only the one for f64 is used.
        b.effect("atomicrmw", F64, address, update, data="fadd")
    elif len(combiner.root.operands) > 1:
        _compare_and_swap_loop(address, result, lambda current: evaluate(b, [result], {old: current, new: update})[0])
    else:
        _compare_and_swap_loop(address, result, lambda current: context.nested.call(combiner, [current, update])[0])


def _compare_and_swap_loop(address: Value, result: Instruction, combine: Callable[[Value], Value]) -> None:
    """Replace the element at `address` with `combine` of it, retrying whenever another thread changes it first."""
    b, element = address.builder, result.array.element
    type = formats.memory_type(element)
    with b.forever():
        seen = b.effect("load", UNSIGNED[type.bits], address, data="monotonic")
        combined = formats.to_memory(combine(formats.from_memory(seen.bitcast(type), element)), element)
        b.leave_if(b.effect("cmpxchg", BOOL, address, seen, combined.bitcast(seen.type)))


def _is_separable(combiner: Computation) -> bool:
    """Return whether the combiner adds up each array independently, as it does the two halves of a complex sum."""
    results = combiner.root.operands
    return all(
        result.opcode == "add" and set(result.operands) == set(combiner.parameters[number :: len(results)])
        for number, result in enumerate(results)
    )


def _scatter_in_order(context: GpuContext) -> None:
    """Emit a scatter with a block for each independent batch, which applies that batch's windows one after another."""
    b, grid, scatter = context.builder, context.grid, context.kernel.hero
    batches, dims = ScatterBatches.of(scatter), scatter_window_dims(scatter)
    team = Team(grid, grid.threads_for(math.prod(dims)))
    with (
        grid.blocks(math.prod(batches.independent_dims), team.size) as block,
        loop_nest(b, batches.dims, batches.ordered_axes) as inner,
    ):
        window = ScatterWindow(context, add_indices(delinearize(block, batches.independent_dims), inner))
        with b.when(window.fits):
            map_loops(context, team, dims, window.probe, window.combine)
        grid.barrier()
