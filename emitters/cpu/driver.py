"""Emits the functions of a program: one for each kernel that is launched, and the entry function that runs them.

The plan's loops and branches become native control flow. A launch takes one of two forms:

- Most launches are rows of a constant table that the runtime walks, so a long run of them gives LLVM no code to
  compile. The runtime shares the larger kernels among the pool's threads.
- A small kernel inside a loop is emitted in line. Buffers that only such kernels touch become local variables, so a
  loop's small state stays in registers.

The loader gives every thread as much scratch as the neediest parallel kernel takes. A serial kernel uses the calling
thread's share if that is enough. Otherwise its scratch is at the end of the arena, as is that of a kernel in line.
"""

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from emitters.cpu.context import CpuContext, TaskRange
from emitters.cpu.float_mode import enter_ieee_mode
from emitters.cpu.host import HostCalls
from emitters.cpu.launch_tables import KERNELS, LaunchTables
from emitters.cpu.schedules import emit_kernel, estimate_cycles
from emitters.indexing.sizes import aligned, ceil_power_of_two
from emitters.kernel.context import kernel_memory
from emitters.kernel.ir.builder import Builder, Unit, Value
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
_FEWEST_ARGUMENTS = 64
_SMALL_SCRATCH_BYTES = 32 << 10
"""A thread's share may grow to this size for a serial kernel, so that a small module needs no arena."""


class KernelFunction(NamedTuple):
    """What is needed to launch a kernel."""

    name: str
    tasks: int
    grain: int
    """The fewest tasks that a thread claims at a time, or zero if the kernel runs on the calling thread alone."""
    scratch: int
    """The bytes of scratch that each of its threads needs."""

    def facts(self) -> dict[str, int]:
        return {"tasks": self.tasks, "grain": self.grain, "scratch": self.scratch}


class Entry(NamedTuple):
    """The unit of a program's entry function, and what that function needs in order to run."""

    unit: Unit
    tables: LaunchTables
    scratch_per_thread: int
    scratch_in_arena: int
    imports: list[Import] | None
    """The imports of a hosted program, or None if the program has no hosted entry."""


def emit_kernel_function(unit: Unit, name: str, kernel: Kernel) -> KernelFunction:
    """Emit a kernel as a function that the runtime can launch."""
    b = unit.define(name, [POINTER, I64, I64, POINTER])
    b.function.exported = True
    buffers, begin, end, scratch = b.parameters
    count = len(kernel.inputs) + len(kernel.outputs)
    pointers = [b.load_invariant(b.offset(buffers, number, POINTER), POINTER) for number in range(count)]
    cycles = estimate_cycles(kernel, b.machine)
    task_range = TaskRange(begin, end) if cycles >= _MIN_PARALLEL_CYCLES else None
    tasks, scratch_size = _KernelEmitter(unit).emit(b, kernel, pointers, scratch, task_range, unrolls_tiny_loops=False)
    grain = math.ceil(_MIN_CLAIM_CYCLES * tasks / cycles) if task_range and tasks > 1 else 0
    return KernelFunction(name, tasks, grain, scratch_size)


def emit_entry(
    unit: Unit, plan: Plan, parameters: int, in_line: Container[int], functions: Mapping[Hashable, KernelFunction]
) -> Entry:
    """Emit the function that runs `plan`, for an entry computation with that many `parameters`.

    `in_line` holds the `id` of each launch to emit in line, and `functions` has the other kernels by their keys.
    """
    per_thread = max([aligned(1), *(function.scratch for function in functions.values() if function.grain)])
    serial = max([0, *(function.scratch for function in functions.values() if not function.grain)])
    if serial <= max(per_thread, _SMALL_SCRATCH_BYTES):
        per_thread, serial = max(per_thread, serial), 0
    entry = _EntryFunction(unit, plan, parameters, functions, has_serial_scratch=serial > 0)
    steps = StepEmitter(entry.b, entry.scratch, entry.address, _KernelEmitter(unit).in_line, entry.launch, entry.host)
    steps.run(plan.steps, in_line, private_buffers(plan, in_line))
    entry.finish()
    imports = list(entry.host.imports) if entry.host else None
    return Entry(unit, entry.tables, per_thread, max(serial, steps.scratch_size), imports)


class _EntryFunction:
    """The entry function, which finds every buffer through its frame and launches the kernels."""

    def __init__(
        self,
        unit: Unit,
        plan: Plan,
        parameters: int,
        functions: Mapping[Hashable, KernelFunction],
        has_serial_scratch: bool,
    ) -> None:
        calls = [step for step in walk(plan.steps) if isinstance(step, ExternalCall)]
        is_hosted = bool(calls) or any(isinstance(step, While) for step in walk(plan.steps))
        b = self.b = _define_hosted_entry(unit) if is_hosted else unit.define(abi.ENTRY, [POINTER])
        b.function.exported = True
        self._frame = b.parameters[0]
        self._parameters, self._functions = parameters, functions
        self.tables = LaunchTables()
        # Every launch passes the addresses of its buffers in this one array. Its size is rounded up, so that the
        # function's text is the same in more modules.
        passed = [*(step.buffers for step in launches(plan.steps)), *(step.passed for step in calls)]
        self._arguments = b.stack(8 * ceil_power_of_two(max([_FEWEST_ARGUMENTS, *map(len, passed)])))
        self.scratch = b.offset(self._frame_word(Frame.ARENA), aligned(plan.arena_size))
        self._serial_scratch = self.scratch if has_serial_scratch else self._frame_word(Frame.SCRATCH)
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

    def launch(self, run: Sequence[Launch]) -> None:
        """Emit a run of launches as a table, in the format that `runtime.py` describes, and a call to run it."""
        b, table = self.b, self.b.address_of(self.tables.add([self._row(step) for step in run]))
        count, rows = b.load_invariant(table, I64), b.offset(table, 1, I64)
        arguments = b.address_of(KERNELS), rows, count, self._arguments, self._serial_scratch
        b.call(self._frame_word(Frame.LAUNCH), self._frame, *arguments)

    def _row(self, step: Launch) -> list[int]:
        kernel = self._functions[step.kernel.key]
        places = (int(word) for buffer in step.buffers for word in self._locate(buffer.home))
        return [self.tables.number_of(kernel.name), kernel.tasks, kernel.grain, len(step.buffers), *places]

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


class _KernelEmitter:
    """Emits kernels into the functions of one unit."""

    def __init__(self, unit: Unit) -> None:
        self._nested = NestedFunctions(unit, self.in_line)

    def emit(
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

    def in_line(self, b: Builder, kernel: Kernel, pointers: Sequence[Value], scratch: Value) -> int:
        """Emit a whole kernel as serial code in another function, and return its bytes of scratch."""
        _, scratch_size = self.emit(b, kernel, pointers, scratch, None, unrolls_tiny_loops=True)
        return scratch_size
