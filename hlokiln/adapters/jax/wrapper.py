"""Writes the module that XLA compiles in place of the user's: the same signature, and one call to hlokiln's handler.

JAX then treats the executable like any other, with its own dispatch, donation and order of effects. XLA generates no
code for the wrapper, so compiling it takes a few milliseconds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from hlokiln.adapters.jax.modules import argument_attributes, main_of, set_argument_attributes
from hlokiln.names import WRAPPER_TARGET

_TYPED_FFI = 4

OperandMaker: TypeAlias = Callable[[list[Any]], list[Any]]
"""Given the wrapper's array arguments, returns the program's parameters. It may emit constants to be among them."""


def wrapper_for(module: Any, manifest: Mapping[str, Any], program_name: str, operands_for: OperandMaker = list) -> Any:
    """Return a wrapper with the signature of `module`, which runs the program that `manifest` describes."""
    with module.context, ir.Location.unknown():
        wrapper, original = ir.Module.create(), main_of(module)
        _copy_attributes(module.operation, wrapper.operation)
        with ir.InsertionPoint(wrapper.body):
            for operation in module.body.operations:
                if operation.operation.name == "sdy.mesh":  # The shardings in the signature refer to these.
                    operation.clone()
            main = func.FuncOp("main", original.type)
        _copy_attributes(original, main)
        with ir.InsertionPoint(main.add_entry_block()):
            # Tokens stay out of the call. XLA orders whole executables by the tokens that they take and return.
            arrays = [argument for argument in main.arguments if not _is_token(argument.type)]
            result_types = [type for type in main.type.results if not _is_token(type)]
            operands, numbers = operands_for(arrays), {array: number for number, array in enumerate(arrays)}
            aliases = [alias for alias in manifest["aliases"] if operands[alias["parameter"]] in numbers]
            results = iter(_call(program_name, operands, result_types, {**manifest, "aliases": aliases}))
            func.return_([stablehlo.create_token() if _is_token(t) else next(results) for t in main.type.results])
        _declare_aliases(main, [{**alias, "parameter": numbers[operands[alias["parameter"]]]} for alias in aliases])
    return wrapper


def _copy_attributes(source: Any, destination: Any) -> None:
    for number in range(len(source.attributes)):
        attribute = source.attributes[number]
        destination.attributes[attribute.name] = attribute.attr


def _is_token(type: Any) -> bool:
    return not isinstance(type, ir.RankedTensorType)


def _call(program_name: str, operands: Sequence[Any], result_types: Sequence[Any], manifest: Mapping[str, Any]) -> Any:
    aliases = [
        stablehlo.OutputOperandAlias.get([alias["result"]] if len(result_types) > 1 else [], alias["parameter"], [])
        for alias in manifest["aliases"]
    ]
    attributes = {
        "call_target_name": ir.StringAttr.get(WRAPPER_TARGET),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _TYPED_FFI),
        "backend_config": ir.DictAttr.get({"program": ir.StringAttr.get(program_name)}),
        "has_side_effect": ir.BoolAttr.get(True),  # Otherwise XLA would remove a call that only prints.
        "operand_layouts": _layouts([operand.type for operand in operands], manifest["parameters"]),
        "result_layouts": _layouts(result_types, manifest["results"]),
        "output_operand_aliases": ir.ArrayAttr.get(aliases),
    }
    return ir.Operation.create("stablehlo.custom_call", result_types, operands, attributes).results


def _layouts(types: Sequence[Any], arrays: Sequence[Mapping[str, Any]]) -> Any:
    """Return the layouts that the program expects. It takes packed elements as flat bytes, in row-major order."""
    layouts = []
    for type, array in zip(types, arrays, strict=True):
        major_to_minor = array["major_to_minor"] if len(array["major_to_minor"]) == type.rank else range(type.rank)
        layouts.append(f"dense<{[*reversed(major_to_minor)] or ''}> : tensor<{type.rank}xindex>")
    return ir.Attribute.parse(f"[{', '.join(layouts)}]")


def _declare_aliases(main: Any, aliases: Sequence[Mapping[str, int]]) -> None:
    """Pair each donated argument with the result that hlokiln chose for it, so that XLA copies neither."""
    if not aliases:
        return
    parameters, results = (
        [number for number, type in enumerate(types) if not _is_token(type)]
        for types in (main.type.inputs, main.type.results)
    )
    attributes = argument_attributes(main)
    for each in attributes:
        if each.pop("tf.aliasing_output", None) is not None:  # JAX may have paired them differently.
            each["jax.buffer_donor"] = ir.BoolAttr.get(True)
    for alias in aliases:
        donated = attributes[parameters[alias["parameter"]]]
        donated.pop("jax.buffer_donor", None)
        donated["tf.aliasing_output"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), results[alias["result"]])
    set_argument_attributes(main, attributes)
