"""Turns the arrays that a function closes over, which JAX lowers as constants, into parameters of its module."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from hlokiln.adapters.base import LARGEST_EMBEDDED_BYTES
from hlokiln.adapters.jax import modules


class Hoisted(NamedTuple):
    module: Any
    """A copy of the module, whose `main` takes the constants after its own arguments."""
    constants: list[Any]
    """The operations that were taken out. MLIR's Python bindings cannot read the value of a complex one."""


def hoisted(module: Any, holds_weights: Callable[[str], bool]) -> Hoisted:
    """Make parameters of the large constants in `main`, and in each function whose name `holds_weights` accepts.

    A constant of an inner function is passed down through every call that leads to that function.
    """
    copy = module.operation.clone(ip=False)
    constants: list[Any] = []
    functions = ir.SymbolTable(copy.operation)
    needs: dict[str, list[int]] = {}
    """For each function that has been rewritten, the numbers of the constants that it takes."""

    def rewrite(name: str) -> list[int]:
        if name in needs:
            return needs[name]
        function: Any = functions[name]
        block, attributes = function.body.blocks[0], modules.argument_attributes(function)
        arguments: dict[int, Any] = {}

        def argument_for(number: int) -> Any:
            if number not in arguments:
                arguments[number] = block.add_argument(constants[number].result.type, ir.Location.unknown())
            return arguments[number]

        for operation in list(block.operations) if name == "main" or holds_weights(name) else ():
            if operation.operation.name == "stablehlo.constant" and _is_large(operation.result.type):
                constants.append(operation)
                operation.result.replace_all_uses_with(argument_for(len(constants) - 1))
                operation.detach_from_parent()
        for call in [each for each in operations_in(function) if each.name == "func.call"]:
            if numbers := rewrite(call.attributes["callee"].value):
                _add_operands(call, [argument_for(number) for number in numbers])
        signature = ir.FunctionType.get([argument.type for argument in block.arguments], function.type.results)
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        modules.set_argument_attributes(function, attributes + [{} for _ in arguments])
        return needs.setdefault(name, list(arguments))

    with module.context, ir.Location.unknown():
        return Hoisted(copy, [constants[number] for number in rewrite("main")])


def operations_in(parent: Any) -> Iterator[Any]:
    """Yield each operation inside a module or an operation, at any depth."""
    for region in parent.operation.regions:
        for block in region.blocks:
            for operation in block.operations:
                yield operation.operation
                yield from operations_in(operation)


def _is_large(type: Any) -> bool:
    element = type.element_type
    bits = 2 * element.element_type.width if isinstance(element, ir.ComplexType) else element.width
    return bool(math.prod(type.shape) * -(-bits // 8) > LARGEST_EMBEDDED_BYTES)


def _add_operands(call: Any, operands: list[Any]) -> None:
    with ir.InsertionPoint(call):
        longer = func.CallOp([x.type for x in call.results], call.attributes["callee"], [*call.operands, *operands])
    for old, new in zip(call.results, longer.results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
