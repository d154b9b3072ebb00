"""Turns a floor division or a modulo by a power of two into a shift or a mask.

HLO's integer division rounds toward zero. Frameworks that follow Python correct its result for a negative dividend,
which takes about ten operations:

    x // c    select(sign(x) != 1 and x rem c != 0, x / c - 1, x / c)
    x % c     select(x rem c < 0 and x rem c != 0, x rem c + c, x rem c)
"""

from emitters.hlo.builder import HloArray, elementwise
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import Kind
from emitters.passes.constants import integer_of
from emitters.passes.rewrite import Replacement, Rules


def _by_power_of_two(select: Instruction) -> Replacement:
    condition, corrected, plain = select.operands
    if plain.opcode not in ("divide", "remainder") or select.array.element.kind is not Kind.SIGNED:
        return None
    dividend, divisor = plain.operands[0], integer_of(plain.operands[1]) or 0
    if divisor < 1 or divisor.bit_count() != 1 or condition.opcode != "and":
        return None
    is_negative, remainder = condition.operands[0], _operand_of(condition.operands[1], "NE", 0)
    if remainder is None or _operand_of(remainder, "remainder", divisor) is not dividend:
        return None
    if plain.opcode == "divide":
        sign = _operand_of(is_negative, "NE", 1)
        has_sign = sign is not None and sign.opcode == "sign" and sign.operands[0] is dividend
        is_floor = has_sign and _operand_of(corrected, "subtract", 1) is plain
        return elementwise("shift-right-arithmetic", HloArray(dividend), divisor.bit_length() - 1) if is_floor else None
    compared = _operand_of(_operand_of(is_negative, "NE", 0) or is_negative, "LT", 0)  # JAX adds `!= false`.
    return HloArray(dividend) & divisor - 1 if compared is plain is _operand_of(corrected, "add", divisor) else None


def _operand_of(value: Instruction, operation: str, number: int) -> Instruction | None:
    """Return x if `value` is `operation(x, number)`. The operation is an opcode, or the direction of a comparison."""
    is_match = operation == value.attributes.get("direction", value.opcode) and integer_of(value.operands[1]) == number
    return value.operands[0] if is_match else None


FLOOR_DIVISIONS: Rules = {"select": [_by_power_of_two]}
