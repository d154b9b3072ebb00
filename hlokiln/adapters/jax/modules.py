"""Prepares the StableHLO module that JAX lowered, so that hlokiln can compile it."""

import math
from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def argument_attributes(function: Any) -> list[dict[str, Any]]:
    """Return a dict of attributes for each argument of a function."""
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.arguments]
    return [{each[n].name: each[n].attr for n in range(len(each))} for each in function.attributes["arg_attrs"]]


def set_argument_attributes(function: Any, attributes: list[dict[str, Any]]) -> None:
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in attributes])


def to_bytecode(module: Any) -> bytes:
    """Return bytecode that takes arrays as XLA stores them, and that is the same in every run and in any folder."""
    copy = module.operation.clone(ip=False)
    with module.context, ir.Location.unknown():
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(copy.operation)
        _take_packed_arrays(main_of(copy))
    return bytes(mlir.module_to_bytecode(copy))


def has_packed_arrays(main: Any) -> bool:
    """Return whether `main` takes or returns an array whose elements XLA packs several to a byte."""
    return any(map(_elements_per_byte, [*main.type.inputs, *main.type.results]))


def _take_packed_arrays(main: Any) -> None:
    """Make `main` take and return arrays of 2-bit and 4-bit elements as bytes.

    XLA packs several such elements into a byte, the first in the lowest bits. hlokiln's calling convention gives each
    element a whole byte, so the module itself does the packing.
    """
    block = main.body.blocks[0]
    if not has_packed_arrays(main):
        return
    _forget_storage(main, "arg_attrs", main.type.inputs)
    _forget_storage(main, "res_attrs", main.type.results)
    for argument in block.arguments:
        if _elements_per_byte(argument.type):
            with ir.InsertionPoint.at_block_begin(block):
                _unpack(argument)
    returned = block.operations[len(block.operations) - 1]
    for number, result in enumerate(list(returned.operands)):
        if _elements_per_byte(result.type):
            with ir.InsertionPoint(returned):
                returned.operands[number] = _packed(result)
    signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in returned.operands])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)


def _forget_storage(main: Any, name: str, types: Sequence[Any]) -> None:
    """Drop the shardings and layouts of packed arrays from the attribute `name`, since they do not fit flat bytes."""
    if name not in main.attributes:
        return
    kept = []
    for type, each in zip(types, main.attributes[name], strict=True):
        dropped = ("mhlo.layout_mode", "mhlo.sharding", "sdy.sharding") if _elements_per_byte(type) else ()
        attributes = (each[number] for number in range(len(each)))
        kept.append(ir.DictAttr.get({x.name: x.attr for x in attributes if x.name not in dropped}))
    main.attributes[name] = ir.ArrayAttr.get(kept)


def _elements_per_byte(type: Any) -> int:
    """Return how many elements of a tensor type XLA packs into a byte, or zero if it does not pack them."""
    width = getattr(type.element_type, "width", 8) if isinstance(type, ir.RankedTensorType) else 8
    return 8 // width if width in (2, 4) else 0


def _packed_shape(type: Any) -> list[int]:
    """Return the shape of a tensor's elements once they are padded to whole bytes, with a row for each byte."""
    count = _elements_per_byte(type)
    return [-(-math.prod(type.shape) // count), count]


def _bytes_type(size: int) -> Any:
    return ir.RankedTensorType.get([size], ir.IntegerType.get_unsigned(8))


def _unpack(argument: Any) -> None:
    type, uses = argument.type, [(use.owner, use.operand_number) for use in argument.uses]
    rows, element = _packed_shape(type), type.element_type
    argument.set_type(_bytes_type(rows[0]))
    padded = stablehlo.bitcast_convert(ir.RankedTensorType.get(rows, element), argument)
    flat = stablehlo.reshape(ir.RankedTensorType.get([math.prod(rows)], element), padded)
    unpacked = stablehlo.reshape(type, stablehlo.slice(flat, [0], [math.prod(type.shape)], [1]))
    for user, number in uses:
        user.operands[number] = unpacked


def _packed(value: Any) -> Any:
    rows, element, size = _packed_shape(value.type), value.type.element_type, math.prod(value.type.shape)
    flat = stablehlo.reshape(ir.RankedTensorType.get([size], element), value)
    zero = ir.IntegerAttr.get(element, 0) if isinstance(element, ir.IntegerType) else ir.FloatAttr.get(element, 0)
    filler = stablehlo.constant(ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], element), zero))
    padded = stablehlo.pad(flat, filler, [0], [math.prod(rows) - size], [0])
    return stablehlo.bitcast_convert(
        _bytes_type(rows[0]), stablehlo.reshape(ir.RankedTensorType.get(rows, element), padded)
    )
