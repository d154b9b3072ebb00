"""Makes a loop's state smaller: what is constant, repeated or never read need not be carried from turn to turn."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Mapping, Sequence
from typing import TypeAlias

from emitters.hlo.builder import parameter, tuple_element, tuple_of
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import TupleShape
from emitters.passes.loops.counters import is_unchanged, step_of
from emitters.passes.rewrite import Replacement
from emitters.passes.substitution import substitute, with_operands

Preparation: TypeAlias = Callable[[Instruction, Container[Instruction]], tuple[Instruction, Instruction] | None]
"""Takes an instruction and the unchanged parameters. May return a replacement, and an invariant that it reads."""


def with_state(
    loop: Instruction,
    kept: Sequence[int],
    outside: Mapping[Instruction, Instruction],
    same_as: Mapping[int, int] | None = None,
) -> list[Instruction]:
    """Return the results of a loop that carries only the `kept` arrays of its state, and some new ones.

    `outside` maps a value of the condition or the body to an equal one from before the loop. `same_as` maps the number
    of an array to that of a kept one that always equals it. Any other array's result is its initial value.
    """
    same_as = same_as or {}
    passed = list(dict.fromkeys(source for value in outside.values() if (source := _source(value))))
    operands = [*(loop.operands[n] for n in kept), *passed]

    def rebuilt(old: Computation, results: Sequence[Instruction], passes_on: bool) -> Computation:
        parameters = [parameter(n, operand.shape) for n, operand in enumerate(operands)]
        added, own = parameters[len(kept) :], set(old.instructions())
        inside = [value for value in outside if value in own]
        new = dict(zip(inside, substitute([outside[value] for value in inside], dict(zip(passed, added)))))
        new |= {old.parameters[n]: value for n, value in zip(kept, parameters)}
        new |= {old.parameters[n]: new[old.parameters[other]] for n, other in same_as.items()}
        return Computation(tuple(parameters), tuple_of([*substitute(results, new), *added * passes_on]))

    condition, body = loop.calls
    calls = (
        rebuilt(condition, condition.root.operands, passes_on=False),
        rebuilt(body, [body.root.operands[n] for n in kept], passes_on=True),
    )
    shape = TupleShape(tuple(operand.shape for operand in operands))
    smaller = Instruction("while", shape, tuple(operands), loop.attributes, calls)
    results = {n: tuple_element(smaller, index) for index, n in enumerate(kept)}
    return [results.get(same_as.get(n, n), operand) for n, operand in enumerate(loop.operands)]


def unchanged_state(loop: Instruction, computation: Computation) -> dict[Instruction, Instruction]:
    """Return the loop's operand for each parameter of its condition or its body that is the same in every turn."""
    return {computation.parameters[n]: value for n, value in enumerate(loop.operands) if is_unchanged(loop, n)}


def with_prepared_inputs(loop: Instruction, prepare: Preparation) -> Replacement:
    """Return the loop with some instructions of its body replaced, by ones that read a value made before the loop."""
    condition, body = loop.calls
    given = unchanged_state(loop, body)
    new: dict[Instruction, Instruction] = {}
    outside: dict[Instruction, Instruction] = {}
    for old in body.instructions():
        new[old] = with_operands(old, new)
        if prepared := prepare(new[old], given):
            new[old], invariant = prepared
            (outside[invariant],) = substitute([invariant], given)
    if not outside:
        return None
    rebuilt = with_operands(loop, {}, (condition, Computation(body.parameters, new[body.root])))
    return tuple_of(with_state(rebuilt, range(len(loop.operands)), outside))


def _source(value: Instruction) -> Instruction | None:
    """Return what must be passed into a loop for it to read `value`, or None if the loop can make that itself.

    A broadcast or a slice of consecutive elements is taken inside the loop, where it costs nothing. A transpose is not,
    because the loop then reads its rows from consecutive memory.
    """
    while value.opcode == "broadcast" or (value.opcode == "slice" and _is_consecutive(value)):
        value = value.operands[0]
    return None if value.opcode in ("constant", "iota") and "stored" not in value.attributes else value


def _is_consecutive(slice_: Instruction) -> bool:
    return slice_.array.dims[1:] == slice_.operands[0].array.dims[1:] and slice_.attributes["slice"][0][2] == 1


def share_state(loop: Instruction) -> Replacement:
    """Move constants and views into a loop, and carry equal arrays, such as a scan's and its user's counters, once."""
    first: dict[Hashable, int] = {}
    same_as: dict[int, int] = {}
    outside: dict[Instruction, Instruction] = {}
    kept: list[int] = []
    for n, operand in enumerate(loop.operands):
        step = 0 if is_unchanged(loop, n) else step_of(loop, n)
        if is_unchanged(loop, n) and _source(operand) is not operand:
            outside |= {computation.parameters[n]: operand for computation in loop.calls}
        elif step is not None and first.setdefault((operand, step), n) != n:
            same_as[n] = first[operand, step]
        else:
            kept.append(n)
    return tuple_of(with_state(loop, kept, outside, same_as)) if len(kept) < len(loop.operands) else None


def drop_unread_state(computation: Computation) -> Computation:
    """Return `computation` without the state of its loops that neither their results nor their conditions depend on."""
    body = computation.instructions()
    if not any(instruction.opcode in ("while", "conditional") for instruction in body):
        return computation
    read: defaultdict[Instruction, set[int]] = defaultdict(set)
    for instruction in body:
        if instruction.opcode == "get-tuple-element":
            read[instruction.operands[0]].add(instruction.attributes["index"])
    new: dict[Instruction, Instruction] = {}
    results: dict[Instruction, list[Instruction]] = {}
    for old in body:
        if old.opcode == "get-tuple-element" and old.operands[0] in results:
            new[old] = results[old.operands[0]][old.attributes["index"]]
            continue
        is_control_flow = old.opcode in ("while", "conditional")
        new[old] = with_operands(old, new, tuple(map(drop_unread_state, old.calls)) if is_control_flow else None)
        if old.opcode == "while" and len(kept := _live_state(new[old], read[old])) < len(old.operands):
            results[old] = with_state(new[old], kept, {})
    root = new[computation.root]
    return computation if root is computation.root else Computation(computation.parameters, root)


def _live_state(loop: Instruction, read: Collection[int]) -> list[int]:
    """Return the numbers of the arrays that the loop's condition, or the results numbered `read`, depend on."""
    condition, body = loop.calls

    def needs(value: Instruction) -> Sequence[Instruction]:
        return [body.root.operands[value.attributes["number"]]] if value.opcode == "parameter" else value.operands

    needed = post_order([condition.root, *(body.parameters[n] for n in read)], needs)
    return sorted({value.attributes["number"] for value in needed if value.opcode == "parameter"})
