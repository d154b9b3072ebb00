"""Builds kernel IR. Pure values are shared and hoisted as they are made, so LLVM needs no middle end."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeAlias

from emitters.kernel.ir.operations import Branch, Function, Loop, Operation, Region
from emitters.kernel.ir.types import BOOL, F32, I32, I64, POINTER, U8, U32, VOID, Type
from emitters.machine import Machine

# By operator: for floats, for signed integers, for unsigned ones.
_ARITHMETIC = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_FOLDED = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "sdiv": 1, "udiv": 1, "or": 0, "xor": 0, "shl": 0, "ashr": 0, "lshr": 0}


class Value(Operation):
    """An operation that knows its builder, so that Python's operators can build further operations from it.

    A value with one lane is *uniform*, and is splat when it meets a vector. The integer type decides whether `/`, `%`,
    `>>` and `<` are signed. `a * b + c` rounds twice; `Builder.muladd` is the contracted form.
    """

    __slots__ = ("builder",)

    def __init__(
        self, builder: Builder, op: str, type: Type, lanes: int, args: tuple[Self, ...], data: Any, region: Region
    ) -> None:
        self.builder = builder
        self.op = op
        self.type = type
        self.lanes = lanes
        self.args = args
        self.data = data
        self.region = region

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known until the kernel runs")

    def __add__(self, other: Operand) -> Value:
        return self.builder.arithmetic("+", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.builder.arithmetic("+", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.arithmetic("-", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.arithmetic("-", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.arithmetic("*", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.arithmetic("*", other, self)

    def __truediv__(self, other: Operand) -> Value:
        """Integers round toward zero. The caller rules out a zero divisor and overflow."""
        return self.builder.arithmetic("/", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.arithmetic("/", other, self)

    def __mod__(self, other: Operand) -> Value:
        return self.builder.arithmetic("%", self, other)

    def __and__(self, other: Operand) -> Value:
        return self.builder.arithmetic("&", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.arithmetic("|", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.arithmetic("^", self, other)

    def __lshift__(self, other: Operand) -> Value:
        """A shift by the width or more is poison, which only a `select` may discard."""
        return self.builder.arithmetic("<<", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.arithmetic(">>", self, other)

    def __neg__(self) -> Value:
        return self.builder.pure("fneg", self.type, self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.builder.compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.compare("gt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.compare("ge", self, other)

    # Methods, since `==` has to stay identity for values to be dictionary keys.
    def eq(self, other: Operand) -> Value:
        return self.builder.compare("eq", self, other)

    def ne(self, other: Operand) -> Value:
        """True for a NaN; every other comparison is false for one."""
        return self.builder.compare("ne", self, other)

    def to(self, type: Type) -> Value:
        """C's conversion. A float that the integer type cannot hold gives poison."""
        return self.builder.convert(self, type)

    def bitcast(self, type: Type) -> Value:
        """The same bits. Between widths, the number of lanes changes."""
        if type is self.type:
            return self
        return self.builder.pure("bitcast", type, self, lanes=self.lanes * self.type.bits // type.bits)


Operand: TypeAlias = Value | int | float


class Variable:
    """A mutable local, for what a loop carries or a branch decides. It ends up in registers."""

    def __init__(self, builder: Builder, type: Type, lanes: int) -> None:
        self.type, self.lanes = type, lanes
        self._held = U32 if type is BOOL else type  # LLVM would leave single bits in memory.
        self._slot = builder.stack(self._held.size * lanes)

    def get(self) -> Value:
        return self._slot.builder.effect("load", self._held, self._slot, lanes=self.lanes).to(self.type)

    def set(self, value: Operand) -> None:
        builder = self._slot.builder
        builder.store(self._slot, builder.splat(builder.as_value(value, self.type).to(self._held), self.lanes))


class Routine(NamedTuple):
    """A function that depends on no module, such as a micro-kernel, so that a process compiles it only once."""

    emit: Callable[..., Function]
    """Takes a unit, the function's name, and then the `arguments`."""
    arguments: tuple[Hashable, ...]

    @property
    def name(self) -> str:
        return ".".join([self.emit.__name__.strip("_"), *map(str, self.arguments)])


class Unit:
    """The functions and constant tables that become one LLVM module."""

    def __init__(self, machine: Machine, allow_excess_precision: bool = False, allow_contraction: bool = True) -> None:
        self.machine = machine
        self.allow_excess_precision = allow_excess_precision
        self.allow_contraction = allow_contraction
        self.functions: list[Function] = []
        self.tables: dict[tuple[Type, tuple[Any, ...]], str] = {}
        self.routines: dict[Routine, None] = {}
        self._helpers: dict[Hashable, Function] = {}

    def define(self, name: str, parameters: Sequence[Type | tuple[Type, int]], result: Type = VOID) -> Builder:
        """Start a function. A parameter is a type, or a type and its lanes."""
        function = Function(name, result, Region(None))
        self.functions.append(function)
        return self._builder(function, [p if isinstance(p, tuple) else (p, 1) for p in parameters])

    def _builder(self, function: Function, parameters: Sequence[tuple[Type, int]]) -> Builder:
        return Builder(self, function, parameters)

    def routine(self, emit: Callable[..., Function], *arguments: Hashable) -> str:
        """The name to call a `Routine` by."""
        routine = Routine(emit, arguments)
        self.routines[routine] = None
        return routine.name

    def helper(
        self,
        stem: str,
        key: Hashable,
        parameters: Sequence[Type | tuple[Type, int]],
        body: Callable[[Builder], object],
        result: Type = VOID,
    ) -> Function:
        """The function that `body` emits, emitted once for each `stem` and `key`."""
        if (stem, key) not in self._helpers:
            builder = self.define(f"{stem}.{len(self.functions)}", parameters, result)
            self._helpers[stem, key] = builder.function
            body(builder)
        return self._helpers[stem, key]


class Builder:
    def __init__(self, unit: Unit, function: Function, parameters: Sequence[tuple[Type, int]]) -> None:
        self.unit, self.machine, self.function = unit, unit.machine, function
        self.region = self._entry = function.body
        self._known: dict[Hashable, Value] = {}
        self._made: dict[Hashable, list[Value]] = {}
        function.parameters = self.parameters = [
            Value(self, "parameter", type, lanes, (), None, self._entry) for type, lanes in parameters
        ]

    # The two ways to make a value.

    def pure(
        self, op: str, type: Type, *args: Value, lanes: int = 0, data: Hashable = None, within: Region | None = None
    ) -> Value:
        """A value that depends on its arguments alone: reused if in scope, else placed as far out as they allow."""
        key = (op, type, lanes, args, data, within)
        value = self._known.get(key)
        if value is None or not value.region.is_open or value.region.depth > self.region.depth:
            region = self.region.floor
            if within and within.depth > region.depth:
                region = within
            for arg in args:
                if arg.region.depth > region.depth:
                    region = arg.region
            value = self._known[key] = Value(self, op, type, lanes or args[-1].lanes, args, data, region)
            region.values.append(value)
        return value

    def effect(self, op: str, type: Type, *args: Value, lanes: int = 1, data: Any = None) -> Value:
        """A value or statement that stays exactly here."""
        value = Value(self, op, type, lanes, args, data, self.region)
        self.region.values.append(value)
        return value

    def once(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        """Share values that depend on `key` alone but that `pure` cannot share, because they come out of a branch."""
        values = self._made.get(key)
        if values is None or not all(v.region.is_open and v.region.depth <= self.region.depth for v in values):
            values = self._made[key] = make()
        return values

    # Constants.

    def constant(self, type: Type, number: int | float, lanes: int = 1) -> Value:
        return self._literal("constant", type, lanes, _normalized(type, number))

    def vector(self, type: Type, numbers: Sequence[int | float]) -> Value:
        if len(numbers) == 1:
            return self.constant(type, numbers[0])
        return self._literal("vector", type, len(numbers), tuple(_normalized(type, number) for number in numbers))

    def table(self, type: Type, entries: Sequence[int | float | Function]) -> Value:
        """The address of a read-only array."""
        contents = tuple(entry if isinstance(entry, Function) else _normalized(type, entry) for entry in entries)
        name = self.unit.tables.setdefault((type, contents), f"table.{len(self.unit.tables)}")
        return self._literal("global", POINTER, 1, name)

    def address_of(self, symbol: Function | str) -> Value:
        return self._literal("global", POINTER, 1, symbol if isinstance(symbol, str) else symbol.name)

    def as_value(self, operand: Operand, type: Type) -> Value:
        return operand if isinstance(operand, Value) else self.constant(type, operand)

    def _literal(self, op: str, type: Type, lanes: int, data: Any) -> Value:
        key = (op, type, lanes, repr(data) if type.is_float else data)  # The repr tells -0.0 from 0.0.
        if key not in self._known:
            self._known[key] = Value(self, op, type, lanes, (), data, self._entry)
        return self._known[key]

    # Arithmetic.

    def unify(self, *operands: Operand) -> list[Value]:
        """The operands as values of one type and one number of lanes."""
        type, lanes = VOID, 1
        for operand in operands:
            if isinstance(operand, Value):
                assert type is VOID or type is operand.type, operands
                type, lanes = operand.type, max(lanes, operand.lanes)
        return [self.splat(x, lanes) if isinstance(x, Value) else self.constant(type, x, lanes) for x in operands]

    def arithmetic(self, operator: str, left: Operand, right: Operand) -> Value:
        a, b = self.unify(left, right)
        op = _ARITHMETIC[operator][0 if a.type.is_float else 1 if a.type.is_signed else 2]
        if b.op == "constant" and _NEUTRAL.get(op) == b.data:
            return a
        if a.op == b.op == "constant" and op in _FOLDED:
            return self.constant(a.type, _FOLDED[op](a.data, b.data), a.lanes)
        return self.pure(op, a.type, a, b)

    def compare(self, relation: str, left: Operand, right: Operand) -> Value:
        a, b = self.unify(left, right)
        if a.type.is_float:
            return self.pure("fcmp une" if relation == "ne" else f"fcmp o{relation}", BOOL, a, b)
        signedness = "" if relation in ("eq", "ne") else "s" if a.type.is_signed else "u"
        return self.pure(f"icmp {signedness}{relation}", BOOL, a, b)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """At least one of the choices is a value, which gives the other its type."""
        a, b = self.unify(if_true, if_false)
        if condition.op == "constant":
            return a if condition.data else b
        lanes = max(a.lanes, condition.lanes)
        return self.pure("select", a.type, condition, self.splat(a, lanes), self.splat(b, lanes))

    def convert(self, value: Value, type: Type) -> Value:
        source = value.type
        if source is type:
            return value
        if type is BOOL:
            return value.ne(0)
        if source.is_float and type.is_float:
            op = "fpext" if type.bits > source.bits else "fptrunc"
        elif source.is_float:
            op = "fptosi" if type.is_signed else "fptoui"
        elif value.op == "constant" and not type.is_float:
            return self.constant(type, value.data, value.lanes)
        elif type.is_float:
            op = "sitofp" if source.is_signed else "uitofp"
        elif type.bits > source.bits:
            op = "sext" if source.is_signed else "zext"
        else:
            op = "trunc" if type.bits < source.bits else "bitcast"
        return self.pure(op, type, value)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """`llvm.<name>` where the operands and the result share a type: sqrt, fabs, floor, copysign, ctpop..."""
        values = self.unify(*operands)
        return self.pure("call", values[0].type, *values, data=f"llvm.{name}")

    def muladd(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a * b + c, rounded once if the machine can do that quickly and twice if not."""
        x, y, z = self.unify(a, b, c)
        return self.intrinsic("fma", x, y, z) if x.type.is_float and self.machine.has_fma else x * y + z

    def minimum(self, a: Operand, b: Operand) -> Value:
        """For floats, `b` if either is a NaN or both are zeros: one instruction, and not HLO's minimum."""
        x, y = self.unify(a, b)
        return self.select(x < y, x, y) if x.type.is_float else self.intrinsic("us"[x.type.is_signed] + "min", x, y)

    def maximum(self, a: Operand, b: Operand) -> Value:
        x, y = self.unify(a, b)
        return self.select(x > y, x, y) if x.type.is_float else self.intrinsic("us"[x.type.is_signed] + "max", x, y)

    # Lanes.

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, (value, lanes)
        if value.op == "constant":
            return self.constant(value.type, value.data, lanes)
        return self.pure("splat", value.type, value, lanes=lanes)

    def shuffle(self, first: Value, picks: Sequence[int], second: Value | None = None) -> Value:
        """The lanes `picks` of `first` followed by `second`."""
        if second is None and first.lanes == 1:
            return self.splat(first, len(picks))
        if len(picks) == 1 and second is None:
            return self.extract(first, picks[0])
        other = first if second is None else second
        return self.pure("shufflevector", first.type, first, other, lanes=len(picks), data=tuple(picks))

    def extract(self, vector: Value, lane: Operand) -> Value:
        if vector.lanes == 1:
            return vector
        return self.pure("extractelement", vector.type, vector, self.as_value(lane, I32), lanes=1)

    def insert(self, vector: Value, lane: Operand, scalar: Value) -> Value:
        if vector.lanes == 1:
            return scalar
        return self.pure("insertelement", vector.type, vector, scalar, self.as_value(lane, I32), lanes=vector.lanes)

    def any(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else self.pure("call", BOOL, mask, lanes=1, data="llvm.vector.reduce.or")

    # Memory. An address with several lanes gathers or scatters; one with a single lane starts a contiguous run.

    def offset(self, base: Value, index: Operand, type: Type = U8) -> Value:
        """The address `index` elements past `base`."""
        index = self.as_value(index, I64).to(I64)
        if index.op == "constant" and index.data == 0 and index.lanes == 1:
            return base
        return self.pure("getelementptr", POINTER, base, index, data=type)

    def load(self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes that `mask` turns off touch no memory and give zero."""
        return self.effect("load", type, *_masked(mask, address), lanes=max(lanes, address.lanes))

    def load_invariant(
        self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None, within: Region | None = None
    ) -> Value:
        """A load from memory that no longer changes (in the region `within`), so it can be shared and hoisted."""
        return self.pure("load", type, *_masked(mask, address), lanes=max(lanes, address.lanes), within=within)

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        if mask is not None and mask.op == "vector" and mask.data[0] and sum(mask.data) == 1 and address.lanes == 1:
            # LLVM 22 folds a truncation into a masked store, then makes one of a single lane scalar at the old width.
            value, mask = self.extract(value, 0), None
        self.effect("store", VOID, *_masked(mask, address, value))

    def stack(self, size: int) -> Value:
        """`size` bytes, aligned for any vector, that last as long as the call."""
        slot = Value(self, "alloca", POINTER, 1, (), size, self._entry)
        self._entry.values.append(slot)
        return slot

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, initial.type, initial.lanes)
        variable.set(initial)
        return variable

    def prefetch(self, address: Value, locality: int = 3) -> None:
        """Any address will do. Locality 3 fills every level of cache, 2 spares the first."""
        self.call("llvm.prefetch", address, *(self.constant(I32, flag) for flag in (0, locality, 1)))

    # Control flow.

    def call(self, callee: Function | Value | str, *args: Value, result: Type = VOID, lanes: int = 1) -> Value:
        """Call a function of this unit, one through a pointer, or by name an intrinsic or a function of libc."""
        if isinstance(callee, Value):
            return self.effect("call", result, *args, callee, lanes=lanes)
        if isinstance(callee, Function):
            result, callee = callee.result, callee.name
        return self.effect("call", result, *args, lanes=lanes, data=callee)

    def ret(self, value: Value) -> None:
        """The last statement of a function that has a result, which is a scalar."""
        self.effect("ret", VOID, value)

    @contextmanager
    def loop(
        self, start: Operand, end: Operand, step: int = 1, *, unroll: bool = True, vectorize: bool = True
    ) -> Iterator[Value]:
        """Count from `start` while below `end`, in 64 bits. Turning a flag off forbids LLVM that transformation."""
        bounds = self.as_value(start, I64), self.as_value(end, I64)
        if bounds[0].op == bounds[1].op == "constant" and 0 < bounds[1].data - bounds[0].data <= step:
            with self.block():
                yield bounds[0]
            return
        with self._enter(is_conditional=False) as body:
            counter = Value(self, "counter", I64, 1, (), None, body)
            yield counter
        self.effect("loop", VOID, *bounds, data=Loop(body, counter, step, unroll, vectorize))

    @contextmanager
    def block(self) -> Iterator[Region]:
        """A region that runs once, to bound where `load_invariant` holds."""
        with self._enter(is_conditional=False) as body:
            yield body
        self.effect("block", VOID, data=body)

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that only `leave_if` ends."""
        with self._enter(is_conditional=False) as body:
            yield
        self.effect("forever", VOID, data=body)

    def leave_if(self, condition: Value) -> None:
        """Leave the innermost loop, which must not be one that is known to run once."""
        self.effect("leave", VOID, condition)

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        with self._enter(is_conditional=True) as body:
            yield
        self.effect("when", VOID, condition, data=Branch(body, rarely))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` that has just ended."""
        branch = self.region.values.pop()
        assert branch.op == "when"
        with self._enter(is_conditional=True) as body:
            yield
        branch.data.otherwise = body
        self.region.values.append(branch)

    @contextmanager
    def placed_in(self, outer: Region) -> Iterator[None]:
        """Emit into an enclosing region, just before the loop or branch that is being built in it."""
        inner, self.region = self.region, outer
        yield
        self.region = inner

    @contextmanager
    def _enter(self, is_conditional: bool) -> Iterator[Region]:
        outer = self.region
        inner = self.region = Region(outer, is_conditional)
        yield inner
        inner.is_open = False
        self.region = outer


def _masked(mask: Value | None, *args: Value) -> tuple[Value, ...]:
    return args if mask is None else (*args, mask)


def _normalized(type: Type, number: int | float) -> int | float:
    """`number` as `type` holds it: rounded if a float, wrapped if an integer."""
    if type is F32:
        overflows = abs(number) >= 2.0**128 - 2.0**103
        return math.copysign(math.inf, number) if overflows else float(struct.unpack("f", struct.pack("f", number))[0])
    if type.is_float:
        return float(number)
    assert not isinstance(number, float), (type, number)
    bias = 1 << (type.bits - 1) if type.is_signed else 0
    return (number + bias) % (1 << type.bits) - bias
