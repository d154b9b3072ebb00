"""Emits the steps of a plan as native control flow, and nested computations as plain functions.

`StepEmitter` turns a plan's loops and conditionals into loops and branches of one function. Each launch is either
emitted inline, as serial code in that function, or handed to the target to run as a kernel of its own.

`NestedFunctions` builds on it for the nested computations that `nested.py` cannot inline, such as a reducer that
contains a loop. Such a computation is planned like a small module, and all of its launches are emitted inline.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeAlias

from emitters.hlo.module import Computation
from emitters.hlo.shapes import PRED
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import POINTER, U8, U64, VOID
from emitters.kernel.locals import LARGEST_LOCAL, allocate_local, copy_local
from emitters.kernel.nested import SLOT_BYTES, is_inlined
from emitters.planning.buffers import assign_buffers
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, Conditional, ExternalCall, Launch, Plan, Space, Step, While, launches

EmitInline: TypeAlias = Callable[[Builder, Kernel, Sequence[Value], Value], int]
"""A target's function that emits a whole kernel as serial code at the builder's position.

It takes the addresses of the kernel's buffers and of its scratch, and returns the bytes of scratch that it used.
"""

_STEPS_BETWEEN_FENCES = 32
"""LLVM takes quadratic time to reorder a long run of stores. A compiler fence ends the run at no cost."""


class HostEmitter(Protocol):
    """Emits the calls that a CPU's entry function makes to the process that hosts it."""

    def call(self, step: ExternalCall, addresses: Sequence[Value]) -> None:
        """Emit a call of an import, on the buffers at `addresses`."""

    def start_turn(self, loop: While) -> None:
        """Emit the start of a loop's body, where the host may stop the loop."""


class StepEmitter:
    """Emits the steps of a plan into the function that `b` is building.

    `address` returns the address of a buffer. `emit` emits a launch inline, and `launch` emits each run of consecutive
    launches that are not inlined. Afterwards `scratch_size` is the most scratch that any inlined kernel uses.
    """

    def __init__(
        self,
        b: Builder,
        scratch: Value,
        address: Callable[[Buffer], Value],
        emit: EmitInline,
        launch: Callable[[Sequence[Launch]], None] | None = None,
        host: HostEmitter | None = None,
    ) -> None:
        self._host = host
        self._b, self._scratch, self._address, self._emit, self._launch = b, scratch, address, emit, launch
        self._inlined: Container[int] = ()
        self._locals: dict[Buffer, Value] = {}
        self.scratch_size = 0

    def run(self, steps: list[Step], inlined: Container[int], private: Iterable[Buffer]) -> None:
        """Emit `steps`. `inlined` holds the `id` of each launch to emit inline.

        The `private` buffers are used only by inlined launches, so the small ones among them are moved to the stack.
        """
        self._inlined = inlined
        self._locals = {
            buffer: allocate_local(self._b, buffer.size) for buffer in private if buffer.size <= LARGEST_LOCAL
        }
        self._steps(steps)

    def _pointer(self, buffer: Buffer) -> Value:
        return self._locals[buffer.home] if buffer.home in self._locals else self._address(buffer.home)

    def _steps(self, steps: list[Step]) -> None:
        for is_left_to_target, run in itertools.groupby(steps, self._is_left_to_target):
            if is_left_to_target:
                assert self._launch
                self._launch([step for step in run if isinstance(step, Launch)])
            else:
                for count, step in enumerate(run, 1):
                    self._step(step)
                    if count % _STEPS_BETWEEN_FENCES == 0 and not self._b.machine.is_gpu:
                        self._b.effect("fence", VOID)

    def _is_left_to_target(self, step: Step) -> bool:
        return isinstance(step, Launch) and id(step) not in self._inlined

    def _step(self, step: Step) -> None:
        b = self._b
        if isinstance(step, Launch):
            pointers = [self._pointer(buffer) for buffer in step.buffers]
            self.scratch_size = max(self.scratch_size, self._emit(b, step.kernel, pointers, self._scratch))
        elif isinstance(step, While):
            with self._state_in_locals(step), b.forever():
                self._steps(step.condition)
                b.leave_if(b.load(self._pointer(step.predicate), U8).eq(0))
                if self._host:
                    self._host.start_turn(step)
                self._steps(step.body)
        elif isinstance(step, Conditional):
            self._conditional(step)
        else:
            assert self._host, "the verifier allows an external call only in the entry's own control flow"
            self._host.call(step, [self._pointer(buffer) for buffer in step.passed])

    @contextmanager
    def _state_in_locals(self, loop: While) -> Iterator[None]:
        """Move to the stack, while a loop runs, the small arrays of its state that only its inlined launches use."""
        inner = list(launches([loop]))
        shared = {buffer.home for step in inner if id(step) not in self._inlined for buffer in step.buffers}
        written = {buffer.home for step in inner for buffer in step.buffers[len(step.kernel.inputs) :]}
        moved = {
            home: allocate_local(self._b, home.size)
            for home in dict.fromkeys(buffer.home for buffer in loop.state)
            if home in written and home.size <= LARGEST_LOCAL and home not in shared and home not in self._locals
        }
        for home, local in moved.items():
            copy_local(self._address(home), local, home.size)
        self._locals |= moved
        yield
        for home in moved:
            copy_local(self._locals.pop(home), self._address(home), home.size)

    def _conditional(self, step: Conditional) -> None:
        """Emit a conditional as a binary search for the number of the chosen branch."""
        b = self._b
        selector = b.load(self._pointer(step.selector), formats.memory_type(step.element))
        # True picks the first branch. A negative integer is huge when unsigned, so any out of range picks the last.
        chosen = selector.eq(0).to(U64) if step.element is PRED else b.minimum(selector.to(U64), len(step.branches) - 1)

        def search(first: int, end: int) -> None:
            if end - first == 1:
                self._steps(step.branches[first])
                return
            middle = (first + end) // 2
            with b.when(chosen < middle):
                search(first, middle)
            with b.otherwise():
                search(middle, end)

        search(0, len(step.branches))


