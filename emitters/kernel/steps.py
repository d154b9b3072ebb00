"""A plan's steps as native control flow in one function, and nested computations as functions made that way."""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeAlias

from emitters.hlo.module import Computation
from emitters.hlo.shapes import PRED
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import POINTER, U8, U64
from emitters.kernel.nested import SLOT, is_inlined
from emitters.planning.buffers import assign_buffers
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, Conditional, Launch, Plan, Space, Step, While, launches

InLine: TypeAlias = Callable[[Builder, Kernel, Sequence[Value], Value], int]
"""A target's way to emit a whole kernel for one thread, given its buffers and its scratch. Gives the scratch's size."""

_LARGEST_LOCAL = 256  # Bytes.


class StepEmitter:
    """`emit` puts a kernel in line. `launch` takes each straight run of the launches that are not."""

    def __init__(
        self,
        b: Builder,
        scratch: Value,
        address: Callable[[Buffer], Value],
        emit: InLine,
        launch: Callable[[Sequence[Launch]], None] | None = None,
    ) -> None:
        self._b, self._scratch, self._address, self._emit, self._launch = b, scratch, address, emit, launch
        self._in_line: Container[int] = ()
        self._locals: dict[Buffer, Value] = {}
        self.scratch_size = 0

    def run(self, steps: list[Step], in_line: Container[int], private: Iterable[Buffer]) -> None:
        """`in_line` has the ids of the launches to emit here. The small `private` buffers become locals."""
        self._in_line = in_line
        self._locals = {buffer: self._b.stack(buffer.size) for buffer in private if buffer.size <= _LARGEST_LOCAL}
        self._steps(steps)

    def _pointer(self, buffer: Buffer) -> Value:
        return self._locals[buffer.home] if buffer.home in self._locals else self._address(buffer.home)

    def _steps(self, steps: list[Step]) -> None:
        for is_tabled, run in itertools.groupby(steps, self._is_tabled):
            if is_tabled:
                assert self._launch
                self._launch([step for step in run if isinstance(step, Launch)])
            else:
                for step in run:
                    self._step(step)

    def _is_tabled(self, step: Step) -> bool:
        return isinstance(step, Launch) and id(step) not in self._in_line

    def _step(self, step: Step) -> None:
        b = self._b
        if isinstance(step, Launch):
            pointers = [self._pointer(buffer) for buffer in step.buffers]
            self.scratch_size = max(self.scratch_size, self._emit(b, step.kernel, pointers, self._scratch))
        elif isinstance(step, While):
            with b.forever():
                self._steps(step.condition)
                b.leave_if(b.load(self._pointer(step.predicate), U8).eq(0))
                self._steps(step.body)
        else:
            self._conditional(step)

    def _conditional(self, step: Conditional) -> None:
        b = self._b
        selector = b.load(self._pointer(step.selector), formats.memory_type(step.element))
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


def private_buffers(plan: Plan, in_line: Container[int]) -> list[Buffer]:
    """The temporaries that only the launches whose ids are `in_line` touch."""
    steps = list(launches(plan.steps))
    shared = {buffer.home for step in steps if id(step) not in in_line for buffer in step.buffers}
    homes = dict.fromkeys(buffer.home for step in steps for buffer in step.buffers)
    return [buffer for buffer in homes if buffer.space is Space.ARENA and buffer not in shared]


class NestedFunctions:
    """The nested computations of a unit that are too much to inline, each emitted once."""

    def __init__(self, unit: Unit, emit: InLine) -> None:
        self._unit, self._emit = unit, emit
        self._functions: dict[Computation, tuple[Function, int]] = {}

    def prepare(self, kernel: Kernel) -> None:
        """Emit the functions that `kernel` calls. Here the stack is shallow; inside a generator it may not be."""
        for callee in [callee for instruction in kernel.body() for callee in instruction.calls]:
            if not is_inlined(callee):
                self.function(callee)

    def function(self, computation: Computation) -> tuple[Function, int]:
        """`f(parameters, results, scratch)`, with its arena at the start of its scratch, and that scratch's size."""
        if computation not in self._functions:
            plan = assign_buffers(computation, {})
            b = self._unit.define(f"nested.{len(self._unit.functions)}", [POINTER] * 3)
            parameters, results, scratch = b.parameters

            def address(buffer: Buffer) -> Value:
                if buffer.space in (Space.PARAMETER, Space.RESULT):
                    return b.offset(parameters if buffer.space is Space.PARAMETER else results, SLOT * buffer.place)
                return b.offset(scratch if buffer.space is Space.ARENA else constants, buffer.place)

            constants = b.table(U64, list(memoryview(plan.constants).cast("Q")))
            everything = {id(step) for step in launches(plan.steps)}
            body = StepEmitter(b, b.offset(scratch, plan.arena_size), address, self._emit)
            body.run(plan.steps, everything, private_buffers(plan, everything))
            self._functions[computation] = b.function, plan.arena_size + body.scratch_size
        return self._functions[computation]
