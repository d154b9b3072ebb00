"""The schedule of `prefix-scan`: a cumulative sum, maximum or other reduction along one axis, in one sweep.

If the scanned axis is not the innermost, each lane scans a column of its own, and a vector holds their running totals.
If it is the innermost, the lanes run along it:

    for each row, as a task:
        total = the initial value
        for each vector of the row:
            scan the vector within itself, in log2(lanes) steps of shift and combine
            store combine(total, vector), and keep its last lane as the new total

Only the last line depends on the previous vector, so the scans of successive vectors overlap in the processor.
"""

import math

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.lane_choice import LaneChoice
from emitters.cpu.vectorize import lane_loops
from emitters.indexing.algebra import ZERO, Index, Indices, linearize
from emitters.indexing.footprint import Footprint, LoopSpace
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import doublings
from emitters.kernel.ir.builder import Value, Variable
from emitters.kernel.ir.types import BOOL
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop, lanes_for, vector_loop


def emit_scan(context: CpuContext) -> int:
    """Emit a `prefix-scan`, and return the number of tasks."""
    scan = _ScanSchedule(context)
    return scan.down_columns() if math.prod(scan.dims[scan.axis + 1 :]) > 1 else scan.along_rows()


class _ScanSchedule:
    def __init__(self, context: CpuContext) -> None:
        self.context, self.b, scan = context, context.builder, context.kernel.hero
        self.outputs = [context.memory[value] for value in context.kernel.outputs]
        self.arrays, self.initial = scan.operands[: len(self.outputs)], scan.operands[len(self.outputs) :]
        self.reducer = scan.calls[0]
        self.axis, self.dims = scan.attributes["axis"], self.arrays[0].array.dims
        self.max_lanes = context.lanes_of(max(4, *(array.array.element.size for array in self.arrays)))

    def down_columns(self) -> int:
        """Emit the scan with a column in each lane, and return the number of tasks."""
        context, axis = self.context, self.axis
        space = LoopSpace.of(self.dims, [axis], self._probe)

        def columns(lanes: Lanes, at: Indices) -> None:
            totals = self._running_totals(lanes.count)
            with counted_loop(self.b, self.dims[axis]) as step:
                index = replace_position(space.index(at), axis, step)
                values = context.emitter(lanes).values(self.arrays, index)
                for total, result in zip(totals, self._accumulate_and_store(lanes, index, totals, values)):
                    total.set(result)

        # Up to four vectors are scanned side by side, which hides the latency of each one's chain of operations.
        choice = LaneChoice(len(space.extents) - 1, lanes_for(space.extents[-1], 4 * self.max_lanes))
        return lane_loops(context, space, choice, columns)

    def along_rows(self) -> int:
        """Emit the scan with the lanes along the scanned axis, and return the number of tasks."""
        b, context = self.b, self.context
        rows, (length, *ones) = self.dims[: self.axis], self.dims[self.axis :]
        width = lanes_for(length, self.max_lanes)
        with parallel_loop(context, rows) as row:
            totals = self._running_totals(width)

            def vector(lanes: Lanes, position: Index) -> None:
                index = (*row, position, *[ZERO] * len(ones))
                values = [b.splat(value, width) for value in context.emitter(lanes).values(self.arrays, index)]
                results = self._accumulate_and_store(lanes, index, totals, self._scan_lanes(lanes, values))
                for total, result in zip(totals, results):
                    total.set(b.shuffle(result, [width - 1] * width))

            vector_loop(b, length, width, vector, peel=True)
        return task_count(rows)

    def _scan_lanes(self, lanes: Lanes, values: list[Value]) -> list[Value]:
        """Return the inclusive scan of each vector across its own lanes, by the Hillis-Steele method."""
        b = self.b
        for shift in doublings(1, lanes.count):
            has_earlier = b.vector(BOOL, [lane >= shift for lane in range(lanes.count)])
            earlier = [b.shuffle(value, [max(0, lane - shift) for lane in range(lanes.count)]) for value in values]
            joined = self.context.nested.call(self.reducer, [*earlier, *values], lanes.where(has_earlier).mask)
            values = [b.select(has_earlier, new, old) for new, old in zip(joined, values)]
        return values

    def _probe(self, index: Indices) -> Footprint:
        """Return what the scan reads and writes at `index`.

        The scanned axis is listed as computed, which keeps `LoopSpace` from merging it with its neighbours.
        """
        footprint = Footprint.of([(array, index) for array in self.arrays], self.context.memory)
        footprint.stores.append(linearize(index, self.dims))
        footprint.computed.append(index[self.axis])
        return footprint

    def _running_totals(self, lanes: int) -> list[Variable]:
        initial = self.context.emitter().values(self.initial, ())
        return [self.b.variable(self.b.splat(value, lanes)) for value in initial]

    def _accumulate_and_store(
        self, lanes: Lanes, index: Indices, totals: list[Variable], values: list[Value]
    ) -> list[Value]:
        """Combine the running `totals` with `values`, store the results at `index`, and return them."""
        results = self.context.nested.call(self.reducer, [*(total.get() for total in totals), *values], lanes.mask)
        for output, result in zip(self.outputs, results):
            output.write(lanes, index, result)
        return results
