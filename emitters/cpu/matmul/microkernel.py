"""The micro-kernels: the innermost loops of dots and convolutions, which keep a tile of the result in registers.

Most products use `outer_microkernel`, whose lanes run along the columns:

    for each segment, for each step of its run:
        for each row, for each vector of columns: sums[row][vector] += broadcast(left[row][step]) * right[step][vector]

A product with few rows or few columns may use `inner_microkernel`, whose lanes run along k:

    for each segment, for each vector of steps of its run:
        for each row, for each column: sums[row][column] += left[row][steps] * right[steps][column]
    add up the lanes of each sum

Only the tile's shape and type are fixed in the code. Addresses, lengths and strides are arguments, so a micro-kernel is
a routine that is compiled once and serves every module.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from emitters.cpu.matmul.words import Words, add_products
from emitters.indexing.sizes import CACHE_LINE
from emitters.kernel.ir.builder import Builder, Operand, Unit, Value, Variable
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I32, I64, POINTER, Type

_LEFT_PREFETCH_STEPS = 8
"""A strided left operand is prefetched this many steps of k before it is read."""

Prefetches: TypeAlias = Literal["nothing", "slab", "rows", "steps"] | int
"""What a micro-kernel prefetches.

"slab" is the stream that its arguments describe. "rows" adds the next tile's rows of the left operand to that, and
"steps" adds later steps of its own rows. A number stands for that many streams and nothing else. Each of those is
prefetched at every step, and the period is then the distance between them.
"""
Arithmetic: TypeAlias = Literal["fused", "separate"] | Words
"""How products are added to the sums: with one rounding, with two, or as `words.py` describes."""


class RegisterTile(NamedTuple):
    """The part of the result that is summed in registers: `rows` by `vectors` vectors of `lanes` elements."""

    type: Type
    rows: int
    vectors: int
    lanes: int
    is_inner: bool = False
    """Whether the lanes run along k, so that each vector stands for one column."""

    @property
    def vector_columns(self) -> int:
        return 1 if self.is_inner else self.lanes

    @property
    def columns(self) -> int:
        return self.vectors * self.vector_columns


class Arguments(NamedTuple):
    """A micro-kernel's arguments. Every stride and offset is in bytes."""

    rows: Value
    """An array with the address of each of the tile's rows in the left operand, and then of the next tile's."""
    columns: Value
    """An array with the address of each of the tile's vectors in the right operand."""
    run_offsets: Value
    """An array with two numbers for each segment: where its run starts from those addresses, left and right."""
    segments: Value
    run_length: Value
    left_stride: Value
    right_stride: Value
    """The distances between the steps of a run. The inner micro-kernel takes both operands to be contiguous."""
    out: Value
    out_stride: Value
    """Where the tile goes, and the distance between its rows there."""
    earlier: Value
    earlier_stride: Value
    """The same for sums that are added to the tile before it is stored. A stride of zero means that there are none."""
    prefetch_start: Value
    prefetch_stride: Value
    prefetch_period: Value
    """Once in a period of steps, a tile's width is prefetched from an address that then advances by the stride."""


_ADDRESSES = ("rows", "columns", "run_offsets", "out", "earlier", "prefetch_start")


def microkernel(unit: Unit, tile: RegisterTile, arithmetic: Arithmetic, prefetches: Prefetches) -> str:
    """Return the name by which `unit` can call the micro-kernel for `tile`, with the `Arguments`."""
    shape = tile.type, tile.rows, tile.vectors, tile.lanes, arithmetic
    if tile.is_inner:
        return unit.routine(inner_microkernel, *shape)
    return unit.routine(outer_microkernel, *shape, prefetches)


