"""Scalar code, kept out of line, for the rare lanes that a function's vector code cannot handle.

If any lane needs it, the caller writes its vectors to a table on the stack, with one column each for the flags, the
inputs and the results. A helper function loops over the lanes and overwrites the results of the flagged ones, and the
caller loads the results back. The usual case costs one test and a branch that is not taken.
"""

from collections.abc import Callable, Sequence

from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import I64, POINTER, U8


def patch_lanes(
    stem: str, needed: Value, compute: Callable[..., Sequence[Value]], inputs: Sequence[Value], results: Sequence[Value]
) -> list[Value]:
    """Return `results`, with each lane that is `needed` recomputed by `compute` from that lane of `inputs`.

    `compute` takes and returns scalars. It is emitted once in a unit for each `stem` and set of types.
    """
    b, lanes = needed.builder, max(value.lanes for value in (needed, *inputs, *results))
    types = (U8, *(value.type for value in (*inputs, *results)))
    first_result = 1 + len(inputs)

    def columns(builder: Builder, table: Value, length: Value) -> list[Value]:
        return [builder.offset(table, length * index, I64) for index in range(len(types))]

    def patch(inner: Builder) -> None:
        table, length = inner.parameters
        with inner.loop(0, length) as lane:
            cells = [inner.offset(column, lane, type) for column, type in zip(columns(inner, table, length), types)]
            with inner.when(inner.load(cells[0], U8).ne(0)):
                scalars = [inner.load(cell, type) for cell, type in zip(cells[1:first_result], types[1:])]
                for cell, scalar in zip(cells[first_result:], compute(*scalars)):
                    inner.store(cell, scalar)

    function = b.unit.helper(stem, types, [POINTER, I64], patch)
    patched = [b.variable(b.splat(result, lanes)) for result in results]
    with b.when(b.any(needed), rarely=True):
        table, length = b.stack(len(types) * lanes * I64.size), b.constant(I64, lanes)
        addresses = columns(b, table, length)
        for address, value in zip(addresses, (needed.to(U8), *inputs, *results)):
            b.store(address, b.splat(value, lanes))
        b.call(function, table, length)
        for address, variable in zip(addresses[first_result:], patched):
            variable.set(b.load(address, variable.type, lanes))
    return [variable.get() for variable in patched]
