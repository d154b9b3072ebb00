"""The index algebra: sums of bounded variables, floor divisions and remainders, kept in a normal form.

An `Index` is a constant plus a sum of atoms with integer coefficients. An atom is a variable, or the quotient or
remainder of another index by a constant. Every index carries its bounds, and the operators use them to simplify: with 0
<= j < 8, `(8 * i + j) // 8` is `i` and `(8 * i + j) % 8` is `j`. That is how a reshape cancels with its inverse. The
lane number is a variable like any other, so its coefficient in an address is the stride across the lanes.

The bounds are those of the expression and not of the array that it indexes. An index that a `pad` shifts below zero has
a negative lower bound.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

# The terms of a sum are sorted by when their atoms were made. The numbers depend on what the process compiled before,
# but their order within one compilation does not, so the generated code is repeatable.
_serial = itertools.count()


class Atom:
    """A term of an index that the algebra cannot split further, with a value in [low, high].

    Equal atoms are a single object, so atoms are compared with `is`.
    """

    __slots__ = ("complexity", "derived", "high", "inputs", "low", "serial")

    def __init__(self, low: int, high: int, inputs: frozenset[Atom], complexity: int) -> None:
        self.low, self.high = low, high
        self.inputs = inputs  # The variables that this atom is a non-linear function of.
        self.complexity = complexity  # The number of atoms in this one's expression, including itself.
        self.serial = next(_serial)
        # Interns the divisions whose dividend starts with this atom. Unlike a global table, it is freed with the atom.
        self.derived: dict[tuple[type, Index, int], Atom] = {}


class IndexVariable(Atom):
    """A variable in [low, high]: a loop counter, a lane number, or an index that is read from memory.

    An index that is read from memory has as its `inputs` the variables that decide where it is read.
    """

    __slots__ = ()

    def __init__(self, low: int, high: int, inputs: frozenset[Atom] = frozenset()) -> None:
        super().__init__(low, high, inputs, 1)


class Division(Atom):
    """The quotient or the remainder of an index by a positive constant, where no rule could simplify it."""

    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Index, divisor: int) -> None:
        super().__init__(*self.bounds(dividend, divisor), dividend.variables(), 1 + dividend.complexity())
        self.dividend, self.divisor = dividend, divisor

    @staticmethod
    def bounds(dividend: Index, divisor: int) -> tuple[int, int]:
        raise NotImplementedError

    @classmethod
    def of(cls, dividend: Index, divisor: int) -> Index:
        """Return the index made of this division alone, reusing the atom if it already exists."""
        interned, key = dividend.terms[0][0].derived, (cls, dividend, divisor)
        if key not in interned:
            interned[key] = cls(dividend, divisor)
        return of_atom(interned[key])


class Quotient(Division):
    """`dividend // divisor`, rounded toward minus infinity."""

    __slots__ = ()

    @staticmethod
    def bounds(dividend: Index, divisor: int) -> tuple[int, int]:
        return dividend.low // divisor, dividend.high // divisor


class Remainder(Division):
    """`dividend % divisor`, which is never negative."""

    __slots__ = ()

    @staticmethod
    def bounds(dividend: Index, divisor: int) -> tuple[int, int]:
        return 0, divisor - 1


class Index(NamedTuple):
    """The value `constant + sum(atom * coefficient)`, which lies in [low, high].

    Indices are dictionary keys throughout the emitters, so this is a tuple, whose hash is computed in C.
    """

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
        """Divide by a positive constant, making a `Quotient` only of the part that no rule simplifies."""
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:  # The bounds alone decide the quotient.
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
        """Take the remainder by a positive constant, with rules that mirror those of `//`."""
        _, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        if found := rest._common_factor(divisor):
            factor, coarse, fine = found
            return coarse % (divisor // factor) * factor + fine
        inner = rest.as_atom()
        if isinstance(inner, Remainder) and inner.divisor % divisor == 0:  # x % (a * b) % a = x % a
            return inner.dividend % divisor
        return Remainder.of(rest, divisor)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """Return `whole` and `rest` such that this index is `whole * divisor + rest`."""
        whole = [(atom, coefficient // divisor) for atom, coefficient in self.terms if coefficient % divisor == 0]
        rest = [term for term in self.terms if term[1] % divisor]
        return _sum(whole, self.constant // divisor), _sum(rest, self.constant % divisor)

    def _common_factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """Return `factor`, `coarse` and `fine` such that this index is `coarse * factor + fine`, if there are any.

        The factor divides `divisor`, and 0 <= fine < factor. So `fine` cannot change the quotient by `divisor`, and
        passes through the remainder unchanged.
        """
        for factor in sorted({math.gcd(divisor, coefficient) for _, coefficient in self.terms} - {1}, reverse=True):
            coarse, fine = self._split(factor)
            carry = fine.low // factor
            if fine.high // factor == carry:
                return factor, coarse + carry, fine - carry * factor
        return None

    def as_atom(self) -> Atom | None:
        """Return the atom that this index consists of, or None if the index is anything more or less than one atom."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None

    def variables(self) -> frozenset[Atom]:
        """Return the variables that this index depends on, looking inside its atoms."""
        return frozenset().union(*(atom.inputs or (atom,) for atom, _ in self.terms))

    def complexity(self) -> int:
        """Return the number of atoms in this index, including those inside divisions."""
        return sum(atom.complexity for atom, _ in self.terms)

    def stride(self, variable: Atom | None) -> int | None:
        """Return how far one step of `variable` moves this index, or None if that distance is not constant."""
        stride = 0
        for atom, coefficient in self.terms:
            if atom is variable:
                stride = coefficient
            elif variable in atom.inputs:
                return None
        return stride

    def split_by(self, variable: Atom | None) -> tuple[Index, Index]:
        """Return the part of this index that does not depend on `variable`, and the part that does."""
        moving = [term for term in self.terms if term[0] is variable or variable in term[0].inputs]
        return _sum([term for term in self.terms if term not in moving], self.constant), _sum(moving, 0)


