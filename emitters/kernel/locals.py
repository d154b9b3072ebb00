"""Small arrays on the stack, accessed so that LLVM can keep them in registers.

LLVM does that only if every access is plain, and if no two vector accesses overlap in part. An array that stays in
memory is slow too, because a load has to wait for a store with a mask, or for two stores, to reach the cache. So a
*local* is padded with zeros to whole vectors, and its elements are rearranged in registers.
"""

from dataclasses import dataclass, replace

from emitters.indexing.algebra import ZERO, Index, Indices
from emitters.indexing.sizes import aligned
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, I64, U8
from emitters.kernel.lanes import Lanes
from emitters.kernel.memory import Memory

LARGEST_LOCAL = 512
"""The most bytes of a buffer that moves to the stack."""
_LARGEST_SCALAR = 8


def allocate_local(b: Builder, size: int) -> Value:
    """Return the address of a local for an array of `size` bytes."""
    if size <= _LARGEST_SCALAR or b.machine.is_gpu:
        return b.stack(size)
    local = b.stack(aligned(size))
    if size < local.data:
        b.call("llvm.memset.inline.p0.i64", local, b.constant(U8, 0), b.constant(I64, local.data), b.constant(BOOL, 0))
    return local


def copy_local(source: Value, destination: Value, size: int) -> None:
    """Copy to or from a local. LLVM splits the copy into pieces of the types that the kernels use."""
    b = source.builder
    b.call("llvm.memcpy.inline.p0.p0.i64", destination, source, b.constant(I64, size), b.constant(BOOL, 0))


@dataclass(frozen=True)
class LocalMemory(Memory):
    """An array in a local. Its `size` includes the padding."""

    @classmethod
    def if_local(cls, memory: Memory) -> Memory:
        if memory.pointer.op != "alloca":
            return memory
        size = memory.pointer.data // memory.shape.element.size
        return cls(memory.pointer, memory.shape, size, invariant_within=memory.invariant_within)

    def write(self, lanes: Lanes, index: Indices, value: Value) -> None:
        """Store the array's ragged end as a whole vector, whose spare lanes write the padding's zeros again."""
        position, mask = self.position(index), lanes.mask
        if mask is not None and mask.op == "vector" and position - lanes.index == ZERO + position.low:
            is_the_end = list(mask.data) == [position.low + lane < self.shape.size for lane in range(lanes.count)]
            if is_the_end and position.high < self.size:
                lanes, value = replace(lanes, mask=None), lanes.builder.select(mask, value, 0)
        super().write(lanes, index, value)

    def _read(self, lanes: Lanes, position: Index) -> Value:
        """Load a constant pattern from the vectors at multiples of the lanes' count, which is where they are stored."""
        b, count = lanes.builder, lanes.count
        first, varying = position.split_by(lanes.lane)
        offsets = lanes.pattern(varying) if varying.terms and not first.terms and self.size % count == 0 else None
        if not offsets:
            return super()._read(lanes, position)
        wanted = [first.constant + offset for offset in offsets]
        # A lane that would read outside the array is off, so it may take any value.
        starts = sorted({at - at % count for at in wanted if 0 <= at < self.shape.size})
        result = b.constant(formats.memory_type(self.shape.element), 0, count)
        for start in starts:
            vector = self._load(self.address(lanes, ZERO + start), count)
            picks = [at - start if 0 <= at - start < count else count + lane for lane, at in enumerate(wanted)]
            result = vector if picks == list(range(count)) else b.shuffle(vector, picks, result)
        return result
