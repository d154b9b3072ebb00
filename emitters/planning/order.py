"""Orders kernels. One that could overwrite an array runs after the array's other readers. One that only gives
results, such as a weight's gradient, runs as soon as it can, while its inputs are in cache, and so frees them."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

from emitters.hlo.module import Instruction
from emitters.planning.kernels import Kernel
from emitters.planning.roots import storage


def operands(kernel: Kernel) -> list[Instruction]:
    return list(dict.fromkeys([*kernel.inputs, *map(storage, kernel.targets)]))


def _overwritten(kernel: Kernel, successors: Mapping[Instruction, Instruction]) -> list[Instruction]:
    """The values whose memory `kernel` would take, if nothing read them later."""
    replaced = [successors[value] for value in kernel.outputs if value in successors]
    state = kernel.inputs if kernel.hero.opcode == "while" else []
    return [*map(storage, kernel.targets), *replaced, *state]


def in_place_order(kernels: list[Kernel], successors: Mapping[Instruction, Instruction]) -> list[Kernel]:
    """`kernels` in their given order, but for those that gain by moving. `successors` maps a result to the
    parameter whose memory it is to end up in."""
    readers: defaultdict[Instruction, set[int]] = defaultdict(set)
    waiters: defaultdict[Instruction, list[int]] = defaultdict(list)
    overwritten: list[list[Instruction]] = []
    for number, kernel in enumerate(kernels):
        for value in operands(kernel):
            readers[value].add(number)
        overwritten.append(_overwritten(kernel, successors))
        for value in overwritten[-1]:
            waiters[value].append(number)
    produced = {value for kernel in kernels for value in kernel.outputs}
    missing = [len(produced.intersection(operands(kernel))) for kernel in kernels]
    is_read = [any(readers[value] for value in kernel.outputs) for kernel in kernels]

    def rank(number: int) -> tuple[bool, bool, int]:
        should_wait = any(reader != number for value in overwritten[number] for reader in readers[value])
        return should_wait, is_read[number], number

    ready = sorted(rank(number) for number, count in enumerate(missing) if not count)
    done: dict[int, Kernel] = {}
    while ready:
        number = heapq.heappop(ready)[-1]
        if number in done:
            continue
        kernel = done[number] = kernels[number]
        candidates: list[int] = []
        for value in operands(kernel):
            readers[value].remove(number)
            if len(readers[value]) <= 1:
                candidates += waiters[value]
        for value in kernel.outputs:
            for reader in readers[value]:
                missing[reader] -= 1
            candidates += readers[value]
        for candidate in candidates:
            if not missing[candidate] and candidate not in done:
                heapq.heappush(ready, rank(candidate))
    return list(done.values())
