"""The AVX-512 instructions that replace long portable sequences in the elementary functions.

Each wrapper takes any number of lanes.
"""

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F32, I32, UNSIGNED

_CURRENT_ROUNDING = 4  # The immediate that selects the rounding mode in MXCSR.
# The fields of vgetmant's immediate: the interval to scale into, and the treatment of the sign.
_THREE_QUARTERS_TO_THREE_HALVES, _NAN_IF_NEGATIVE, _WITHOUT_SIGN = 0b0011, 0b1000, 0b0100


def scale(x: Value, n: Value) -> Value:
    """Return x * 2^n, rounded once (vscalef)."""
    return _call("mask.scalef", x.builder.unify(x, n))


def exponent(x: Value) -> Value:
    """Return floor(log2 |x|) as a float (vgetexp)."""
    return _call("mask.getexp", [x])


def mantissa(x: Value) -> Value:
    """Return x scaled by a power of two into [0.75, 1.5) (vgetmant). Zeros and +inf give 1, and negatives NaN."""
    return _call("mask.getmant", [x], _THREE_QUARTERS_TO_THREE_HALVES | _NAN_IF_NEGATIVE | _WITHOUT_SIGN)


def rsqrt_estimate(x: Value) -> Value:
    """Return 1 / sqrt(x) to 14 bits (vrsqrt14). Subnormals are handled too."""
    return _call("rsqrt14", [x], takes_rounding=False)


def _call(name: str, operands: list[Value], *immediates: int, takes_rounding: bool = True) -> Value:
    """Call an AVX-512 intrinsic, halving a vector of more than 512 bits and padding one of fewer than 128."""
    b, type, lanes = operands[0].builder, operands[0].type, operands[0].lanes
    width = lanes * type.bits
    if width > 512:
        low, high = (
            _call(name, [b.shuffle(x, half) for x in operands], *immediates, takes_rounding=takes_rounding)
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return b.concatenate([low, high])
    if width < 128:
        padded = [b.shuffle(x, [lane % lanes for lane in range(128 // type.bits)]) for x in operands]
        return b.shuffle(_call(name, padded, *immediates, takes_rounding=takes_rounding), range(lanes))
    arguments = [*operands, *(b.constant(I32, immediate) for immediate in immediates)]
    arguments += [b.constant(type, 0, lanes), b.constant(UNSIGNED[max(lanes, 8)], -1)]  # No lane is masked off.
    if takes_rounding and width == 512:
        arguments.append(b.constant(I32, _CURRENT_ROUNDING))
    suffix = "ps" if type is F32 else "pd"
    return b.pure("call", type, *arguments, lanes=lanes, data=f"llvm.x86.avx512.{name}.{suffix}.{width}")
