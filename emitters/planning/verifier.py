"""Checks a plan by walking through it while tracking which values each range of memory holds.

Every launch must find, in each buffer that it reads, the very value that its kernel asks for. That one rule catches a
buffer that is read before it is written, two live buffers that overlap, an update in place that destroys a value too
early, and a wrong parallel copy. The walk uses only the buffers' places, and none of the live ranges that chose them.

One walk through a loop's body stands for every turn: the body sees nothing but the loop's state, and it must leave
the next state where it found the last.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from emitters.hlo.module import Computation, Instruction
from emitters.hlo.printer import Names
from emitters.invariants import BrokenInvariant, ensure
from emitters.planning.plan import Buffer, Conditional, ExternalCall, Launch, Plan, Space, Step, While
from emitters.planning.values import is_invariant, owner, storage

_Allocation: TypeAlias = tuple[Space, int]


class _Range(NamedTuple):
    """The bytes [start, end) of an allocation, and the values that they hold. Equal values may have several names."""

    start: int
    end: int
    values: frozenset[Instruction]


_Contents: TypeAlias = dict[_Allocation, list[_Range]]
"""The ranges of each allocation that have been written, in order of their starts."""


def verify_plan(plan: Plan) -> None:
    """Raise `BrokenInvariant`, naming the value at fault, unless every step finds its inputs intact."""
    walk = _Walk(plan)
    walk.run(plan.entry, plan.arguments, plan.steps, plan.results)


def _locate(buffer: Buffer) -> tuple[_Allocation, int, int]:
    """Return the allocation that holds a buffer, and the buffer's start and end in it."""
    home = buffer.home
    if home.space in (Space.PARAMETER, Space.RESULT):
        return (home.space, home.place), 0, buffer.size
    return (home.space, 0), home.place, home.place + buffer.size


def _overlap(first: Buffer, second: Buffer) -> bool:
    (allocation, start, end), (other, other_start, other_end) = _locate(first), _locate(second)
    return allocation == other and max(start, other_start) < min(end, other_end)


