"""Loads and stores of array elements, and the scratch memory of a kernel.

Each load takes the cheapest form that its stride across the lanes allows:

    0                                   one scalar load, shared by all lanes
    1                                   one vector load
    a dense, constant pattern           a few vector loads and shuffles
    large, inside a transposed tile     a vector load from the tile's transposed copy
    from data, within a small table     a permutation of the table in registers
    anything else                       a gather

A store is a vector store at stride 1, a few shuffles and vector stores under an `Interleaving`, and otherwise a
scatter. A load whose bounds lie inside the array needs no mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from emitters.hlo.shapes import ArrayShape
from emitters.indexing.algebra import ZERO, Index, Indices, linearize
from emitters.indexing.sizes import aligned
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.operations import Region
from emitters.kernel.ir.types import U64
from emitters.kernel.lanes import Lanes
from emitters.kernel.lookup import can_look_up, look_up
from emitters.kernel.transpose import transposed_tile

_MOST_SHUFFLED_VECTORS = 8


def vector_starts(offsets: Sequence[int]) -> list[int]:
    """Return where the vectors start that cover `offsets`, one for each lane.

    The last vector overlaps the one before it, so that it does not read past the last offset.
    """
    count, lowest, starts = len(offsets), min(offsets), list[int]()
    last = max(lowest, max(offsets) + 1 - count)
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + count:
            starts.append(min(offset, last))
    return starts


def is_shuffled(offsets: Sequence[int]) -> bool:
    """Return whether the lanes' `offsets` lie in so few vectors that loads and shuffles are faster than a gather."""
    return len(vector_starts(offsets)) <= min(len(offsets) // 2, _MOST_SHUFFLED_VECTORS)


@dataclass(frozen=True)
class Memory:
    """The elements [origin, origin + size) of a row-major array, stored at `pointer`.

    Most hold a whole array. One that holds a part, such as the current row in scratch, is still indexed like the whole.
    """

    pointer: Value
    shape: ArrayShape
    size: int
    origin: Index = ZERO
    invariant_within: Region | None = None
    """The region in which the contents do not change, so that loads can be shared and hoisted. None if they may."""

    def read(self, lanes: Lanes, index: Indices) -> Value:
        """Load the element at `index` in each lane, and return it in register form."""
        return formats.from_memory(self._read(lanes, self.position(index)), self.shape.element)

    def write(self, lanes: Lanes, index: Indices, value: Value) -> None:
        """Store `value`, which is in register form, at `index` in each lane that is on."""
        position = self.position(index)
        stored = formats.to_memory(value, self.shape.element)
        stride = position.stride(lanes.lane)
        if lanes.interleaving and stride == lanes.interleaving.strands and lanes.mask is None:
            self._write_strand(lanes, position - lanes.index * stride, lanes.builder.splat(stored, lanes.count))
            return
        if stride == 1:
            position = position - lanes.index
        address = self.address(lanes, position)
        lanes.builder.store(address, lanes.builder.splat(stored, lanes.count), lanes.mask)

    def _write_strand(self, lanes: Lanes, first: Index, strand: Value) -> None:
        """Hold `strand` back until the last strand arrives, and then store them all, interleaved, as whole vectors.

        `first` is the position of the strand's first lane.
        """
        assert lanes.interleaving
        b, count = lanes.builder, lanes.count
        strands = lanes.interleaving.pending.setdefault(id(self), [])
        strands.append(strand)
        if len(strands) == lanes.interleaving.strands:
            origin = first - (len(strands) - 1)  # The position of the first lane of the first strand.
            for start in range(0, len(strands) * count, count):
                # For each lane of this vector: the lane that it comes from, and the strand which that lane is in.
                sources = [divmod(start + lane, len(strands)) for lane in range(count)]
                vector = strands[0]
                for number, other in enumerate(strands):
                    picks = [at if source == number else count + lane for lane, (at, source) in enumerate(sources)]
                    vector = b.shuffle(other, picks, vector)
                b.store(self.address(lanes, origin + start), vector)

    def position(self, index: Indices) -> Index:
        """Return how many elements past `pointer` the element at `index` lies."""
        position = linearize(index, self.shape.dims)
        return position if self.origin is ZERO else position - self.origin

    def address(self, lanes: Lanes, position: Index) -> Value:
        """Emit the address of `position`: one address if it is uniform, and otherwise one for each lane."""
        b, type = lanes.builder, formats.memory_type(self.shape.element)
        uniform, varying = position.split_by(lanes.lane)
        address = b.offset(self.pointer, lanes.value(uniform), type)
        return b.offset(address, lanes.value(varying), type) if varying.terms else address

    def _nearby_address(self, lanes: Lanes, first: Index) -> Value:
        """Emit the address of a masked vector load, moved to the array's start if it would lie wholly outside.

        No lane is on there, but an x86 processor takes hundreds of cycles over such a load if the page is not mapped.
        """
        b, type = lanes.builder, formats.memory_type(self.shape.element)
        if max(-first.low, first.high - self.size) < 2 * lanes.count:
            return self.address(lanes, first)
        is_near = lanes.value(first + lanes.count).to(U64) < self.size + lanes.count
        return b.offset(self.pointer, b.select(is_near, lanes.value(first), 0), type)

    def _read(self, lanes: Lanes, position: Index) -> Value:
        """Load `position` in the cheapest form that its stride allows."""
        b, count = lanes.builder, lanes.count
        type = formats.memory_type(self.shape.element)
        # A lane that is off may read any element of the array, so the mask matters only if a lane could read outside.
        mask = None if position.low >= 0 and position.high < self.size else lanes.mask
        stride = position.stride(lanes.lane)
        if stride == 0:
            if mask is None:
                return self._load(self.address(lanes, position), 1)
            # Clamping the position is cheaper than testing whether any lane is on.
            inside = b.minimum(lanes.value(position).to(U64), self.size - 1)
            return self._load(b.offset(self.pointer, inside, type), 1)
        first, varying = position.split_by(lanes.lane)
        if lanes.tile and stride and stride > 1 and lanes.tile.runs_along(first):
            return transposed_tile(lanes, self.pointer, type, self.size, first, stride)
        if stride == 1 and (mask is None or mask.op == "vector" or b.machine.is_gpu):
            return self._load(self.address(lanes, first), count, mask)
        if stride == 1 and b.machine.has_masked_loads(type.size):
            return self._load(self._nearby_address(lanes, first), count, mask)
        offsets = lanes.pattern(varying)
        if offsets and is_shuffled(offsets) and not (b.machine.is_gpu and (mask is not None or stride is None)):
            return self._read_pattern(lanes, position, offsets, mask)
        lowest, span = first + varying.low, varying.high - varying.low + 1
        if lowest.low >= 0 and lowest.high + span <= self.size and can_look_up(b.machine, type.bits, count, span):

            def load(start: int, width: int, mask: Value | None) -> Value:
                return self._load(self.address(lanes, lowest + start), width, mask)

            return look_up(load, type, span, b.splat(lanes.value(varying - varying.low), count))
        return self._gather(lanes, position, mask)

    def _gather(self, lanes: Lanes, position: Index, mask: Value | None) -> Value:
        """Load each lane from its own position. Where a mask would take a branch, lanes that are off read the start."""
        b = lanes.builder
        if mask is None or mask.op == "vector" or b.machine.has_lane_masks or b.machine.is_gpu:
            return self._load(self.address(lanes, position), lanes.count, mask)
        inside = b.select(mask, lanes.value(position), 0)
        return self._load(b.offset(self.pointer, inside, formats.memory_type(self.shape.element)), lanes.count)

    def _read_pattern(self, lanes: Lanes, position: Index, offsets: Sequence[int], mask: Value | None) -> Value:
        """Load a `position` whose varying part is `offsets` by whole vectors, unless they would overhang the array."""
        b, first, starts = lanes.builder, position.split_by(lanes.lane)[0], vector_starts(offsets)
        lowest, reach = first + starts[0], starts[-1] - starts[0] + lanes.count - 1
        is_inside = lowest.low >= 0 and lowest.high + reach < self.size
        if is_inside or (mask is None and reach == max(offsets) - min(offsets)):
            return self._whole_vectors(lanes, first, offsets)

        def masked() -> Value:
            is_plain = position.stride(lanes.lane) == 1
            return (
                self._load(self.address(lanes, first), lanes.count, mask)
                if is_plain
                else self._gather(lanes, position, mask)
            )

        if reach >= self.size:
            return masked()
        result = b.variable(b.constant(formats.memory_type(self.shape.element), 0, lanes.count))
        overhangs = lanes.value(lowest).to(U64) >= self.size - reach  # A negative position is huge when unsigned.
        with b.when(overhangs, rarely=True):
            result.set(masked())
        with b.otherwise():
            result.set(self._whole_vectors(lanes, first, offsets))
        return result.get()

    def _whole_vectors(self, lanes: Lanes, first: Index, offsets: Sequence[int]) -> Value:
        """Load the elements at `offsets` from `first` with unmasked vector loads, and shuffle them into their lanes."""
        b, count, result = lanes.builder, lanes.count, None
        for start in vector_starts(offsets):
            run = self._load(self.address(lanes, first + start), count)
            picks = [at - start if 0 <= at - start < count else count + lane for lane, at in enumerate(offsets)]
            result = run if picks == list(range(count)) else b.shuffle(run, picks, run if result is None else result)
        assert result is not None
        return result

    def _load(self, address: Value, count: int, mask: Value | None = None) -> Value:
        b, type = address.builder, formats.memory_type(self.shape.element)
        if self.invariant_within is None:
            return b.load(address, type, count, mask)
        return b.load_invariant(address, type, count, mask, self.invariant_within)


class Scratch:
    """Allocates from the working memory of the thread that runs a kernel. `size` is the bytes taken so far."""

    def __init__(self, pointer: Value) -> None:
        self._pointer = pointer
        self.size = 0

    def take_persistent_word(self) -> Value:
        """Return the address of a word that keeps its value between the shares of a launch that one thread runs.

        The word is zero when the thread starts on the launch. It must be taken before any other scratch.
        """
        assert not self.size
        return self.take(8)

    def take(self, size: int) -> Value:
        """Reserve `size` bytes, aligned for any vector, and return their address."""
        start = self.size
        self.size += aligned(size)
        return self._pointer.builder.offset(self._pointer, start)
