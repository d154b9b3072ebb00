"""The routines that move a block between an array of interleaved complex numbers and scratch.

If the transforms are the array's columns, the lanes' numbers are neighbours, and only their parts need separating. If
they are its rows, square tiles are transposed, which separates the parts as well.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from emitters.cpu.fft.points import Format, Points
from emitters.indexing.sizes import CACHE_LINE
from emitters.kernel.ir.builder import Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I32, I64, POINTER
from emitters.kernel.transpose import transposed


def fft_load_columns(unit: Unit, name: str, format: Format) -> Function:
    """Emit `load(block, length, array, stride, places)`. The array's rows are `stride` elements apart."""
    b = unit.define(name, [POINTER, I64, POINTER, I64, POINTER])
    points, (block, length, array, stride, places) = Points(b, format), b.parameters
    with _rows(points, length, array, stride) as (j, row):
        points.store(points.place(block, places, j), points.load_interleaved(row))
    return b.function


def fft_store_columns(unit: Unit, name: str, format: Format) -> Function:
    """Emit `store(block, length, array, stride, scale, coarse, fine, width)`, which stores the points in order.

    If `width` is zero, they are multiplied by `scale`. Otherwise point k takes the twiddle factors between two rounds:
    `coarse[k]` times row k of `fine`, which has `width` real parts and then as many imaginary parts.
    """
    b = unit.define(name, [POINTER, I64, POINTER, I64, format.type, POINTER, POINTER, I64])
    points, (block, length, array, stride, scale, coarse, fine, width) = Points(b, format), b.parameters
    with _rows(points, length, array, stride) as (k, row):
        point = points.load(points.at(block, k))
        result = points.variable(point.scaled(scale))
        with b.when((width > 0) & (k > 0)):  # The factors for k = 0 are all 1.
            root = points.load_apart(b.offset(fine, k * (width * 2), format.type), width)
            result.set(points.product(point, points.product(root, points.root(coarse, k))))
        points.store_interleaved(row, result.get())
    return b.function


@contextmanager
def _rows(points: Points, length: Value, array: Value, stride: Value) -> Iterator[tuple[Value, Value]]:
    """Emit a loop down a block's columns, and yield each row's number and address.

    The rows are too far apart for the processor's prefetchers, so the next block's part of each is prefetched.
    """
    b, ahead = points.b, max(CACHE_LINE, points.format.point_bytes)
    with b.loop(0, length) as number:
        row = b.offset(array, number * stride, points.type)
        for line in range(ahead, 2 * ahead, CACHE_LINE):
            b.prefetch(b.offset(row, line), locality=2)
        yield number, row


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
