"""Turns layouts into transposes, so that every array after inlining is row-major.

An array with another layout is *stored* as the row-major array whose dimensions are in the order of that layout.
"""

from emitters.hlo.builder import HloArray
from emitters.hlo.shapes import ArrayShape


def stored_shape(array: ArrayShape) -> ArrayShape:
    return ArrayShape(array.element, tuple(array.dims[axis] for axis in array.major_to_minor))


def to_stored(logical: HloArray, array: ArrayShape) -> HloArray:
    """Return `logical` as it lies in memory under the layout of `array`."""
    return logical.transpose(array.major_to_minor)


def from_stored(stored: HloArray, array: ArrayShape) -> HloArray:
    """Return the logical array that `stored` holds under the layout of `array`."""
    return stored.transpose(map(array.major_to_minor.index, range(array.rank)))
