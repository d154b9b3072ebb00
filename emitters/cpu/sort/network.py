"""A bitonic sorting network for unsigned integers, in which every step is a minimum and a maximum of whole vectors.

The network merges two sorted runs in *stages*. The first stage compares each element with its mirror image in the other
run. Each later stage compares elements that are half as far apart as in the stage before. The smaller always goes to
the lower position, so the array can be thought of as padded to a power of two with the largest integer, and work that
lies wholly in that padding is skipped.

    sort(span):
        if the span is one block of four vectors: sort it in registers
        otherwise: sort each half, and merge(span)
    merge(span):
        run the next three stages in one sweep, on eight vectors at a time
        merge each eighth of the span, or finish each block in registers

The recursion keeps the later stages in cache. The length is an argument, so the routine serves every module.
"""

from collections.abc import Callable, Sequence

from emitters.indexing.sizes import CACHE_LINE, doublings
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import BOOL, I64, POINTER, Type

_BLOCK_VECTORS = 4
PADDING_BYTES = (_BLOCK_VECTORS + 1) * CACHE_LINE
"""The network may overwrite this many bytes after the last element."""


def sort_integers(array: Value, type: Type, length: Value) -> None:
    """Sort the `length` unsigned integers of `array` in place. The length must be at least 1."""
    b = array.builder
    b.call(b.unit.routine(_sorting_network, type), array, length)


def _sorting_network(unit: Unit, name: str, type: Type) -> Function:
    """Emit the routine `sort(array, length)`, which pads the array to whole blocks and one vector more."""
    network, b = _Network(unit, type), unit.define(name, [POINTER, I64])
    array, length = b.parameters
    end = (length * type.size + network.block_bytes - 1) & -network.block_bytes
    largest = b.constant(type, -1, network.lanes)
    with b.loop(length * type.size, end, network.vector_bytes) as at:
        b.store(b.offset(array, at), largest)
    b.store(b.offset(array, end), largest)
    leading_zeros = b.pure("call", I64, end - 1, b.constant(BOOL, 1), data="llvm.ctlz")
    b.call(network.sort, array, b.constant(I64, 1) << (64 - leading_zeros), end)
    return b.function


