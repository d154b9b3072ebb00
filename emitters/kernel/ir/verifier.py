"""Checks a unit of kernel IR: that each value is in scope where it is used, and that types and lanes agree.

LLVM's own verifier would catch most of these faults too, but later, and in terms of text that nobody wrote.
"""

from collections.abc import Callable, Mapping

from emitters.invariants import BrokenInvariant, ensure
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.operations import Function, Operation, Region
from emitters.kernel.ir.types import BOOL, I64, POINTER, VOID, Type

_LITERALS = frozenset({"constant", "vector", "global", "shared"})


def verify_unit(unit: Unit) -> None:
    """Raise `BrokenInvariant`, naming the function and the operation, unless the whole unit is well formed."""
    functions = {function.name: function for function in unit.functions}
    ensure(len(functions) == len(unit.functions), "two functions have the same name")
    for function in unit.functions:
        try:
            _FunctionVerifier(function, functions).verify()
        except BrokenInvariant as error:
            raise BrokenInvariant(f"in the function {function.name}, {error}") from None


class _FunctionVerifier:
    def __init__(self, function: Function, functions: Mapping[str, Function]) -> None:
        self._function, self._functions = function, functions
        self._in_scope = set(function.parameters)

    def verify(self) -> None:
        function = self._function
        self._region(function.body, in_loop=False)
        if function.result is not VOID:
            last = function.body.values[-1] if function.body.values else None
            returns = last is not None and last.op == "ret" and last.args[0].type is function.result
            ensure(returns, "the last statement must return a value of type {}", function.result)

    def _region(self, region: Region, in_loop: bool, counter: Operation | None = None) -> None:
        defined = [counter] if counter is not None else []
        self._in_scope.update(defined)
        for operation in region.values:
            try:
                self._operation(operation, in_loop)
            except BrokenInvariant as error:
                raise BrokenInvariant(f"{operation} of {list(operation.args)} is wrong: {error}") from None
            self._inner_regions(operation, in_loop)
            self._in_scope.add(operation)
        self._in_scope.difference_update(defined, region.values)

    def _inner_regions(self, statement: Operation, in_loop: bool) -> None:
        if statement.op == "loop":
            self._region(statement.data.body, True, statement.data.counter)
        elif statement.op in ("forever", "block"):
            self._region(statement.data, in_loop or statement.op == "forever")
        elif statement.op == "when":
            for arm in filter(None, (statement.data.then, statement.data.otherwise)):
                self._region(arm, in_loop)

    def _operation(self, operation: Operation, in_loop: bool) -> None:
        for operand in operation.args:
            ensure(operand.op in _LITERALS or operand in self._in_scope, "{} is not in scope here", operand)
        op = operation.op.split()[0]  # A comparison's predicate follows its opcode.
        ensure(op in _RULES, "the kernel IR has no such operation")
        ensure(op != "leave" or in_loop, "there is no loop to leave")
        _RULES[op](operation)
        if op == "call" and (callee := self._functions.get(operation.data)):
            expected = [_llvm_type(parameter) for parameter in callee.parameters]
            ensure([*map(_llvm_type, operation.args)] == expected, "{} takes {}", callee.name, list(callee.parameters))


def _llvm_type(value: Operation) -> tuple[str, int]:
    """Return a value's type as LLVM sees it, which is without signedness."""
    return value.type.llvm, value.lanes


def _is_integer(type: Type) -> bool:
    return not type.is_float and type not in (POINTER, VOID)


def _is_scalar(value: Operation, type: Type) -> bool:
    return value.type is type and value.lanes == 1


def _alike(*values: Operation) -> None:
    ensure(len({_llvm_type(value) for value in values}) == 1, "{} must have one type and number of lanes", list(values))


def _float_arithmetic(operation: Operation) -> None:
    _alike(operation, *operation.args)
    ensure(operation.type.is_float, "it needs floats")


def _integer_arithmetic(operation: Operation) -> None:
    _alike(operation, *operation.args)
    ensure(_is_integer(operation.type), "it needs integers")


def _comparison(operation: Operation) -> None:
    left, right = operation.args
    _alike(left, right)
    ensure(left.type.is_float == operation.op.startswith("fcmp"), "the comparison is of the wrong kind for its type")
    ensure(operation.type is BOOL and operation.lanes == left.lanes, "it must give a bool for each lane")


def _select(operation: Operation) -> None:
    condition, *choices = operation.args
    _alike(operation, *choices)
    ensure(condition.type is BOOL and condition.lanes in (1, operation.lanes), "the condition must be a bool or a mask")


