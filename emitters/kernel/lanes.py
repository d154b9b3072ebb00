"""The lanes that a piece of a kernel runs in, and the translation of indices into values.

The lane number is a variable of the index algebra. An index therefore splits into a *uniform* part, which is the same
in every lane and is computed as a scalar, and a *varying* part, which depends on the lane. The varying part is usually
a constant stride times the lane number, which is a constant vector.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from emitters.indexing.algebra import Atom, Division, Index, IndexVariable, Quotient, of_atom
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.operations import Region
from emitters.kernel.ir.types import BOOL, I32, I64, UNSIGNED


class RuntimeVariable(IndexVariable):
    """A variable of the index algebra, together with the value that holds it while the kernel runs."""

    __slots__ = ("value",)

    def __init__(self, extent: int, value: Value, inputs: frozenset[Atom] = frozenset()) -> None:
        super().__init__(0, extent - 1, inputs)
        self.value = value


def index_below(extent: int, value: Value) -> Index:
    """Return `value` as an index. The caller guarantees that it is in [0, extent) wherever the index is used."""
    return of_atom(RuntimeVariable(extent, value))


@dataclass(frozen=True)
class TransposedTile:
    """A rectangle of the iteration space, with the lanes along one side and a short loop along the other.

    A load that is strided across the lanes but contiguous along the steps is read through a transposed copy of the
    rectangle. See `transpose.py`.
    """

    step: Atom
    """The counter of the tile's loop."""
    outside: Region
    """The region around that loop, where the transposed copy is made."""
    prefetches: bool = False
    """Whether each step prefetches a row of the tile that follows this one along the lanes."""

    def runs_along(self, index: Index) -> bool:
        """Return whether each step moves `index` by one, from a start that is known before the tile's loop."""
        return index.stride(self.step) == 1 and all(
            isinstance(atom, RuntimeVariable) and atom.value.region.depth <= self.outside.depth
            for atom in index.variables() - {self.step}
        )


@dataclass(frozen=True)
class Interleaving:
    """A short innermost axis that is unrolled, while the lanes run along the axis before it.

    Each unrolled copy of the body gives one *strand*: a vector whose elements belong `strands` apart in the output.
    Storing it alone would take a scatter, so `Memory.write` collects all the strands and shuffles them into whole
    vectors.
    """

    strands: int
    pending: dict[int, list[Value]] = field(default_factory=dict)
    """The strands that have been written so far, by the `id` of the `Memory` that they go to."""


