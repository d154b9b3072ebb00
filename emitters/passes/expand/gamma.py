"""Replaces JAX's library calls for `lgamma` and `digamma` by elementwise operations, which fuse."""

from emitters.hlo.builder import elementwise, operands_of
from emitters.hlo.external_calls import CallSite
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import F32, F64, ArrayShape

OPCODES_BY_TARGET = {"cpu_lgamma_ffi": "lgamma", "cpu_digamma_ffi": "digamma"}


def expand_gamma(call: Instruction) -> Instruction:
    """Return the elementwise operation, or the call itself if anything about it is unusual."""
    site: CallSite = call.attributes["site"]
    callee, shape = site.callee, call.shape
    is_plain = callee.attributes in ("", "{}") and not callee.has_side_effect and callee.operands == callee.results
    if not is_plain or not isinstance(shape, ArrayShape) or shape.element not in (F32, F64):
        return call
    if [operand.shape for operand in call.operands] != [shape]:
        return call
    return elementwise(OPCODES_BY_TARGET[callee.target], *operands_of(call)).instruction
