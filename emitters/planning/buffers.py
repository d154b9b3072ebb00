"""Buffer assignment: gives every stored value its memory, and copies only where sharing would be wrong.

An update in place, or a loop's state, takes over its operand's buffer if nothing reads the operand later. A
computation's results have destinations: the caller's arrays, or the loop's state. A result is computed straight into
its destination if that is free by then; what is left over is a parallel copy at the end.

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
from emitters.planning.plan import Buffer, Conditional, Launch, Plan, Space, Step, While
from emitters.planning.roots import is_invariant, owner, producer, storage, targets
from hlokiln.errors import ModuleTooLarge


def assign_buffers(entry: Computation, aliases: Mapping[int, int]) -> Plan:
    """`aliases` maps a parameter to the result whose memory it arrives in."""
    results = [Buffer(value.array.nbytes, Space.RESULT, n) for n, value in enumerate(entry.root.operands)]
    arguments = [
        results[aliases[n]] if n in aliases else Buffer(value.array.nbytes, Space.PARAMETER, n)
        for n, value in enumerate(entry.parameters)
    ]
    program, taken = _Program(), set(aliases.values())
    steps = _Scope(program, entry, arguments, results).steps
    arena.borrow([result for n, result in enumerate(results) if n not in taken], program.temporaries)
    size = arena.pack(buffer for buffer in program.temporaries if not buffer.merged_into)
    if size > limits.ARENA_BYTES:
        raise ModuleTooLarge(f"the module's intermediate arrays take {size} bytes; the limit is {limits.ARENA_BYTES}")
    return Plan(steps, b"".join(program.constants), size)


class _Program:
    """What all scopes share: the clock that live ranges are measured by, the temporaries and the constants."""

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
        self.time += 1
        for buffer in buffers:
            if buffer.first_use < 0:
                buffer.first_use = self.time
            buffer.last_use = self.time


class _Scope:
    """One computation's steps. It may write its destinations and its own temporaries, and nothing else."""

    def __init__(
        self, program: _Program, computation: Computation, arguments: Sequence[Buffer], destinations: Sequence[Buffer]
    ) -> None:
        self.steps: list[Step] = []
        self._program = program
        self._buffers = dict(zip(computation.parameters, arguments))
        self._writable = set(destinations)
        # For each of this scope's temporaries: the position and the kernel that first write it, and with what.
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
        control_flow = {"while": self._while, "conditional": self._conditional}
        for position, kernel in enumerate(kernels):
            self._position, self._kernel = position, kernel
            add_steps = control_flow.get(kernel.hero.opcode, self._launch)
            self._buffers.update(zip(kernel.outputs, add_steps()))
        self._deliver(results, destinations)

    def _buffer(self, value: Instruction) -> Buffer:
        value = owner(value)
        if value not in self._buffers:
            self._buffers[value] = self._program.constant(value)
        return self._buffers[value]

    def _fresh(self, value: Instruction) -> Buffer:
        buffer = self._program.temporary(value.array.nbytes)
        self._writable.add(buffer)
        self._born[buffer] = self._position, self._kernel, value
        return buffer

    def _is_spent(self, value: Instruction, uses: Counter[Instruction]) -> bool:
        """Whether the current kernel may overwrite `value`."""
        value = owner(value)
        return self._buffer(value) in self._writable and self._last_use[value] == self._position and uses[value] == 1

    def _taken_over(self, value: Instruction, output: Instruction, uses: Counter[Instruction]) -> Buffer:
        """A buffer for `output` that holds `value` to begin with."""
        if self._is_spent(value, uses):
            return self._buffer(value)
        buffer = self._fresh(output)
        self._copy(self._buffer(value), buffer, value.array)
        return buffer

    def _recycled(self, output: Instruction, uses: Counter[Instruction]) -> Buffer:
        """The buffer of an input that `output` can overwrite, or a new one. A result waits for its destination."""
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
        kernel, program = self._kernel, self._program
        (condition, body), uses = kernel.hero.calls, Counter(map(owner, kernel.inputs))
        changing = [n for n in range(len(body.parameters)) if not is_invariant(kernel.hero, n)]
        state = [self._buffer(value) for value in kernel.inputs]
        for n in changing:
            state[n] = self._taken_over(kernel.inputs[n], kernel.outputs[n], uses)
        predicate = program.temporary(1)
        program.use([*state, predicate])
        test = _Scope(program, condition, state, [predicate]).steps
        updates = Computation(body.parameters, tuple_of([body.root.operands[n] for n in changing]))
        self.steps.append(While(test, predicate, _Scope(program, updates, state, [state[n] for n in changing]).steps))
        program.use([*state, predicate])
        return state

    def _conditional(self) -> list[Buffer]:
        kernel, program = self._kernel, self._program
        (selector, *arguments), uses = map(self._buffer, kernel.inputs), Counter(map(owner, kernel.inputs))
        outputs: list[Buffer] = []
        for n, output in enumerate(kernel.outputs):
            origins = [_origin(branch.root.operands[n]) for branch in kernel.hero.calls]
            passed = [kernel.inputs[1 + p.attributes["number"]] for p in origins if p.opcode == "parameter"]
            spent = [value for value in passed if self._is_spent(value, uses)]
            uses.update(map(owner, spent[:1]))
            outputs.append(self._buffer(spent[0]) if spent else self._fresh(output))
        program.use([selector, *arguments, *outputs])
        branches = [_Scope(program, branch, arguments, outputs).steps for branch in kernel.hero.calls]
        self.steps.append(Conditional(selector, kernel.inputs[0].array.element, branches))
        program.use([selector, *arguments, *outputs])
        return outputs

    def _deliver(self, results: Sequence[Instruction], destinations: Sequence[Buffer]) -> None:
        """Has each result computed in its destination, if that is free in time, and otherwise copies it there."""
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
            if not free:  # Only cycles remain: set one source aside.
                destination, (source, shape) = next(iter(moves.items()))
                spare = self._program.temporary(source.size)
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
        self._program.use(launch.buffers)
        self.steps.append(launch)


def _may_overwrite(kernel: Kernel, array: Instruction, output: Instruction) -> bool:
    """Return whether `output` can overwrite `array`, under every name by which `kernel` reads that array."""
    names = [value for value in kernel.inputs if owner(value) is array]
    return bool(names) and all(kernel.may_overwrite(value, output) for value in names)


def _origin(value: Instruction) -> Instruction:
    """The value that `value` is an updated version of."""
    while True:
        value = owner(storage(value))
        source = producer(value)
        starts = source.operands if source.opcode == "while" else targets(source)
        if not starts:
            return value
        value = starts[value.attributes.get("index", 0)]