def private_buffers(plan: Plan, inlined: Container[int]) -> list[Buffer]:
    """Return the arena buffers that are used only by the launches whose `id` is in `inlined`."""
    steps = list(launches(plan.steps))
    shared = {buffer.home for step in steps if id(step) not in inlined for buffer in step.buffers}
    homes = dict.fromkeys(buffer.home for step in steps for buffer in step.buffers)
    return [buffer for buffer in homes if buffer.space is Space.ARENA and buffer not in shared]


class NestedFunctions:
    """Emits each nested computation that cannot be inlined as a function of the unit, once."""

    def __init__(self, unit: Unit, emit: EmitInline) -> None:
        self._unit, self._emit = unit, emit
        self._functions: dict[Computation, tuple[Function, int]] = {}

    def prepare(self, kernel: Kernel) -> None:
        """Emit the functions that `kernel` calls, ahead of the kernel itself.

        Emitting one on demand, from deep inside the elemental emitter's recursion, could overflow Python's stack.
        """
        for callee in [callee for instruction in kernel.body() for callee in instruction.calls]:
            if not is_inlined(callee):
                self.function(callee)

    def function(self, computation: Computation) -> tuple[Function, int]:
        """Return `computation` as a function `f(parameters, results, scratch)`, and the bytes of scratch it needs.

        The scratch holds the computation's own arena, followed by the scratch of its kernels.
        """
        if computation not in self._functions:
            plan = assign_buffers(computation, {})
            b = self._unit.define(f"nested.{len(self._unit.functions)}", [POINTER] * 3)
            parameters, results, scratch = b.parameters

            def address(buffer: Buffer) -> Value:
                if buffer.space in (Space.PARAMETER, Space.RESULT):
                    return b.offset(
                        parameters if buffer.space is Space.PARAMETER else results, SLOT_BYTES * buffer.place
                    )
                return b.offset(scratch if buffer.space is Space.ARENA else constants, buffer.place)

            constants = b.table(U64, list(memoryview(plan.constants).cast("Q")))
            every_launch = {id(step) for step in launches(plan.steps)}
            body = StepEmitter(b, b.offset(scratch, plan.arena_size), address, self._emit)
            body.run(plan.steps, every_launch, private_buffers(plan, every_launch))
            self._functions[computation] = b.function, plan.arena_size + body.scratch_size
        return self._functions[computation]
