"""The schedule of tiny kernels that are emitted in line: straight code, with no loops.

Every address is then a constant, so the small arrays of a `while` pass from kernel to kernel, and from turn to turn, in
registers. Such a loop is bound by latency. Moving a value between a scalar and a lane lengthens the chain, so a stage
uses vectors only where they save many operations.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from emitters.cpu.context import CpuContext
from emitters.cpu.row_sums import UnrolledSum, is_float_sum, sum_across_lanes
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, add_indices
from emitters.indexing.footprint import LoopSpace
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, collapse_axes, keep_axes
from emitters.kernel.accumulator import Accumulator, UnrolledTree
from emitters.kernel.lanes import Lanes
from emitters.kernel.locals import LARGEST_LOCAL, LocalMemory, allocate_local
from emitters.kernel.loops import lanes_for, points
from emitters.kernel.memory import Memory
from emitters.kernel.stage import StageBody
from emitters.planning.values import SOLITARY

_MOST_POINTS = 256
_MOST_STEPS = 24
"""The most copies of a stage's body in vector code."""
_MOST_OPERATIONS = 280
"""The most machine operations in a stage's straight code, which bounds the time that LLVM takes."""
_VECTOR_WEIGHT = 2.5
"""How many scalar operations take as long as one on vectors. A core has more scalar units, and shuffles are slow."""
_VECTOR_LATENCY = 24
"""What packing and unpacking a stage's vectors costs, in scalar operations."""
_LONGEST_SCAN = 16


class _Form(NamedTuple):
    """A way to emit a stage: `width` lanes along `axis`, or scalar code if `width` is 1."""

    axis: int
    width: int
    operations: float


def try_straight_code(context: CpuContext) -> bool:
    """Emit a kernel with no loops if it is small enough, and return whether it was."""
    kernel = context.kernel
    context = replace(context, memory={value: LocalMemory.if_local(each) for value, each in context.memory.items()})
    if kernel.hero.opcode == "prefix-scan" and kernel.hero.operands[0].array.size <= _LONGEST_SCAN:
        _emit_scan(context)
        return True
    if kernel.hero.opcode in SOLITARY or kernel.hero.opcode == "matmul":
        return False
    if any(stage.size > _MOST_POINTS for stage in kernel.stages):
        return False
    if any(value.array.nbytes > LARGEST_LOCAL for value in kernel.row_values):
        return False
    for value in kernel.row_values:
        pointer = allocate_local(context.builder, value.array.nbytes)
        context.memory[value] = LocalMemory.if_local(Memory(pointer, value.array, value.array.size))
    stages = [_StraightStage(context, stage) for stage in kernel.stages]
    forms = [stage.best_form() for stage in stages]
    if None in forms:
        return False
    for stage, form in zip(stages, filter(None, forms)):
        stage.emit(form)
    return True


def _emit_scan(context: CpuContext) -> None:
    scan, emitter = context.kernel.hero, context.emitter()
    count, axis, dims = len(scan.operands) // 2, scan.attributes["axis"], scan.operands[0].array.dims
    for line in points(collapse_axes(dims, [axis])):
        running = emitter.values(scan.operands[count:], ())
        for step in range(dims[axis]):
            at = replace_position(line, axis, ZERO + step)
            running = context.nested.call(scan.calls[0], [*running, *emitter.values(scan.operands[:count], at)])
            for output, value in zip(context.kernel.outputs, running):
                context.memory[output].write(emitter.lanes, at, value)


