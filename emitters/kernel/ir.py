"""The kernel IR: typed values with lanes, in nested regions.

A value with one lane is *uniform*: it meets a vector by being splat. Integer types carry their signedness, so
`/`, `%`, `>>` and `<` need no further word. `a * b + c` rounds twice; `Builder.muladd` is the contracted form.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from emitters.kernel.builder import Builder


@dataclass(frozen=True, eq=False, slots=True)
class Type:
    name: str
    llvm: str
    bits: int
    is_float: bool = False
    is_signed: bool = False

    @property
    def size(self) -> int:
        return -(-self.bits // 8)

    def __repr__(self) -> str:
        return self.name


SIGNED = {bits: Type(f"i{bits}", f"i{bits}", bits, is_signed=True) for bits in (8, 16, 32, 64, 128)}
UNSIGNED = {bits: Type(f"u{bits}", f"i{bits}", bits) for bits in (8, 16, 32, 64, 128)}
I8, I16, I32, I64, I128 = SIGNED.values()
U8, U16, U32, U64, U128 = UNSIGNED.values()
BOOL = Type("bool", "i1", 1)
F16 = Type("f16", "half", 16, is_float=True)  # Only to convert, where the machine has half conversions.
F32 = Type("f32", "float", 32, is_float=True)
F64 = Type("f64", "double", 64, is_float=True)
POINTER = Type("pointer", "ptr", 64)
VOID = Type("void", "void", 0)


class Region:
    """A straight run of values: a function's body, a loop's body, or one arm of a branch."""

    __slots__ = ("depth", "floor", "is_open", "values")

    def __init__(self, parent: Region | None, is_conditional: bool = False) -> None:
        self.values: list[Value] = []
        self.is_open = True
        self.depth: int = parent.depth + 1 if parent else 0
        # Hoisting stops here: code under a condition is often there because it is slow.
        self.floor: Region = parent.floor if parent and not is_conditional else self


class Value:
    """The result of one operation, or a statement. `op` is LLVM's opcode wherever LLVM has one."""

    __slots__ = ("args", "builder", "data", "lanes", "op", "region", "type")

    def __init__(
        self, builder: Builder, op: str, type: Type, lanes: int, args: tuple[Value, ...], data: Any, region: Region
    ) -> None:
        self.builder = builder
        self.op = op
        self.type = type
        self.lanes = lanes
        self.args = args
        self.data = data
        self.region = region

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}x{self.lanes}>"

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


@dataclass(eq=False, slots=True)
class Loop:
    """The `data` of a "loop" statement, whose arguments are its start and end."""

    body: Region
    counter: Value
    step: int
    unroll: bool
    vectorize: bool


@dataclass(eq=False, slots=True)
class Branch:
    """The `data` of a "when" statement, whose argument is its condition."""

    then: Region
    is_rare: bool
    otherwise: Region | None = None


@dataclass(eq=False, slots=True)
class Function:
    name: str
    result: Type
    body: Region
    parameters: list[Value] = field(default_factory=list)
    exported: bool = False
    block_threads: int = 0
    """For a GPU kernel, the threads in each of its blocks. Zero for every other function."""
    shared_bytes: int = 0
