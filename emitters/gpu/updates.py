"""The GPU's schedules for `dynamic-update-slice` and `scatter`, which work in place and visit only their updates.

A scatter normally has a thread for each element of its updates, or for a few in one window. If its windows may overlap,
a thread combines atomically: with one of the GPU's atomic operations where that gives the right result, and otherwise
in a compare-and-swap loop. Where many small windows must land on the same elements, the threads of a warp that share an
element first combine their updates. No atomic operation spans several arrays, so if the combiner ties several together,
one block applies the windows that may overlap in order.
"""

import math
from collections.abc import Callable

from emitters.gpu.context import GpuContext
from emitters.gpu.device import SECTOR_BYTES, WARP, assign, values_of
from emitters.gpu.maps import map_loops
from emitters.gpu.team import Team, clamped
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.reducers import operator_of
from emitters.indexing.algebra import Indices, add_indices, delinearize
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, F32, F64, U32, UNSIGNED
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import loop_nest
from emitters.kernel.maths.floats import fabs
from emitters.kernel.nested import evaluate
from emitters.kernel.updates import ScatterBatches, ScatterWindow, SliceUpdate, scatter_window_dims
from emitters.passes.movement import scatter_in_parts
from emitters.passes.rewrite import Replacement

# Each HLO opcode maps to LLVM's atomic operations for unsigned and for signed integers.
_INTEGER_ATOMICS = {
    "add": ("add", "add"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "maximum": ("umax", "max"),
    "minimum": ("umin", "min"),
}
_LARGEST_COPIED_TARGET = 4096
_LEAST_UNFLUSHED_UPDATE = 2.0**-101
"""The atomic addition of f32 flushes subnormals to zero, but with an update of at least this size that never shows.

Any subnormal is less than half of such an update's last place, so it would be rounded away. And the update can only
cancel with another multiple of 2^-125, so the sum is never subnormal.
"""


def spread_crowded_scatter(scatter: Instruction) -> Replacement:
    """Scatter into several copies of a target that is so small that its atomic updates would queue."""
    return scatter_in_parts(scatter) if scatter.operands[0].array.size <= _LARGEST_COPIED_TARGET else None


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
    """Emit a scatter whose threads each take one element of the updates, or a few that are in one window."""
    b, scatter, scalar = context.builder, context.kernel.hero, Lanes(context.builder)
    (combiner,), window_dims = scatter.calls, scatter_window_dims(scatter)
    turns = _turns(context)
    batch_dims, count = ScatterBatches.of(scatter).dims, scatter.operands[-1].array.size // turns
    thread_dims = [*window_dims[:-1], window_dims[-1] // turns] if turns > 1 else window_dims
    team = Team.of_grid(context.grid, count)
    with team.rounds(ceil_div(count, team.size)) as round:
        # Threads past the end must join the warp's shuffles, so they repeat the last update and do not apply it.
        number = round * team.size + team.member
        index = delinearize(clamped(b, number, count), [*batch_dims, *thread_dims])
        window, within = ScatterWindow(context, index[: len(batch_dims)]), index[len(batch_dims) :]
        applies = window.fits & b.as_value(scalar.is_below(number, count), BOOL)
        points: list[Indices] = [within, *((*within[:-1], within[-1] + n * thread_dims[-1]) for n in range(1, turns))]
        if not is_atomic:
            with b.when(applies):
                for point in points:
                    window.combine(scalar, point)
            return
        sources, targets = zip(*map(window.place, points))
        positions = [window.outputs[0].position(target) for target in targets]
        updates = [context.emitter().values(window.updates, source) for source in sources]
        is_crowded = math.prod(window_dims) < WARP and count >= 2 * window.outputs[0].size
        if is_crowded and (operator_of(combiner) or _is_separable(combiner)):
            applies, updates[0] = _combine_in_warp(context, scalar.value(positions[0]), applies, updates[0])
        with b.when(applies):
            for position, values in zip(positions, updates):
                for at, (output, update) in enumerate(zip(window.outputs, values)):
                    _combine_atomically(context, combiner, at, output.address(scalar, position), update)


def _turns(context: GpuContext) -> int:
    """Return how many elements of a window each thread takes, so that it reads the window's start only once for all.

    Neighbouring threads still cover whole sectors in each turn. A window smaller than a warp gets one turn.
    """
    updates, dims = context.kernel.hero.operands[-1].array, scatter_window_dims(context.kernel.hero)
    if math.prod(dims) < WARP or context.grid.max_block_threads == 1:
        return 1
    sector = SECTOR_BYTES // updates.element.size
    return next((n for n in (4, 2) if dims[-1] % (n * sector) == 0 and updates.size >= n * context.grid.capacity), 1)


def _combine_in_warp(
    context: GpuContext, position: Value, applies: Value, updates: list[Value]
) -> tuple[Value, list[Value]]:
    """Combine the updates of a warp's threads that share a `position`. Return whether this thread has their total.

    Those threads form a list, from the lowest to the highest. In each round, a thread takes in its successor's updates
    and then its successor's successor, so that after r rounds it has those of 2^r threads.
    """
    b = context.grid.builder
    own_bit = b.constant(U32, 1) << Lanes(b).value(context.grid.thread % WARP).to(U32)
    peers = b.select(applies, b.warp_peers(b.select(applies, position, -1)), own_bit)
    later = peers & -(own_bit + own_bit)
    # This counts the zeros below the lowest bit, which gives WARP if there is no successor.
    state = [b.variable(value) for value in (b.intrinsic("ctpop", ~later & (later - 1)), *updates)]
    with b.forever():
        successor, *own = values_of(state)
        has_successor = successor < WARP
        b.leave_if(~b.warp_any(has_successor))
        following, *theirs = (b.warp_shuffle(value, successor & (WARP - 1)) for value in (successor, *own))
        combined = context.nested.call(context.kernel.hero.calls[0], [*own, *theirs])
        assign(state, [b.select(has_successor, *pair) for pair in zip((following, *combined), (successor, *own))])
    return applies & (peers & (own_bit - 1)).eq(0), values_of(state[1:])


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
        b.effect("atomicrmw", F64, address, update, data="fadd")
    elif update.type is F32 and operator == "add":
        with b.when(fabs(update) < _LEAST_UNFLUSHED_UPDATE, rarely=True):
            _compare_and_swap_loop(address, result, lambda current: current + update)
        with b.otherwise():
            b.effect("atomicrmw", F32, address, update, data="fadd")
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
        b.leave_if(combined.bitcast(seen.type).eq(seen))  # Adding a zero, or losing a maximum, needs no write.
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
