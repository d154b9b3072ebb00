"""The schedule of `sort`. Each row is a task, or each part of a row that `parts.py` has split.

    for each row:
        order = the row's positions, in sorted order
        for each operand: output[i] = operand[order[i]]

Finding the order first means that only keys and positions move during the sort, however many operands there are.
"""

from dataclasses import replace
from functools import partial

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.sort.keyed import KeyedSort
from emitters.cpu.sort.merge import merge_order
from emitters.cpu.sort.rows import Row
from emitters.indexing.algebra import ZERO
from emitters.indexing.sizes import collapse_axes
from emitters.invariants import ensure
from emitters.kernel.comparators import key_orders
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.memory import Scratch


def emit_sort(context: CpuContext) -> int:
    """Emit a `sort`, and return the number of tasks."""
    b, sort = context.builder, context.kernel.hero
    rows = collapse_axes(sort.operands[0].array.dims, sort.attributes["dimensions"])
    keys, parts = key_orders(sort.calls[0]), sort.attributes.get("parts", 1)
    with parallel_loop(context, [*rows, parts]) as index:
        if not keys:
            row = Row(context, index[:-1])
            order, spare = (context.scratch.take(row.length * row.position_type.size) for _ in range(2))
            row.write_in_order(merge_order(b, row.length, order, spare, row.position_type, partial(_precedes, row)))
        elif parts == 1:
            KeyedSort(context, index[:-1], keys).sort_whole()
        else:
            workspace = context.memory[context.kernel.outputs[-1]]
            scratch = Scratch(workspace.address(Lanes(b), workspace.position((*index, ZERO))))
            KeyedSort(replace(context, scratch=scratch), index[:-1], keys).sort_part(index[-1], parts)
            ensure(scratch.size <= workspace.shape.dims[-1], "the workspace of {} is too small", sort)
    return task_count([*rows, parts])


def _precedes(row: Row, left: Value, right: Value) -> Value:
    """Return whether the comparator puts the row's element at `left` before its element at `right`."""
    sides = [row.read(Lanes(left.builder), index_below(row.length, at)) for at in (left, right)]
    return row.context.nested.call(row.comparator, [value for pair in zip(*sides) for value in pair])[0]