class _Network:
    """Emits the functions of the network. Each takes the address of a span, its bytes, and the bytes that are left.

    A span's size is a power of two. The bytes that are left are those from its start to the end of the padded array.
    """

    def __init__(self, unit: Unit, type: Type) -> None:
        self.type, self.vector_bytes = type, unit.machine.vector_bytes
        self.lanes, self.block_bytes = self.vector_bytes // type.size, _BLOCK_VECTORS * self.vector_bytes
        sort, merge, finish = (unit.define(name, [POINTER, I64, I64]) for name in ("sort", "merge", "finish"))
        self.sort, self._merge, self._finish = sort.function, merge.function, finish.function
        self._emit_sort(sort)
        self._emit_merge(merge)
        self._emit_finish(finish)

    def _emit_sort(self, b: Builder) -> None:
        span, size, left = b.parameters
        with b.when(size.eq(self.block_bytes)):
            runs = doublings(1, _BLOCK_VECTORS * self.lanes)
            stages = [stage for run in runs for stage in (2 * run - 1, *reversed(doublings(1, run)))]
            self._in_block(span, stages)
        with b.otherwise():
            half = size >> 1
            b.call(self.sort, span, half, left)
            with b.when(left > half):
                b.call(self.sort, b.offset(span, half), half, left - half)
                self._sweep(span, size, left, mirrors=True)
                b.call(self._finish, span, size, left)

    def _emit_merge(self, b: Builder) -> None:
        """Emit the function that runs all the stages of a merge that stay within a span."""
        span, size, left = b.parameters
        self._sweep(span, size, left, mirrors=False)
        b.call(self._finish, span, size, left)

    def _emit_finish(self, b: Builder) -> None:
        """Emit the function that runs the stages after a sweep. Repeating some of the sweep's stages does no harm."""
        span, size, left = b.parameters
        eighth = size >> 3
        with b.when(eighth <= self.block_bytes), b.loop(0, b.minimum(size, left), self.block_bytes) as at:
            self._in_block(b.offset(span, at), doublings(1, _BLOCK_VECTORS * self.lanes)[::-1])
        with b.otherwise(), b.loop(0, 8) as number, b.when(number * eighth < left):
            b.call(self._merge, b.offset(span, number * eighth), eighth, left - number * eighth)

    def _sweep(self, span: Value, size: Value, left: Value, mirrors: bool) -> None:
        """Emit the three stages that compare across the eighths of a span. If it `mirrors`, they start a merge."""
        b, eighth = span.builder, size >> 3
        with b.loop(0, eighth, self.vector_bytes) as at:
            backward = eighth - self.vector_bytes - at
            offsets = [eighth * number + (backward if mirrors and number >= 4 else at) for number in range(8)]
            # Every vector past the end is the one vector of padding there, which keeps the largest values.
            addresses = [b.offset(span, b.minimum(offset, left)) for offset in offsets]
            vectors = [b.load(address, self.type, self.lanes) for address in addresses]
            turn: Callable[[Value], Value] = _reversed if mirrors else lambda vector: vector
            vectors[4:] = map(turn, vectors[4:])
            for stage in (7 if mirrors else 4), 2, 1:
                _across_vectors(vectors, stage)
            vectors[4:] = map(turn, vectors[4:])
            for address, vector in zip(addresses, vectors):
                b.store(address, vector)

    def _in_block(self, block: Value, stages: Sequence[int]) -> None:
        """Emit `stages` on one block in registers. A stage is the number that is XORed with a position to pair it."""
        b, lanes = block.builder, self.lanes
        addresses = [b.offset(block, number * self.vector_bytes) for number in range(_BLOCK_VECTORS)]
        vectors = [b.load(address, self.type, lanes) for address in addresses]
        pending: list[int] = []
        for stage in stages:
            if stage < 2 * lanes:
                pending.append(stage)
                continue
            vectors, pending = _within_pairs(vectors, pending), []
            mirrored = [n for n in range(_BLOCK_VECTORS) if stage % lanes and n ^ (stage // lanes) < n]
            vectors = [_reversed(vector) if n in mirrored else vector for n, vector in enumerate(vectors)]
            _across_vectors(vectors, stage // lanes)
            vectors = [_reversed(vector) if n in mirrored else vector for n, vector in enumerate(vectors)]
        for address, vector in zip(addresses, _within_pairs(vectors, pending)):
            b.store(address, vector)


def _reversed(vector: Value) -> Value:
    return vector.builder.shuffle(vector, range(vector.lanes)[::-1])


def _across_vectors(vectors: list[Value], stage: int) -> None:
    """Put in order, lane by lane, each pair of vectors whose numbers differ by an XOR with `stage`."""
    b = vectors[0].builder
    for low in range(len(vectors)):
        if low < (high := low ^ stage):
            vectors[low], vectors[high] = b.minimum(vectors[low], vectors[high]), b.maximum(vectors[low], vectors[high])


def _within_pairs(vectors: Sequence[Value], stages: Sequence[int]) -> list[Value]:
    """Return the vectors after `stages` that stay within neighbouring pairs of them."""
    return [vector for pair in zip(vectors[::2], vectors[1::2]) for vector in _within_pair(*pair, stages)]


def _within_pair(first: Value, second: Value, stages: Sequence[int]) -> list[Value]:
    """Return two vectors after `stages` that stay within them.

    For each stage, two shuffles bring every element opposite its partner. The elements are put back only at the end.
    """
    b, lanes = first.builder, first.lanes
    held = list(range(2 * lanes))  # The position whose element each lane of the two vectors holds.

    def pick(positions: Sequence[int]) -> Value:
        picks = [held.index(position) for position in positions]
        is_whole = picks == list(range(picks[0] // lanes * lanes, picks[0] // lanes * lanes + lanes))
        return (first, second)[picks[0] // lanes] if is_whole else b.shuffle(first, picks, second)

    for stage in stages:
        kept = held[:lanes]
        if kept[0] ^ stage in kept:  # The partners are in the same vector, so half of its lanes go to the other.
            kept = [own if own < own ^ stage else other ^ stage for own, other in zip(kept, held[lanes:])]
        partners = [position ^ stage for position in kept]
        left, right = pick(kept), pick(partners)
        first, second = b.minimum(left, right), b.maximum(left, right)
        held = [*map(min, kept, partners), *map(max, kept, partners)]
    return [pick(range(lanes)), pick(range(lanes, 2 * lanes))]
