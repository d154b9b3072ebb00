"""Arrays in memory. Each access takes the cheapest form that its stride across the lanes allows."""

from dataclasses import dataclass

from emitters.hlo.shapes import ArrayShape
from emitters.indexing.algebra import ZERO, Index, Indices, linearize
from emitters.indexing.sizes import aligned
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.operations import Region
from emitters.kernel.ir.types import U64
from emitters.kernel.lanes import Lanes
from emitters.kernel.transpose import transposed_tile

SHUFFLED_STRIDES = (-1, 2, 3, 4, 5, 6, 7, 8)
"""Strides at which a few whole loads and shuffles beat a gather."""


@dataclass(frozen=True)
class Memory:
    """The elements [origin, origin + size) of a row-major array."""

    pointer: Value
    shape: ArrayShape
    size: int
    origin: Index = ZERO
    invariant_within: Region | None = None
    """The region in which the contents no longer change, so that loads can be shared. None if there is none."""

    def read(self, lanes: Lanes, index: Indices) -> Value:
        return formats.from_memory(self._read(lanes, self.position(index)), self.shape.element)

    def write(self, lanes: Lanes, index: Indices, value: Value) -> None:
        position = self.position(index)
        stored = formats.to_memory(value, self.shape.element)
        stride = position.stride(lanes.lane)
        if lanes.interleaving and stride == lanes.interleaving.strands and lanes.mask is None:
            self._weave(lanes, position - lanes.index * stride, lanes.builder.splat(stored, lanes.count))
            return
        if stride == 1:
            position = position - lanes.index
        address = self.address(lanes, position)
        lanes.builder.store(address, lanes.builder.splat(stored, lanes.count), lanes.mask)

    def _weave(self, lanes: Lanes, first: Index, strand: Value) -> None:
        """Hold a strand back until the last one comes, and then store them all as whole vectors."""
        assert lanes.interleaving
        b, count = lanes.builder, lanes.count
        strands = lanes.interleaving.pending.setdefault(id(self), [])
        strands.append(strand)
        if len(strands) == lanes.interleaving.strands:
            for start in range(0, len(strands) * count, count):
                sources, woven = [divmod(start + lane, len(strands)) for lane in range(count)], strands[0]
                for number, other in enumerate(strands):
                    picks = [at if source == number else count + lane for lane, (at, source) in enumerate(sources)]
                    woven = b.shuffle(other, picks, woven)
                b.store(self.address(lanes, first + start + 1 - len(strands)), woven)

    def position(self, index: Indices) -> Index:
        position = linearize(index, self.shape.dims)
        return position if self.origin is ZERO else position - self.origin

    def address(self, lanes: Lanes, position: Index) -> Value:
        b, type = lanes.builder, formats.memory_type(self.shape.element)
        uniform, moving = position.split_by(lanes.lane)
        address = b.offset(self.pointer, lanes.value(uniform), type)
        return b.offset(address, lanes.value(moving), type) if moving.terms else address

    def _read(self, lanes: Lanes, position: Index) -> Value:
        b, count = lanes.builder, lanes.count
        type = formats.memory_type(self.shape.element)
        # Lanes that are off may read whatever they like, as long as it is inside the array.
        mask = None if position.low >= 0 and position.high < self.size else lanes.mask
        stride = position.stride(lanes.lane)
        if stride == 0:
            if mask is None:
                return self._load(self.address(lanes, position), 1)
            inside = b.minimum(lanes.value(position).to(U64), self.size - 1)
            return self._load(b.offset(self.pointer, inside, type), 1)
        if stride is None:
            return self._load(self.address(lanes, position), count, mask)
        first = position - lanes.index * stride
        if lanes.tile and stride > 1 and lanes.tile.runs_along(first):
            return transposed_tile(lanes, self.pointer, type, self.size, first, stride)
        is_dense = stride == 1 or (stride in SHUFFLED_STRIDES and abs(stride) <= count // 2)
        if is_dense and mask is None:
            return self._whole_vectors(lanes, first, stride)

        def masked() -> Value:
            return self._load(self.address(lanes, first if stride == 1 else position), count, mask)

        reach = abs(stride) * (count - 1)
        masks_well = stride == 1 and (b.machine.has_masked_loads or (mask is not None and mask.op == "vector"))
        if masks_well or not is_dense or reach >= self.size or b.machine.is_gpu:
            return masked()
        # The mask only matters at the two ends of the array.
        result = b.variable(b.constant(type, 0, count))
        with b.when(lanes.value(first - reach * (stride < 0)).to(U64) >= self.size - reach, rarely=True):
            result.set(masked())
        with b.otherwise():
            result.set(self._whole_vectors(lanes, first, stride))
        return result.get()

    def _whole_vectors(self, lanes: Lanes, first: Index, stride: int) -> Value:
        b, count = lanes.builder, lanes.count
        if stride == 1:
            return self._load(self.address(lanes, first), count)
        wanted = [lane * stride for lane in range(count)]
        # The last load steps back so as not to pass the last wanted element.
        starts = sorted({min(start, max(wanted) + 1 - count) for start in range(min(wanted), max(wanted) + 1, count)})
        result = None
        for start in starts:
            run = self._load(self.address(lanes, first + start), count)
            picks = [at - start if 0 <= at - start < count else count + lane for lane, at in enumerate(wanted)]
            result = b.shuffle(run, picks, run if result is None else result)
        assert result is not None
        return result

    def _load(self, address: Value, count: int, mask: Value | None = None) -> Value:
        b, type = address.builder, formats.memory_type(self.shape.element)
        if self.invariant_within is None:
            return b.load(address, type, count, mask)
        return b.load_invariant(address, type, count, mask, self.invariant_within)


class Scratch:
    """Hands out the working memory of the thread that runs a kernel."""

    def __init__(self, pointer: Value) -> None:
        self._pointer = pointer
        self.size = 0

    def take_persistent_word(self) -> Value:
        """A word that is zero when a thread starts on a launch, and lasts between its shares. Take it first."""
        assert not self.size
        return self.take(8)

    def take(self, size: int) -> Value:
        start = self.size
        self.size += aligned(size)
        return self._pointer.builder.offset(self._pointer, start)
