"""Complex arithmetic in the kernel IR, on one point of as many transforms as there are lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from emitters.kernel.ir.builder import Builder, Operand, Value, Variable
from emitters.kernel.ir.types import I32, Type


class Point(NamedTuple):
    """A complex number in each lane. A root of unity that all lanes share has uniform parts."""

    real: Value
    imag: Value

    def __add__(self, other: Point) -> Point:  # type: ignore[override]
        return Point(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Point) -> Point:
        return Point(self.real - other.real, self.imag - other.imag)

    def scaled(self, factor: Operand) -> Point:
        return Point(self.real * factor, self.imag * factor)

    def minus_i_times(self, other: Point) -> Point:
        return Point(self.real + other.imag, self.imag - other.real)

    def plus_i_times(self, other: Point) -> Point:
        return Point(self.real - other.imag, self.imag + other.real)


class PointVariable(NamedTuple):
    """A point that a loop carries or that a branch decides."""

    real: Variable
    imag: Variable

    def get(self) -> Point:
        return Point(self.real.get(), self.imag.get())

    def set(self, point: Point) -> None:
        self.real.set(point.real)
        self.imag.set(point.imag)


class Format(NamedTuple):
    """How points are held and multiplied. Every routine is compiled once for each format that is used."""

    type: Type
    lanes: int
    allow_contraction: bool

    def __str__(self) -> str:
        return f"{self.type}x{self.lanes}{'' if self.allow_contraction else '.uncontracted'}"

    @property
    def point_bytes(self) -> int:
        """The size of a point in a block: a vector of real parts, and then a vector of imaginary parts."""
        return 2 * self.lanes * self.type.size


class Points:
    """Emits the loads, stores and products of points in one format."""

    def __init__(self, b: Builder, format: Format) -> None:
        self.b, self.format, self.type, self.lanes = b, format, format.type, format.lanes

    def at(self, block: Value, position: Operand) -> Value:
        """Return the address of the point at `position` in a block."""
        return self.b.offset(block, position * self.format.point_bytes)

    def place(self, block: Value, places: Value, number: Value) -> Value:
        """Return the address in a block that a table of places gives to a point."""
        return self.b.offset(block, self.b.load(self.b.offset(places, number * 2, I32), I32), self.type)

    def load(self, address: Value) -> Point:
        return self.load_apart(address, self.lanes)

    def load_apart(self, address: Value, distance: Operand) -> Point:
        """Load a vector of real parts, and one of imaginary parts that starts `distance` elements later."""
        return Point(
            *(self.b.load(self.b.offset(address, at, self.type), self.type, self.lanes) for at in (0, distance))
        )

    def variable(self, initial: Point) -> PointVariable:
        return PointVariable(*map(self.b.variable, initial))

    def store(self, address: Value, vectors: Sequence[Value]) -> None:
        for number, vector in enumerate(vectors):
            self.b.store(self.b.offset(address, number * self.lanes, self.type), vector)

    def load_interleaved(self, address: Value, backward: bool = False) -> Point:
        """Load consecutive complex numbers as a module lays them out. With `backward`, the last is in lane 0."""
        low, high = self.load(address)
        lanes = range(self.lanes)[:: -1 if backward else 1]
        if self.lanes == 1:
            return Point(low, high)
        return Point(*(self.b.shuffle(low, [2 * lane + part for lane in lanes], high) for part in (0, 1)))

    def store_interleaved(self, address: Value, point: Point, backward: bool = False) -> None:
        """Store what `load_interleaved` would load as `point`."""
        count = self.lanes
        picks = [lane + part for lane in range(count)[:: -1 if backward else 1] for part in (0, count)]
        halves = picks[:count], picks[count:]
        self.store(address, point if count == 1 else [self.b.shuffle(point.real, half, point.imag) for half in halves])

    def root(self, table: Value, number: Operand) -> Point:
        """Load one complex number of a table, for all lanes."""
        address = self.b.offset(table, number * 2, self.type)
        return Point(self.b.load(address, self.type), self.b.load(self.b.offset(address, 1, self.type), self.type))

    def product(self, a: Point, b: Point) -> Point:
        return Point(self._muladd(a.real, b.real, -(a.imag * b.imag)), self._muladd(a.real, b.imag, a.imag * b.real))

    def add_multiple(self, total: Point, factor: Operand, point: Point) -> Point:
        """Return `total + factor * point`, for a real `factor`."""
        return Point(self._muladd(factor, point.real, total.real), self._muladd(factor, point.imag, total.imag))

    def untangled(self, low: Point, high: Point, root: Point) -> tuple[Point, Point]:
        """Convert frequencies k and m - k between a real signal's spectrum and that of its m pairs of samples.

        The pairs, taken as complex numbers, have the spectrum Z = E + i O, where E and O are those of the even and the
        odd samples. Both are symmetric, so Z[k] + conj(Z[m - k]) is 2 E[k], and the difference is 2i O[k]. The signal's
        spectrum is E[k] + w^k O[k], for w = exp(-πi / m). So with `root` as -i w^k, this returns twice that spectrum.
        With its conjugate, this goes the other way.
        """
        even = Point(low.real + high.real, low.imag - high.imag)
        odd = self.product(Point(low.real - high.real, low.imag + high.imag), root)
        return even + odd, Point(even.real - odd.real, odd.imag - even.imag)

    def _muladd(self, a: Operand, b: Value, c: Value) -> Value:
        return self.b.muladd(a, b, c) if self.format.allow_contraction else a * b + c
