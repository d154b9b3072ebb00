"""Contracts a multiply and an add into an `fma`.

This is decided here, and not by LLVM, so that every copy of a recomputed value rounds in the same way.
"""

from emitters.hlo.builder import HloArray, elementwise, operands_of
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import F32, F64
from emitters.passes.rewrite import AbsorbingRules, Replacement


def _multiply_add(instruction: Instruction, position: int) -> Replacement:
    product, addend = instruction.operands[position], HloArray(instruction.operands[1 - position])
    if product.opcode != "multiply" or addend.element not in (F32, F64):
        return None
    a, b = operands_of(product)
    if instruction.opcode == "subtract":
        a, addend = (-a, addend) if position else (a, -addend)
    return elementwise("fma", a, b, addend)


MULTIPLY_ADDS: AbsorbingRules = {"add": _multiply_add, "subtract": _multiply_add}
