"""The GPU back end's entry point: it turns a plan into kernels in PTX, and the launch plan that runs them.

The host evaluates loops and branches. Each decision costs a round trip to the device, unless it is a loop's whose count
is known, and each launch takes microseconds. So a loop or a branch whose kernels are small is compiled into a single
kernel, which runs on one block, or if they are tiny, on one thread.

The parameters of every generated kernel are the addresses of its buffers, the address of its scratch, and its phase's
argument. Launches run one at a time, so they all share one scratch, at the end of the arena.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from emitters import limits
from emitters.gpu.context import GpuContext
from emitters.gpu.device import DeviceBuilder, DeviceUnit
from emitters.gpu.grid import Grid, LaunchGrid
from emitters.gpu.one_block import BlockGrid
from emitters.gpu.schedules import phases
from emitters.gpu.trip_counts import trip_count
from emitters.hlo.external_calls import is_external
from emitters.hlo.module import Module
from emitters.hlo.refusals import in_instruction, quoted
from emitters.indexing.sizes import aligned, ceil_div
from emitters.kernel import codegen
from emitters.kernel.context import kernel_memory
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.nested import NestedEmitter
from emitters.kernel.steps import NestedFunctions, StepEmitter
from emitters.machine import Machine
from emitters.options import Options
from emitters.passes.constants import integer_of
from emitters.passes.loops.counters import Counter
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, Conditional, ExternalCall, Launch, Plan, Space, Step, While, launches
from emitters.planning.values import SOLITARY
from hlokiln.errors import ModuleTooLarge, UnsupportedModule
from hlokiln.format import launch_plan
from hlokiln.format.launch_plan import ARENA, CONSTANTS, FIRST_ARRAY, Slice

_MAX_BUFFERS = 32764 // 8 - 2
"""The most addresses that fit in a kernel's 32,764 bytes of parameters, beside the scratch and the argument."""
_MAX_SERIAL_ELEMENTS = 256
"""A loop runs on one thread only if an iteration visits at most this many elements, which takes about one launch."""
_MAX_BLOCK_ELEMENTS = 4096
"""A loop runs on one block only if its average kernel visits at most this many elements, for the same reason."""
_PRODUCTS_PER_ELEMENT = 16
"""A block's tile of a `matmul` does about this many multiplications in the time of one element's load and store."""
_MAX_INLINED_KERNELS = 64
"""A loop that becomes one kernel has its own kernels emitted in line, so their number is limited too."""


class GpuCode(NamedTuple):
    """A module's code for a GPU, before LLVM has compiled it."""

    unit: DeviceUnit
    program: str
    """The LLVM text of the kernels."""
    plan: launch_plan.LaunchPlan
    manifest: dict[str, Any]
    """The back end's own entries in the artifact's manifest."""
    functions: dict[Hashable, list[str]]
    """The names of the entry points of each kernel that is launched on its own, by the kernel's key."""

    def units(self) -> list[DeviceUnit]:
        return [self.unit]

    def listing(self) -> str:
        return self.program

    def sections(self) -> dict[str, bytes]:
        """Compile the kernels, and return the PTX and the encoded launch plan under their sections' names."""
        return {
            "ptx": codegen.assembly(self.program, self.unit.machine).encode(),
            "plan": launch_plan.encode(self.plan),
        }


def refuse_external_calls(module: Module) -> None:
    """Raise `UnsupportedModule` if the module calls a library or a callback, which only CPU code can do."""
    for computation in module.computations():
        for call in filter(is_external, computation.instructions()):
            target = quoted(call.attributes["custom_call_target"])
            error = UnsupportedModule(f"the custom call {target} is not supported on a GPU")
            raise in_instruction(error, call.name, call.opcode, computation.name)


def emit(plan: Plan, parameters: int, machine: Machine, options: Options) -> GpuCode:
    """Emit the code that runs `plan`, for an entry computation with that many `parameters`."""
    unit = DeviceUnit(machine, options.allow_excess_precision, options.allow_contraction)
    program = _LaunchPlanEmitter(unit, aligned(plan.arena_size), parameters)
    steps = list(program.steps(plan.steps))
    size = program.scratch_start + max(program.scratch_sizes, default=0)
    if size > limits.ARENA_BYTES:
        raise ModuleTooLarge(f"the module's working memory is {size} bytes; the limit is {limits.ARENA_BYTES}")
    manifest: dict[str, Any] = {"arena_bytes": size, "kernels": len(program.kernels), "launches": program.launches}
    if trip_counts := list(launch_plan.trip_counts(steps)):
        manifest["trip_counts"] = trip_counts
    launched = launch_plan.LaunchPlan(program.kernels, steps)
    return GpuCode(unit, print_unit(program.unit), launched, manifest, program.functions)


