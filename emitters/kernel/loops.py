"""Loop nests, whose counters are indices with known bounds."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from emitters.indexing.algebra import ZERO, Index, Indices
from emitters.indexing.sizes import ceil_power_of_two
from emitters.kernel.ir.builder import Builder, Operand
from emitters.kernel.ir.types import BOOL, I64, UNSIGNED
from emitters.kernel.lanes import Lanes, index_below

VectorBody: TypeAlias = Callable[[Lanes, Index], None]
NestBody: TypeAlias = Callable[[Lanes, Indices], None]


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
    """Loops over `dims` from major to minor. If only some `axes` are named, the index of the others is zero."""
    with ExitStack() as loops:
        yield tuple(
            loops.enter_context(counted_loop(b, extent)) if axes is None or axis in axes else ZERO
            for axis, extent in enumerate(dims)
        )


def points(dims: Sequence[int]) -> list[Indices]:
    """Every index of `dims`, for a nest that is unrolled."""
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
    """Run `body` over [0, extent), `width` lanes at a time; or only over the `vectors` numbered [first, last).

    A ragged end gets a second copy of the body, unless masks are free and `peel` is off: then every step has one.
    """
    whole, rest = divmod(extent, width)
    lanes = Lanes.of(b, width)
    first, last = vectors or (0, None)
    if rest and whole and b.machine.has_lane_masks and width in UNSIGNED and not peel:
        with counted_loop(b, whole + 1, first, last) as step:
            # Chosen as an integer's bits, which leaves the vector units to the body.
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


def lanes_for(extent: int, most: int) -> int:
    """The fewest lanes, a power of two, that cover `extent`; but no more than `most`."""
    return min(most, ceil_power_of_two(extent))
