"""External calls: the custom calls that run a library function or a callback through XLA's typed FFI.

hlokiln compiles nothing for such a call. It becomes one of the artifact's imports, which are bound when it is loaded.
"""

from collections.abc import Container
from typing import NamedTuple

from emitters.hlo.module import Instruction
from emitters.hlo.shapes import TOKEN, ArrayShape, leaves
from hlokiln.format.imports import Import, ImportedArray

TYPED_FFI = "API_VERSION_TYPED_FFI"


class CallSite(NamedTuple):
    """What an expansion is told about an external call, in the attribute `site`, so that it can choose to inline it."""

    callee: Import
    is_in_loop: bool
    results_read: Container[int] | None
    """The numbers of the results that are read, or None if any may be."""


def is_external(instruction: Instruction) -> bool:
    return instruction.opcode == "custom-call" and instruction.attributes["api_version"] == TYPED_FFI


def has_side_effect(instruction: Instruction) -> bool:
    """Return whether `instruction` is an external call that must run, in its turn, even if nothing uses its results."""
    if not is_external(instruction):
        return False
    takes_token = any(leaf.element is TOKEN for operand in instruction.operands for leaf in leaves(operand.shape))
    return takes_token or bool(instruction.attributes["custom_call_has_side_effect"])


def operand_shapes(call: Instruction) -> list[ArrayShape]:
    """Return the shape of each operand, with the layout that the callee expects, which is row-major by default."""
    layouts = call.attributes["operand_layout_constraints"] or [None] * len(call.operands)
    return [operand.array._replace(layout=layout) for operand, layout in zip(call.operands, layouts)]


def import_of(call: Instruction) -> Import:
    def describe(shape: ArrayShape) -> ImportedArray:
        return ImportedArray(shape.element.name, shape.dims, shape.major_to_minor)

    return Import(
        call.attributes["custom_call_target"],
        call.attributes["backend_config"],
        tuple(map(describe, operand_shapes(call))),
        tuple(map(describe, leaves(call.shape))),
        has_side_effect(call),
        tuple((path[0] if path else 0, operand) for path, operand in call.attributes["output_to_operand_aliasing"]),
    )
