"""The routines that move a block between an array of interleaved complex numbers and scratch.

If the transforms are the array's columns, the lanes' numbers are neighbours, and only their parts need separating. If
they are its rows, square tiles are transposed, which separates the parts as well.

A table of *places* says where each vector belongs in the block, as a number of elements from its start. Entry 2j is for
the real parts of point j, and entry 2j + 1 for its imaginary parts.
"""

from emitters.cpu.fft.points import Format, Points
from emitters.kernel.ir.builder import Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I32, I64, POINTER
from emitters.kernel.transpose import transposed


def fft_load_columns(unit: Unit, name: str, format: Format) -> Function:
    """Emit `load(block, length, array, stride, places)`. The array's rows are `stride` elements apart."""
    b = unit.define(name, [POINTER, I64, POINTER, I64, POINTER])
    points, (block, length, array, stride, places) = Points(b, format), b.parameters
    with b.loop(0, length) as j:
        place = b.offset(block, b.load(b.offset(places, j * 2, I32), I32), format.type)
        points.store(place, points.load_interleaved(b.offset(array, j * stride, format.type)))
    return b.function


def fft_store_columns(unit: Unit, name: str, format: Format) -> Function:
    """Emit `store(block, length, array, stride, scale)`, which stores the points in order, times `scale`."""
    b = unit.define(name, [POINTER, I64, POINTER, I64, format.type])
    points, (block, length, array, stride, scale) = Points(b, format), b.parameters
    with b.loop(0, length) as k:
        point = points.load(points.at(block, k)).scaled(scale)
        points.store_interleaved(b.offset(array, k * stride, format.type), point)
    return b.function


def fft_tile(unit: Unit, name: str, format: Format) -> Function:
    """Emit `tile(source, source_places, target, target_places, scale)`, which transposes and scales a square.

    Both sides have a table of where their vectors lie, so that one routine serves to load rows and to store them.
    """
    b = unit.define(name, [POINTER] * 4 + [format.type])
    source, source_places, target, target_places, scale = b.parameters

    def address(base: Value, places: Value, number: int) -> Value:
        return b.offset(base, b.load(b.offset(places, number, I32), I32), format.type)

    rows = [b.load(address(source, source_places, row), format.type, format.lanes) for row in range(format.lanes)]
    for number, column in enumerate(transposed([row * scale for row in rows])):
        b.store(address(target, target_places, number), column)
    return b.function
