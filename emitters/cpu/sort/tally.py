"""Sorts integers below 256 by counting how often each occurs, and writing that many copies of it."""

from emitters.kernel.ir.builder import Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER, U32

_VALUES = 256


def sort_bytes(array: Value, length: Value) -> None:
    """Sort in place the `length` integers of 32 bits in `array`, which must have room for one vector more."""
    array.builder.call(array.builder.unit.routine(_tally_sort), array, length)


def _tally_sort(unit: Unit, name: str) -> Function:
    b = unit.define(name, [POINTER, I64])
    (array, length), counts, lanes = b.parameters, b.stack(_VALUES * I64.size), b.machine.vector_bytes // U32.size
    with b.loop(0, _VALUES) as value:
        b.store(b.offset(counts, value, I64), b.constant(I64, 0))
    with b.loop(0, length) as at:
        count = b.offset(counts, b.load(b.offset(array, at, U32), U32), I64)
        b.store(count, b.load(count, I64) + 1)
    filled = b.variable(b.constant(I64, 0))
    with b.loop(0, _VALUES) as value:
        first = filled.get()
        filled.set(first + b.load(b.offset(counts, value, I64), I64))
        with b.loop(first, filled.get(), lanes) as at:  # The next value overwrites what is too much.
            b.store(b.offset(array, at, U32), b.splat(value.to(U32), lanes))
    return b.function
