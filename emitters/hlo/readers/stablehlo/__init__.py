"""Reads StableHLO: MLIR text, MLIR bytecode, or a serialised `jax.export`. Importing this package imports jaxlib.

jaxlib parses the module and converts it to an `HloModuleProto`, which the proto reader then reads. The conversion is
the one behind JAX's `compiler_ir("hlo")`, and a module that it can convert as it stands is not rewritten first. A
program therefore has the same key as StableHLO and as HLO.
"""

import io
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxlib import _jax
from jaxlib.mlir import ir

from emitters.hlo.module import Module
from emitters.hlo.readers.from_proto import read_proto
from emitters.hlo.readers.stablehlo import calling_convention, diagnostics, parser
from emitters.hlo.readers.stablehlo.export import parse_export
from emitters.hlo.refusals import DYNAMIC_SHAPES, SEVERAL_DEVICES, brief, in_text
from hlokiln.errors import ModuleError, UnsupportedModule
from hlokiln.format.stablehlo import to_hlo, with_resources_in_line

_LOCATION = re.compile(r"\bloc\(#\w++\)")


def read_mlir_text(text: str) -> Module:
    """Return the module in MLIR's text. An error gives its line and column."""
    text = with_resources_in_line(text)
    try:
        module = parser.parse(text)
        proto = _convert(module)
    except ModuleError:
        # Debug info makes MLIR blame a line of the Python source. Without it, MLIR blames a line of this text.
        bare, count = _LOCATION.subn(lambda location: " " * len(location[0]), text)
        if count:
            _convert(parser.parse(bare))
        raise
    # The converter replaces the spaces in a name such as `eager operations`, which `hlokiln warm` gives to a dump.
    converted = read_proto(proto)
    with suppress(RuntimeError):  # MLIR allows a name that is not UTF-8, and its bindings cannot return one.
        return replace(converted, name=_attribute(module.operation, "sym_name") or converted.name)
    return converted


@diagnostics.blaming_the_bytecode()
def read_mlir_bytecode(data: bytes) -> Module:
    """Return the module in MLIR's bytecode, which may be one of StableHLO's portable artifacts."""
    module = parser.parse(data)
    try:
        proto = _convert(module)
    except ModuleError:
        # jaxlib has no way to read a resource but to print it. Few modules have any, so that is tried second.
        text = module.operation.get_asm(enable_debug_info=True)
        if "dialect_resources:" not in text:
            raise
        proto = _convert(parser.parse(with_resources_in_line(text)))
    return read_proto(proto)


@diagnostics.blaming_the_bytecode()
def read_export(data: bytes) -> Module:
    """Return the module in a serialised `jax.export.Exported`. Its parameters are the export's `in_avals`."""
    export = parse_export(data)
    module = parser.parse(export.module)
    calling_convention.adapt(_main(module), export)
    if len(export.platforms) > 1:
        # Refining also folds constants, and so removes the other platforms' branches with their custom calls.
        module = parser.parse(_refined(_bytecode(module)))
    return read_proto(_convert(module))


def _convert(module: Any) -> bytes:
    """Return the binary HloModuleProto for a parsed module."""
    main = _main(module)
    for name in ("mhlo.num_partitions", "mhlo.num_replicas"):
        if (count := _attribute(module.operation, name)) not in (None, 1):
            raise UnsupportedModule(f"{SEVERAL_DEVICES}, but the module's {name} is {brief(count)}")
    for number, argument in enumerate(main.regions[0].blocks[0].arguments):
        if isinstance(argument.type, ir.ShapedType) and not argument.type.has_static_shape:
            advice = "lower or export the function for concrete shapes"
            cause = f"{DYNAMIC_SHAPES}, but parameter {number} is a {argument.type}; {advice}"
            raise in_text(UnsupportedModule(cause), diagnostics.place(main.location))
    bytecode = _bytecode(module)
    try:
        return to_hlo(bytecode)
    except UnsupportedModule as error:
        refusal = diagnostics.conversion_error(str(error.__cause__))
    # A function that calls a polymorphic export has dynamic shapes inside, which follow from its own static ones.
    try:
        return to_hlo(_refined(bytecode))
    except ModuleError:
        raise refusal from None


def _bytecode(module: Any) -> bytes:
    written = io.BytesIO()
    module.operation.write_bytecode(written)
    return written.getvalue()


def _refined(bytecode: bytes) -> bytes:
    """Return a module with its dynamic shapes resolved, as JAX resolves them before it compiles."""
    try:
        return bytes(_jax.mlir.refine_polymorphic_shapes(bytecode, enable_shardy=True))
    except _jax.JaxRuntimeError as error:
        raise diagnostics.conversion_error(str(error)) from None


def _main(module: Any) -> Any:
    """Return the entry function: `main`, or else the only public function, which is renamed to `main`."""
    functions = [each for each in module.body if each.operation.name == "func.func" and each.regions[0].blocks]
    named = {each.attributes["sym_name"].value: each for each in functions}
    if "main" in named:
        return named["main"]
    public = [each for each in functions if _attribute(each, "sym_visibility") in (None, "public")]
    if len(public) != 1:
        cause = f"the module has no function named main, and {len(public)} public functions to choose from"
        raise in_text(UnsupportedModule(cause), diagnostics.place(module.operation.location))
    ir.SymbolTable.set_symbol_name(public[0], "main")
    return public[0]


def _attribute(operation: Any, name: str) -> Any:
    """Return the value of an operation's string or number attribute, or None if it has no such attribute."""
    return getattr(operation.attributes[name], "value", None) if name in operation.attributes else None
