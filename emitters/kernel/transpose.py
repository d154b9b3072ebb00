"""Loads an array against its memory order, through a tile that is transposed in registers.

In a transpose, the lanes read elements that lie far apart, which would take a gather at each step. But if consecutive
steps of the surrounding loop read consecutive elements, a whole tile can be loaded as contiguous rows before the loop,
and transposed with shuffles into a copy on the stack. Each step then loads one row of that copy.

Most tiles are squares. Any other is a batch of short rows, which is transposed a few columns at a time.
"""

from emitters.indexing.algebra import Index, of_atom
from emitters.indexing.sizes import doublings, floor_power_of_two
from emitters.kernel.ir.builder import Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER, U64, UNSIGNED, Type
from emitters.kernel.lanes import Lanes

_PIECE_BYTES = 16
"""The size of the parts of a vector that one instruction fills from memory, and within which shuffles are quickest."""
_ALIASING_BYTES = 2048
"""Rows that lie a multiple of this apart compete for the same places in the cache, so prefetching them does harm."""


def transposed_tile(lanes: Lanes, array: Value, type: Type, size: int, first: Index, stride: int) -> Value:
    """Load the elements `first + lane * stride`, where `first` moves by one with each step of the tile's loop.

    `size` is the number of elements in `array`. The call that fills the tile is placed before that loop.
    """
    b, rows, tile = lanes.builder, lanes.count, lanes.tile
    assert tile
    step, bits = of_atom(tile.step), UNSIGNED[type.bits]
    columns = step.high + 1

    def stage() -> list[Value]:
        staged = b.stack(rows * columns * type.size)
        with b.placed_in(tile.outside):
            arguments = array, lanes.value(first - step), b.constant(I64, stride), b.constant(I64, size), staged
            if columns == rows:
                b.call(b.unit.routine(_transpose, bits, rows), *arguments)
            else:
                piece = min(_PIECE_BYTES // type.size, floor_power_of_two(columns), rows)
                b.call(b.unit.routine(_transpose_short_rows, bits, rows, piece), *arguments, b.constant(I64, columns))
        return [staged]

    (staged,) = b.once((tile.outside, array, first - step, stride), stage)  # Unrolled steps share the copy.
    if tile.prefetches and columns == rows and stride * type.size % _ALIASING_BYTES:
        b.prefetch(b.offset(array, lanes.value(first - step + (step + rows) * stride + columns - 1), type))
    return b.load(b.offset(staged, lanes.value(step * rows), type), type, rows)


def transposed(squares: list[Value]) -> list[Value]:
    """Return the columns of a square of vectors, or those of each of several squares that lie side by side.

    Swapping the off-diagonal blocks of each size in turn makes them.
    """
    b, lanes, rows = squares[0].builder, squares[0].lanes, list(squares)
    for block in doublings(1, len(rows)):
        low = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        high = [lanes + lane if lane & block else lane + block for lane in range(lanes)]
        for top in (row for row in range(len(rows)) if not row & block):
            upper, lower = rows[top], rows[top + block]
            rows[top], rows[top + block] = b.shuffle(upper, low, lower), b.shuffle(upper, high, lower)
    return rows


def _transpose(unit: Unit, name: str, type: Type, side: int) -> Function:
    """Emit the routine that copies a square of `array`, whose rows are `stride` apart, transposed into `out`."""
    b = unit.define(name, [POINTER, I64, I64, I64, POINTER])
    array, corner, stride, size, out = b.parameters
    # A row that is not wholly inside the array is read from a copy. Its cells outside belong to lanes that are off or
    # to steps that do not run, so their values do not matter.
    copies, limit = b.stack(side * side * type.size), b.maximum(size - side + 1, 0).to(U64)
    with b.when((corner.to(U64) >= limit) | ((corner + stride * (side - 1)).to(U64) >= limit)), b.loop(0, side) as row:
        start, copy = corner + stride * row, b.offset(copies, row * side, type)
        with b.when(start.to(U64) >= limit):
            b.store(copy, b.constant(type, 0, side))
            with b.loop(b.maximum(-start, 0), b.minimum(size - start, side)) as cell:
                b.store(b.offset(copy, cell, type), b.load(b.offset(array, start + cell, type), type))
    starts = (corner + stride * row for row in range(side))
    addresses = (
        b.select(start.to(U64) < limit, b.offset(array, start, type), b.offset(copies, row * side, type))
        for row, start in enumerate(starts)
    )
    for number, column in enumerate(transposed([b.load(address, type, side) for address in addresses])):
        b.store(b.offset(out, number * side, type), column)
    return b.function


def _transpose_short_rows(unit: Unit, name: str, type: Type, rows: int, piece: int) -> Function:
    """Emit the routine that copies `rows` of any number of `columns`, transposed, in squares whose side is `piece`."""
    b = unit.define(name, [POINTER, I64, I64, I64, POINTER, I64])
    array, corner, stride, size, out, columns = b.parameters
    with b.when((corner >= 0) & (corner + stride * (rows - 1) + columns <= size)), b.loop(0, columns, piece) as step:
        column = b.minimum(step, columns - piece)  # The last squares overlap those before them.
        corners = [b.offset(array, corner + stride * row + column, type) for row in range(0, rows, piece)]
        squares = [[b.load(b.offset(at, stride * row, type), type, piece) for at in corners] for row in range(piece)]
        for number, vector in enumerate(transposed(list(map(b.concatenate, squares)))):
            b.store(b.offset(b.offset(out, column * rows, type), number * rows, type), vector)
    # A tile that overhangs the array is copied element by element, from clamped positions.
    with b.otherwise(), b.loop(0, columns * rows) as cell:
        position = b.minimum((corner + (cell & (rows - 1)) * stride + cell / rows).to(U64), size.to(U64) - 1)
        b.store(b.offset(out, cell, type), b.load(b.offset(array, position, type), type))
    return b.function
