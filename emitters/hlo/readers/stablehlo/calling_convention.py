"""Rewrites an export's `main` to take exactly the arguments that `Exported.call` takes.

JAX leaves out of `main` the arguments that the function never uses. An export for several platforms also takes the
index of a platform first, and has a `case` wherever the platforms' lowerings differ.
"""

from typing import Any

from jaxlib.mlir import ir

from emitters.hlo.readers.stablehlo.export import JaxExport
from hlokiln.errors import MalformedModule

_PLATFORM = "cpu"
"""The platform that is chosen among several. An export without it is compiled for the first that it lists."""


def adapt(main: Any, export: JaxExport) -> None:
    """Fix the platform of `main`, and give it back the arguments that JAX dropped."""
    has_index = len(export.platforms) > 1
    if not (has_index or export.dropped):
        return
    block = main.regions[0].blocks[0]
    if len(block.arguments) != has_index + export.tokens + export.arguments - len(export.dropped):
        raise MalformedModule("the export is damaged: its module does not take the arguments that it lists")
    with main.context, ir.Location.unknown():
        none = ir.DictAttr.get({})
        listed = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [none] * len(block.arguments)
        attributes = list(listed)[has_index:]
        if has_index:
            _choose_platform(main, export.platforms.index(_PLATFORM) if _PLATFORM in export.platforms else 0)

        # A block's arguments can be added only at the end, so the kept arguments are replaced by new ones.
        kept = list(block.arguments)[has_index:]
        stale, replaced = len(block.arguments), iter(kept)
        for position in range(export.tokens + export.arguments):
            if dropped := export.dropped.get(position - export.tokens):
                block.add_argument(ir.Type.parse(dropped), ir.Location.unknown())
                attributes.insert(position, none)
            else:
                old = next(replaced)
                old.replace_all_uses_with(block.add_argument(old.type, ir.Location.unknown()))
        for position in reversed(range(stale)):
            block.erase_argument(position)

        results = main.attributes["function_type"].value.results
        signature = ir.FunctionType.get([argument.type for argument in block.arguments], results)
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)


def _choose_platform(main: Any, index: int) -> None:
    """Replace the first argument of `main` by a constant."""
    block = main.regions[0].blocks[0]
    argument = block.arguments[0]
    value = ir.Attribute.parse(f"dense<{index}> : {argument.type}")
    start = ir.InsertionPoint.at_block_begin(block)
    constant = ir.Operation.create("stablehlo.constant", [argument.type], attributes={"value": value}, ip=start)
    argument.replace_all_uses_with(constant.result)
