"""Turns a plan into a program: a function for each distinct kernel, and the entry function that runs them.

The plan's loops and branches become native control flow. A launch takes one of three forms:

- Most launches are rows of a constant table that the runtime walks, so a long run of them gives LLVM no code to
  compile. The runtime shares the larger kernels among the pool's threads.
- A small kernel inside a loop is emitted in line. Buffers that only such kernels touch become local variables, so a
  loop's small state stays in registers.
- A serial kernel that needs a large scratch is called directly, with scratch at the end of the arena. The loader gives
  every thread as much scratch as the neediest kernel in any table, and a long sort needs several times its input.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from emitters.cpu.context import CpuContext, TaskRange
from emitters.cpu.float_mode import enter_ieee_mode
from emitters.cpu.host import HostCalls
from emitters.cpu.in_line import launches_in_line
from emitters.cpu.schedules import emit_kernel, estimate_cycles
from emitters.indexing.sizes import aligned
from emitters.kernel.context import kernel_memory
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.memory import Scratch
from emitters.kernel.nested import NestedEmitter
from emitters.kernel.steps import NestedFunctions, StepEmitter, private_buffers
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, ExternalCall, Launch, Plan, Space, While, launches, walk
from hlokiln.format import abi
from hlokiln.format.abi import Frame
from hlokiln.format.imports import Import

_MIN_PARALLEL_CYCLES = 20_000
"""A kernel that takes fewer cycles is not worth waking the pool for."""
_MIN_CLAIM_CYCLES = 4_000
"""A thread claims at least this many cycles of work at a time, so that claiming is a small part of its time."""
_MAX_SERIAL_SCRATCH_BYTES = 1 << 20
"""A serial kernel that needs more scratch takes it from the arena, so that it is not reserved for every thread."""


class _KernelFunction(NamedTuple):
    """A kernel's emitted function, and what is needed to launch it."""

    function: Function
    tasks: int
    grain: int
    """The fewest tasks that a thread claims at a time, or zero if the kernel runs on the calling thread alone."""
    has_scratch_in_arena: bool


class _EntryFunction:
    """The entry function, which finds every buffer through its frame and launches the kernels."""

    def __init__(self, unit: Unit, plan: Plan, parameters: int) -> None:
        calls = [step for step in walk(plan.steps) if isinstance(step, ExternalCall)]
        is_hosted = bool(calls) or any(isinstance(step, While) for step in walk(plan.steps))
        b = self.b = _define_hosted_entry(unit) if is_hosted else unit.define(abi.ENTRY, [POINTER])
        b.function.exported = True
        self._frame = b.parameters[0]
        self._parameters = parameters
        # Every launch passes the addresses of its buffers in this one array.
        passed = [*(step.buffers for step in launches(plan.steps)), *(step.passed for step in calls)]
        self._arguments = b.stack(8 * max([1, *map(len, passed)]))
        self.scratch = b.offset(self._frame_word(Frame.ARENA), aligned(plan.arena_size))
        self._restore_float_mode = enter_ieee_mode(b)
        pool = partial(self._frame_word, Frame.POOL)
        self.host = HostCalls(b.parameters[1], self._arguments, self._restore_float_mode, pool) if is_hosted else None

    def finish(self) -> None:
        self._restore_float_mode()
        if self.host:
            self.b.ret(self.b.constant(I64, 0))

    def address(self, buffer: Buffer) -> Value:
        word, offset = self._locate(buffer)
        return self.b.offset(self._frame_word(word), offset)

    def launch_table(self, run: Sequence[tuple[_KernelFunction, list[Buffer]]]) -> None:
        """Emit a run of launches as a table, in the format that `runtime.py` describes, and a call to run it."""
        b = self.b
        numbers: dict[Function, int] = {}
        table: list[int] = []
        for kernel, buffers in run:
            number = numbers.setdefault(kernel.function, len(numbers))
            table += [number, kernel.tasks, kernel.grain, len(buffers)]
            for buffer in buffers:
                word, offset = self._locate(buffer.home)
                table += [int(word), offset]
        functions, rows = b.table(POINTER, list(numbers)), b.table(I64, table)
        b.call(self._frame_word(Frame.LAUNCH), self._frame, functions, rows, b.constant(I64, len(run)), self._arguments)

    def call(self, kernel: _KernelFunction, buffers: list[Buffer]) -> None:
        """Emit a direct call of a serial kernel, as the runtime would make it, but with the arena's scratch."""
        b, zero = self.b, self.b.constant(I64, 0)
        for number, buffer in enumerate(buffers):
            b.store(b.offset(self._arguments, number, POINTER), self.address(buffer.home))
        b.store(self.scratch, zero)  # A kernel may rely on the first word being zero when a launch starts.
        b.call(kernel.function, self._arguments, zero, b.constant(I64, kernel.tasks), self.scratch)

    def _frame_word(self, number: int) -> Value:
        return self.b.load_invariant(self.b.offset(self._frame, number, POINTER), POINTER)

    def _locate(self, buffer: Buffer) -> tuple[int, int]:
        """Return the word of the frame that holds a buffer's base address, and its offset from there in bytes."""
        if buffer.space is Space.PARAMETER:
            return len(Frame) + buffer.place, 0
        if buffer.space is Space.RESULT:
            return len(Frame) + self._parameters + buffer.place, 0
        return Frame.ARENA if buffer.space is Space.ARENA else Frame.CONSTANTS, buffer.place