Indices: TypeAlias = tuple[Index, ...]
"""A position in an array, with one index for each dimension."""
ZERO = Index((), 0, 0, 0)


def of_atom(atom: Atom) -> Index:
    """Return `atom` as an index. An atom that has only one possible value becomes that constant."""
    return ZERO + atom.low if atom.low == atom.high else Index(((atom, 1),), 0, atom.low, atom.high)


def variable_below(extent: int) -> Index:
    """Return a new variable in [0, extent)."""
    return of_atom(IndexVariable(0, extent - 1))


def variables_for(dims: Iterable[int]) -> Indices:
    """Return an arbitrary position in an array of `dims`, with a new variable for each dimension."""
    return tuple(map(variable_below, dims))


def add_indices(first: Sequence[Index], second: Sequence[Index]) -> Indices:
    """Add two positions axis by axis."""
    return tuple(map(Index.__add__, first, second))


def linearize(index: Sequence[Index], dims: Sequence[int]) -> Index:
    """Return the row-major offset of `index` in an array of `dims`. This undoes `delinearize` where it can."""
    terms: list[tuple[Atom, int]] = []
    constant, stride = 0, 1
    for position, extent in zip(reversed(index), reversed(dims)):
        terms += [(atom, coefficient * stride) for atom, coefficient in position.terms]
        constant += position.constant * stride
        stride *= extent
    total = _sum(terms, constant)
    while simpler := _join_digits(total):
        total = simpler
    return total


def delinearize(position: Index, dims: Sequence[int]) -> Indices:
    """Return the position that has the row-major offset `position` in an array of `dims`.

    The first dimension does not wrap around, so an offset that is out of range gives a position that is out of range.
    """
    index = []
    for extent in dims[:0:-1]:
        index.append(ZERO if extent == 1 else position % extent)
        position = position if extent == 1 else position // extent
    return (position, *reversed(index)) if dims else ()


def _join_digits(total: Index) -> Index | None:
    """Return `total` with two adjacent digits of one number joined, or None if no such pair makes it simpler.

    These are the two rules, which apply under any common coefficient:

        x // a * a + x % a      =  x
        x // a % b * a + x % a  =  x % (a * b)
    """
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
    """Return the normal form of a sum: equal atoms merged, zero terms dropped, the rest sorted, and bounds computed."""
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
