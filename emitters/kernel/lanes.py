"""The lanes that a piece of a kernel runs in, and indices as values in them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from emitters.indexing.algebra import Atom, Division, Index, Quotient, Symbol, of_atom
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.operations import Region
from emitters.kernel.ir.types import BOOL, I32, I64, UNSIGNED


class RuntimeSymbol(Symbol):
    """A variable of the index algebra, together with the value that holds it while the kernel runs."""

    __slots__ = ("value",)

    def __init__(self, extent: int, value: Value, inputs: frozenset[Atom] = frozenset()) -> None:
        super().__init__(0, extent - 1, inputs)
        self.value = value


def index_below(extent: int, value: Value) -> Index:
    """Return `value` as an index. The caller guarantees that it is in [0, extent) wherever the index is used."""
    return of_atom(RuntimeSymbol(extent, value))


@dataclass(frozen=True)
class TransposedTile:
    """A square of the iteration space: the lanes one way, and a loop of as many steps the other."""

    step: Atom
    outside: Region

    def runs_along(self, index: Index) -> bool:
        """Whether each step moves `index` by one, from a start that is known before the loop."""
        return index.stride(self.step) == 1 and all(
            isinstance(atom, RuntimeSymbol) and atom.value.region.depth <= self.outside.depth
            for atom in index.variables() - {self.step}
        )


@dataclass(frozen=True)
class Interleaving:
    """A short innermost axis that is unrolled while the lanes run along the next: each step is one strand."""

    strands: int
    pending: dict[int, list[Value]] = field(default_factory=dict)


@dataclass(frozen=True)
class Lanes:
    """`count` lanes, of which `mask` turns some off. At least one lane of a loop's own mask is on."""

    builder: Builder
    count: int = 1
    lane: Atom | None = None
    mask: Value | None = None
    tile: TransposedTile | None = None
    interleaving: Interleaving | None = None

    @classmethod
    def of(cls, builder: Builder, count: int) -> Lanes:
        return cls(builder, count, RuntimeSymbol(count, builder.vector(I32, range(count))))

    @property
    def index(self) -> Index:
        assert self.lane
        return of_atom(self.lane)

    def where(self, condition: Value) -> Lanes:
        return replace(self, mask=condition if self.mask is None else self.mask & condition)

    def first(self, count: int) -> Lanes:
        return self.where(self.builder.vector(BOOL, [lane < count for lane in range(self.count)]))

    def value(self, index: Index) -> Value:
        """`index` as a value: 32 bits if they are enough, except that a CPU keeps a uniform index in 64."""
        b = self.builder
        uniform, moving = index.split_by(self.lane)
        total = self._sum(uniform, wide=not b.machine.is_gpu or _is_wide(uniform))
        if not moving.terms:
            return total
        wide = _is_wide(index)
        stride = moving.stride(self.lane)
        if stride is None:
            return self._sum(moving, wide) + total.to(I64 if wide else I32)
        steps = b.vector(I64 if wide else I32, [lane * stride for lane in range(self.count)])
        return steps + total.to(steps.type)

    def start(self, position: Index) -> Value:
        """Where the first lane is, for a `position` that the lanes run along."""
        return self.value(position - self.index)

    def as_index(self, value: Value, limit: int) -> Index:
        """A value that comes from data, and is known to be in [0, limit]."""
        varies_with = [self.lane] if self.lane and value.lanes > 1 else []
        return of_atom(RuntimeSymbol(limit + 1, value, frozenset(varies_with)))

    def is_below(self, index: Index, bound: int) -> Value | bool:
        """Whether `index < bound`: a constant if the bounds decide, and uniform if all lanes must agree."""
        if index.high < bound or index.low >= bound:
            return index.high < bound
        uniform, moving = (index - bound).split_by(self.lane)
        if moving.terms and uniform.terms:
            coarse = (index - bound) // math.gcd(*(coefficient for _, coefficient in uniform.terms))
            if coarse.stride(self.lane) == 0:
                return self.value(coarse) < 0
        return self.value(index) < bound

    def is_within(self, index: Index, extent: int, dilation: int = 1) -> Value | bool:
        """Whether `index` lands on one of `extent` elements that lie `dilation` apart."""
        return all_of(
            self.is_below(index * -1, 1),
            self.is_below(index, (extent - 1) * dilation + 1),
            dilation == 1 or self.is_below(index % dilation, 1),
        )

    def _sum(self, index: Index, wide: bool) -> Value:
        type = I64 if wide else I32
        terms = [self._atom(atom).to(type) * coefficient for atom, coefficient in index.terms]
        # Outer loops' terms first, so that their partial sum is hoisted.
        terms.sort(key=lambda term: term.region.depth)
        return sum(terms[1:], terms[0]) + index.constant if terms else self.builder.constant(type, index.constant)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, RuntimeSymbol):
            return atom.value
        assert isinstance(atom, Division)
        # Shifted to be non-negative, where flooring is the cheaper unsigned division.
        periods = max(0, -(atom.dividend.low // atom.divisor))
        dividend = self.value(atom.dividend + periods * atom.divisor)
        signed = I64 if atom.divisor >= 1 << 31 else dividend.type
        unsigned = dividend.to(UNSIGNED[signed.bits])
        if isinstance(atom, Quotient):
            return (unsigned / atom.divisor).to(signed) - periods
        return (unsigned % atom.divisor).to(signed)


def _is_wide(index: Index) -> bool:
    return max(-index.low, index.high) >= 1 << 31


def all_of(*conditions: Value | bool) -> Value | bool:
    result: Value | bool = True
    for condition in conditions:
        if condition is False:
            return False
        if isinstance(condition, Value):
            result = result & condition if isinstance(result, Value) else condition
    return result