class TileSums:
    """The sums of a register tile, which start at zero."""

    def __init__(self, b: Builder, tile: RegisterTile, arithmetic: Arithmetic) -> None:
        self._b, self._tile, self._arithmetic = b, tile, arithmetic
        zero = b.constant(tile.type, 0, tile.lanes)
        self._sums = [[b.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def add(self, row: int, factor: Value, columns: Sequence[Value]) -> None:
        """Add the product of `factor` and each of the `columns` to the sums of one row."""
        for column, total in zip(columns, self._sums[row]):
            total.set(self._multiply_add(factor, column, total.get()))

    def absorb(self, other: "TileSums") -> None:
        """Add the sums of another tile of the same shape."""
        for total, part in zip(itertools.chain(*self._sums), itertools.chain(*other._sums)):
            total.set(total.get() + part.get())

    def _multiply_add(self, x: Value, y: Value, total: Value) -> Value:
        if self._arithmetic == "fused":
            return self._b.muladd(x, y, total)
        return x * y + total if self._arithmetic == "separate" else add_products(total, x, y, self._arithmetic)

    def store(self, arguments: Arguments) -> None:
        """Add any earlier sums to the tile's, and store them."""
        b, type, tile = self._b, self._tile.type, self._sums
        if self._tile.is_inner:
            tile = [list(map(b.variable, _lane_totals([total.get() for total in totals]))) for totals in tile]

        def places(start: Value, stride: Value) -> list[tuple[Value, Variable]]:
            return [
                (b.offset(b.offset(start, stride * row), vector * total.lanes, type), total)
                for row, totals in enumerate(tile)
                for vector, total in enumerate(totals)
            ]

        with b.when(arguments.earlier_stride.ne(0)):
            for address, total in places(arguments.earlier, arguments.earlier_stride):
                total.set(total.get() + b.load(address, type, total.lanes))
        for address, total in places(arguments.out, arguments.out_stride):
            b.store(address, total.get())


class _Microkernel:
    """What the two micro-kernels share: their arguments, and how they load their operands."""

    def __init__(self, unit: Unit, name: str, tile: RegisterTile, arithmetic: Arithmetic) -> None:
        b = self.b = unit.define(name, [POINTER if field in _ADDRESSES else I64 for field in Arguments._fields])
        self.arguments, self._type = Arguments(*b.parameters), tile.type
        self.rows = [self.entry(self.arguments.rows, row) for row in range(tile.rows)]
        self.columns = [self.entry(self.arguments.columns, vector) for vector in range(tile.vectors)]
        self._sums = TileSums(b, tile, arithmetic)

    def entry(self, array: Value, number: Operand, type: Type = POINTER) -> Value:
        return self.b.load(self.b.offset(array, number, type), type)

    def run_starts(self, segment: Value) -> list[Value]:
        """Return the offsets of a segment's run in the left and the right operand."""
        return [self.entry(self.arguments.run_offsets, segment * 2 + side, I64) for side in range(2)]

    def step(self, left: Value, right: Value, left_lanes: int, right_lanes: int, mask: Value | None = None) -> None:
        """Load the operands at the offsets `left` and `right`, and add their products to the sums."""
        b = self.b
        columns = [b.load(b.offset(column, right), self._type, right_lanes, mask) for column in self.columns]
        for number, row in enumerate(self.rows):
            self._sums.add(number, b.load(b.offset(row, left), self._type, left_lanes, mask), columns)

    def finish(self) -> Function:
        self._sums.store(self.arguments)
        return self.b.function


def outer_microkernel(
    unit: Unit,
    name: str,
    type: Type,
    rows: int,
    vectors: int,
    lanes: int,
    arithmetic: Arithmetic,
    prefetches: Prefetches,
) -> Function:
    """Emit the micro-kernel that adds the outer product of a column and a row at each step."""
    kernel = _Microkernel(unit, name, RegisterTile(type, rows, vectors, lanes), arithmetic)
    b, arguments = kernel.b, kernel.arguments
    prefetched = b.variable(arguments.prefetch_start)

    def take_steps(left: Variable, right: Variable, count: Value) -> None:
        remaining = b.variable(count)
        with b.forever():
            kernel.step(left.get(), right.get(), 1, lanes)
            if prefetches == "steps":
                b.prefetch(b.offset(kernel.rows[-1], left.get() + arguments.left_stride * _LEFT_PREFETCH_STEPS))
            elif isinstance(prefetches, int):
                prefetch_stream(arguments.prefetch_period * stream for stream in range(prefetches))
            left.set(left.get() + arguments.left_stride)
            right.set(right.get() + arguments.right_stride)
            remaining.set(remaining.get() - 1)
            b.leave_if(remaining.get().eq(0))

    def prefetch_stream(offsets: Iterable[Operand]) -> None:
        for offset in offsets:
            b.prefetch(b.offset(prefetched.get(), offset), locality=2)
        prefetched.set(b.offset(prefetched.get(), arguments.prefetch_stride))

    def prefetch(left: Value) -> None:
        prefetch_stream(range(0, vectors * lanes * type.size + 1, CACHE_LINE))
        for row in range(rows if prefetches == "rows" else 0):
            b.prefetch(b.offset(kernel.entry(arguments.rows, rows + row), left))

    with b.loop(0, arguments.segments) as segment:
        left, right = map(b.variable, kernel.run_starts(segment))
        if prefetches == "nothing" or isinstance(prefetches, int):
            take_steps(left, right, arguments.run_length)
        else:
            # The run is cut into periods, which keeps these prefetches out of the innermost loop.
            steps_left = b.variable(arguments.run_length)
            with b.forever():
                prefetch(left.get())
                steps = b.minimum(arguments.prefetch_period, steps_left.get())
                steps_left.set(steps_left.get() - steps)
                take_steps(left, right, steps)
                b.leave_if(steps_left.get().eq(0))
    return kernel.finish()


def inner_microkernel(
    unit: Unit, name: str, type: Type, rows: int, columns: int, lanes: int, arithmetic: Arithmetic
) -> Function:
    """Emit the micro-kernel that sums the inner product of each row with each of `columns`, a power of two."""
    kernel = _Microkernel(unit, name, RegisterTile(type, rows, columns, lanes, is_inner=True), arithmetic)
    b, arguments = kernel.b, kernel.arguments
    rest = arguments.run_length & (lanes - 1)
    whole_bytes = (arguments.run_length - rest) * type.size
    with b.loop(0, arguments.segments) as segment:
        left, right = kernel.run_starts(segment)
        with b.loop(0, whole_bytes, lanes * type.size) as at:
            kernel.step(b.opaque(left + at), b.opaque(right + at), lanes, lanes)
        with b.when(rest.ne(0)):
            mask = b.vector(I32, range(lanes)) < rest.to(I32)
            kernel.step(left + whole_bytes, right + whole_bytes, lanes, lanes, mask)
    return kernel.finish()


def _lane_totals(vectors: list[Value]) -> list[Value]:
    """Return the sum of the lanes of each vector, in order, gathered into as few vectors as hold them."""
    b, count = vectors[0].builder, len(vectors)
    while len(vectors) * vectors[0].lanes > count:
        # Adding neighbouring lanes halves the partial sums of each total, so that two vectors fit in one.
        lanes = vectors[0].lanes * min(2, len(vectors))
        pairs: Iterable[tuple[Value, Value | None]] = zip(vectors[::2], [*vectors[1::2], None])
        vectors = [b.shuffle(x, range(0, lanes, 2), y) + b.shuffle(x, range(1, lanes, 2), y) for x, y in pairs]
    return vectors
