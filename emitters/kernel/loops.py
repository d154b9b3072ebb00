"""Loop nests: counted loops, nests of them over a shape, and loops that take a vector of elements at each step.

These wrap `Builder.loop`. Their counters are indices of the index algebra and not plain values, so the bounds of each
counter are known to every address that is computed from it.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeAlias

from emitters.indexing.algebra import ZERO, Index, Indices, of_atom
from emitters.indexing.sizes import ceil_power_of_two
from emitters.kernel.ir.builder import Builder, Operand
from emitters.kernel.ir.types import BOOL, I32, I64, UNSIGNED
from emitters.kernel.lanes import Lanes, RuntimeVariable, TransposedTile, index_below

VectorBody: TypeAlias = Callable[[Lanes, Index], None]
"""Emits the body of a loop, given its lanes and the position of each lane."""
NestBody: TypeAlias = Callable[[Lanes, Indices], None]
"""Emits the body of a loop nest, given its lanes and the position of each lane along every axis."""


@contextmanager
def counted_loop(
    b: Builder,
    extent: int,
    start: Operand = 0,
    end: Operand | None = None,
    *,
    unroll: bool = True,
    vectorize: bool = True,
) -> Iterator[Index]:
    """Emit a loop over [0, extent), or over its part [start, end), whose bounds may be known only at run time.

    `unroll` and `vectorize` are the hints of `Builder.loop`. Only `unroll=False` on a GPU changes the machine code.
    """
    if extent == 1 and end is None:
        yield ZERO
    else:
        with b.loop(start, extent if end is None else end, unroll=unroll, vectorize=vectorize) as counter:
            yield index_below(extent, counter)


@contextmanager
def loop_nest(b: Builder, dims: Sequence[int], axes: Collection[int] | None = None) -> Iterator[Indices]:
    """Emit nested loops over `dims`, from major to minor. If `axes` is given, the other axes stay at index zero."""
    with ExitStack() as loops:
        yield tuple(
            loops.enter_context(counted_loop(b, extent)) if axes is None or axis in axes else ZERO
            for axis, extent in enumerate(dims)
        )


def points(dims: Sequence[int]) -> list[Indices]:
    """Return every position in `dims` as constant indices, in row-major order, for a nest that is fully unrolled."""
    return [tuple(ZERO + at for at in point) for point in itertools.product(*map(range, dims))]


def vector_loop(
    b: Builder,
    extent: int,
    width: int,
    body: VectorBody,
    vectors: tuple[Operand, Operand] | None = None,
    *,
    peel: bool = False,
) -> None:
    """Emit `body` over [0, extent), `width` lanes at a time. `vectors` limits it to the steps [first, last).

    If `width` does not divide `extent`, the last step is peeled off as a second, masked copy of the body. Where masks
    cost nothing, one copy of the body runs every step under a mask instead, unless `peel` is set.
    """
    whole, rest = divmod(extent, width)
    lanes = Lanes.of(b, width)
    first, last = vectors or (0, None)
    if rest and whole and b.machine.has_lane_masks and width in UNSIGNED and not peel:
        with counted_loop(b, whole + 1, first, last) as step:
            # The mask is selected as the bits of an integer, in a scalar unit, to leave the vector units to the body.
            bits = b.select(lanes.value(step) < whole, b.constant(UNSIGNED[width], -1), (1 << rest) - 1)
            body(lanes.where(bits.bitcast(BOOL)), step * width + lanes.index)
        return
    if whole:
        end = b.minimum(b.as_value(last, I64), whole) if rest and last is not None else last
        with counted_loop(b, whole, first, end) as step:
            body(lanes, step * width + lanes.index)
    if rest:
        with ExitStack() as guard:
            if whole and last is not None:
                guard.enter_context(b.when(b.as_value(last, I64) > whole))
            body(lanes.first(rest), lanes.index + whole * width)


def packed_loop(
    b: Builder, rows: int, length: int, width: int, body: VectorBody, vectors: tuple[Operand, Operand] | None = None
) -> None:
    """Emit `body` over `rows` short rows of `length`, with as many whole rows in each step as fit in `width` lanes.

    The position that `body` gets is the row-major offset. Each lane stays in one column from step to step, so an access
    that is linear in the row and the column has the same pattern across the lanes at every step.
    """
    advance, lanes = width // length * length, Lanes.of(b, width)
    whole, rest = divmod(rows * length, advance)
    with counted_loop(b, whole + (rest > 0), *vectors or ()) as step:
        if rest:
            lanes = lanes.where(
                lanes.value(lanes.index) < b.select(lanes.value(step) < whole, b.constant(I32, advance), rest)
            )
        elif advance < width:
            lanes = lanes.first(advance)
        body(lanes, step * advance + lanes.index)


def tile_loop(lanes: Lanes, count: Operand, body: VectorBody, most: int = 0, prefetches: bool = False) -> None:
    """Emit a loop of `count` steps, which with the lanes covers a tile.

    `count` is at most `most`, which by default is the number of lanes. A load in `body` that is contiguous along the
    steps reads from a tile that was transposed before the loop.
    """
    outside = lanes.builder.region
    with lanes.builder.loop(0, count) as counter:
        step = RuntimeVariable(most or lanes.count, counter)
        body(replace(lanes, tile=TransposedTile(step, outside, prefetches)), of_atom(step))


def unrolled_tile(lanes: Lanes, count: int, body: VectorBody) -> None:
    """Emit what `tile_loop` would, with a copy of `body` for each step."""
    with lanes.builder.block() as outside:
        for number in range(count):
            step = RuntimeVariable(count, lanes.builder.constant(I64, number))
            with lanes.builder.block():
                body(replace(lanes, tile=TransposedTile(step, outside)), of_atom(step))


def lanes_for(extent: int, most: int) -> int:
    """Return the smallest power of two of lanes that covers `extent`, or `most` if that is fewer."""
    return min(most, ceil_power_of_two(extent))
