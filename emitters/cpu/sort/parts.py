"""Shares the sort of a long row among threads, which need not wait for each other.

Each part of a row takes one range of the keys. Its task reads the whole row, picks out the elements in its range, and
counts those below the range, which tells it where its own belong. Every task finds the same bounds between the ranges
in a sample of the row. Poor bounds only make the shares uneven.

One part may get the whole row, so each needs working memory in proportion to the row. As scratch, that would be
reserved for every thread. The sort therefore gets one more result, the *workspace*, with a piece for each task.
"""

import math

from emitters.hlo.builder import pack, unpack
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import U8, ArrayShape, TupleShape, leaves
from emitters.indexing.sizes import aligned, collapse_axes
from emitters.kernel.comparators import key_orders
from emitters.passes.rewrite import Replacement

_PARTS_BY_LENGTH = {1 << 21: 4, 1 << 14: 2}
"""How many parts a row of at least each length gets. They are few, because every one of them reads the whole row."""
_FIXED_BYTES = 1 << 16
"""The working memory of a part that does not grow with the row: the counts of a radix sort, the sample, and padding."""


def sort_in_parts(sort: Instruction) -> Replacement:
    """Split the rows of a sort by keys, if they are long, and too few to give each thread some."""
    dims, (axis,), keys = sort.operands[0].array.dims, sort.attributes["dimensions"], key_orders(sort.calls[0])
    rows, length = collapse_axes(dims, [axis]), dims[axis]
    parts = next((parts for least, parts in _PARTS_BY_LENGTH.items() if length >= least), 1)
    if "parts" in sort.attributes or not keys or not 0 < math.prod(rows) < parts or length >= 1 << 31:
        return None
    if sum(operand.array.element.size for operand in sort.operands) == 1:
        return None  # Picking out the bytes of a part would take as long as sorting them all.
    # Each element has a position, a word of its keys, and two pairs of those for the radix sort.
    word_bytes = 4 if sum(each.key.array.element.size for each in keys) <= 4 else 8
    workspace = ArrayShape(U8, (*rows, parts, aligned((4 + 5 * word_bytes) * length) + _FIXED_BYTES))
    shape = TupleShape((*leaves(sort.shape), workspace))
    return pack(unpack(Instruction("sort", shape, sort.operands, {**sort.attributes, "parts": parts}, sort.calls))[:-1])
