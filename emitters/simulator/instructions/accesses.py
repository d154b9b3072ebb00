"""Loads, stores, atomic instructions, asynchronous copies and the barrier."""

from typing import Any

import numpy as np

from emitters.simulator.faults import Fault
from emitters.simulator.instructions.conversions import packed, unpacked
from emitters.simulator.instructions.floats import flushed, rounded
from emitters.simulator.instructions.integers import BINARY
from emitters.simulator.instructions.table import DTYPES, SCALAR, Form, Shape, defines
from emitters.simulator.memory import POISON, Memory, Use
from emitters.simulator.threads import WARP, Array, Copy

_SCOPE = "(?:cta|gpu|sys)"
_STRONG = f"(.volatile|.relaxed.{_SCOPE})?"
_ATOMIC = f"(?:.relaxed)?(?:.{_SCOPE})?(?:.(global|shared))?"


@defines(f"ld{_STRONG}(?:.(global|const|shared|local))?(.nc)?(?:.v(2|4))?.{SCALAR}")
def _load(
    shape: Shape, is_strong: str | None, space: str | None, is_cached: str | None, vector: str | None, type: str
) -> Form:
    count, dtype = int(vector or 1), DTYPES[type]

    def load(memory: Memory, ids: Array, addresses: Array) -> Any:
        data = memory.load(space, ids, addresses, count * dtype.itemsize, Use.CACHED if is_cached else Use.READ)
        return unpacked(data, type) if vector else [data.view(dtype)]

    return Form([type] * count, ["u64"], load, has_context=True)


@defines(f"st{_STRONG}(?:.(global|shared|local))?(?:.v(2|4))?.{SCALAR}")
def _store(shape: Shape, is_strong: str | None, space: str | None, vector: str | None, type: str) -> Form:
    def store(memory: Memory, ids: Array, addresses: Array, *values: Array) -> None:
        memory.store(space, ids, addresses, packed(*values), Use.ATOMIC if is_strong else Use.WRITE)

    return Form([], ["u64", *[type] * int(vector or 1)], store, has_context=True)


@defines(f"(atom|red){_ATOMIC}.(add|min|max).([us](?:32|64))")
@defines(f"(atom|red){_ATOMIC}.(and|or|xor|exch).(b32|b64)")
@defines(f"(atom|red){_ATOMIC}.(add).(f32|f64)")
def _atomic(shape: Shape, opcode: str, space: str | None, name: str, type: str) -> Form:
    def combine(old: Array, new: Array) -> Any:
        if type == "f32":  # This addition flushes subnormals in global memory, and keeps them in shared memory.
            return rounded(old + new if space == "shared" else flushed(flushed(old) + flushed(new)), type)
        return new if name == "exch" else BINARY[name](old, new)

    def update(memory: Memory, ids: Array, addresses: Array, values: Array) -> list[Array]:
        results = np.empty_like(values)
        for part, units, indices in memory.locate(space, ids, addresses, values.itemsize, Use.ATOMIC):
            cells, operands = units.view(values.dtype), values[part]
            olds = np.empty_like(operands)
            for turn in _turns(indices, memory.reverse):
                olds[turn] = cells[indices[turn]]
                cells[indices[turn]] = combine(olds[turn], operands[turn])
            results[part] = olds
        return [results]

    return Form([type] * (opcode == "atom"), ["u64", type], update, has_context=True)


def _turns(indices: Array, reverse: bool) -> list[Array]:
    """Divide the positions in `indices` into turns, such that the threads of one turn all have different indices."""
    positions = np.arange(len(indices))
    order = np.lexsort([-positions if reverse else positions, indices])
    ranks = positions - np.searchsorted(indices[order], indices[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])