class _LaunchPlanEmitter:
    """Translates a plan's steps into a launch plan's, and emits each kernel into the unit when it is first launched."""

    def __init__(self, unit: DeviceUnit, scratch_start: int, parameters: int) -> None:
        self.unit, self.scratch_start, self._parameters = unit, scratch_start, parameters
        self.kernels: list[launch_plan.EntryPoint] = []
        self.functions: dict[Hashable, list[str]] = {}
        self.scratch_sizes: list[int] = []
        self.launches = 0
        self._numbers: dict[Hashable, int] = {}
        self._nested = NestedFunctions(unit, self._emit_serially)

    def steps(self, steps: list[Step]) -> Iterator[launch_plan.Step]:
        """Yield the launch plan's steps for `steps`."""
        for step in steps:
            if isinstance(step, Launch):
                for emit, argument in phases(step.kernel):
                    yield self._launch(self._entry_point_for(step.kernel, emit), step.buffers, argument)
            elif isinstance(step, ExternalCall):
                raise AssertionError("refuse_external_calls has let one through")
            elif _fits_one_thread(step):
                yield self._launch_on_one_thread(step)
            elif _fits_one_block(step):
                yield self._launch_on_one_block(step)
            elif isinstance(step, While):
                condition, body = list(self.steps(step.condition)), list(self.steps(step.body))
                yield launch_plan.WhileStep(condition, self._slice(step.predicate), body, self._trip_count(step))
            else:
                branches = [list(self.steps(branch)) for branch in step.branches]
                yield launch_plan.ConditionalStep(self._slice(step.selector), step.element.name, branches)

    def _trip_count(self, step: While) -> int | launch_plan.Counter | None:
        loop = step.kernel.hero
        if (turns := trip_count(loop)) is not None or not (counter := Counter.of(loop)):
            return turns
        known = integer_of(counter.limit)
        limit = self._slice(step.state[loop.operands.index(counter.limit)]) if known is None else known
        start = self._slice(step.state[counter.number])
        return launch_plan.Counter(counter.limit.array.element.name, start, counter.step, limit)

    def _entry_point_for(self, kernel: Kernel, emit: Callable[[GpuContext], None]) -> int:
        """Return the number of the entry point for one phase of a kernel, emitting it unless an equal one exists."""
        if (kernel.key, emit) not in self._numbers:
            b = self._define(kernel.hero.opcode, len(kernel.inputs) + len(kernel.outputs))
            self.functions.setdefault(kernel.key, []).append(b.function.name)
            *pointers, scratch, argument = b.parameters
            grid = LaunchGrid(b, scratch)
            self._emit_phase(grid, kernel, pointers, emit, argument)
            self._numbers[kernel.key, emit] = self._add_entry_point(b, grid.block_count, grid.scratch_bytes)
        return self._numbers[kernel.key, emit]

    def _launch_on_one_thread(self, step: While | Conditional) -> launch_plan.LaunchStep:
        """Emit a whole loop or branch as one kernel of one thread, and return its launch."""
        buffers = list(dict.fromkeys(buffer.home for buffer in _buffers([step])))
        b = self._define("while" if isinstance(step, While) else "conditional", len(buffers))
        b.function.block_threads = 1
        *pointers, scratch, _ = b.parameters
        addresses = dict(zip(buffers, pointers))
        body = StepEmitter(b, scratch, addresses.__getitem__, self._emit_serially)
        body.run([step], {id(launch) for launch in launches([step])}, ())
        return self._launch(self._add_entry_point(b, 1, body.scratch_size), buffers, 0)

    def _launch_on_one_block(self, step: While | Conditional) -> launch_plan.LaunchStep:
        """Emit a whole loop or branch as one kernel of one block, and return its launch."""
        buffers = list(dict.fromkeys(buffer.home for buffer in _buffers([step])))
        b = self._define("while" if isinstance(step, While) else "conditional", len(buffers))
        *pointers, scratch, _ = b.parameters
        addresses, function = dict(zip(buffers, pointers)), b.function
        needs = [(1, 0, 0)]  # The threads, the shared memory and the scratch that each phase needs.

        def emit_run(run: Sequence[Launch]) -> None:
            assert isinstance(b, DeviceBuilder)
            b.barrier()  # Slower threads may not yet have read the predicate, whose memory these kernels may reuse.
            for launch in run:
                operands = [addresses[buffer.home] for buffer in launch.buffers]
                for emit, argument in phases(launch.kernel):
                    function.shared_bytes, grid = 0, BlockGrid(b, scratch)
                    self._emit_phase(grid, launch.kernel, operands, emit, b.constant(I64, argument))
                    needs.append((function.block_threads, function.shared_bytes, grid.scratch_bytes))
                    b.barrier()

        StepEmitter(b, scratch, addresses.__getitem__, self._emit_serially, emit_run).run([step], (), ())
        function.block_threads, function.shared_bytes, scratch_size = map(max, zip(*needs))
        return self._launch(self._add_entry_point(b, 1, scratch_size), buffers, 0)

    def _emit_serially(self, b: Builder, kernel: Kernel, pointers: Sequence[Value], scratch: Value) -> int:
        """Emit all of a kernel's phases as loops on the current thread, and return the bytes of scratch they need."""
        size = 0
        for emit, argument in phases(kernel):
            grid = Grid(b, scratch)
            self._emit_phase(grid, kernel, pointers, emit, b.constant(I64, argument))
            size = max(size, grid.scratch_bytes)
        return size

    def _emit_phase(
        self, grid: Grid, kernel: Kernel, pointers: Sequence[Value], emit: Callable[[GpuContext], None], argument: Value
    ) -> None:
        self._nested.prepare(kernel)
        b, scratch = grid.builder, grid.thread_scratch
        with b.block() as region:
            nested = NestedEmitter(b, scratch, self._nested.function)
            emit(GpuContext(b, kernel, kernel_memory(kernel, pointers, region), scratch, nested, grid, argument))

    def _define(self, opcode: str, buffers: int) -> Builder:
        """Start the next kernel's function, for that many `buffers`. It is named after its main operation."""
        if buffers > _MAX_BUFFERS:
            raise ModuleTooLarge(f"an operation has {buffers} operands and results; a GPU's limit is {_MAX_BUFFERS}")
        return self.unit.define(f"{opcode.replace('-', '_')}_{len(self.kernels)}", [*[POINTER] * (buffers + 1), I64])

    def _add_entry_point(self, b: Builder, blocks: int, scratch_size: int) -> int:
        """Record the function that `b` has emitted, and return its number in the launch plan."""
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
        first = FIRST_ARRAY + self._parameters if home.space is Space.RESULT else FIRST_ARRAY
        return Slice(first + home.place, 0, home.size)