def _define_hosted_entry(unit: Unit) -> Builder:
    """Start the hosted entry function, and emit the plain one, which calls it with no host."""
    hosted, plain = unit.define(abi.HOSTED_ENTRY, [POINTER, POINTER], I64), unit.define(abi.ENTRY, [POINTER])
    plain.function.exported = True
    plain.call(hosted.function, plain.parameters[0], plain.constant(POINTER, 0))
    return hosted


class ProgramEmitter:
    """Emits a plan's entry function and kernels into a unit, and records how many bytes of scratch they need."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.scratch_per_thread = aligned(1)
        self.scratch_in_arena = 0
        self.imports: list[Import] | None = None
        """The imports of a hosted program, or None if the program has no hosted entry."""
        self.kernels: dict[Hashable, _KernelFunction] = {}
        self._nested = NestedFunctions(unit, self._emit_in_line)

    def emit_entry(self, plan: Plan, parameters: int) -> None:
        entry = _EntryFunction(self.unit, plan, parameters)
        in_line = launches_in_line(plan.steps, self.unit.machine)
        launch = partial(self._launch, entry)
        steps = StepEmitter(entry.b, entry.scratch, entry.address, self._emit_in_line, launch, entry.host)
        steps.run(plan.steps, in_line, private_buffers(plan, in_line))
        entry.finish()
        self.imports = list(entry.host.imports) if entry.host else None
        self.scratch_in_arena = max(self.scratch_in_arena, steps.scratch_size)

    def _launch(self, entry: _EntryFunction, run: Sequence[Launch]) -> None:
        """Emit consecutive launches as tables, with direct calls between them for the kernels that need those."""
        compiled = [(self._function_for(step.kernel), step.buffers) for step in run]
        for is_called_directly, group in itertools.groupby(compiled, lambda launch: launch[0].has_scratch_in_arena):
            if is_called_directly:
                for kernel, buffers in group:
                    entry.call(kernel, buffers)
            else:
                entry.launch_table(list(group))

    def _function_for(self, kernel: Kernel) -> _KernelFunction:
        """Return a kernel's function, emitting it unless an equal kernel already has one."""
        if kernel.key not in self.kernels:
            b = self.unit.define(f"kernel.{len(self.kernels)}", [POINTER, I64, I64, POINTER])
            buffers, begin, end, scratch = b.parameters
            count = len(kernel.inputs) + len(kernel.outputs)
            pointers = [b.load_invariant(b.offset(buffers, number, POINTER), POINTER) for number in range(count)]
            cycles = estimate_cycles(kernel, b.machine)
            task_range = TaskRange(begin, end) if cycles >= _MIN_PARALLEL_CYCLES else None
            tasks, scratch_size = self._emit(b, kernel, pointers, scratch, task_range, unrolls_tiny_loops=False)
            grain = math.ceil(_MIN_CLAIM_CYCLES * tasks / cycles) if task_range and tasks > 1 else 0
            in_arena = not grain and scratch_size > _MAX_SERIAL_SCRATCH_BYTES
            if in_arena:
                self.scratch_in_arena = max(self.scratch_in_arena, scratch_size)
            else:
                self.scratch_per_thread = max(self.scratch_per_thread, scratch_size)
            self.kernels[kernel.key] = _KernelFunction(b.function, tasks, grain, in_arena)
        return self.kernels[kernel.key]

    def _emit(
        self,
        b: Builder,
        kernel: Kernel,
        pointers: Sequence[Value],
        scratch_pointer: Value,
        task_range: TaskRange | None,
        unrolls_tiny_loops: bool,
    ) -> tuple[int, int]:
        """Emit a kernel at the builder's position, and return its number of tasks and its bytes of scratch."""
        self._nested.prepare(kernel)
        scratch = Scratch(scratch_pointer)
        with b.block() as region:
            memory = kernel_memory(kernel, pointers, region)
            nested = NestedEmitter(b, scratch, self._nested.function)
            tasks = emit_kernel(CpuContext(b, kernel, memory, scratch, nested, task_range, unrolls_tiny_loops))
        return tasks, scratch.size

    def _emit_in_line(self, b: Builder, kernel: Kernel, pointers: Sequence[Value], scratch: Value) -> int:
        """Emit a whole kernel as serial code in another function, and return its bytes of scratch."""
        _, scratch_size = self._emit(b, kernel, pointers, scratch, None, unrolls_tiny_loops=True)
        return scratch_size
