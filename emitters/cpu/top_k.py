"""`topk`: a vector pass skips whatever cannot beat the k-th best, and the rest is inserted into a sorted list."""

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.sort import positions
from emitters.indexing.algebra import Index
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, I32, U16, UNSIGNED
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import lanes_for, vector_loop


def emit_top_k(context: CpuContext) -> int:
    b, top_k = context.builder, context.kernel.hero
    (operand,), k = top_k.operands, top_k.attributes["k"]
    (*rows, length), element = operand.array.dims, operand.array.element
    key_type = UNSIGNED[max(32, 8 * element.size)]
    most_lanes = context.lanes_of(key_type.size)
    width, slots = lanes_for(length, most_lanes), ceil_div(k, most_lanes) * most_lanes
    best, order = context.scratch.take(slots * key_type.size), context.scratch.take(slots * 4)
    staged = b.stack(width * key_type.size)
    with parallel_loop(context, rows) as row:
        threshold = b.variable(b.constant(key_type, 0))

        def sift(lanes: Lanes, at: Index) -> None:
            keys = formats.order_key(context.emitter(lanes).value(operand, (*row, at)), element, total_order=True)
            keys = b.splat((keys if top_k.attributes["largest"] else ~keys).to(key_type), width)
            enters = (keys > threshold.get()) | (lanes.start(at) < k)  # No threshold until k are in.
            enters = enters if lanes.mask is None else enters & lanes.mask
            with b.when(b.any(enters), rarely=True):
                b.store(staged, keys)
                pending = b.variable(_as_bits(enters))
                with b.forever():
                    bits = pending.get()
                    lane = b.pure("call", I32, bits, b.constant(BOOL, 1), data="llvm.cttz")
                    key = b.load(b.offset(staged, lane, key_type), key_type)
                    _insert(b, best, order, slots, most_lanes, key, lanes.start(at).to(I32) + lane)
                    pending.set(bits & (bits - 1))
                    b.leave_if(pending.get().eq(0))
                threshold.set(b.load(b.offset(best, k - 1, key_type), key_type))

        def write(lanes: Lanes, at: Index) -> None:
            source = positions(lanes, order, I32, at, length)
            values, indices = (context.memory[output] for output in context.kernel.outputs)
            values.write(lanes, (*row, at), context.emitter(lanes).value(operand, (*row, source)))
            indices.write(lanes, (*row, at), lanes.value(source).to(I32))

        vector_loop(b, length, width, sift)
        vector_loop(b, k, lanes_for(k, most_lanes), write)
    return task_count(rows)


def _as_bits(mask: Value) -> Value:
    """An integer with a bit for each lane, of which there are at most 16."""
    b, width = mask.builder, mask.lanes
    if width == 1:
        return mask.to(I32)
    padded = b.shuffle(mask, [min(lane, width) for lane in range(16)], b.constant(BOOL, 0, width))
    return padded.bitcast(U16).to(I32)


def _insert(b: Builder, best: Value, order: Value, slots: int, lanes: int, key: Value, position: Value) -> None:
    """Put `key` after every key that is at least as good, and move the others one slot on, without a branch."""
    shifted = range(lanes - 1, 2 * lanes - 1)
    earlier = [b.variable(b.splat(value, lanes)) for value in (b.constant(key.type, -1), position)]
    with b.loop(0, slots, lanes) as first:
        slot = b.vector(I32, range(lanes)) + first.to(I32)
        addresses = b.offset(best, first, key.type), b.offset(order, first, I32)
        here = [b.load(address, new.type, lanes) for address, new in zip(addresses, (key, position))]
        before = [b.shuffle(carried.get(), shifted, values) for carried, values in zip(earlier, here)]
        # Only the slots below `position` are filled yet.
        stays, follows = (here[0] >= key) & (slot < position), (before[0] >= key) & (slot <= position)
        for address, carried, old, moved, new in zip(addresses, earlier, here, before, (key, position)):
            b.store(address, b.select(stays, old, b.select(follows, new, moved)))
            carried.set(old)
