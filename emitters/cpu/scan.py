"""Prefix scans: cumulative sums and their kin, in one pass."""

import math

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.vectorize import Choice, lane_loops
from emitters.indexing.algebra import ZERO, Index, Indices, linearize
from emitters.indexing.footprint import Footprint, LoopSpace
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import doublings
from emitters.kernel.ir.builder import Value, Variable
from emitters.kernel.ir.types import BOOL
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop, lanes_for, vector_loop


def emit_scan(context: CpuContext) -> int:
    scan = _Scan(context)
    return scan.down_columns() if math.prod(scan.dims[scan.axis + 1 :]) > 1 else scan.along_rows()


class _Scan:
    def __init__(self, context: CpuContext) -> None:
        self.context, self.b, scan = context, context.builder, context.kernel.hero
        self.outputs = [context.memory[value] for value in context.kernel.outputs]
        self.arrays, self.initial = scan.operands[: len(self.outputs)], scan.operands[len(self.outputs) :]
        self.reducer, self.axis, self.dims = scan.calls[0], scan.attributes["axis"], self.arrays[0].array.dims
        self.most_lanes = context.lanes_of(max(4, *(array.array.element.size for array in self.arrays)))

    def down_columns(self) -> int:
        """Each lane scans a column of its own."""
        context, axis = self.context, self.axis
        space = LoopSpace.of(self.dims, [axis], self._probe)

        def columns(lanes: Lanes, at: Indices) -> None:
            totals = self._running_totals(lanes.count)
            with counted_loop(self.b, self.dims[axis]) as step:
                index = replace_position(space.index(at), axis, step)
                values = context.emitter(lanes).values(self.arrays, index)
                for total, result in zip(totals, self._advance(lanes, index, totals, values)):
                    total.set(result)

        choice = Choice(len(space.extents) - 1, lanes_for(space.extents[-1], 4 * self.most_lanes))
        return lane_loops(context, space, choice, columns)

    def along_rows(self) -> int:
        """Each vector is scanned by itself first, so the chain from one vector to the next is one operation."""
        b, context = self.b, self.context
        rows, (length, *ones) = self.dims[: self.axis], self.dims[self.axis :]
        width = lanes_for(length, self.most_lanes)
        with parallel_loop(context, rows) as row:
            totals = self._running_totals(width)

            def vector(lanes: Lanes, position: Index) -> None:
                index = (*row, position, *[ZERO] * len(ones))
                values = [b.splat(value, width) for value in context.emitter(lanes).values(self.arrays, index)]
                for total, result in zip(totals, self._advance(lanes, index, totals, self._scan_lanes(lanes, values))):
                    total.set(b.shuffle(result, [width - 1] * width))

            vector_loop(b, length, width, vector, peel=True)
        return task_count(rows)

    def _scan_lanes(self, lanes: Lanes, values: list[Value]) -> list[Value]:
        b = self.b
        for shift in doublings(1, lanes.count):
            has_earlier = b.vector(BOOL, [lane >= shift for lane in range(lanes.count)])
            earlier = [b.shuffle(value, [max(0, lane - shift) for lane in range(lanes.count)]) for value in values]
            joined = self.context.nested.call(self.reducer, [*earlier, *values], lanes.where(has_earlier).mask)
            values = [b.select(has_earlier, new, old) for new, old in zip(joined, values)]
        return values

    def _probe(self, index: Indices) -> Footprint:
        footprint = Footprint.of([(array, index) for array in self.arrays], self.context.memory)
        footprint.stores.append(linearize(index, self.dims))
        footprint.computed.append(index[self.axis])
        return footprint

    def _running_totals(self, lanes: int) -> list[Variable]:
        initial = self.context.emitter().values(self.initial, ())
        return [self.b.variable(self.b.splat(value, lanes)) for value in initial]

    def _advance(self, lanes: Lanes, index: Indices, totals: list[Variable], values: list[Value]) -> list[Value]:
        """Write the `totals` so far joined with `values`, and return that."""
        results = self.context.nested.call(self.reducer, [*(total.get() for total in totals), *values], lanes.mask)
        for output, result in zip(self.outputs, results):
            output.write(lanes, index, result)
        return results
