"""The interleaved form of a complex array: a real array with a last dimension of size 2, which has the same bytes.

A module's parameters and results have this form, and so have the operands and results of a CPU's Fourier transforms.
"""

from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction
from emitters.passes.rewrite import Replacement, Rules


def _rejoin(concatenation: Instruction) -> Replacement:
    """Cancel the interleaving of two parts that were taken from one interleaved array, and at most reshaped since."""
    shape = concatenation.array
    if len(concatenation.operands) != 2 or shape.dims[concatenation.attributes["dimensions"][0] :] != (2,):
        return None
    real, imag = (part.operands[0] if part.opcode == "reshape" else part for part in concatenation.operands)
    if real.opcode != "slice" or imag.opcode != "slice" or real.operands != imag.operands:
        return None
    source = HloArray(real.operands[0])
    takes_parts = [part.attributes["slice"][-1][:2] for part in (real, imag)] == [(0, 1), (1, 2)]
    is_whole = source.dims[-1] == 2 and source.instruction.array.size == shape.size
    return source.reshape(shape.dims) if takes_parts and is_whole else None


INTERLEAVING: Rules = {"concatenate": [_rejoin]}
