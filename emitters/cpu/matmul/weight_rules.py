"""The rule that makes prepacked or narrow weights the right operand of a `matmul`, however few rows it has.

Only a right operand is computed as it is read, and only there does the prepacked layout fill the lanes.
"""

import math
from typing import Any

from emitters.cpu.matmul.weights import find_weights
from emitters.hlo.builder import HloArray, operation
from emitters.hlo.module import Instruction
from emitters.machine import Machine
from emitters.passes.dots import in_matmul_form, swapped
from emitters.passes.rewrite import Replacement, Rules

_FEWEST_WEIGHTS = 1 << 10
"""A product with fewer weights may be better as a reduction, which can fuse with its neighbours."""
_LEAST_SIDE = 16
_MOST_NARROW_ROWS = 16
"""With more rows, narrow weights that are not prepacked are left on whichever side they are."""


def weight_rules(machine: Machine) -> Rules:
    def product_with_weights(dot: Instruction) -> Replacement:
        if not dot.array.size or max(operand.array.size for operand in dot.operands) < _FEWEST_WEIGHTS:
            return None
        lhs, rhs, batch, depth = in_matmul_form(dot)
        for left, right, order in (lhs, rhs, range(dot.array.rank)), swapped(lhs, rhs, batch, depth):
            if product := _with_weights_on_right(left, right, batch, depth, machine):
                return product.transpose(order).convert(dot.array.element)
        return None

    return {"dot": [product_with_weights]}


def _with_weights_on_right(lhs: HloArray, rhs: HloArray, batch: int, depth: int, machine: Machine) -> HloArray | None:
    m, k, n = map(math.prod, (lhs.dims[batch:-depth], lhs.dims[-depth:], rhs.dims[batch + depth :]))
    if min(k, n) < _LEAST_SIDE or k * n < _FEWEST_WEIGHTS:
        return None
    weights = find_weights(rhs.instruction, batch, depth, machine.vector_bytes // rhs.element.size)
    if not weights or (not weights.is_prepacked and m > min(n, _MOST_NARROW_ROWS)):
        return None
    if m == 1 and weights.lane_stride != 1:  # A reduction reads such weights as one stream, which is faster.
        return None
    marks: dict[str, Any] = {"is_prepacked": True} if weights.is_prepacked else {}
    dims = (*lhs.dims[:-depth], *rhs.dims[batch + depth :])
    return operation("matmul", lhs.element, dims, lhs, rhs, batch=batch, depth=depth, **marks)
