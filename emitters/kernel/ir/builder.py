"""The builder of kernel IR, which does a middle end's work as each value is made.

A schedule writes ordinary Python: arithmetic operators on `Value`s, and `with` blocks for loops and branches. A pure
value is first looked up among the values in scope, which eliminates common subexpressions. If it is new, it is placed
in the outermost region where its operands exist, which hoists loop invariants. Integer constants are folded on the way.
LLVM therefore needs to run little more than code generation.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeAlias

from emitters.kernel.ir.operations import Branch, Function, Loop, Operation, Region
from emitters.kernel.ir.types import BOOL, F32, I32, I64, POINTER, U8, U32, VOID, Type
from emitters.machine import Machine

# LLVM's opcodes for each Python operator: on floats, on signed integers and on unsigned integers.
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
# The integer operations that are evaluated at once when both operands are constants.
_FOLDED = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__, "and": int.__and__, "xor": int.__xor__}
# For each integer operation, the right operand that leaves the left operand unchanged.
_RIGHT_IDENTITIES = {
    "add": 0,
    "sub": 0,
    "mul": 1,
    "sdiv": 1,
    "udiv": 1,
    "or": 0,
    "xor": 0,
    "shl": 0,
    "ashr": 0,
    "lshr": 0,
}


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
        """Divide. Integers round toward zero, and the caller must rule out a zero divisor and overflow."""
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
        """Shift left. A shift by the type's width or more gives poison, which only a `select` may discard."""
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

    # Equality is a method because values are dictionary keys, so `==` must keep comparing their identity.
    def eq(self, other: Operand) -> Value:
        return self.builder.compare("eq", self, other)

    def ne(self, other: Operand) -> Value:
        """Compare for inequality. This is the only comparison that is true when an operand is NaN."""
        return self.builder.compare("ne", self, other)

    def to(self, type: Type) -> Value:
        """Convert to `type` as C would. A float outside the range of an integer type gives poison."""
        return self.builder.convert(self, type)

    def bitcast(self, type: Type) -> Value:
        """Reinterpret the bits as `type`. If its width differs, the number of lanes changes to keep the total."""
        if type is self.type:
            return self
        return self.builder.pure("bitcast", type, self, lanes=self.lanes * self.type.bits // type.bits)


Operand: TypeAlias = Value | int | float
"""A value, or a Python number that takes the type of the value that it is combined with."""


class Variable:
    """A mutable local, for a value that a loop carries or that a branch decides.

    The IR has no phi nodes. A variable is a stack slot, which LLVM's SROA pass promotes to registers.
    """

    def __init__(self, builder: Builder, type: Type, lanes: int) -> None:
        self.type, self.lanes = type, lanes
        self._stored_type = U32 if type is BOOL else type  # LLVM would not promote a slot of single bits.
        self._slot = builder.stack(self._stored_type.size * lanes)

    def get(self) -> Value:
        return self._slot.builder.effect("load", self._stored_type, self._slot, lanes=self.lanes).to(self.type)

    def set(self, value: Operand) -> None:
        builder = self._slot.builder
        builder.store(self._slot, builder.splat(builder.as_value(value, self.type).to(self._stored_type), self.lanes))


class Routine(NamedTuple):
    """A function that depends on no HLO module, such as a micro-kernel.

    A routine is compiled to an object of its own, which is cached, and copied into every artifact that calls it.
    """

    emit: Callable[..., Function]
    """Emits the function. It is called with a unit, the function's name, and then the `arguments`."""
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
        """Add an empty function and return its builder. Each parameter is a type, or a type and its lanes."""
        function = Function(name, result, Region(None))
        self.functions.append(function)
        return self._builder(function, [p if isinstance(p, tuple) else (p, 1) for p in parameters])

    def _builder(self, function: Function, parameters: Sequence[tuple[Type, int]]) -> Builder:
        """Return the builder for a new function. A target overrides this method to use a builder of its own."""
        return Builder(self, function, parameters)

    def routine(self, emit: Callable[..., Function], *arguments: Hashable) -> str:
        """Record that this unit calls `Routine(emit, arguments)`, and return the name to call it by."""
        routine = Routine(emit, arguments)
        self.routines[routine] = None
        return routine.name

    def helper(
        self,
        stem: str,
        key: tuple[Hashable, ...],
        parameters: Sequence[Type | tuple[Type, int]],
        body: Callable[[Builder], object],
        result: Type = VOID,
    ) -> Function:
        """Return a function that `body` emits on the first call with this `stem` and `key`.

        The two must decide the function in every module, because a CPU's kernels share it as a routine of that name.
        """
        if (stem, key) not in self._helpers:
            builder = self.define(f"{stem}.{len(self.functions)}", parameters, result)
            self._helpers[stem, key] = builder.function
            body(builder)
        return self._helpers[stem, key]


class Builder:
    """Appends operations to one function. `region` is the region that is being built."""

    def __init__(self, unit: Unit, function: Function, parameters: Sequence[tuple[Type, int]]) -> None:
        self.unit, self.machine, self.function = unit, unit.machine, function
        self.region = self._entry = function.body
        self._shared: dict[Hashable, Value] = {}
        self._memoized: dict[Hashable, list[Value]] = {}
        function.parameters = self.parameters = [
            Value(self, "parameter", type, lanes, (), None, self._entry) for type, lanes in parameters
        ]

    # The two ways to make a value.

    def pure(
        self, op: str, type: Type, *args: Value, lanes: int = 0, data: Hashable = None, within: Region | None = None
    ) -> Value:
        """Return a value that depends only on its arguments, reusing an equal value if one is in scope.

        A new value is hoisted as far as its arguments allow, but never out of a branch or out of the region `within`.
        `lanes` defaults to that of the last argument.
        """
        key = (op, type, lanes, args, data, within)
        value = self._shared.get(key)
        if value is None or not value.region.is_open or value.region.depth > self.region.depth:  # Not in scope.
            region = self.region.floor
            if within and within.depth > region.depth:
                region = within
            for arg in args:
                if arg.region.depth > region.depth:
                    region = arg.region
            value = self._shared[key] = Value(self, op, type, lanes or args[-1].lanes, args, data, region)
            region.values.append(value)
        return value

    def effect(self, op: str, type: Type, *args: Value, lanes: int = 1, data: Any = None) -> Value:
        """Append an operation at the current position. It is never shared or hoisted."""
        value = Value(self, op, type, lanes, args, data, self.region)
        self.region.values.append(value)
        return value

    def opaque(self, value: Value) -> Value:
        """Return `value`'s bits as a new value, which the builder cannot fold, share, hoist or trace back."""
        return self.effect("freeze", value.type, value, lanes=value.lanes)

    def once(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        """Return the values that `make` emits, reusing those of an earlier call with `key` if they are in scope.

        This shares values that depend only on `key`, but that `pure` cannot share because a branch computes them.
        """
        values = self._memoized.get(key)
        if values is None or not all(v.region.is_open and v.region.depth <= self.region.depth for v in values):
            values = self._memoized[key] = make()
        return values

    # Constants.

    def constant(self, type: Type, number: int | float, lanes: int = 1) -> Value:
        """Return a constant with `number` in every lane."""
        return self._literal("constant", type, lanes, _representable(type, number))

    def vector(self, type: Type, numbers: Sequence[int | float]) -> Value:
        """Return a constant with one of the `numbers` in each lane."""
        if len(numbers) == 1:
            return self.constant(type, numbers[0])
        return self._literal("vector", type, len(numbers), tuple(_representable(type, number) for number in numbers))

    def table(self, type: Type, entries: Sequence[int | float]) -> Value:
        """Return the address of a read-only array of `entries`. Equal tables in a unit are stored once."""
        contents = tuple(_representable(type, entry) for entry in entries)
        name = self.unit.tables.setdefault((type, contents), f"table.{len(self.unit.tables)}")
        return self._literal("global", POINTER, 1, name)

    def address_of(self, symbol: Function | str) -> Value:
        return self._literal("global", POINTER, 1, symbol if isinstance(symbol, str) else symbol.name)

    def as_value(self, operand: Operand, type: Type) -> Value:
        """Return `operand` unchanged if it is a value, and otherwise as a constant of `type`."""
        return operand if isinstance(operand, Value) else self.constant(type, operand)

    def _literal(self, op: str, type: Type, lanes: int, data: Any) -> Value:
        """Return a value that is printed in place as an operand, and so is in no region's list."""
        key = (op, type, lanes, repr(data) if type.is_float else data)  # The repr tells -0.0 from 0.0.
        if key not in self._shared:
            self._shared[key] = Value(self, op, type, lanes, (), data, self._entry)
        return self._shared[key]

    # Arithmetic.

    def unify(self, *operands: Operand) -> list[Value]:
        """Return the operands as values of one type and one number of lanes. At least one must be a value."""
        type, lanes = VOID, 1
        for operand in operands:
            if isinstance(operand, Value):
                assert type is VOID or type is operand.type, operands
                type, lanes = operand.type, max(lanes, operand.lanes)
        return [self.splat(x, lanes) if isinstance(x, Value) else self.constant(type, x, lanes) for x in operands]

    def arithmetic(self, operator: str, left: Operand, right: Operand) -> Value:
        """Apply a binary operator, given by its Python symbol."""
        a, b = self.unify(left, right)
        on_floats, on_signed, on_unsigned = _ARITHMETIC[operator]
        op = on_floats if a.type.is_float else on_signed if a.type.is_signed else on_unsigned
        if b.op == "constant" and _RIGHT_IDENTITIES.get(op) == b.data:
            return a
        if a.op == b.op == "constant" and op in _FOLDED:
            return self.constant(a.type, _FOLDED[op](a.data, b.data), a.lanes)
        if a.type is BOOL and a.op == "vector" and b.op in ("constant", "vector") and op in _FOLDED:
            return self.vector(BOOL, list(map(_FOLDED[op], a.data, b.data if b.op == "vector" else [b.data] * a.lanes)))
        return self.pure(op, a.type, a, b)

    def compare(self, relation: str, left: Operand, right: Operand) -> Value:
        """Compare by `relation`, which is one of "eq", "ne", "lt", "le", "gt" and "ge"."""
        a, b = self.unify(left, right)
        if a.type.is_float:
            return self.pure("fcmp une" if relation == "ne" else f"fcmp o{relation}", BOOL, a, b)
        signedness = "" if relation in ("eq", "ne") else "s" if a.type.is_signed else "u"
        return self.pure(f"icmp {signedness}{relation}", BOOL, a, b)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Choose in each lane. At least one choice must be a value, which gives the other choice its type."""
        a, b = self.unify(if_true, if_false)
        if condition.op == "constant":
            return a if condition.data else b
        lanes = max(a.lanes, condition.lanes)
        return self.pure("select", a.type, condition, self.splat(a, lanes), self.splat(b, lanes))

    def convert(self, value: Value, type: Type) -> Value:
        """Convert `value` to `type` with the LLVM cast that suits the two types. Any nonzero value is a true BOOL."""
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
        """Call `llvm.<name>`, an intrinsic such as sqrt or copysign whose operands and result share one type."""
        values = self.unify(*operands)
        return self.pure("call", values[0].type, *values, data=f"llvm.{name}")

    def muladd(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Return a * b + c, rounded once if the machine has a fused multiply-add and twice if it does not."""
        x, y, z = self.unify(a, b, c)
        return self.intrinsic("fma", x, y, z) if x.type.is_float and self.machine.has_fma else x * y + z

    def minimum(self, a: Operand, b: Operand) -> Value:
        """Return the smaller operand, in one machine instruction.

        For floats the result is `b` if either operand is NaN or both are zeros. `maths.exact` has HLO's minimum.
        """
        x, y = self.unify(a, b)
        if x.type.is_float:
            return self.select(x < y, x, y)
        return self.intrinsic("smin" if x.type.is_signed else "umin", x, y)

    def maximum(self, a: Operand, b: Operand) -> Value:
        """Return the larger operand. NaNs and zeros are treated as in `minimum`."""
        x, y = self.unify(a, b)
        if x.type.is_float:
            return self.select(x > y, x, y)
        return self.intrinsic("smax" if x.type.is_signed else "umax", x, y)

    # Lanes.

    def splat(self, value: Value, lanes: int) -> Value:
        """Repeat a uniform value in `lanes` lanes. A value that already has that many is returned unchanged."""
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, (value, lanes)
        if value.op == "constant":
            return self.constant(value.type, value.data, lanes)
        return self.pure("splat", value.type, value, lanes=lanes)

    def shuffle(self, first: Value, picks: Sequence[int], second: Value | None = None) -> Value:
        """Return the lanes numbered `picks`, where the lanes of `second` are numbered after those of `first`."""
        if second is None and first.lanes == 1:
            return self.splat(first, len(picks))
        if len(picks) == 1 and second is None:
            return self.extract(first, picks[0])
        other = first if second is None else second
        return self.pure("shufflevector", first.type, first, other, lanes=len(picks), data=tuple(picks))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Join vectors of equal length, of which there are a power of two, into one."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.concatenate(parts[: len(parts) // 2]), self.concatenate(parts[len(parts) // 2 :])
        if low.lanes == 1:
            return self.insert(self.splat(low, 2), 1, high)
        return self.shuffle(low, range(2 * low.lanes), high)

    def extract(self, vector: Value, lane: Operand) -> Value:
        if vector.lanes == 1:
            return vector
        return self.pure("extractelement", vector.type, vector, self.as_value(lane, I32), lanes=1)

    def insert(self, vector: Value, lane: Operand, scalar: Value) -> Value:
        if vector.lanes == 1:
            return scalar
        return self.pure("insertelement", vector.type, vector, scalar, self.as_value(lane, I32), lanes=vector.lanes)

    def any(self, mask: Value) -> Value:
        """Return whether any lane of `mask` is true, as a uniform value."""
        return mask if mask.lanes == 1 else self.pure("call", BOOL, mask, lanes=1, data="llvm.vector.reduce.or")

    # Memory. A vector of addresses gathers or scatters. A single address is the start of consecutive elements.

    def offset(self, base: Value, index: Operand, type: Type = U8) -> Value:
        """Return the address that lies `index` elements of `type` past `base`."""
        index = self.as_value(index, I64).to(I64)
        if index.op == "constant" and index.data == 0 and index.lanes == 1:
            return base
        return self.pure("getelementptr", POINTER, base, index, data=type)

    def load(self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None) -> Value:
        """Load from memory. Lanes that `mask` turns off touch no memory and give zero."""
        return self.effect("load", type, *_with_mask(mask, address), lanes=max(lanes, address.lanes))

    def load_invariant(
        self, address: Value, type: Type, lanes: int = 1, mask: Value | None = None, within: Region | None = None
    ) -> Value:
        """Load from memory that does not change, so that the load can be shared and hoisted like a pure value.

        If `within` is given, the memory need only stay unchanged in that region, and the load is not hoisted out of it.
        """
        return self.pure("load", type, *_with_mask(mask, address), lanes=max(lanes, address.lanes), within=within)

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        """Store to memory. Lanes that `mask` turns off write nothing."""
        self.effect("store", VOID, *_with_mask(mask, address, value))

    def stack(self, size: int) -> Value:
        """Return the address of `size` bytes, aligned for any vector, that last until the function returns."""
        slot = Value(self, "alloca", POINTER, 1, (), size, self._entry)
        self._entry.values.append(slot)
        return slot

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, initial.type, initial.lanes)
        variable.set(initial)
        return variable

    def prefetch(self, address: Value, locality: int = 3, for_writing: bool = False) -> None:
        """Prefetch `address`, which need not be valid. Locality 3 fills every level of cache; 2 skips the first.

        A line that is fetched `for_writing` is taken away from the other cores at once, so a store need not wait.
        """
        assert address.lanes == 1, address
        self.call("llvm.prefetch", address, *(self.constant(I32, flag) for flag in (int(for_writing), locality, 1)))

    # Control flow.

    def call(self, callee: Function | Value | str, *args: Value, result: Type = VOID, lanes: int = 1) -> Value:
        """Call a function of this unit, a function pointer, or the intrinsic, routine or libc function of a name."""
        if isinstance(callee, Value):
            return self.effect("call", result, *args, callee, lanes=lanes)
        if isinstance(callee, Function):
            result, callee = callee.result, callee.name
        return self.effect("call", result, *args, lanes=lanes, data=callee)

    def ret(self, value: Value) -> None:
        """Return the scalar `value` from the function. This must be the last statement of its region."""
        self.effect("ret", VOID, value)

    @contextmanager
    def loop(
        self, start: Operand, end: Operand, step: int = 1, *, unroll: bool = True, vectorize: bool = True
    ) -> Iterator[Value]:
        """Emit a loop whose 64-bit counter runs from `start` by `step` while it is below `end`.

        A loop that is known to run exactly once becomes a plain block.

        Turning off `unroll` or `vectorize` attaches `llvm.loop` metadata that forbids that transformation. `codegen.py`
        runs neither LLVM's unroller nor its vectoriser, so only one use changes the code: on a GPU, `unroll=False`
        becomes `.pragma "nounroll"` in the PTX, which ptxas obeys. The other uses matter only to a reader of the LLVM
        text who optimises it further.
        """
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
        """Emit a region that runs once. Its purpose is to be the `within` of `load_invariant`."""
        with self._enter(is_conditional=False) as body:
            yield body
        self.effect("block", VOID, data=body)

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Emit a loop that ends only through `leave_if`."""
        with self._enter(is_conditional=False) as body:
            yield
        self.effect("forever", VOID, data=body)

    def leave_if(self, condition: Value) -> None:
        """Leave the innermost loop if `condition` holds. That loop must not be one that `loop` makes a block."""
        self.effect("leave", VOID, condition)

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        """Emit a region that runs if the uniform `condition` holds. `rarely` marks it as cold for LLVM."""
        with self._enter(is_conditional=True) as body:
            yield
        self.effect("when", VOID, condition, data=Branch(body, rarely))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Emit the else arm of the `when` that has just ended."""
        # The branch is taken out and put back, so that any value added to this region meanwhile comes before it.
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


def _with_mask(mask: Value | None, *args: Value) -> tuple[Value, ...]:
    return args if mask is None else (*args, mask)


def _representable(type: Type, number: int | float) -> int | float:
    """Return `number` as `type` holds it: rounded for a float type, and wrapped for an integer type."""
    if type is F32:
        overflows = abs(number) >= 2.0**128 - 2.0**103  # Halfway from the largest f32 to 2^128. `pack` would raise.
        return math.copysign(math.inf, number) if overflows else float(struct.unpack("f", struct.pack("f", number))[0])
    if type.is_float:
        return float(number)
    assert not isinstance(number, float), (type, number)
    bias = 1 << (type.bits - 1) if type.is_signed else 0
    return (number + bias) % (1 << type.bits) - bias
