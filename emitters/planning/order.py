"""Orders kernels. Three kinds of kernel move from the place that fusion gave them:

- A kernel that could overwrite an array runs after the array's other readers, so that it needs no copy.
- A kernel that only gives results, or whose outputs are far smaller than its inputs, runs as soon as it can, while its
  inputs are in cache, and so frees them. A weight's gradient is one or the other.
- An `opt-barrier` is passed only when all the work in progress is done. `jax.checkpoint` puts a barrier before each
  block's recomputation, so one block's activations are dead before the next block's are computed.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping

from emitters.hlo.module import Instruction
from emitters.planning.kernels import Kernel
from emitters.planning.values import owner, storage

_SMALLEST_FREED = 1 << 16
_SHRINKAGE = 16
"""A kernel runs early if one of its inputs has this many times the bytes of its outputs."""


def arrays_read(kernel: Kernel) -> list[Instruction]:
    """Return the owners of the buffers that `kernel` reads. A barrier waits for its operands but reads none."""
    return [] if kernel.is_barrier else list(dict.fromkeys(map(owner, _awaited(kernel))))


def _awaited(kernel: Kernel) -> list[Instruction]:
    return list(dict.fromkeys([*kernel.inputs, *map(storage, kernel.targets)]))


def _overwritten(kernel: Kernel, successors: Mapping[Instruction, Instruction]) -> list[Instruction]:
    """Return the values whose memory `kernel` would take over if nothing read them later."""
    replaced = [successors[value] for value in kernel.outputs if value in successors]
    state = kernel.inputs if kernel.hero.opcode == "while" else []
    aliased = [kernel.inputs[operand] for _, operand in kernel.hero.attributes.get("aliases", ())]
    return [*map(owner, [*map(storage, kernel.targets), *state, *aliased]), *replaced]


def _shrinks(kernel: Kernel, produced: set[Instruction]) -> bool:
    largest = max((value.array.nbytes for value in kernel.inputs if value in produced), default=0)
    return largest >= _SMALLEST_FREED and largest >= _SHRINKAGE * sum(value.array.nbytes for value in kernel.outputs)


def in_place_order(kernels: list[Kernel], successors: Mapping[Instruction, Instruction]) -> list[Kernel]:
    """Return the kernels in the order in which they will run, without the barriers.

    This is list scheduling, in which the given order breaks ties. `successors` maps a result to the parameter whose
    memory it must end up in.
    """
    dependents: defaultdict[Instruction, list[int]] = defaultdict(list)
    readers: defaultdict[Instruction, set[int]] = defaultdict(set)
    waiters: defaultdict[Instruction, list[int]] = defaultdict(list)
    overwritten: list[list[Instruction]] = []
    for number, kernel in enumerate(kernels):
        for value in _awaited(kernel):
            dependents[value].append(number)
        for value in arrays_read(kernel):
            readers[value].add(number)
        overwritten.append(_overwritten(kernel, successors))
        for value in overwritten[-1]:
            waiters[value].append(number)
    produced = {value for kernel in kernels for value in kernel.outputs}
    missing = [len(produced.intersection(_awaited(kernel))) for kernel in kernels]
    is_urgent = [not any(dependents[x] for x in each.outputs) or _shrinks(each, produced) for each in kernels]
    # A kernel that reads only parameters is not work in progress: run before a barrier, it would only take up memory.
    has_barriers = any(kernel.is_barrier for kernel in kernels)
    starts_work = [has_barriers and (kernel.is_barrier or not count) for kernel, count in zip(kernels, missing)]

    def rank(number: int) -> tuple[bool, bool, bool, int]:
        should_wait = any(reader != number for value in overwritten[number] for reader in readers[value])
        return should_wait, starts_work[number], not is_urgent[number], number

    ready = sorted(rank(number) for number, count in enumerate(missing) if not count)
    done: dict[int, Kernel] = {}
    while ready:
        number = heapq.heappop(ready)[-1]
        if number in done:
            continue
        kernel = done[number] = kernels[number]
        candidates: list[int] = []
        for value in arrays_read(kernel):
            readers[value].remove(number)
            if len(readers[value]) <= 1:
                candidates += waiters[value]
        for value in kernel.outputs:
            for dependent in dependents[value]:
                missing[dependent] -= 1
            candidates += dependents[value]
        for candidate in candidates:
            if not missing[candidate] and candidate not in done:
                heapq.heappush(ready, rank(candidate))
    return [kernel for kernel in done.values() if not kernel.is_barrier]
