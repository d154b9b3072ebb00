"""From a plan to the sections of a GPU artifact: the kernels as PTX, and the launch plan that runs them.

The host decides loops and branches, which costs a round trip each time. So one whose kernels are all tiny becomes a
kernel itself, on a single thread.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from emitters import limits
from emitters.gpu.context import Context
from emitters.gpu.device import DeviceUnit
from emitters.gpu.grid import Grid, LaunchGrid
from emitters.gpu.schedules import passes
from emitters.indexing.sizes import aligned
from emitters.kernel import codegen
from emitters.kernel.context import kernel_memory
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.nested import NestedEmitter
from emitters.kernel.steps import NestedFunctions, StepEmitter
from emitters.machine import Machine
from emitters.options import Options
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, Conditional, Launch, Plan, Space, Step, While, launches
from emitters.planning.roots import SOLITARY
from hlokiln.errors import ModuleTooLarge
from hlokiln.format import launch_plan
from hlokiln.format.launch_plan import ARENA, CONSTANTS, FIRST_ARRAY, Slice

_MOST_BUFFERS = 32764 // 8 - 2  # What fits in a kernel's parameters beside the scratch and the argument.
_MOST_SERIAL_POINTS = 256  # In one turn of a loop: about what a thread does while the host launches a kernel.
_MOST_SERIAL_KERNELS = 64


class GpuCode(NamedTuple):
    unit: DeviceUnit
    program: str
    plan: launch_plan.LaunchPlan
    manifest: dict[str, Any]

    def listing(self) -> str:
        return self.program

    def sections(self) -> dict[str, bytes]:
        return {
            "ptx": codegen.assembly(self.program, self.unit.machine).encode(),
            "plan": launch_plan.encode(self.plan),
        }


def emit(plan: Plan, parameters: int, machine: Machine, options: Options) -> GpuCode:
    unit = DeviceUnit(machine, options.allow_excess_precision, options.allow_contraction)
    program = _Program(unit, aligned(plan.arena_size), parameters)
    steps = list(program.steps(plan.steps))
    size = program.scratch_start + max(program.scratch_sizes, default=0)
    if size > limits.ARENA_BYTES:
        raise ModuleTooLarge(f"the module's working memory is {size} bytes; the limit is {limits.ARENA_BYTES}")
    manifest = {"arena_bytes": size, "kernels": len(program.kernels), "launches": program.launches}
    return GpuCode(unit, print_unit(program.unit), launch_plan.LaunchPlan(program.kernels, steps), manifest)


class _Program:
    """A kernel's parameters are its buffers, its scratch, and its pass's argument. The scratch ends the arena."""

    def __init__(self, unit: DeviceUnit, scratch_start: int, parameters: int) -> None:
        self.unit, self.scratch_start, self._parameters = unit, scratch_start, parameters
        self.kernels: list[launch_plan.EntryPoint] = []
        self.scratch_sizes: list[int] = []
        self.launches = 0
        self._numbers: dict[Hashable, int] = {}
        self._nested = NestedFunctions(unit, self._emit_serially)

    def steps(self, steps: list[Step]) -> Iterator[launch_plan.Step]:
        for step in steps:
            if isinstance(step, Launch):
                for emit, argument in passes(step.kernel):
                    yield self._launch(self._compile(step.kernel, emit), step.buffers, argument)
            elif _is_tiny(step):
                yield self._on_one_thread(step)
            elif isinstance(step, While):
                condition, body = list(self.steps(step.condition)), list(self.steps(step.body))
                yield launch_plan.WhileStep(condition, self._slice(step.predicate), body)
            else:
                branches = [list(self.steps(branch)) for branch in step.branches]
                yield launch_plan.ConditionalStep(self._slice(step.selector), step.element.name, branches)

    def _compile(self, kernel: Kernel, emit: Callable[[Context], None]) -> int:
        if (kernel.key, emit) not in self._numbers:
            b = self._define(len(kernel.inputs) + len(kernel.outputs))
            *pointers, scratch, argument = b.parameters
            grid = LaunchGrid(b, scratch)
            self._emit_pass(grid, kernel, pointers, emit, argument)
            self._numbers[kernel.key, emit] = self._add(b, grid.block_count, grid.scratch_bytes)
        return self._numbers[kernel.key, emit]

    def _on_one_thread(self, step: While | Conditional) -> launch_plan.LaunchStep:
        buffers = list(dict.fromkeys(buffer.home for buffer in _buffers([step])))
        b = self._define(len(buffers))
        b.function.block_threads = 1
        *pointers, scratch, _ = b.parameters
        body = StepEmitter(b, scratch, dict(zip(buffers, pointers)).__getitem__, self._emit_serially)
        body.run([step], {id(launch) for launch in launches([step])}, ())
        return self._launch(self._add(b, 1, body.scratch_size), buffers, 0)

    def _emit_serially(self, b: Builder, kernel: Kernel, pointers: Sequence[Value], scratch: Value) -> int:
        size = 0
        for emit, argument in passes(kernel):
            grid = Grid(b, scratch)
            self._emit_pass(grid, kernel, pointers, emit, b.constant(I64, argument))
            size = max(size, grid.scratch_bytes)
        return size

    def _emit_pass(
        self, grid: Grid, kernel: Kernel, pointers: Sequence[Value], emit: Callable[[Context], None], argument: Value
    ) -> None:
        self._nested.prepare(kernel)
        b, scratch = grid.builder, grid.thread_scratch
        with b.block() as region:
            nested = NestedEmitter(b, scratch, self._nested.function)
            emit(Context(b, kernel, kernel_memory(kernel, pointers, region), scratch, nested, grid, argument))

    def _define(self, buffers: int) -> Builder:
        if buffers > _MOST_BUFFERS:
            raise ModuleTooLarge(f"an operation has {buffers} operands and results; a GPU's limit is {_MOST_BUFFERS}")
        return self.unit.define(f"kernel_{len(self.kernels)}", [*[POINTER] * (buffers + 1), I64])

    def _add(self, b: Builder, blocks: int, scratch_size: int) -> int:
        self.kernels.append(launch_plan.EntryPoint(b.function.name, blocks, b.function.block_threads))
        self.scratch_sizes.append(scratch_size)
        return len(self.kernels) - 1

    def _launch(self, number: int, buffers: Sequence[Buffer], argument: int) -> launch_plan.LaunchStep:
        self.launches += 1
        scratch = Slice(ARENA, self.scratch_start, self.scratch_sizes[number])
        return launch_plan.LaunchStep(number, [*map(self._slice, buffers), scratch], argument)

    def _slice(self, buffer: Buffer) -> Slice:
        home = buffer.home
        if home.space in (Space.ARENA, Space.CONSTANTS):
            return Slice(ARENA if home.space is Space.ARENA else CONSTANTS, home.place, home.size)
        return Slice(FIRST_ARRAY + home.place + self._parameters * (home.space is Space.RESULT), 0, home.size)


def _buffers(steps: list[Step]) -> Iterator[Buffer]:
    for step in steps:
        if isinstance(step, Launch):
            yield from step.buffers
        elif isinstance(step, While):
            yield from (step.predicate, *_buffers(step.condition + step.body))
        else:
            yield from (step.selector, *_buffers([inner for branch in step.branches for inner in branch]))


def _is_tiny(step: While | Conditional) -> bool:
    kernels = [launch.kernel for launch in launches([step])]
    is_short = len(kernels) <= _MOST_SERIAL_KERNELS and sum(map(_points, kernels)) <= _MOST_SERIAL_POINTS
    return is_short and len(set(_buffers([step]))) <= _MOST_BUFFERS


def _points(kernel: Kernel) -> int:
    """Roughly how many elements a kernel visits."""
    hero, points = kernel.hero, sum(stage.size for stage in kernel.stages)
    if hero.opcode == "matmul":
        return points * math.prod(hero.operands[0].array.dims[-hero.attributes["depth"] :])
    return max(x.array.size for x in hero.operands[len(kernel.targets) :]) if hero.opcode in SOLITARY else points
