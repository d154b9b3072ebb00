"""Prints the worst error of each elementary function over the targets that this machine runs.

    python -m tests.emitters.kernel.measure_maths [OPCODE...]

It draws far more samples than the tests do. It also tries every f32 with a magnitude from 2^-14 to 2^18, against
hlokiln's own f64 version of the function.
"""

import sys

import numpy as np

from emitters.hlo.shapes import F32, F64, U64
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.kernel.accuracy import REFERENCES, WIDER, arguments, errors_in_ulp
from tests.emitters.kernel.bare_loops import apply, compile_loop, literal, operation, parameter

CHUNK = 1 << 15


def sampled(opcode, element):
    """Return the worst error in ULP on random arguments, against the reference."""
    worst = 0
    for seed in range(1, 9):
        inputs = arguments(opcode, element, 1 << 15, seed)
        want = REFERENCES[opcode](*(x.astype(WIDER[element]) for x in inputs))
        worst = max(worst, *(errors_in_ulp(apply(target, opcode, *inputs), want).max() for target in RUNNABLE_TARGETS))
    return worst


def swept(opcode, target):
    """Return the worst error in ULP over the sweep of f32. The compiled loop computes the errors itself, for speed."""
    x = parameter(F32)
    errors = []
    for signed in (x, operation("negate", x)):
        got = operation("convert", operation(opcode, signed), to=F64)
        want = operation(opcode, operation("convert", signed, to=F64))
        exponent = operation("and", operation("bitcast-convert", want, to=U64), literal(0x7FF << 52, U64))
        binade = operation("maximum", operation("bitcast-convert", exponent, to=F64), literal(2.0**-126, F64))
        error = operation("divide", operation("abs", operation("subtract", got, want)), binade)
        # Results that are not finite are left out here, because `sampled` checks NaNs and overflow.
        errors.append(operation("select", operation("is-finite", got), error, literal(0, F64)))
    run = compile_loop(target, [x], [operation("maximum", *errors)])
    offsets = np.arange(CHUNK, dtype=np.uint32)
    starts = range((127 - 14) << 23, (127 + 18) << 23, CHUNK)
    return np.max([run((offsets + start).view(np.float32))[0].max() for start in starts]) * 2**23


def main():
    np.seterr(all="ignore")
    for opcode in sys.argv[1:] or REFERENCES:
        sweeps = [] if opcode in ("atan2", "power") else [swept(opcode, target) for target in RUNNABLE_TARGETS]
        single, double = np.max([sampled(opcode, F32), *sweeps]), sampled(opcode, F64)
        print(f"{opcode:22} f32 {single:.2f}  f64 {double:.2f}", flush=True)


if __name__ == "__main__":
    main()