def _overlapping_pairs(buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
    """Return the positions, in order, of every two buffers that share a byte, without trying every pair."""
    places = [(n, _locate(buffer)) for n, buffer in enumerate(buffers) if buffer.size]
    pairs: list[tuple[int, int]] = []
    unfinished: list[int] = []
    for *_, number in sorted((space.value, place, start, n) for n, ((space, place), start, _) in places):
        unfinished = [other for other in unfinished if _overlap(buffers[other], buffers[number])]
        pairs += [(min(other, number), max(other, number)) for other in unfinished]
        unfinished.append(number)
    return sorted(pairs)


def _identity(value: Instruction) -> Instruction:
    """Return the one name by which a value is tracked, whatever reshapes and barriers it has passed through."""
    return owner(storage(value))


class _Walk:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._contents: _Contents = {}
        self._constants: dict[bytes, set[Instruction]] = {}
        for body in Names(plan.entry).bodies.values():
            for constant in (instruction for instruction in body if instruction.opcode == "constant"):
                self._constants.setdefault(constant.attributes["literal"].tobytes(), set()).add(constant)

    def run(
        self, computation: Computation, arguments: Sequence[Buffer], steps: list[Step], results: Sequence[Buffer]
    ) -> None:
        """Walk a computation's steps, with its parameters in `arguments`, and check what they leave in `results`."""
        for parameter, buffer in zip(computation.parameters, arguments):
            self._put(buffer, {parameter, *self._values_in(buffer)})
        for step in steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, While):
                self._while(step)
            elif isinstance(step, Conditional):
                self._conditional(step)
            else:
                self._external_call(step)
        for result, buffer in zip(computation.root.operands, results):
            self._read(result, buffer, computation.root)

    def _launch(self, step: Launch) -> None:
        kernel, count = step.kernel, len(step.kernel.inputs)
        inputs, outputs = step.buffers[:count], step.buffers[count:]
        if kernel.hero.opcode == "copy":
            self._copy(*step.buffers)
            return
        for value, buffer in [*zip(kernel.inputs, inputs), *zip(kernel.targets, outputs)]:
            self._read(value, buffer, kernel.hero)
        values = [*kernel.inputs, *kernel.outputs]
        for first, second in _overlapping_pairs(step.buffers):
            value, output = values[first], values[second]
            if first >= count:
                raise self._fault("{} overlaps {}, which the same kernel writes", value, output)
            is_same_place = _locate(step.buffers[first]) == _locate(step.buffers[second])
            if second >= count and not (is_same_place and kernel.may_overwrite(value, output)):
                raise self._fault("{} overlaps {}, which its kernel is still reading", output, value)
        for output, buffer in zip(kernel.outputs, outputs):
            if buffer.size < output.array.nbytes:
                raise self._fault("the buffer of {} is too small for it", output)
            self._write(buffer, {_identity(output)})

    def _copy(self, source: Buffer, destination: Buffer) -> None:
        ensure(not _overlap(source, destination), "a copy's source overlaps its destination")
        values = self._values_in(source)
        ensure(values, "a copy reads a buffer that has not been written, or that another buffer has overwritten")
        self._write(destination, values)

    def _while(self, step: While) -> None:
        loop, state = step.kernel, step.state
        condition, body = loop.hero.calls
        changing = [number for number in range(len(state)) if not is_invariant(loop.hero, number)]
        for value, buffer in zip(loop.inputs, state):
            self._read(value, buffer, loop.hero)
        # After the first turn, the changing state no longer holds its initial values.
        for number in changing:
            self._write(state[number], ())
        for parameter, buffer in zip(body.parameters, state):
            self._put(buffer, {parameter, *self._values_in(buffer)})
        self.run(condition, state, step.condition, [step.predicate])
        for parameter, buffer in zip(body.parameters, state):
            self._read(parameter, buffer, loop.hero)
        self.run(body, (), step.body, state)
        for number in changing:
            self._write(state[number], {loop.outputs[number]})

    def _conditional(self, step: Conditional) -> None:
        kernel = step.kernel
        for value, buffer in zip(kernel.inputs, [step.selector, *step.arguments]):
            self._read(value, buffer, kernel.hero)
        before, afterwards = self._contents, []
        for branch, steps in zip(kernel.hero.calls, step.branches):
            self._contents = {allocation: list(ranges) for allocation, ranges in before.items()}
            self.run(branch, step.arguments, steps, step.results)
            afterwards.append(self._contents)
        # A value survives the conditional only if it survives every branch.
        self._contents = {
            allocation: [each for each in ranges if all(_keeps(after[allocation], each) for after in afterwards)]
            for allocation, ranges in before.items()
        }
        for output, buffer in zip(kernel.outputs, step.results):
            self._write(buffer, {output})

    def _external_call(self, step: ExternalCall) -> None:
        kernel, aliases = step.kernel, step.kernel.hero.attributes["aliases"]
        for value, buffer in zip(kernel.inputs, step.operands):
            self._read(value, buffer, kernel.hero)
        for (result, destination), (operand, source) in itertools.product(
            *map(enumerate, (step.results, step.operands))
        ):
            if _overlap(source, destination) and (result, operand) not in aliases:
                output, value = kernel.outputs[result], kernel.inputs[operand]
                raise self._fault("{} overlaps {}, which the callee is still reading", output, value)
        for output, buffer in zip(kernel.outputs, step.results):
            self._write(buffer, {output})

    def _read(self, value: Instruction, buffer: Buffer, reader: Instruction) -> None:
        value = _identity(value)
        if not value.array.nbytes or value.opcode == "unwritten":
            return
        if value not in (found := self._values_in(buffer)):
            if not found:
                raise self._fault("{} reads {} from a buffer that is unwritten or partly overwritten", reader, value)
            raise self._fault("{} reads {} from a buffer that holds {}", reader, value, next(iter(found)))

    def _write(self, buffer: Buffer, values: Iterable[Instruction]) -> None:
        (space, _), start, end = _locate(buffer)
        if start < end:
            ensure(space in (Space.ARENA, Space.RESULT), "a step writes to the read-only {}", space.name.lower())
            size = self._plan.arena_size if space is Space.ARENA else buffer.home.size
            ensure(end <= size, "a buffer ends at byte {}, past the end of its {}", end, space.name.lower())
        self._put(buffer, values)

    def _put(self, buffer: Buffer, values: Iterable[Instruction]) -> None:
        """Record that `buffer` holds `values`, and forget whatever shared any of its bytes."""
        allocation, start, end = _locate(buffer)
        if start < end:
            ranges = self._contents.setdefault(allocation, [])
            first = bisect.bisect_right(ranges, start, key=lambda each: each.end)
            last = bisect.bisect_left(ranges, end, key=lambda each: each.start)
            ranges[first:last] = [_Range(start, end, frozenset(values))]

    def _values_in(self, buffer: Buffer) -> frozenset[Instruction]:
        allocation, start, end = _locate(buffer)
        values = _values_at(self._contents.get(allocation, []), start, end)
        if buffer.space is Space.CONSTANTS:
            return values | self._constants.get(self._plan.constants[start:end], set())
        return values

    def _fault(self, message: str, *instructions: Instruction) -> BrokenInvariant:
        names = Names(self._plan.entry)
        return BrokenInvariant(message.format(*map(names.describe, instructions)))


def _values_at(ranges: list[_Range], start: int, end: int) -> frozenset[Instruction]:
    at = bisect.bisect_left(ranges, start, key=lambda each: each.start)
    return ranges[at].values if at < len(ranges) and ranges[at][:2] == (start, end) else frozenset()


def _keeps(ranges: list[_Range], earlier: _Range) -> bool:
    return earlier.values <= _values_at(ranges, earlier.start, earlier.end)
