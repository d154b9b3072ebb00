"""Buffer assignment: gives every stored value its memory, and copies only where sharing would be wrong.

An update in place, or a loop's state, takes over its operand's buffer if nothing reads the operand later. Each result
of a computation has a *destination*, such as the caller's array or the loop's state. A result is computed straight into
its destination if that is free by then. The other results are moved there by a parallel copy at the end.

A barrier gives a buffer a second name, so live ranges and uses are counted for the buffer's `owner`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from emitters import limits
from emitters.hlo.builder import parameter, tuple_of
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import ArrayShape
from emitters.indexing.sizes import aligned
from emitters.planning import arena
from emitters.planning.fuse import fuse
from emitters.planning.kernels import Kernel, Stage
from emitters.planning.order import arrays_read, in_place_order
from emitters.planning.plan import Buffer, Conditional, ExternalCall, Launch, Plan, Space, Step, While
from emitters.planning.values import is_invariant, owner, producer, storage, targets
from hlokiln.errors import ModuleTooLarge


def assign_buffers(entry: Computation, aliases: Mapping[int, int], result_count: int | None = None) -> Plan:
    """Fuse and order `entry`, and return its plan. `aliases` maps a parameter to the result that it arrives in.

    Results past `result_count` are computed, for the sake of their effects, but are not returned.
    """
    returned = entry.root.operands[:result_count]
    results = [Buffer(value.array.nbytes, Space.RESULT, n) for n, value in enumerate(returned)]
    arguments = [
        results[aliases[n]] if n in aliases else Buffer(value.array.nbytes, Space.PARAMETER, n)
        for n, value in enumerate(entry.parameters)
    ]
    memory, taken = _Memory(), set(aliases.values())
    steps = _Scope(memory, entry, arguments, results).steps
    arena.borrow([result for n, result in enumerate(results) if n not in taken], memory.temporaries)
    size = arena.pack(buffer for buffer in memory.temporaries if not buffer.merged_into)
    if size > limits.ARENA_BYTES:
        raise ModuleTooLarge(f"the module's intermediate arrays take {size} bytes; the limit is {limits.ARENA_BYTES}")
    return Plan(entry, arguments, results, steps, b"".join(memory.constants), size)


class _Memory:
    """What all scopes share: the temporaries, the constants, and the clock that live ranges are measured by."""

    def __init__(self) -> None:
        self.time = 0
        self.temporaries: list[Buffer] = []
        self.constants: list[bytes] = []
        self._constant_buffers: dict[bytes, Buffer] = {}
        self._constants_size = 0

    def temporary(self, size: int) -> Buffer:
        self.temporaries.append(Buffer(size))
        return self.temporaries[-1]

    def constant(self, value: Instruction) -> Buffer:
        data = value.attributes["literal"].tobytes()
        if data not in self._constant_buffers:
            self._constant_buffers[data] = Buffer(len(data), Space.CONSTANTS, self._constants_size)
            self.constants += [data, bytes(aligned(len(data)) - len(data))]
            self._constants_size += aligned(len(data))
        return self._constant_buffers[data]

    def use(self, buffers: Sequence[Buffer]) -> None:
        """Advance the clock, and extend the live range of each buffer to the new time."""
        self.time += 1
        for buffer in buffers:
            if buffer.first_use < 0:
                buffer.first_use = self.time
            buffer.last_use = self.time


class _Scope:
    """Makes the steps of one computation, which may write its destinations and its own temporaries, and no more."""

    def __init__(
        self, memory: _Memory, computation: Computation, arguments: Sequence[Buffer], destinations: Sequence[Buffer]
    ) -> None:
        self.steps: list[Step] = []
        self._memory = memory
        self._buffers = dict(zip(computation.parameters, arguments))
        self._writable = set(destinations)
        # For each temporary of this scope: the position of the kernel that first writes it, that kernel, and the value.
        self._born: dict[Buffer, tuple[int, Kernel, Instruction]] = {}
        results = [owner(storage(result)) for result in computation.root.operands]
        occupants = dict(zip(arguments, computation.parameters))
        successors = {result: occupants[home] for result, home in zip(results, destinations) if home in occupants}

        kernels = in_place_order(fuse(computation), successors)
        self._last_use: dict[Instruction, float] = {
            value: position
            for position, kernel in enumerate(kernels)
            for value in [*kernel.outputs, *arrays_read(kernel)]
        }
        self._last_use |= dict.fromkeys(results, math.inf)
        special = {"while": self._while, "conditional": self._conditional, "external-call": self._external_call}
        for position, kernel in enumerate(kernels):
            self._position, self._kernel = position, kernel
            add_steps = special.get(kernel.hero.opcode, self._launch)
            self._buffers.update(zip(kernel.outputs, add_steps()))
        self._deliver(results, destinations)

    def _buffer(self, value: Instruction) -> Buffer:
        value = owner(value)
        if value not in self._buffers:
            memory, is_constant = self._memory, value.opcode == "constant"
            self._buffers[value] = memory.constant(value) if is_constant else memory.temporary(value.array.nbytes)
        return self._buffers[value]

    def _fresh(self, value: Instruction) -> Buffer:
        buffer = self._memory.temporary(value.array.nbytes)
        self._writable.add(buffer)
        self._born[buffer] = self._position, self._kernel, value
        return buffer

    def _is_spent(self, value: Instruction, uses: Counter[Instruction]) -> bool:
        """Return whether the current kernel may overwrite `value`. `uses` counts its reads by that kernel."""
        value = owner(value)
        return self._buffer(value) in self._writable and self._last_use[value] == self._position and uses[value] == 1

    def _taken_over(self, value: Instruction, output: Instruction, uses: Counter[Instruction]) -> Buffer:
        """Return a buffer for `output` that starts out holding `value`: the value's own, or else a copy."""
        if owner(value).opcode == "unwritten":
            return self._fresh(output)
        if self._is_spent(value, uses):
            return self._buffer(value)
        buffer = self._fresh(output)
        self._copy(self._buffer(value), buffer, value.array)
        return buffer

    def _recycled(self, output: Instruction, uses: Counter[Instruction]) -> Buffer:
        """Return the buffer of an input that `output` can overwrite, or else a new one.

        A result of the computation always gets a new buffer, so that `_deliver` can merge that into its destination.
        """
        if self._last_use[output] < math.inf:
            for value in self._kernel.inputs:
                if (
                    self._buffer(value) in self._born
                    and self._is_spent(value, uses)
                    and self._kernel.may_overwrite(value, output)
                ):
                    uses[owner(value)] += 1
                    return self._buffer(value)
        return self._fresh(output)

    def _launch(self) -> list[Buffer]:
        kernel = self._kernel
        updated = [storage(target) for target in kernel.targets]
        uses = Counter(map(owner, [*kernel.inputs, *updated]))
        outputs = [self._taken_over(value, output, uses) for value, output in zip(updated, kernel.outputs)]
        outputs = outputs or [self._recycled(output, uses) for output in kernel.outputs]
        self._emit(Launch(kernel, [*map(self._buffer, kernel.inputs), *outputs]))
        return outputs

    def _while(self) -> list[Buffer]:
        kernel, memory = self._kernel, self._memory
        (condition, body), uses = kernel.hero.calls, Counter(map(owner, kernel.inputs))
        changing = [n for n in range(len(body.parameters)) if not is_invariant(kernel.hero, n)]
        taken = {n: self._taken_over(kernel.inputs[n], kernel.outputs[n], uses) for n in changing}
        state = [taken.get(n) or self._buffer(value) for n, value in enumerate(kernel.inputs)]
        predicate = memory.temporary(1)
        memory.use([*state, predicate])
        test = _Scope(memory, condition, state, [predicate]).steps
        updates = Computation(body.parameters, tuple_of([body.root.operands[n] for n in changing]))
        turn = _Scope(memory, updates, state, [state[n] for n in changing]).steps
        self.steps.append(While(kernel, state, test, predicate, turn))
        memory.use([*state, predicate])
        return state

    def _conditional(self) -> list[Buffer]:
        kernel, memory = self._kernel, self._memory
        (selector, *arguments), uses = map(self._buffer, kernel.inputs), Counter(map(owner, kernel.inputs))
        # A result that some branch makes by updating an argument takes that argument's buffer, if it is free.
        outputs: list[Buffer] = []
        for n, output in enumerate(kernel.outputs):
            origins = [_origin(branch.root.operands[n]) for branch in kernel.hero.calls]
            passed = [kernel.inputs[1 + p.attributes["number"]] for p in origins if p.opcode == "parameter"]
            spent = [value for value in passed if self._is_spent(value, uses)]
            uses.update(map(owner, spent[:1]))
            outputs.append(self._buffer(spent[0]) if spent else self._fresh(output))
        memory.use([selector, *arguments, *outputs])
        branches = [_Scope(memory, branch, arguments, outputs).steps for branch in kernel.hero.calls]
        self.steps.append(Conditional(kernel, selector, arguments, outputs, branches))
        memory.use([selector, *arguments, *outputs])
        return outputs

    def _external_call(self) -> list[Buffer]:
        kernel = self._kernel
        operands, uses = [self._buffer(value) for value in kernel.inputs], Counter(map(owner, kernel.inputs))
        aliases: dict[int, int] = dict(kernel.hero.attributes["aliases"])
        results = []
        for number, output in enumerate(kernel.outputs):
            if number in aliases:
                operands[aliases[number]] = self._taken_over(kernel.inputs[aliases[number]], output, uses)
            results.append(operands[aliases[number]] if number in aliases else self._fresh(output))
        self._memory.use([*operands, *results])
        self.steps.append(ExternalCall(kernel, operands, results))
        return results

    def _deliver(self, results: Sequence[Instruction], destinations: Sequence[Buffer]) -> None:
        """Have each result computed in its destination if that is free in time, and otherwise copy it there."""
        busy: dict[Buffer, tuple[float, Instruction]] = {}
        for value, buffer in self._buffers.items():
            until = self._last_use.get(value, -1)
            if buffer not in busy or until > busy[buffer][0]:
                busy[buffer] = until, value
        moves: dict[Buffer, tuple[Buffer, ArrayShape]] = {}
        for value, destination in zip(results, destinations):
            source = self._buffer(value)
            if source in self._born and not source.merged_into:
                start, kernel, first = self._born[source]
                until, occupant = busy.get(destination, (-1, value))
                if until < start or (until == start and _may_overwrite(kernel, occupant, first)):
                    source.merged_into = destination
            source = source.merged_into or source
            if source is not destination:
                moves[destination] = source, value.array
        self._parallel_copy(moves)

    def _parallel_copy(self, moves: dict[Buffer, tuple[Buffer, ArrayShape]]) -> None:
        """Copy to each destination what its source held before any of the copies."""
        readers = Counter(source for source, _ in moves.values())
        free = [destination for destination in moves if not readers[destination]]
        while moves:
            if not free:  # Only cycles remain, and saving one source in a temporary breaks one.
                destination, (source, shape) = next(iter(moves.items()))
                spare = self._memory.temporary(source.size)
                self._copy(source, spare, shape)
                moves[destination] = spare, shape
                free.append(source)
            destination = free.pop()
            source, shape = moves.pop(destination)
            self._copy(source, destination, shape)
            readers[source] -= 1
            if source in moves and not readers[source]:
                free.append(source)

    def _copy(self, source: Buffer, destination: Buffer, shape: ArrayShape) -> None:
        if shape.size:
            original = parameter(0, ArrayShape(shape.element, (shape.size,)))
            copy = Instruction("copy", original.shape, (original,))
            stage = Stage((shape.size,), members=[copy], cost=1)
            kernel = Kernel([stage], values={copy: [copy]}, inputs=[original], outputs=[copy])
            self._emit(Launch(kernel, [source, destination]))

    def _emit(self, launch: Launch) -> None:
        self._memory.use(launch.buffers)
        self.steps.append(launch)


def _may_overwrite(kernel: Kernel, array: Instruction, output: Instruction) -> bool:
    """Return whether `output` can overwrite `array`, under every name by which `kernel` reads that array."""
    names = [value for value in kernel.inputs if owner(value) is array]
    return bool(names) and all(kernel.may_overwrite(value, output) for value in names)


def _origin(value: Instruction) -> Instruction:
    """Return the value that `value` was made from by updates in place and by loops."""
    while True:
        value = owner(storage(value))
        source = producer(value)
        starts = source.operands if source.opcode == "while" else targets(source)
        if not starts:
            return value
        value = starts[value.attributes.get("index", 0)]
