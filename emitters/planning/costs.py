"""What each elementwise operation costs, which fusion weighs against storing a result."""

from collections.abc import Mapping

# Opcodes that cost the same are separated by spaces.
_BY_COST = {
    0: "bitcast-convert imag real",
    1: (
        "abs add and ceil compare floor fma multiply negate not or round-nearest-even "
        "select shift-left shift-right-arithmetic shift-right-logical subtract xor"
    ),
    2: "convert count-leading-zeros is-finite maximum minimum",
    3: "round-nearest-afz sign",
    4: "clamp mulhi",
    6: "divide popcnt",
    8: "rsqrt sqrt",
    10: "reduce-precision",
    13: "exp2",
    14: "exp10 exponential",
    18: "log",
    20: "exponential-minus-one log-plus-one log10 log2 remainder",
    22: "cosh cosine sine tanh",
    23: "logistic",
    24: "atan erf",
    26: "asin",
    28: "acos",
    30: "sinh",
    32: "atan2",
    44: "atanh cbrt",
    46: "acosh",
    54: "asinh",
    56: "tan",
    80: "power",
    110: "digamma lgamma",
}

COSTS: Mapping[str, int] = {opcode: cost for cost, opcodes in _BY_COST.items() for opcode in opcodes.split()}
"""For each elementwise opcode, roughly how many machine operations it takes in f32."""
