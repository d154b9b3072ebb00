"""Panels, which the routines work on, and views of the other memory that they use.

A *panel* is a copy of a few consecutive columns of a matrix, in a thread's scratch. Each of its rows is a few whole
vectors, and is a single `Value`. The algorithms combine rows, so their lanes always run along the panel's width, no
inner loop needs a mask, and the columns that pad the last panel never affect the others.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from emitters.indexing.sizes import ceil_power_of_two
from emitters.kernel.ir.builder import Builder, Operand, Value
from emitters.kernel.ir.types import F32, I32, SIGNED, Type
from emitters.machine import Machine

SPARE_ROWS = 8
"""The most rows in a register tile. A ragged last tile overwrites rows past a panel's end, so it has this many more."""
_WIDEST = 32
_NARROWEST = 8
_MOST_VECTORS = 4


def panel_width(machine: Machine, type: Type, columns: int) -> int:
    """Return the columns in a panel of a matrix that has that many `columns`."""
    widest = min(_WIDEST, _MOST_VECTORS * machine.vector_bytes // type.size)
    return min(widest, max(_NARROWEST, ceil_power_of_two(columns)))


class Vector(NamedTuple):
    """Consecutive scalars in memory."""

    type: Type
    base: Value

    def get(self, index: Operand, lanes: int = 1) -> Value:
        return self.base.builder.load(self.after(index).base, self.type, lanes)

    def set(self, index: Operand, value: Operand) -> None:
        b = self.base.builder
        b.store(self.after(index).base, b.as_value(value, self.type))

    def after(self, count: Operand) -> Vector:
        return Vector(self.type, self.base.builder.offset(self.base, count, self.type))


class Matrix(NamedTuple):
    """A view of a matrix in memory. Its strides count elements, and may be negative."""

    type: Type
    base: Value
    row_stride: Operand
    column_stride: Operand

    def get(self, row: Operand, column: Operand) -> Value:
        return self.base.builder.load(self.corner(row, column).base, self.type)

    def set(self, row: Operand, column: Operand, value: Operand) -> None:
        b = self.base.builder
        b.store(self.corner(row, column).base, b.as_value(value, self.type))

    def corner(self, row: Operand, column: Operand) -> Matrix:
        """Return the view that starts at this element."""
        b, base = self.base.builder, self.base
        for index, stride in ((row, self.row_stride), (column, self.column_stride)):
            if isinstance(index, Value) or index:
                base = b.offset(base, index * stride, self.type)
        return self._replace(base=base)

    def transposed(self) -> Matrix:
        return Matrix(self.type, self.base, self.column_stride, self.row_stride)


class Panel(NamedTuple):
    """Consecutive rows of `width` elements."""

    type: Type
    width: int
    base: Value

    def get(self, row: Operand) -> Value:
        return self.base.builder.load(self.after(row).base, self.type, self.width)

    def set(self, row: Operand, value: Operand) -> None:
        b = self.base.builder
        b.store(self.after(row).base, b.splat(b.as_value(value, self.type), self.width))

    def after(self, rows: Operand) -> Panel:
        return self._replace(base=self.base.builder.offset(self.base, rows * self.width, self.type))

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.type, self.base, self.width, 1)


class Arithmetic(NamedTuple):
    """The builder of a routine, with all that is fixed in its code."""

    b: Builder
    type: Type
    width: int
    contracts: bool

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0**-126 if self.type is F32 else 2.0**-1022

    @property
    def epsilon(self) -> float:
        return 2.0**-23 if self.type is F32 else 2.0**-52

    def lanes_from(self, first: Operand = 0) -> Value:
        """Return the number of each lane of a row, counting from `first`."""
        return self.b.vector(I32, range(self.width)) + self.b.as_value(first, I32).to(I32)

    def zeros(self) -> Value:
        return self.b.constant(self.type, 0, self.width)

    def multiply_add(self, x: Value, y: Value, z: Value) -> Value:
        return self.b.muladd(x, y, z) if self.contracts else x * y + z

    def binade(self, size: Value) -> Value:
        """Return the normal power of two that is next below `size`. Dividing by it scales numbers without rounding."""
        bits = SIGNED[self.type.bits]
        exponent = self.b.constant(self.type, math.inf).bitcast(bits)
        return (self.b.maximum(self.tiny, size).bitcast(bits) & exponent).bitcast(self.type)


def magnitude(x: Value) -> Value:
    return x.builder.intrinsic("fabs", x)
