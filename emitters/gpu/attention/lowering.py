"""Decides which attention a GPU computes in one kernel, and prepares it for tensor cores."""

import math

from emitters.gpu.narrowing import before_widening, narrow_float_for, narrowed
from emitters.gpu.tensor_cores import PATCH
from emitters.hlo.builder import instructions
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import BF16, F16, F32, ElementType
from emitters.kernel.attention import AttentionAxes
from emitters.options import Options
from emitters.passes.rewrite import Replacement, Rules

_MOST_DEPTH = 128
"""The longest query and the longest value for which a warp has registers."""


def suits_gpu(operation: Instruction, options: Options) -> bool:
    """Return whether `operation` can run on tensor cores, and has enough queries to be faster for it.

    One warp goes through all the keys of its queries, so a few queries with many keys, as in decoding, stay unfused.
    """
    axes, element = AttentionAxes(operation), _weight_type(operation)
    is_narrow = element in (BF16, F16) and narrow_float_for(*operation.operands[:3]) is element
    is_large = axes.queries >= PATCH and math.prod(operation.operands[0].array.dims[:-1]) >= axes.keys >= PATCH
    return options.allow_contraction and is_narrow and is_large and max(axes.key_depth, axes.value_depth) <= _MOST_DEPTH


def _weight_type(operation: Instruction) -> ElementType:
    return before_widening(operation.calls[2].root.operands[0])


def _narrow_operands(operation: Instruction) -> Replacement:
    """Give the queries, the keys and the values the type of the weights. Every block reads the last two."""
    if operation.operands[0].array.element is not F32:
        return None
    narrow = instructions(narrowed(operand, _weight_type(operation)) for operand in operation.operands[:3])
    attributes = {**operation.attributes, "stored_operands": (1, 2)}
    return Instruction("attention", operation.shape, (*narrow, *operation.operands[3:]), attributes, operation.calls)


NARROW_ATTENTION: Rules = {"attention": [_narrow_operands]}
