"""Declares routines, so that calling one looks like calling the Python function that emits its body."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from emitters.cpu.linear_algebra.panels import Arithmetic, Matrix, Panel, Vector
from emitters.kernel.ir.builder import Operand, Routine, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER, VOID, Type

_Body: TypeAlias = Callable[..., Value | None]
_Argument: TypeAlias = Matrix | Panel | Vector | Operand


class RoutineSet:
    """Routines that are compiled as one object, because LLVM spends as long on an object as on a small function.

    `needs` are the other sets that these routines call, which an artifact must then hold too.
    """

    def __init__(self, name: str, needs: Sequence[RoutineSet] = ()) -> None:
        self._needs = needs
        self._members: list[Member] = []

        def emit(unit: Unit, prefix: str, type: Type, width: int, contracts: bool) -> Function:
            functions = [member.emit(unit, prefix, type, width, contracts) for member in self._members]
            return functions[0]

        emit.__name__ = name
        self._emit = emit

    def routine(self, *parameters: Any, result: Type = VOID) -> Callable[[_Body], Member]:
        """Add the function that this decorates, which takes an `Arithmetic` and then the `parameters`.

        A parameter is `Matrix`, `Panel`, `Vector`, `float` for a scalar of the matrix's type, or a kernel IR type.
        """

        def add(body: _Body) -> Member:
            self._members.append(Member(self, body, parameters, result))
            return self._members[-1]

        return add

    def link(self, on: Arithmetic) -> str:
        """Record that the unit being built calls this set, and return the prefix of its functions' names."""
        prefix = Routine(self._emit, (on.type, on.width, on.contracts)).name
        if on.b.function.name.startswith(prefix):  # The caller is in this set's own object.
            return prefix
        for needed in self._needs:
            needed.link(on)
        return on.b.unit.routine(self._emit, on.type, on.width, on.contracts)


@dataclass(frozen=True)
class Member:
    """One routine of a set. Calling it emits a call."""

    owner: RoutineSet
    body: _Body
    parameters: Sequence[Any]
    result: Type

    def __call__(self, on: Arithmetic, *arguments: _Argument) -> Value:
        words = [word for argument in arguments for word in _words(argument)]
        values = [on.b.as_value(word, type) for word, type in zip(words, self._types(on.type), strict=True)]
        return on.b.call(self._name(self.owner.link(on)), *values, result=self.result)

    def emit(self, unit: Unit, prefix: str, type: Type, width: int, contracts: bool) -> Function:
        b = unit.define(self._name(prefix), self._types(type), self.result)
        b.function.exported = True
        on, words = Arithmetic(b, type, width, contracts), iter(b.parameters)
        if (result := self.body(on, *(_argument(on, each, words) for each in self.parameters))) is not None:
            b.ret(result)
        return b.function

    def _name(self, prefix: str) -> str:
        return f"{prefix}.{self.body.__name__}"

    def _types(self, type: Type) -> list[Type]:
        words = {Matrix: [POINTER, I64, I64], Panel: [POINTER], Vector: [POINTER], float: [type]}
        return [word for parameter in self.parameters for word in words.get(parameter, [parameter])]


def _words(argument: _Argument) -> list[Operand]:
    """Return the scalars that an argument is passed as."""
    if isinstance(argument, Matrix):
        return [argument.base, argument.row_stride, argument.column_stride]
    return [argument.base if isinstance(argument, Panel | Vector) else argument]


def _argument(on: Arithmetic, parameter: Any, words: Iterator[Value]) -> _Argument:
    """Return the argument that the next of a function's `words` stand for."""
    if parameter is Matrix:
        return Matrix(on.type, next(words), next(words), next(words))
    if parameter is Panel:
        return Panel(on.type, on.width, next(words))
    return Vector(on.type, next(words)) if parameter is Vector else next(words)