def _cast(is_legal: Callable[[Type, Type], bool]) -> Callable[[Operation], None]:
    def check(operation: Operation) -> None:
        (source,) = operation.args
        ensure(source.lanes == operation.lanes, "a cast must keep the number of lanes")
        ensure(is_legal(source.type, operation.type), "this cast cannot turn {} into {}", source.type, operation.type)

    return check


def _bitcast(operation: Operation) -> None:
    (source,) = operation.args
    ensure(source.lanes * source.type.bits == operation.lanes * operation.type.bits, "it must keep the number of bits")


def _splat(operation: Operation) -> None:
    ensure(_is_scalar(operation.args[0], operation.type), "it takes one scalar of its own type")


def _shuffle(operation: Operation) -> None:
    first, second = operation.args
    _alike(first, second)
    ensure(first.lanes > 1 and operation.lanes == len(operation.data), "it takes vectors, and one pick for each lane")
    ensure(all(0 <= pick < 2 * first.lanes for pick in operation.data), "a pick is outside both vectors")


def _lane_access(operation: Operation) -> None:
    vector, *inserted, lane = operation.args
    ensure(vector.lanes > 1 and lane.lanes == 1 and _is_integer(lane.type), "it takes a vector and a lane's number")
    ensure(all(_llvm_type(scalar) == (vector.type.llvm, 1) for scalar in inserted), "it inserts a scalar of that type")


def _offset(operation: Operation) -> None:
    base, index = operation.args
    ensure(base.type is POINTER and _is_integer(index.type), "it takes an address and an integer")
    ensure(operation.lanes == index.lanes and base.lanes in (1, index.lanes), "its lanes must be those of its index")


def _access(address: Operation, data: Operation, masks: list[Operation]) -> None:
    ensure(address.type is POINTER and address.lanes in (1, data.lanes), "it needs one address, or one for each lane")
    ensure(all(mask.type is BOOL and mask.lanes == data.lanes for mask in masks), "the mask needs a bool for each lane")


def _load(operation: Operation) -> None:
    address, *masks = operation.args
    _access(address, operation, masks)


def _store(operation: Operation) -> None:
    address, stored, *masks = operation.args
    _access(address, stored, masks)


def _atomic(operation: Operation) -> None:
    address, *values = operation.args
    _alike(*values)
    ensure(_is_scalar(address, POINTER) and values[0].lanes == 1, "an atomic operation works on one scalar")


def _call(operation: Operation) -> None:
    addresses = [operand for operand in operation.args if operand.type is POINTER]
    ensure(all(address.lanes == 1 for address in addresses), "no function takes a vector of addresses")


def _loop(operation: Operation) -> None:
    ensure(all(_is_scalar(bound, I64) for bound in operation.args), "a loop's bounds must be i64 scalars")
    ensure(operation.data.step > 0, "a loop must count upward")


def _branch(operation: Operation) -> None:
    ensure(_is_scalar(operation.args[0], BOOL), "the condition must be one bool, not one for each lane")


def _each(ops: str, rule: Callable[[Operation], None]) -> dict[str, Callable[[Operation], None]]:
    return dict.fromkeys(ops.split(), rule)


_RULES: Mapping[str, Callable[[Operation], None]] = {
    **_each("fadd fsub fmul fdiv frem fneg", _float_arithmetic),
    **_each("add sub mul sdiv udiv srem urem and or xor shl ashr lshr", _integer_arithmetic),
    **_each("icmp fcmp", _comparison),
    **_each("sext zext", _cast(lambda old, new: _is_integer(old) and _is_integer(new) and old.bits < new.bits)),
    **_each("fptosi fptoui", _cast(lambda old, new: old.is_float and _is_integer(new))),
    **_each("sitofp uitofp", _cast(lambda old, new: _is_integer(old) and new.is_float)),
    "trunc": _cast(lambda old, new: _is_integer(old) and _is_integer(new) and old.bits > new.bits),
    "fpext": _cast(lambda old, new: old.is_float and new.is_float and old.bits < new.bits),
    "fptrunc": _cast(lambda old, new: old.is_float and new.is_float and old.bits > new.bits),
    "bitcast": _bitcast,
    "freeze": lambda operation: _alike(operation, *operation.args),
    "select": _select,
    "splat": _splat,
    "shufflevector": _shuffle,
    **_each("extractelement insertelement", _lane_access),
    "getelementptr": _offset,
    "load": _load,
    "store": _store,
    **_each("atomicrmw cmpxchg", _atomic),
    "call": _call,
    "loop": _loop,
    **_each("when leave", _branch),
    **_each("addrspacecast alloca block extractvalue fence forever ret", lambda operation: None),
}
