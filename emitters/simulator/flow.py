"""Divides a function into basic blocks, in an order that brings diverged threads together again.

The interpreter always runs the first basic block at which any thread waits. So the order puts every basic block after
those that lead to it, and keeps each loop's body together. Each loop ends in an extra, empty basic block through which
all its back edges pass, so no thread starts the next turn while another is still in this one.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from emitters.simulator.syntax import Function, Instruction, Register


@dataclass(eq=False)
class BasicBlock:
    instructions: list[Instruction] = field(default_factory=list)
    successors: list["BasicBlock"] = field(default_factory=list)
    """None after a return. With two, `condition` is false for the first and true for the second."""
    condition: Register | None = None


def basic_blocks(function: Function) -> list[BasicBlock]:
    """Return the function's reachable basic blocks, with the entry first. They hold no branches and no guards."""
    blocks = _reverse_postorder(_divide(function))
    rank = {block: number for number, block in enumerate(blocks)}
    predecessors = defaultdict(list)
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)

    # A basic block's place is the rank of the header of each loop around it, outermost first, and then its own rank.
    loops: dict[BasicBlock, list[float]] = {block: [] for block in blocks}
    places: dict[BasicBlock, list[float]] = {}
    for header in blocks:
        if latches := [block for block in predecessors[header] if rank[block] >= rank[header]]:
            body, pending = {header}, list(latches)
            while pending:
                if (block := pending.pop()) not in body and rank[block] > rank[header]:
                    body.add(block)
                    pending += predecessors[block]
            for block in body:
                loops[block].append(rank[header])
            end = BasicBlock(successors=[header])
            places[end] = [*loops[header], math.inf]
            for latch in latches:
                latch.successors = [end if each is header else each for each in latch.successors]
        places[header] = [*loops[header], rank[header]]
    return sorted(places, key=places.__getitem__)


def _divide(function: Function) -> BasicBlock:
    """Build the graph of basic blocks, and return its entry."""
    starts = {number: BasicBlock() for number in function.labels.values()}
    entry = block = BasicBlock()
    for number, instruction in enumerate(function.instructions):
        if number in starts:
            block.successors, block = [starts[number]], starts[number]
        opcode, following = instruction.mnemonic.removesuffix(".uni"), BasicBlock()
        if opcode == "bra":
            taken = starts[function.labels[str(instruction.operands[0][0])]]
        elif opcode == "ret":
            taken = BasicBlock()
        elif instruction.guard:
            taken = BasicBlock([instruction], [following])
        else:
            block.instructions.append(instruction)
            continue
        block.condition, block.successors = instruction.guard, [following, taken] if instruction.guard else [taken]
        if instruction.is_guard_negated:
            block.successors.reverse()
        block = following
    return entry


def _reverse_postorder(entry: BasicBlock) -> list[BasicBlock]:
    order, seen, path = [], {entry}, [entry]
    while path:
        if successor := next((each for each in path[-1].successors if each not in seen), None):
            seen.add(successor)
            path.append(successor)
        else:
            order.append(path.pop())
    return order[::-1]
