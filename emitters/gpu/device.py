"""The kernel IR's builder for one GPU thread, with the operations by which threads work together.

A value's lanes are a short vector within one thread, which lets the thread load and store 128 bits at once. They are
not the threads of a warp.
"""

from collections.abc import Sequence

from emitters.kernel.ir.builder import Builder, Unit, Value, Variable
from emitters.kernel.ir.operations import Function, Region
from emitters.kernel.ir.types import BOOL, I32, POINTER, U32, U64, UNSIGNED, Type

WARP = 32
"""The number of threads in a warp."""
SECTOR_BYTES = 32
"""Global memory is read and written in pieces of this size."""
VECTOR_BYTES = 16
"""The size of the widest load or store. Every buffer of a kernel is aligned to it."""

BARRIER = "llvm.nvvm.barrier.cta.sync.aligned.all"
SHUFFLE = "llvm.nvvm.shfl.sync.idx.i32"
# These intrinsics read the thread's number in its block, the block's number, and the number of blocks.
THREAD, BLOCK, BLOCKS = (f"llvm.nvvm.read.ptx.sreg.{name}.x" for name in ("tid", "ctaid", "nctaid"))
# Other addresses are generic, and LLVM works out where they point. Some intrinsics need to be told.
_GLOBAL_POINTER, _SHARED_POINTER = (Type(f"pointer{space}", f"ptr addrspace({space})", 64) for space in (1, 3))


class DeviceUnit(Unit):
    """A unit whose functions run on a GPU, and so are built by `DeviceBuilder`."""

    def _builder(self, function: Function, parameters: Sequence[tuple[Type, int]]) -> Builder:
        return DeviceBuilder(self, function, parameters)