class _StraightStage(StageBody[CpuContext]):
    """Emits one stage over its whole domain, with a copy of its body for each point or vector."""

    _space: LoopSpace | None = None
    """The axes that `best_form` chose from. A stage of one point needs none."""

    def best_form(self) -> _Form | None:
        """Return the quickest form that is short enough, if any is."""
        if self._stage.size == 1:
            return _Form(0, 1, 0)
        space = self._space = LoopSpace.of(self._dims, self._reduced, self._probe)
        accesses = len(space.footprint.loads) + len(space.footprint.stores)
        forms = [_Form(0, 1, self._stage.size * (self._stage.cost + accesses / 4))]
        forms += filter(None, (self._along(space, axis) for axis in range(len(space.extents))))
        short = [form for form in forms if form.operations <= _MOST_OPERATIONS]
        return min(short, key=_time, default=None)

    def _along(self, space: LoopSpace, axis: int) -> _Form | None:
        extent, variable = space.extents[axis], space.variables[axis]
        width = lanes_for(extent, self._context.lanes_of(space.footprint.element_size))
        steps = self._stage.size // extent * ceil_div(extent, width)
        if steps > _MOST_STEPS or any(at.stride(variable) != 1 for at in space.footprint.stores):
            return None
        loads = sum(0.5 if at.stride(variable) in (0, 1) else width for at in space.footprint.loads)
        operations = steps * (self._stage.cost + loads + len(space.footprint.stores))
        if space.is_reduced[axis]:
            if not all(reduction.attributes["repeatable"] for reduction in self._reductions):
                return None
            folds = self._stage.size // space.reduced_size * math.log2(width)
            operations += folds * sum(len(each.calls[0].instructions()) - 2 for each in self._reductions)
        return _Form(axis, width, operations)

    def emit(self, form: _Form) -> None:
        extents, reduced = (self._space.extents, self._space.reduced) if self._space else (self._dims, self._reduced)
        is_across_lanes = form.width > 1 and form.axis in reduced
        kept, within = collapse_axes(extents, reduced), keep_axes(extents, reduced)
        scalar = Lanes(self._context.builder)
        for lanes, outer in self._vectors(kept, form, scalar):
            accumulators = [self._new_accumulator(each, form, within, is_across_lanes) for each in self._reductions]
            for accumulator in accumulators:
                accumulator.results_mask = lanes.mask
            for inner_lanes, inner in self._vectors(within, form, lanes):
                self._step(inner_lanes, self._position(add_indices(outer, inner)), accumulators)
            totals = [each.total() if is_across_lanes else each.per_lane() for each in accumulators]
            self._finish(lanes, self._position(outer), totals)

    def _position(self, at: Indices) -> Indices:
        return self._in_domain(self._space.index(at) if self._space else at)

    def _vectors(self, dims: list[int], form: _Form, outer: Lanes) -> list[tuple[Lanes, Indices]]:
        """Return the lanes and the position of each step over `dims`. If the form's axis is not there, they stay."""
        if form.width == 1 or dims[form.axis] == 1:
            return [(outer, point) for point in points(dims)]
        lanes, extent = Lanes.of(outer.builder, form.width), dims[form.axis]
        steps: list[tuple[Lanes, Index]] = [
            (lanes if start + form.width <= extent else lanes.first(extent - start), lanes.index + start)
            for start in range(0, extent, form.width)
        ]
        lines = points(collapse_axes(dims, [form.axis]))
        return [(on, replace_position(line, form.axis, at)) for line in lines for on, at in steps]

    def _new_accumulator(self, reduction: Instruction, form: _Form, within: list[int], across: bool) -> Accumulator:
        """Return an accumulator that adds a row of floats in the same order as the ordinary schedule does."""
        b, nested, length = self._context.builder, self._context.nested, math.prod(within)
        seed = self._initial(reduction, seeds=True)
        if not across and UnrolledTree.suits(reduction):
            return UnrolledTree(b, nested, reduction, seed)
        if not is_float_sum(reduction) or (across and within[form.axis] < length):
            in_order = not across or math.prod(within[form.axis + 1 :]) == 1
            return self._accumulator(reduction, form.width, 1, in_order=in_order)
        if across:
            return sum_across_lanes(b, nested, reduction, form.width, length, seed)
        return UnrolledSum(b, nested, reduction, seed)


def _time(form: _Form) -> float:
    return form.operations if form.width == 1 else form.operations * _VECTOR_WEIGHT + _VECTOR_LATENCY
