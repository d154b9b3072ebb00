"""Reads a small table at positions that come from data, by permuting its vectors in registers.

With AVX-512, one instruction picks lanes from two vectors, in a small part of the time that a gather takes.
"""

from collections.abc import Callable

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, SIGNED, Type
from emitters.machine import Machine

_MOST_VECTORS = 8
_SUFFIXES = {32: "d", 64: "q"}


def can_look_up(machine: Machine, bits: int, lanes: int, length: int) -> bool:
    """Return whether `look_up` suits a table of `length` elements, each of that many `bits`."""
    return machine.has_avx512 and bits in _SUFFIXES and lanes >= 4 and length * bits <= 512 * _MOST_VECTORS


def look_up(load: Callable[[int, int, Value | None], Value], type: Type, length: int, positions: Value) -> Value:
    """Return a table's element at each of the `positions`. `load(start, lanes, mask)` loads a vector of the table."""
    b, integer, width = positions.builder, SIGNED[type.bits], 512 // type.bits
    if (lanes := positions.lanes) > width:
        halves = (b.shuffle(positions, half) for half in (range(lanes // 2), range(lanes // 2, lanes)))
        low, high = (look_up(load, type, length, half) for half in halves)
        return b.concatenate([low, high])
    picks = b.shuffle(positions.to(integer), [lane % positions.lanes for lane in range(width)])

    def vector(start: int) -> Value:
        if start >= length:
            return b.constant(integer, 0, width)
        mask = b.vector(BOOL, [start + lane < length for lane in range(width)]) if start + width > length else None
        return load(start, width, mask).bitcast(integer)

    def among(start: int, size: int) -> Value:
        """Look among `size` elements from `start`, by the low bits of the positions."""
        half = size // 2
        if half == width:
            name = f"llvm.x86.avx512.vpermi2var.{_SUFFIXES[type.bits]}.512"
            return b.pure("call", integer, vector(start), picks, vector(start + width), data=name)
        if start + half >= length:
            return among(start, half)
        return b.select((picks & half).eq(0), among(start, half), among(start + half, half))

    return b.shuffle(among(0, _MOST_VECTORS * width), range(positions.lanes)).bitcast(type)
