"""Loads an array against its memory order, through a square tile that is transposed in registers.

In a transpose, the lanes read elements that lie far apart, which would take a gather at each step. But if consecutive
steps of the surrounding loop read consecutive elements, a whole square can be loaded as contiguous rows before the
loop, and transposed with shuffles into a copy on the stack. Each step then loads one row of that copy.
"""

from emitters.indexing.algebra import Index, of_atom
from emitters.indexing.sizes import doublings
from emitters.kernel.ir.builder import Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER, U64, UNSIGNED, Type
from emitters.kernel.lanes import Lanes


def transposed_tile(lanes: Lanes, array: Value, type: Type, size: int, first: Index, stride: int) -> Value:
    """Load the elements `first + lane * stride`, where `first` moves by one with each step of the tile's loop.

    `size` is the number of elements in `array`. The call that fills the tile is placed before that loop.
    """
    b, side, tile = lanes.builder, lanes.count, lanes.tile
    assert tile
    step = of_atom(tile.step)
    function = b.unit.routine(_transpose, UNSIGNED[type.bits], side)
    staged = b.stack(side * side * type.size)
    with b.placed_in(tile.outside):
        b.call(function, array, lanes.value(first - step), b.constant(I64, stride), b.constant(I64, size), staged)
    return b.load(b.offset(staged, lanes.value(step * side), type), type, side)


def transposed(square: list[Value]) -> list[Value]:
    """Return the columns of a square of vectors. Swapping the off-diagonal blocks of each size in turn makes them."""
    b, side, rows = square[0].builder, len(square), list(square)
    for block in doublings(1, side):
        low = [side + lane - block if lane & block else lane for lane in range(side)]
        high = [side + lane if lane & block else lane + block for lane in range(side)]
        for top in (row for row in range(side) if not row & block):
            upper, lower = rows[top], rows[top + block]
            rows[top], rows[top + block] = b.shuffle(upper, low, lower), b.shuffle(upper, high, lower)
    return rows


def _transpose(unit: Unit, name: str, type: Type, side: int) -> Function:
    """Emit the routine that copies a square of `array`, whose rows are `stride` apart, transposed into `out`."""
    b = unit.define(name, [POINTER, I64, I64, I64, POINTER])
    array, corner, stride, size, out = b.parameters
    # A row that starts past the end belongs to a lane that is off, so any vector will do for it.
    starts, last = [corner + stride * row for row in range(side)], size - side
    last_inside = corner + b.minimum((size - 1 - corner) / stride, side - 1) * stride
    with b.when((corner >= 0) & (corner <= last) & (last_inside <= last)):
        rows = [b.load(b.offset(array, b.minimum(start, last), type), type, side) for start in starts]
        for number, row in enumerate(transposed(rows)):
            b.store(b.offset(out, number * side, type), row)
    # A tile with a row that the array ends in is copied element by element, from clamped positions. The cells outside
    # belong to lanes that are off or to steps that do not run, so their values do not matter.
    with b.otherwise(), b.loop(0, side * side) as cell:
        position = b.minimum((corner + (cell & (side - 1)) * stride + cell / side).to(U64), size.to(U64) - 1)
        b.store(b.offset(out, cell, type), b.load(b.offset(array, position, type), type))
    return b.function
