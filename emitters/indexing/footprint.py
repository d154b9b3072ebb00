"""Finds where a loop's body touches memory, and reshapes the loop's axes to suit those accesses.

A schedule has to choose its loops before it emits their body. So it first *probes* the body: it follows the index maps
from a symbolic position down to the arrays in memory, emitting nothing, and gets a `Footprint`. `LoopSpace` then splits
an axis wherever an access divides its counter, which makes that access linear, and merges neighbouring axes that every
access walks as one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from emitters.hlo.module import Instruction
from emitters.hlo.shapes import PRED, ArrayShape
from emitters.indexing import index_maps
from emitters.indexing.algebra import Atom, Division, Index, Indices, linearize, variables_for
from emitters.indexing.index_maps import Read, reshape_index


@dataclass
class Footprint:
    """The row-major offsets that a loop's body loads from and stores to, as functions of the loop's counters."""

    loads: list[Index] = field(default_factory=list)
    sources: list[Instruction] = field(default_factory=list)
    """The array that each of the loads reads."""
    stores: list[Index] = field(default_factory=list)
    computed: list[Index] = field(default_factory=list)
    """The indices that are used as numbers: by an iota, or to tell the parts of a pad or a concatenate apart."""
    element_size: int = 1
    """The bytes in the widest element that the body holds in registers, which limits the number of lanes."""

    @classmethod
    def of(cls, reads: Iterable[Read], stored: Container[Instruction], members: Sequence[Read] = ()) -> Footprint:
        """Return the footprint of computing `reads` and `members`, without any stores.

        The walk ends with a load at each instruction that is `stored`. The `members` of the stage itself are computed
        in this loop, so they are never loaded, even if they are stored too.
        """
        footprint, pending = cls(), list(dict.fromkeys([*reads, *members]))
        seen, own = set(pending), dict(members)
        while pending:
            instruction, index = pending.pop()
            footprint.widen(instruction)
            if instruction in stored and instruction not in own:
                footprint.loads.append(linearize(index, instruction.array.dims))
                footprint.sources.append(instruction)
                continue
            footprint.computed += [index[axis] for axis in _computed_axes(instruction)]
            for read in index_maps.reads(instruction, index):
                if read not in seen and read[0] not in own:
                    seen.add(read)
                    pending.append(read)
        return footprint

    def widen(self, instruction: Instruction) -> None:
        """Raise `element_size` to cover the elements of `instruction`. A narrow float counts as the f32 it becomes."""
        shape = instruction.shape
        if isinstance(shape, ArrayShape) and shape.dims and shape.element is not PRED:
            self.element_size = max(self.element_size, shape.element.size, 4 * shape.element.is_float)

    @property
    def indices(self) -> list[Index]:
        return self.loads + self.stores + self.computed


Probe: TypeAlias = Callable[[Indices], Footprint]
"""Returns the footprint of a loop's body at a symbolic position in the loop's domain."""


@dataclass
class LoopSpace:
    """The axes to loop over for a `domain`: as few as possible, and with accesses linear in them where they can be.

    `extents`, `is_reduced` and `variables` each have an entry for every axis.
    """

    domain: Sequence[int]
    extents: list[int]
    is_reduced: list[bool]
    variables: list[Atom | None]
    """The variable that stands for each axis in the `footprint`. An axis of extent 1 has none."""
    footprint: Footprint

    @classmethod
    def of(cls, domain: Sequence[int], reduced: Container[int], probe: Probe) -> LoopSpace:
        """Return the space for `domain`. Its `reduced` axes are never merged with the others."""

        def probed(axes: list[tuple[int, bool]]) -> LoopSpace:
            extents = [extent for extent, _ in axes]
            index = variables_for(extents)
            footprint = probe(reshape_index(index, extents, domain))
            return cls(domain, extents, [flag for _, flag in axes], [at.as_atom() for at in index], footprint)

        long_axes = [(extent, axis in reduced) for axis, extent in enumerate(domain) if extent > 1]
        space = probed(long_axes or [(1, False)])
        split_axes = list(space._split())
        if len(split_axes) > len(space.extents):
            space = probed(split_axes)
        space._merge()
        return space

    @property
    def reduced(self) -> list[int]:
        return [axis for axis, is_reduced in enumerate(self.is_reduced) if is_reduced]

    @property
    def reduced_size(self) -> int:
        """How many elements go into each result."""
        return math.prod(self.extents[axis] for axis in self.reduced)

    def index(self, coordinates: Sequence[Index]) -> Indices:
        """Return the position in the domain of the point that has `coordinates` on this space's axes."""
        return reshape_index(tuple(coordinates), self.extents, self.domain)

    def _split(self) -> Iterator[tuple[int, bool]]:
        """Yield the extent and `is_reduced` of each axis, after cutting the axes wherever an access divides them."""
        divisions = [atom for index in self.footprint.indices for atom, _ in index.terms if isinstance(atom, Division)]
        for variable, extent, is_reduced in zip(self.variables, self.extents, self.is_reduced):
            divisors = {atom.divisor for atom in divisions if atom.dividend.as_atom() is variable}
            for divisor in sorted(divisors, reverse=True):
                if extent % divisor == 0:
                    yield extent // divisor, is_reduced
                    extent = divisor
            yield extent, is_reduced

    def _merge(self) -> None:
        """Merge neighbouring axes where, in every access, a step of the outer one equals a whole run of the inner."""
        indices = self.footprint.indices
        for axis in reversed(range(len(self.extents) - 1)):
            strides = [(at.stride(self.variables[axis]), at.stride(self.variables[axis + 1])) for at in indices]
            extent = self.extents[axis + 1]
            is_contiguous = all(inner is not None and outer == inner * extent for outer, inner in strides)
            if is_contiguous and self.is_reduced[axis] == self.is_reduced[axis + 1]:
                self.extents[axis : axis + 2] = [self.extents[axis] * extent]
                del self.variables[axis], self.is_reduced[axis]


def _computed_axes(instruction: Instruction) -> Sequence[int]:
    """Return the axes along which `instruction` uses its index as a number, and not only to find its operands."""
    attributes = instruction.attributes
    if instruction.opcode == "pad":
        return [axis for axis, edges in enumerate(attributes["padding"]) if any(edges)]
    if instruction.opcode == "reduce-window":
        return [axis for axis, w in enumerate(attributes["window"]) if w.low or w.high or w.base_dilation > 1]
    if instruction.opcode == "iota":
        return [attributes["iota_dimension"]]
    return attributes["dimensions"] if instruction.opcode == "concatenate" else ()
