"""The kernel IR as one GPU thread sees it: aligned vectors, no masks in hardware, and the threads around it."""

from collections.abc import Sequence

from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.operations import Function, Region
from emitters.kernel.ir.types import BOOL, I32, POINTER, U32, U64, UNSIGNED, Type

WARP = 32
VECTOR_BYTES = 16
"""The widest access. A kernel's buffers are aligned to it."""

BARRIER = "llvm.nvvm.barrier.cta.sync.aligned.all"
SHUFFLE = "llvm.nvvm.shfl.sync.idx.i32"
THREAD, BLOCK, BLOCKS = (f"llvm.nvvm.read.ptx.sreg.{name}.x" for name in ("tid", "ctaid", "nctaid"))


class DeviceUnit(Unit):
    def _builder(self, function: Function, parameters: Sequence[tuple[Type, int]]) -> Builder:
        return DeviceBuilder(self, function, parameters)


class DeviceBuilder(Builder):
    """Gathers, scatters and masked accesses go one lane at a time, so LLVM and the simulator see only plain ones."""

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
        """The start of the `shared_bytes` that a block's threads have in common."""
        return self._literal("shared", POINTER, 1, self.function.name)

    def register(self, name: str) -> Value:
        """One of THREAD, BLOCK and BLOCKS."""
        return self.pure("call", I32, lanes=1, data=name)

    def barrier(self) -> None:
        """Wait for the whole block, which must all reach this very barrier. It orders global memory too."""
        self.call(BARRIER, self.constant(I32, 0))

    def from_warp(self, value: Value, source: Value) -> Value:
        """The `value` of the thread numbered `source` in this warp, which must all reach this very shuffle."""
        if value.lanes > 1:
            for lane, scalar in enumerate([self.extract(value, lane) for lane in range(value.lanes)]):
                value = self.insert(value, lane, self.from_warp(scalar, source))
            return value
        if value.type is BOOL:
            return self.from_warp(value.to(U32), source).ne(0)
        bits = value.bitcast(UNSIGNED[value.type.bits])
        if bits.type is U64:
            low, high = (self.from_warp(half.to(U32), source).to(U64) for half in (bits, bits >> 32))
            return (high << 32 | low).bitcast(value.type)
        everyone, last = self.constant(I32, -1), self.constant(I32, WARP - 1)
        return self.call(SHUFFLE, everyone, bits.to(U32), source, last, result=U32).to(bits.type).bitcast(value.type)

    def _is_on(self, mask: Value | None, lane: int) -> Value:
        return self.constant(BOOL, 1) if mask is None else self.extract(mask, lane)

    def _lane_address(self, address: Value, type: Type, lane: int) -> Value:
        if address.lanes == 1:
            return self.offset(address, lane, type)
        base, indices = address.args
        return self.offset(base, self.extract(indices, lane), address.data)
