"""Tools to measure the elementary functions: references in wider arithmetic, hard arguments, and errors in ULP."""

import numpy as np
import scipy.special

from emitters.hlo.shapes import F32, F64
from tests.emitters.kernel.values import all_combinations, edge_values, random_bits
from tests.reference.elementwise import FUNCTIONS

# The type that the reference is computed in.
WIDER = {F32: np.float64, F64: np.longdouble}
_INEXACT = (
    "acos acosh asin asinh atan atan2 atanh cbrt cosh cosine erf exp10 exp2 exponential exponential-minus-one log "
    "log-plus-one log10 log2 logistic power rsqrt sine sinh tan tanh"
)


def erf(x):
    if x.dtype == np.float64:
        return scipy.special.erf(x)
    # SciPy has nothing wider than f64. Every term of this series is positive, so nothing cancels.
    x = np.clip(x, -7, 7)
    series = np.ones_like(x)
    for odd in range(401, 1, -2):
        series = 1 + series * (2 * x * x) / odd
    return x * np.exp(-x * x) * series / np.sqrt(np.arctan(np.longdouble(1)))


REFERENCES = {opcode: FUNCTIONS[opcode] for opcode in _INEXACT.split()} | {"erf": erf}


def samples(rng, element, count):
    """Return arguments of every exponent, with more near where functions change method, overflow or underflow."""
    info = np.finfo(element.dtype)
    signs = rng.choice([-1, 1], count)
    groups = [
        random_bits(rng, element, count),
        rng.uniform(-1, 1, count),
        signs * rng.choice([0.25, 0.5, 0.75, 1.5, np.log(2) / 4, np.log(2) / 2], count) * rng.normal(1, 0.002, count),
        rng.standard_normal(count) * rng.choice([0.3, 3, 30], count),
        signs * 2 ** rng.uniform(-30, 30, count),
        signs * (1 + rng.standard_normal(count) * 2 ** rng.uniform(-info.nmant, 0, count)),
        signs * (info.maxexp + rng.uniform(-4, info.nmant + 4, count)) * rng.choice([1, np.log(2), np.log10(2)], count),
        np.round(2 ** rng.uniform(0, 22, count)) * (np.pi / 2),
        signs * info.smallest_normal * 2 ** rng.uniform(-info.nmant, 2, count),
    ]
    values = np.concatenate([group.astype(element.dtype) for group in groups])
    return np.where(np.isnan(values), np.nan, values)  # C's pow treats a signalling NaN differently.


def arguments(opcode, element, count, seed=0):
    """Return an array of test arguments for each operand of `opcode`."""
    rng = np.random.default_rng(seed)
    x, edges = samples(rng, element, count), edge_values(element)
    if opcode not in ("atan2", "power"):
        return [np.concatenate([x, edges])]
    # Second operands are also matched to the first, so that powers cover the finite range and angles the whole circle.
    reach = np.finfo(element.dtype).maxexp * 1.2
    matched = rng.uniform(-reach, reach, x.size) / np.log2(abs(x)) if opcode == "power" else x * rng.normal(size=x.size)
    first, second = all_combinations(edges, 2)
    partners = [rng.permutation(x), matched, np.round(matched), second]
    return [np.concatenate([x, x, x, first]), np.concatenate(partners).astype(element.dtype)]


def errors_in_ulp(got, want):
    """Return the error of each result in units of the last place.

    A wrong NaN or a wrong sign is an infinite error. An infinity counts as the number that follows the largest.
    """
    info = np.finfo(got.dtype)
    beyond = np.ldexp(want.dtype.type(1), info.maxexp)
    exponent = np.frexp(np.clip(abs(want), info.smallest_normal, info.max))[1]
    distance = abs(np.clip(got.astype(want.dtype), -beyond, beyond) - np.clip(want, -beyond, beyond))
    errors = np.ldexp(distance, info.nmant + 1 - exponent)
    must_be_exact = np.isinf(want) | (want == 0)
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(want)) | must_be_exact & (errors > 0)] = np.inf
    return np.where(np.isnan(got) & np.isnan(want), 0, errors)
