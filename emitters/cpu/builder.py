"""The kernel IR's builder for a CPU, which avoids the vector operations that a processor or LLVM does badly.

    a load or a store under a constant mask     plain accesses of a few pieces
    a store under another mask                  a plain store whenever every lane is on, unless masks are free
    a gather or a scatter at constant offsets   an access for each lane
    a gather on a machine without a quick one   the same, with offsets of 32 bits rather than addresses of 64
    a select of several registers               a select for each register

AVX2's masked store is slow on AMD's cores. A load also has to wait for any masked store that it overlaps, even in lanes
that are off, so each short row would wait for the row before it.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from emitters.indexing.sizes import floor_power_of_two
from emitters.kernel.ir.builder import Builder, Operand, Unit, Value
from emitters.kernel.ir.operations import Function, Region
from emitters.kernel.ir.types import BOOL, I32, Type

_MOST_LOADED_PIECES, _MOST_STORED_PIECES = 2, 3
"""An access of more pieces keeps its mask, if the machine does that well.

A store of a single piece must never keep it. If only the first lane is on and the value is truncated, LLVM 22 makes the
store scalar at the width from before the truncation.
"""
_LOGIC = ("and", "or", "xor")


class CpuUnit(Unit):
    """A unit whose functions are built by `CpuBuilder`."""

    def _builder(self, function: Function, parameters: Sequence[tuple[Type, int]]) -> Builder:
        return CpuBuilder(self, function, parameters)


class CpuBuilder(Builder):
    def load(self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None) -> Value:
        return self._load_by(super().load, address, type, lanes, mask)

    def load_invariant(
        self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None, within: Region | None = None
    ) -> Value:
        return self._load_by(partial(super().load_invariant, within=within), address, type, lanes, mask)

    def _load_by(
        self,
        load: Callable[[Value, Type, int, Value | None], Value],
        address: Value,
        type: Type,
        lanes: int,
        mask: Value | None,
    ) -> Value:
        if address.lanes > 1 and (addresses := self._lane_addresses(address, mask)):
            result = self.constant(type, 0, address.lanes)
            for lane, at in addresses.items():
                result = self.insert(result, lane, load(at, type, 1, None))
            return result
        if address.lanes > 1 or mask is None or mask.op != "vector":
            return load(address, type, lanes, mask)
        pieces = _pieces(mask.data)
        if len(pieces) > _MOST_LOADED_PIECES and self.machine.has_masked_loads(type.size):
            return load(address, type, lanes, mask)
        result = self.constant(type, 0, lanes)
        for piece in pieces:
            loaded = load(self.offset(address, piece.start, type), type, len(piece), None)
            if len(piece) == 1:
                result = self.insert(result, piece.start, loaded)
            else:
                widened = self.shuffle(loaded, [(lane - piece.start) % len(piece) for lane in range(lanes)])
                result = self.shuffle(result, [lane + lanes * (lane in piece) for lane in range(lanes)], widened)
        return result

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        if address.lanes > 1 and (addresses := self._lane_addresses(address, mask)):
            for lane, at in addresses.items():
                super().store(at, self.extract(value, lane))
        elif address.lanes > 1 or mask is None:
            super().store(address, value, mask)
        elif mask.op == "vector" and (
            len(_pieces(mask.data)) <= _MOST_STORED_PIECES or not self.machine.has_lane_masks
        ):
            for piece in _pieces(mask.data):
                super().store(self.offset(address, piece.start, value.type), self.shuffle(value, piece))
        elif self.machine.has_lane_masks:
            super().store(address, value, mask)
        else:
            with self.when(self.any(~mask)):
                super().store(address, value, mask)
            with self.otherwise():
                super().store(address, value)

    def _lane_addresses(self, addresses: Value, mask: Value | None) -> dict[int, Value] | None:
        """Return the address of each lane that is on, or None if a gather or a scatter is the better way."""
        if addresses.op != "getelementptr" or (mask is not None and mask.op != "vector"):
            return None
        (base, offsets), on = addresses.args, [at for at in range(addresses.lanes) if mask is None or mask.data[at]]
        narrow = offsets.args[0] if offsets.op == "sext" else offsets
        if base.lanes > 1 or (narrow.op != "vector" and (self.machine.has_avx512 or narrow.type is not I32)):
            return None

        def offset(lane: int) -> Operand:
            # Taking two offsets at once, as the halves of 64 bits, would be quicker, but LLVM 22 miscompiles that.
            return int(narrow.data[lane]) if narrow.op == "vector" else self.extract(narrow, lane)

        return {lane: self.offset(base, offset(lane), addresses.data) for lane in on}

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Choose in each lane. LLVM would combine the masks of several registers by packing them into one."""
        a, b = self.unify(if_true, if_false)
        width = self.machine.vector_bytes // a.type.size
        if condition.op not in _LOGIC or a.type is BOOL or condition.lanes <= width or condition.lanes % width:
            return super().select(condition, a, b)
        parts = []
        for start in range(0, condition.lanes, width):
            parts.append(super().select(*(self._part(x, range(start, start + width)) for x in (condition, a, b))))
        return self.concatenate(parts)

    def _part(self, value: Value, lanes: range) -> Value:
        """Return some `lanes` of a value. Those of a mask are computed from the same lanes of what it compares."""
        if value.op == "constant":
            return self.constant(value.type, value.data, len(lanes))
        if value.type is BOOL and value.lanes > 1 and value.op.startswith((*_LOGIC, "icmp", "fcmp")):

            def computed() -> list[Value]:
                return [self.pure(value.op, BOOL, *(self._part(operand, lanes) for operand in value.args))]

            return self.once((value, lanes), computed)[0]
        return self.shuffle(value, lanes)


def _pieces(mask: Sequence[int]) -> list[range]:
    """Cut the lanes that are on into runs whose lengths are powers of two."""
    pieces, start = [], 0
    for is_on, run in itertools.groupby(mask):
        end = start + len(list(run))
        while is_on and start < end:
            pieces.append(range(start, start + floor_power_of_two(end - start)))
            start = pieces[-1].stop
        start = end
    return pieces