class DeviceBuilder(Builder):
    """A builder that splits gathers, scatters and masked accesses into one access for each lane.

    A GPU has no such instructions. Splitting them here means that LLVM and the simulator see only plain accesses.
    """

    def load(self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None) -> Value:
        if mask is None and address.lanes == 1:
            return super().load(address, type, lanes)
        result = self.constant(type, 0, max(lanes, address.lanes))
        for lane in range(result.lanes):
            element = self.variable(self.constant(type, 0))
            with self.when(self._is_on(mask, lane)):
                element.set(super().load(self._lane_address(address, type, lane), type))
            result = self.insert(result, lane, element.get())
        return result

    def load_invariant(
        self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None, within: Region | None = None
    ) -> Value:
        if mask is not None:
            return self.load(address, type, lanes, mask)
        if address.lanes == 1:
            return super().load_invariant(address, type, lanes, None, within)
        result = self.constant(type, 0, address.lanes)
        for lane in range(address.lanes):
            element = super().load_invariant(self._lane_address(address, type, lane), type, within=within)
            result = self.insert(result, lane, element)
        return result

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        if mask is None and address.lanes == 1:
            super().store(address, value)
            return
        for lane in range(value.lanes):
            with self.when(self._is_on(mask, lane)):
                super().store(self._lane_address(address, value.type, lane), self.extract(value, lane))

    def shared_memory(self) -> Value:
        """Return the address of the block's shared memory, whose size is the function's `shared_bytes`."""
        return self._literal("shared", POINTER, 1, self.function.name)

    def special_register(self, name: str) -> Value:
        """Read the special register `name`, which is `THREAD`, `BLOCK` or `BLOCKS`."""
        return self.pure("call", I32, lanes=1, data=name)

    def barrier(self) -> None:
        """Wait until every thread of the block has reached this same barrier.

        Afterwards each thread sees what the others wrote before it, in shared and in global memory.
        """
        self.call(BARRIER, self.constant(I32, 0))

    def warp_shuffle(self, value: Value, source: Value) -> Value:
        """Return the `value` of this warp's thread number `source`. The whole warp must reach this same shuffle.

        The hardware moves 32 bits at a time, so vectors and wider types take several shuffles.
        """
        if value.lanes > 1:
            for lane, scalar in enumerate([self.extract(value, lane) for lane in range(value.lanes)]):
                value = self.insert(value, lane, self.warp_shuffle(scalar, source))
            return value
        if value.type is BOOL:
            return self.warp_shuffle(value.to(U32), source).ne(0)
        bits = value.bitcast(UNSIGNED[value.type.bits])
        if bits.type is U64:
            low, high = (self.warp_shuffle(half.to(U32), source).to(U64) for half in (bits, bits >> 32))
            return (high << 32 | low).bitcast(value.type)
        all_threads, last_thread = self.constant(I32, -1), self.constant(I32, WARP - 1)
        shuffled = self.call(SHUFFLE, all_threads, bits.to(U32), source, last_thread, result=U32)
        return shuffled.to(bits.type).bitcast(value.type)

    def warp_any(self, condition: Value) -> Value:
        """Return whether `condition` holds in any thread of the warp. The whole warp must reach this same vote."""
        return self.call("llvm.nvvm.vote.any.sync", self.constant(I32, -1), condition, result=BOOL)

    def warp_peers(self, key: Value) -> Value:
        """Return a bit for each thread of the warp that has the same `key`. The whole warp must take part."""
        return self.call(f"llvm.nvvm.match.any.sync.i{key.type.bits}", self.constant(I32, -1), key, result=U32)

    def copy_async(self, target: Value, source: Value, size: int, length: Value | None = None) -> None:
        """Start to copy `size` bytes from global to shared memory. Any past `length` are zeros, and are not read."""
        addresses = (
            self.pure("addrspacecast", _SHARED_POINTER, target),
            self.pure("addrspacecast", _GLOBAL_POINTER, source),
        )
        # Only a copy of 16 bytes can bypass the first level of cache.
        name = f"llvm.nvvm.cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global.{size}"
        if length is None or (length.op == "constant" and length.data == size):
            self.call(name, *addresses)
        else:
            self.call(f"{name}.s", *addresses, length)

    def commit_copies(self) -> None:
        """Make one group of the copies that this thread has started since the last group."""
        self.call("llvm.nvvm.cp.async.commit.group")

    def wait_for_copies(self, pending: int = 0) -> None:
        """Wait for all but this thread's `pending` latest groups. Other threads see the bytes after a barrier."""
        self.call("llvm.nvvm.cp.async.wait.group", self.constant(I32, pending))

    def load_matrices(self, address: Value, transposed: bool) -> list[Value]:
        """Load four 8 x 8 matrices of 16-bit elements from shared memory. The whole warp must take part.

        Thread 8i + r gives the address of row r of matrix i. Thread 4r + c gets, from each matrix or its transpose, the
        elements 2c and 2c + 1 of row r.
        """
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16"
        return self.call_for_four(name, U32, self.pure("addrspacecast", _SHARED_POINTER, address))

    def call_for_four(self, intrinsic: str, type: Type, *args: Value) -> list[Value]:
        """Call an intrinsic that returns four values of `type`."""
        results = self.call(intrinsic, *args, result=Type(f"four {type}", f"{{{', '.join([type.llvm] * 4)}}}", 0))
        return [self.pure("extractvalue", type, results, data=number) for number in range(4)]

    def _is_on(self, mask: Value | None, lane: int) -> Value:
        return self.constant(BOOL, 1) if mask is None else self.extract(mask, lane)

    def _lane_address(self, address: Value, type: Type, lane: int) -> Value:
        """Return one lane's address, where `address` is either the start of a vector or a vector of addresses."""
        if address.lanes == 1:
            return self.offset(address, lane, type)
        base, indices = address.args
        return self.offset(base, self.extract(indices, lane), address.data)


def join(scalars: Sequence[Value]) -> Value:
    """Return the vector whose lanes are the `scalars`."""
    b = scalars[0].builder
    vector = b.constant(scalars[0].type, 0, len(scalars))
    for lane, scalar in enumerate(scalars):
        vector = b.insert(vector, lane, scalar)
    return vector


def split(vector: Value) -> list[Value]:
    """Return the lanes of a vector."""
    return [vector.builder.extract(vector, lane) for lane in range(vector.lanes)]


def values_of(variables: Sequence[Variable]) -> list[Value]:
    return [variable.get() for variable in variables]


def assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