@defines(f"atom{_ATOMIC}.cas.(b16|b32|b64)")
def _compare_and_swap(shape: Shape, space: str | None, type: str) -> Form:
    """The swaps that would change nothing go first. Of the others at one address, one succeeds and the rest fail."""

    def swap(memory: Memory, ids: Array, addresses: Array, expected: Array, wanted: Array) -> list[Array]:
        results = np.empty_like(wanted)
        for part, cells, indices in memory.locate(space, ids, addresses, wanted.itemsize, Use.ATOMIC):
            olds, news = cells[indices], wanted[part]
            rivals = np.flatnonzero((olds == expected[part]) & (olds != news))[:: -1 if memory.reverse else 1]
            _, firsts = np.unique(indices[rivals], return_index=True)
            winners, losers = rivals[firsts], np.delete(rivals, firsts)
            cells[indices[winners]] = news[winners]
            olds[losers] = cells[indices[losers]]
            results[part] = olds
        return [results]

    return Form([type], ["u64", type, type], swap, has_context=True)


@defines("(bar|barrier)(?:.cta)?.sync(.aligned)?")
def _barrier(shape: Shape, opcode: str, is_aligned: str | None) -> Form:
    """A second operand gives the number of threads that take part. They must be the first of their block."""
    if len(shape) > 1 and (is_aligned or opcode == "bar"):
        raise ValueError("the ISA defines an aligned barrier only if the whole block reaches it")

    def wait(memory: Memory, ids: Array, number: Array, *count: Array) -> None:
        if count and count[0][0] % WARP:
            raise Fault(ids[0], "waits at a barrier for a part of a warp")
        memory.barrier(ids, int(count[0][0]) if count else memory.grid.threads)

    return Form([], ["u32"] * min(len(shape), 2), wait, has_context=True)


@defines("cp.async.(ca|cg).shared(?:::cta)?.global")
def _start_copy(shape: Shape, level: str) -> Form:
    """The destination holds poison until the thread waits. Both the start and the wait count as writes of it."""

    def start(memory: Memory, ids: Array, targets: Array, sources: Array, sizes: Array, *given: Array) -> None:
        size, lengths = int(sizes[0]), given[0] if given else sizes
        if size not in ((4, 8, 16) if level == "ca" else (16,)) or lengths.max() > size:
            raise Fault(ids[lengths.argmax()], "copies a number of bytes that is not allowed")
        if (sources % size).any():
            raise Fault(ids[sources % size != 0][0], "makes a misaligned access")
        data = np.zeros((len(ids), size), np.uint8)  # Whatever the source does not supply is zero.
        if (is_whole := lengths == size).any():
            data[is_whole] = memory.load("global", ids[is_whole], sources[is_whole], size).view("u1").reshape(-1, size)
        for byte in range(int(lengths[~is_whole].max(initial=0))):
            has_byte = ~is_whole & (lengths > byte)
            data[has_byte, byte] = memory.load("global", ids[has_byte], sources[has_byte] + byte, 1)
        memory.store("shared", ids, targets, np.full_like(data, POISON).view(f"V{size}").ravel())
        groups = memory.copies.committed[ids - memory.first_id]
        memory.copies.pending.append(Copy(ids, groups, targets, data.view(f"V{size}").ravel()))

    return Form([], ["u64", "u64", "u32", "u32"][: max(len(shape), 3)], start, has_context=True)


@defines("cp.async.commit_group")
def _commit_copies(shape: Shape) -> Form:
    return Form([], [], _commit, has_context=True)


def _commit(memory: Memory, ids: Array) -> None:
    memory.copies.committed[ids - memory.first_id] += 1


@defines("cp.async.wait_(group|all)")
def _wait_for_copies(shape: Shape, which: str) -> Form:
    def wait(memory: Memory, ids: Array, *most_pending: Array) -> None:
        if which == "all":
            _commit(memory, ids)
        queue, waiting = memory.copies, ids - memory.first_id
        finished = np.zeros_like(queue.committed)  # For each thread, the number of groups that must now be complete.
        finished[waiting] = queue.committed[waiting] - (most_pending[0] if most_pending else 0)
        copies, queue.pending = queue.pending, []
        for copy in copies:
            is_due = copy.groups < finished[copy.ids - memory.first_id]
            if is_due.any():
                memory.store("shared", copy.ids[is_due], copy.addresses[is_due], copy.data[is_due], is_free=True)
            if not is_due.all():
                queue.pending.append(Copy(*(each[~is_due] for each in copy)))

    return Form([], ["u32"] * (which == "group"), wait, has_context=True)
