"""The schedule of `topk`, which keeps a sorted list of the best k elements so far. Each row is a task.

    for each vector of the row:
        if any lane beats the k-th best so far, and in a long row is no worse than the worst of the last k:
            for each such lane: insert its key and position into the list
    gather the results from the list's positions

Few elements of a typical long row enter the list, so most vectors cost one comparison. Elements are compared as
unsigned keys, inverted when the smallest are wanted, so that a larger key is always better.
"""

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.sort.rows import load_positions
from emitters.indexing.algebra import Index
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, I32, U16, UNSIGNED
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop, lanes_for, vector_loop

_LEAST_BOUNDED_RATIO = 64
"""A row of this many times k elements repays looking at k of them first."""


def emit_top_k(context: CpuContext) -> int:
    """Emit a `topk`, and return the number of tasks."""
    b, top_k = context.builder, context.kernel.hero
    (operand,), k = top_k.operands, top_k.attributes["k"]
    (*rows, length), element = operand.array.dims, operand.array.element
    key_type = UNSIGNED[max(32, 8 * element.size)]
    max_lanes = context.lanes_of(key_type.size)
    width = lanes_for(length, max_lanes)
    # The list is two arrays, of keys and of positions, each padded to whole vectors.
    slots = ceil_div(k, max_lanes) * max_lanes
    best, order = context.scratch.take(slots * key_type.size), context.scratch.take(slots * 4)
    spilled_keys = b.stack(width * key_type.size)
    with parallel_loop(context, rows) as row:

        def keys_at(lanes: Lanes, at: Index) -> Value:
            keys = formats.order_key(context.emitter(lanes).value(operand, (*row, at)), element, total_order=True)
            return b.splat((keys if top_k.attributes["largest"] else ~keys).to(key_type), lanes.count)

        # Any k elements bound the k-th best from below. The last ones keep most of a rising row out of the list.
        is_long = length >= _LEAST_BOUNDED_RATIO * k
        threshold, listed = b.variable(b.constant(key_type, -is_long)), b.variable(b.constant(I32, 0))
        if is_long:
            with counted_loop(b, k) as back:
                threshold.set(b.minimum(threshold.get(), keys_at(Lanes(b), back + (length - k))))

        def filter_vector(lanes: Lanes, at: Index) -> None:
            keys = keys_at(lanes, at)
            enters = lanes.among(keys >= threshold.get())
            with b.when(b.any(enters), rarely=True):
                b.store(spilled_keys, keys)
                pending = b.variable(_as_bits(enters))
                with b.forever():
                    bits = pending.get()
                    lane = b.pure("call", I32, bits, b.constant(BOOL, 1), data="llvm.cttz")
                    key = b.load(b.offset(spilled_keys, lane, key_type), key_type)
                    _insert(best, order, slots, max_lanes, listed.get(), key, lanes.start(at).to(I32) + lane)
                    listed.set(listed.get() + 1)
                    pending.set(bits & (bits - 1))
                    b.leave_if(pending.get().eq(0))
                with b.when(listed.get() >= k):  # From now on, a key has to beat the k-th, unless none can.
                    worst = b.load(b.offset(best, k - 1, key_type), key_type)
                    threshold.set(b.maximum(worst, worst + 1))

        def write(lanes: Lanes, at: Index) -> None:
            source = load_positions(lanes, order, I32, at, length)
            values, indices = (context.memory[output] for output in context.kernel.outputs)
            values.write(lanes, (*row, at), context.emitter(lanes).value(operand, (*row, source)))
            indices.write(lanes, (*row, at), lanes.value(source).to(I32))

        vector_loop(b, length, width, filter_vector)
        vector_loop(b, k, lanes_for(k, max_lanes), write)
    return task_count(rows)


def _as_bits(mask: Value) -> Value:
    """Return a mask of at most 16 lanes as an integer with a bit for each lane."""
    b, width = mask.builder, mask.lanes
    if width == 1:
        return mask.to(I32)
    padded = b.shuffle(mask, [min(lane, width) for lane in range(16)], b.constant(BOOL, 0, width))
    return padded.bitcast(U16).to(I32)


def _insert(best: Value, order: Value, slots: int, lanes: int, listed: Value, key: Value, position: Value) -> None:
    """Insert `key` and its `position` after every key that is at least as good, a vector of slots at a time.

    There is no search and no branch. Each slot keeps its entry if that is at least as good as `key`; otherwise it takes
    the new entry if the slot before it stays, and that slot's old entry if not.
    """
    b, shifted = key.builder, range(lanes - 1, 2 * lanes - 1)
    # These carry the previous vector of keys and of positions. Before slot 0 stands a key that nothing beats.
    earlier = [b.variable(b.splat(value, lanes)) for value in (b.constant(key.type, -1), position)]
    with b.loop(0, slots, lanes) as first:
        slot = b.vector(I32, range(lanes)) + first.to(I32)
        addresses = b.offset(best, first, key.type), b.offset(order, first, I32)
        here = [b.load(address, new.type, lanes) for address, new in zip(addresses, (key, position))]
        before = [b.shuffle(carried.get(), shifted, values) for carried, values in zip(earlier, here)]
        # Only `listed` elements have been inserted, so the slots from there on hold garbage.
        stays = (here[0] >= key) & (slot < listed)
        previous_stays = (before[0] >= key) & (slot <= listed)
        for address, carried, old, moved, new in zip(addresses, earlier, here, before, (key, position)):
            b.store(address, b.select(stays, old, b.select(previous_stays, new, moved)))
            carried.set(old)