@dataclass(frozen=True)
class Lanes:
    """The `count` lanes that code is being emitted for. The default is scalar code."""

    builder: Builder
    count: int = 1
    lane: Atom | None = None
    """The variable that stands for the lane number. Scalar code needs none."""
    mask: Value | None = None
    """Which lanes are on, or None if all are. A mask that a loop sets always leaves at least one lane on."""
    tile: TransposedTile | None = None
    interleaving: Interleaving | None = None
    tests: list[Index] | None = None
    """If this is a list, it collects each index whose sign `is_below` has to test at run time."""

    @classmethod
    def of(cls, builder: Builder, count: int) -> Lanes:
        """Return `count` lanes that are all on, with a new variable for the lane number."""
        return cls(builder, count, RuntimeVariable(count, builder.vector(I32, range(count))))

    @property
    def index(self) -> Index:
        """The lane number as an index."""
        assert self.lane
        return of_atom(self.lane)

    def where(self, condition: Value) -> Lanes:
        """Return these lanes, with those where `condition` is false turned off as well."""
        return replace(self, mask=self.among(condition))

    def among(self, condition: Value) -> Value:
        """Return which lanes are on and also meet `condition`."""
        return condition if self.mask is None else self.mask & condition

    def first(self, count: int) -> Lanes:
        """Return these lanes, with all but the first `count` turned off."""
        return self.where(self.builder.vector(BOOL, [lane < count for lane in range(self.count)]))

    def value(self, index: Index) -> Value:
        """Emit `index` as a value. It has 32 bits if they are enough, except that a CPU keeps a uniform index in 64."""
        b = self.builder
        uniform, varying = index.split_by(self.lane)
        total = self._sum(uniform, wide=not b.machine.is_gpu or _is_wide(uniform))
        if not varying.terms:
            return total
        wide = _is_wide(index)
        offsets = self.pattern(varying)
        steps = self._sum(varying, wide) if offsets is None else b.vector(I64 if wide else I32, offsets)
        return steps + total.to(steps.type)

    def pattern(self, index: Index) -> list[int] | None:
        """Return the value of `index` in each lane, if it depends on nothing but the lane number."""
        values = [index.constant] * self.count
        for atom, coefficient in index.terms:
            if atom is self.lane:
                terms = list(range(self.count))
            elif isinstance(atom, Division) and (dividends := self.pattern(atom.dividend)):
                terms = [divmod(dividend, atom.divisor)[not isinstance(atom, Quotient)] for dividend in dividends]
            else:
                return None
            values = [value + term * coefficient for value, term in zip(values, terms)]
        return values

    def start(self, position: Index) -> Value:
        """Emit the position of the first lane, for a `position` that moves by one from lane to lane."""
        first = position - self.index
        assert first.stride(self.lane) == 0, position
        return self.value(first)

    def as_index(self, value: Value, limit: int) -> Index:
        """Return as an index a `value` that comes from data and is known to be in [0, limit]."""
        varies_with = [self.lane] if self.lane and value.lanes > 1 else []
        return of_atom(RuntimeVariable(limit + 1, value, frozenset(varies_with)))

    def is_below(self, index: Index, bound: int) -> Value | bool:
        """Return whether `index < bound`: as a bool if the bounds decide, and uniform if all lanes must agree."""
        if index.high < bound or index.low >= bound:
            return index.high < bound
        if values := self.pattern(index):
            outcomes = [value < bound for value in values]
            return outcomes[0] if len(set(outcomes)) == 1 else self.builder.vector(BOOL, outcomes)
        if self.tests is not None:
            self.tests.append(index - bound)
        uniform, varying = (index - bound).split_by(self.lane)
        if varying.terms and uniform.terms:
            # Floor division keeps the sign. If the lane number drops out of the quotient, no vector straddles `bound`.
            granule = math.gcd(*(coefficient for _, coefficient in uniform.terms))
            coarse = (index - bound) // granule
            if coarse.stride(self.lane) == 0:
                return self.value(coarse) < 0
        return self.value(index) < bound

    def is_within(self, index: Index, extent: int, dilation: int = 1) -> Value | bool:
        """Return whether `index` lands on one of `extent` elements that start at zero and lie `dilation` apart."""
        return all_of(
            self.is_below(index * -1, 1),  # index >= 0
            self.is_below(index, (extent - 1) * dilation + 1),
            dilation == 1 or self.is_below(index % dilation, 1),
        )

    def _sum(self, index: Index, wide: bool) -> Value:
        type = I64 if wide else I32
        terms = [self._atom(atom).to(type) * coefficient for atom, coefficient in index.terms]
        # The terms of outer loops are added first, so that their partial sum can be hoisted.
        terms.sort(key=lambda term: term.region.depth)
        return sum(terms[1:], terms[0]) + index.constant if terms else self.builder.constant(type, index.constant)

    def _atom(self, atom: Atom) -> Value:
        """Emit a variable, a quotient or a remainder as a value."""
        if isinstance(atom, RuntimeVariable):
            return atom.value
        assert isinstance(atom, Division)
        # Adding a multiple of the divisor makes the dividend non-negative, so an unsigned division gives the floor.
        periods = max(0, -(atom.dividend.low // atom.divisor))
        dividend = self.value(atom.dividend + periods * atom.divisor)
        signed = I64 if atom.divisor >= 1 << 31 else dividend.type
        unsigned = dividend.to(UNSIGNED[signed.bits])
        if isinstance(atom, Quotient):
            return (unsigned / atom.divisor).to(signed) - periods
        return (unsigned % atom.divisor).to(signed)


def _is_wide(index: Index) -> bool:
    """Return whether `index` may not fit in 32 bits."""
    return max(-index.low, index.high) >= 1 << 31


def all_of(*conditions: Value | bool) -> Value | bool:
    """Return the conjunction of `conditions`, emitting nothing for those that are already known as bools."""
    result: Value | bool = True
    for condition in conditions:
        if condition is False:
            return False
        if isinstance(condition, Value):
            result = result & condition if isinstance(result, Value) else condition
    return result
