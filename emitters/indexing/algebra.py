"""The index algebra: sums of bounded variables, floor divisions and remainders, in a normal form.

Knowing the bounds is what lets a reshape and its inverse cancel, and what shows that consecutive lanes touch
consecutive elements. Bounds are always true bounds: an index that a `pad` shifts below zero says so.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

# Orders the terms of a sum. Only the order within one compilation matters, and that is repeatable.
_serial = itertools.count()


class Atom:
    """What a sum is made of. Equal atoms are one object."""

    __slots__ = ("complexity", "derived", "high", "inputs", "low", "serial")

    def __init__(self, low: int, high: int, inputs: frozenset[Atom], complexity: int) -> None:
        self.low, self.high = low, high
        self.inputs = inputs  # The variables that this atom is a non-linear function of.
        self.complexity = complexity
        self.serial = next(_serial)
        self.derived: dict[tuple[type, Index, int], Atom] = {}


class Symbol(Atom):
    """A variable in [low, high]: a loop counter, a lane number, or an index that is read from memory."""

    __slots__ = ()

    def __init__(self, low: int, high: int, inputs: frozenset[Atom] = frozenset()) -> None:
        super().__init__(low, high, inputs, 1)


class Division(Atom):
    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Index, divisor: int) -> None:
        super().__init__(*self.bounds(dividend, divisor), dividend.variables(), 1 + dividend.complexity())
        self.dividend, self.divisor = dividend, divisor

    @staticmethod
    def bounds(dividend: Index, divisor: int) -> tuple[int, int]:
        raise NotImplementedError

    @classmethod
    def of(cls, dividend: Index, divisor: int) -> Index:
        interned, key = dividend.terms[0][0].derived, (cls, dividend, divisor)
        if key not in interned:
            interned[key] = cls(dividend, divisor)
        return of_atom(interned[key])


class Quotient(Division):
    __slots__ = ()

    @staticmethod
    def bounds(dividend: Index, divisor: int) -> tuple[int, int]:
        return dividend.low // divisor, dividend.high // divisor


class Remainder(Division):
    __slots__ = ()

    @staticmethod
    def bounds(dividend: Index, divisor: int) -> tuple[int, int]:
        return 0, divisor - 1


class Index(NamedTuple):
    """`constant + sum(atom * coefficient)`, which lies in [low, high]. A tuple, so that it hashes at C's speed."""

    terms: tuple[tuple[Atom, int], ...]
    constant: int
    low: int
    high: int

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        if isinstance(other, int):
            return Index(self.terms, self.constant + other, self.low + other, self.high + other)
        if not self.terms:
            return other + self.constant
        return _sum(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        if factor == 1:
            return self
        return _sum([(atom, coefficient * factor) for atom, coefficient in self.terms], self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return whole + rest.low // divisor
        if found := rest._common_factor(divisor):
            factor, coarse, _ = found
            return whole + coarse // (divisor // factor)
        for atom, coefficient in rest.terms:
            if isinstance(atom, Quotient) and coefficient == 1:  # (x // a + y) // b = (x + a * y) // (a * b)
                others = rest - of_atom(atom)
                return whole + (atom.dividend + others * atom.divisor) // (atom.divisor * divisor)
        inner = rest.as_atom()
        if isinstance(inner, Remainder) and inner.divisor % divisor == 0:  # x % (a * b) // a = x // a % b
            return whole + inner.dividend // divisor % (inner.divisor // divisor)
        return whole + Quotient.of(rest, divisor)

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        if found := rest._common_factor(divisor):
            factor, coarse, fine = found
            return coarse % (divisor // factor) * factor + fine
        inner = rest.as_atom()
        if isinstance(inner, Remainder) and inner.divisor % divisor == 0:
            return inner.dividend % divisor
        return Remainder.of(rest, divisor)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that this index is `whole * divisor + rest`."""
        whole = [(atom, coefficient // divisor) for atom, coefficient in self.terms if coefficient % divisor == 0]
        rest = [term for term in self.terms if term[1] % divisor]
        return _sum(whole, self.constant // divisor), _sum(rest, self.constant % divisor)

    def _common_factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A `factor` of the divisor such that this index is `coarse * factor + fine` with 0 <= fine < factor."""
        for factor in sorted({math.gcd(divisor, coefficient) for _, coefficient in self.terms} - {1}, reverse=True):
            coarse, fine = self._split(factor)
            carry = fine.low // factor
            if fine.high // factor == carry:
                return factor, coarse + carry, fine - carry * factor
        return None

    def as_atom(self) -> Atom | None:
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None

    def variables(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.inputs or (atom,) for atom, _ in self.terms))

    def complexity(self) -> int:
        return sum(atom.complexity for atom, _ in self.terms)

    def stride(self, variable: Atom | None) -> int | None:
        """How far one step of `variable` moves this index, or None if that varies."""
        stride = 0
        for atom, coefficient in self.terms:
            if atom is variable:
                stride = coefficient
            elif variable in atom.inputs:
                return None
        return stride

    def split_by(self, variable: Atom | None) -> tuple[Index, Index]:
        """The part that does not depend on `variable`, and the part that does."""
        moving = [term for term in self.terms if term[0] is variable or variable in term[0].inputs]
        return _sum([term for term in self.terms if term not in moving], self.constant), _sum(moving, 0)


Indices: TypeAlias = tuple[Index, ...]
ZERO = Index((), 0, 0, 0)


def of_atom(atom: Atom) -> Index:
    return ZERO + atom.low if atom.low == atom.high else Index(((atom, 1),), 0, atom.low, atom.high)


def variable_below(extent: int) -> Index:
    """Return a new variable in [0, extent)."""
    return of_atom(Symbol(0, extent - 1))


def variables_for(dims: Iterable[int]) -> Indices:
    return tuple(map(variable_below, dims))


def add_indices(first: Sequence[Index], second: Sequence[Index]) -> Indices:
    """Axis by axis: an index moved by a corner, or one made of two that are each zero where the other counts."""
    return tuple(map(Index.__add__, first, second))


def linearize(index: Sequence[Index], dims: Sequence[int]) -> Index:
    """The row-major position of `index`."""
    terms: list[tuple[Atom, int]] = []
    constant, stride = 0, 1
    for position, extent in zip(reversed(index), reversed(dims)):
        terms += [(atom, coefficient * stride) for atom, coefficient in position.terms]
        constant += position.constant * stride
        stride *= extent
    total = _sum(terms, constant)
    while simpler := _rejoined(total):
        total = simpler
    return total


def delinearize(position: Index, dims: Sequence[int]) -> Indices:
    """The index of a row-major `position`. The first dimension is not wrapped, so out of range stays out of range."""
    index = []
    for extent in dims[:0:-1]:
        index.append(ZERO if extent == 1 else position % extent)
        position = position if extent == 1 else position // extent
    return (position, *reversed(index)) if dims else ()


def _rejoined(total: Index) -> Index | None:
    """`total` with one `x % a` joined to its `x // a * a` or its `x // a % b * a`, if it has such a pair."""
    for low, coefficient in total.terms:
        if isinstance(low, Remainder):
            upper = low.dividend // low.divisor
            for high, weight in total.terms:
                if weight == coefficient * low.divisor:
                    if upper.stride(high) == 1 and isinstance(high, Division):
                        digits, joined = upper, low.dividend
                    elif isinstance(high, Remainder) and (upper % high.divisor).as_atom() is high:
                        digits, joined = of_atom(high), low.dividend % (low.divisor * high.divisor)
                    else:
                        continue
                    result = total + (joined - of_atom(low)) * coefficient - digits * weight
                    if result.complexity() < total.complexity():
                        return result
    return None


def _sum(terms: Iterable[tuple[Atom, int]], constant: int) -> Index:
    merged: dict[Atom, int] = {}
    for atom, coefficient in terms:
        merged[atom] = merged.get(atom, 0) + coefficient
    kept = [term for term in merged.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: term[0].serial)
    low = high = constant
    for atom, coefficient in kept:
        low += coefficient * (atom.low if coefficient > 0 else atom.high)
        high += coefficient * (atom.high if coefficient > 0 else atom.low)
    return Index(tuple(kept), constant, low, high)
