"""Turns a plan into a program: its kernels, and the function that runs them.

Control flow is native code. A straight run of kernels is a table that the runtime walks, which costs LLVM nothing.
Inside a loop, small kernels are emitted in line and their buffers become locals, so small state stays in registers.

A loader reserves the largest scratch once for each thread. So what only the calling thread can use, which for a long
sort is several times its input, is kept out of that figure and lies at the end of the arena.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from emitters.cpu.context import Context, Share
from emitters.cpu.float_mode import ieee_mode
from emitters.cpu.schedules import cycles, emit_kernel
from emitters.indexing.sizes import aligned
from emitters.kernel.context import kernel_memory
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.memory import Scratch
from emitters.kernel.nested import NestedEmitter
from emitters.kernel.steps import NestedFunctions, StepEmitter, private_buffers
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, Conditional, Launch, Plan, Space, Step, While, launches
from hlokiln.format import abi
from hlokiln.format.abi import Frame

# In cycles: what is worth waking the pool for, worth a thread's claiming, and not worth a call.
_SMALLEST_PARALLEL = 20_000
_SMALLEST_SHARE = 4_000
_LARGEST_IN_LINE = 400
_MOST_IN_LINE = 128

_LARGEST_SPARE_SCRATCH = 1 << 20
"""In bytes, what every thread may be given for the sake of a serial kernel, so that it can stay in a table."""


class _Compiled(NamedTuple):
    function: Function
    tasks: int
    grain: int
    """Zero for a serial kernel."""
    has_scratch_in_arena: bool


class _Entry:
    """The entry function, which finds every buffer through its frame and launches the kernels."""

    def __init__(self, unit: Unit, plan: Plan, parameters: int) -> None:
        b = self.b = unit.define(abi.ENTRY, [POINTER])
        b.function.exported = True
        (self._frame,), self._parameters = b.parameters, parameters
        self._arguments = b.stack(8 * max((len(step.buffers) for step in launches(plan.steps)), default=1))
        self.scratch = b.offset(self._word(Frame.ARENA), aligned(plan.arena_size))

    def address(self, buffer: Buffer) -> Value:
        word, offset = self._place(buffer)
        return self.b.offset(self._word(word), offset)

    def launch_table(self, run: Sequence[tuple[_Compiled, list[Buffer]]]) -> None:
        b, functions, table = self.b, dict[Function, int](), list[int]()
        for kernel, buffers in run:
            table += [functions.setdefault(kernel.function, len(functions)), kernel.tasks, kernel.grain, len(buffers)]
            table += [int(number) for buffer in buffers for number in self._place(buffer.home)]
        tables = b.table(POINTER, list(functions)), b.table(I64, table)
        b.call(self._word(Frame.LAUNCH), self._frame, *tables, b.constant(I64, len(run)), self._arguments)

    def call(self, kernel: _Compiled, buffers: list[Buffer]) -> None:
        """What the runtime does with a serial kernel, but with the arena's scratch."""
        b, zero = self.b, self.b.constant(I64, 0)
        for number, buffer in enumerate(buffers):
            b.store(b.offset(self._arguments, number, POINTER), self.address(buffer.home))
        b.store(self.scratch, zero)  # For `Scratch.remembered`.
        b.call(kernel.function, self._arguments, zero, b.constant(I64, kernel.tasks), self.scratch)

    def _word(self, number: int) -> Value:
        return self.b.load_invariant(self.b.offset(self._frame, number, POINTER), POINTER)

    def _place(self, buffer: Buffer) -> tuple[int, int]:
        """A word of the frame, and an offset from the address in it."""
        if buffer.space in (Space.PARAMETER, Space.RESULT):
            return len(Frame) + buffer.place + self._parameters * (buffer.space is Space.RESULT), 0
        return Frame.ARENA if buffer.space is Space.ARENA else Frame.CONSTANTS, buffer.place


class Program:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.scratch_per_thread = aligned(1)
        self.scratch_in_arena = 0
        self.kernels: dict[Hashable, _Compiled] = {}
        self._nested = NestedFunctions(unit, self._emit_in_line)

    def emit_entry(self, plan: Plan, parameters: int) -> None:
        entry = _Entry(self.unit, plan, parameters)
        small = (step for step in _in_loops(plan.steps) if cycles(step.kernel, self.unit.machine) <= _LARGEST_IN_LINE)
        in_line = {id(step) for step in itertools.islice(small, _MOST_IN_LINE)}
        steps = StepEmitter(entry.b, entry.scratch, entry.address, self._emit_in_line, partial(self._launch, entry))
        with ieee_mode(entry.b):
            steps.run(plan.steps, in_line, private_buffers(plan, in_line))
        self.scratch_in_arena = max(self.scratch_in_arena, steps.scratch_size)

    def _launch(self, entry: _Entry, run: Sequence[Launch]) -> None:
        compiled = [(self._compile(step.kernel), step.buffers) for step in run]
        for is_direct, group in itertools.groupby(compiled, lambda launch: launch[0].has_scratch_in_arena):
            if is_direct:
                for kernel, buffers in group:
                    entry.call(kernel, buffers)
            else:
                entry.launch_table(list(group))

    def _compile(self, kernel: Kernel) -> _Compiled:
        if kernel.key not in self.kernels:
            b = self.unit.define(f"kernel.{len(self.kernels)}", [POINTER, I64, I64, POINTER])
            buffers, begin, end, scratch = b.parameters
            count = len(kernel.inputs) + len(kernel.outputs)
            pointers = [b.load_invariant(b.offset(buffers, number, POINTER), POINTER) for number in range(count)]
            work = cycles(kernel, b.machine)
            share = Share(begin, end) if work >= _SMALLEST_PARALLEL else None
            tasks, scratch_size = self._emit(b, kernel, pointers, scratch, share, unrolls=False)
            grain = math.ceil(_SMALLEST_SHARE * tasks / work) if share and tasks > 1 else 0
            in_arena = not grain and scratch_size > _LARGEST_SPARE_SCRATCH
            if in_arena:
                self.scratch_in_arena = max(self.scratch_in_arena, scratch_size)
            else:
                self.scratch_per_thread = max(self.scratch_per_thread, scratch_size)
            self.kernels[kernel.key] = _Compiled(b.function, tasks, grain, in_arena)
        return self.kernels[kernel.key]

    def _emit(
        self,
        b: Builder,
        kernel: Kernel,
        pointers: Sequence[Value],
        scratch_pointer: Value,
        share: Share | None,
        unrolls: bool,
    ) -> tuple[int, int]:
        """Emit a kernel where `b` stands. Returns its number of tasks and the bytes of scratch that it needs."""
        self._nested.prepare(kernel)
        scratch = Scratch(scratch_pointer)
        with b.block() as region:
            memory = kernel_memory(kernel, pointers, region)
            nested = NestedEmitter(b, scratch, self._nested.function)
            tasks = emit_kernel(Context(b, kernel, memory, scratch, nested, share, unrolls))
        return tasks, scratch.size

    def _emit_in_line(self, b: Builder, kernel: Kernel, pointers: Sequence[Value], scratch: Value) -> int:
        return self._emit(b, kernel, pointers, scratch, None, unrolls=True)[1]


def _in_loops(steps: list[Step]) -> Iterator[Launch]:
    """The launches that may repeat."""
    for step in steps:
        if isinstance(step, While):
            yield from launches([step])
        elif isinstance(step, Conditional):
            yield from _in_loops([inner for branch in step.branches for inner in branch])