def _buffers(steps: list[Step]) -> Iterator[Buffer]:
    """Yield every buffer that `steps` use, at any depth and with repeats."""
    for step in steps:
        if isinstance(step, Launch):
            yield from step.buffers
        elif isinstance(step, While):
            yield from (step.predicate, *_buffers(step.condition + step.body))
        elif isinstance(step, Conditional):
            yield from (step.selector, *_buffers([inner for branch in step.branches for inner in branch]))


def _fits_one_thread(step: While | Conditional) -> bool:
    visited = [_elements_visited(launch.kernel, 1) for launch in launches([step])]
    return sum(visited) <= _MAX_SERIAL_ELEMENTS and _can_be_one_kernel(step)


def _fits_one_block(step: While | Conditional) -> bool:
    visited = [_elements_visited(launch.kernel, _PRODUCTS_PER_ELEMENT) for launch in launches([step])]
    return sum(visited) <= _MAX_BLOCK_ELEMENTS * len(visited) and _can_be_one_kernel(step)


def _can_be_one_kernel(step: While | Conditional) -> bool:
    return len(list(launches([step]))) <= _MAX_INLINED_KERNELS and len(set(_buffers([step]))) <= _MAX_BUFFERS


def _elements_visited(kernel: Kernel, products_per_element: int) -> int:
    """Return roughly how many elements a kernel visits. That many of a `matmul`'s multiplications count as one."""
    hero = kernel.hero
    if hero.opcode in SOLITARY:
        # An operation in place does not visit the whole of its targets, which are its first operands.
        return max(operand.array.size for operand in hero.operands[len(kernel.targets) :])
    points = sum(stage.size for stage in kernel.stages)
    if hero.opcode == "matmul":
        depth = math.prod(hero.operands[0].array.dims[-hero.attributes["depth"] :])
        return points * ceil_div(depth, products_per_element)
    return points
