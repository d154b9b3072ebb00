"""Fourier transforms of any length: mixed-radix Cooley-Tukey in which each stage is one matrix product.

The functions on `[n, batch]` arrays transform the columns and return them as rows, `[batch, n]`. That is the order
in which a dot leaves them, and it puts the next stage's digit first.
"""

import math

from emitters.hlo.builder import (
    Array,
    dot,
    elementwise,
    full,
    iota,
    make_complex,
    operands_of,
    where,
)
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import COMPLEX_OF, F64, S64, component_type

# A stage costs its radix in multiplications for each element, and a pass over memory whatever the radix.
_PREFERRED_RADIX = 32
# Past this prime, Bluestein's three transforms of twice the length or more are cheaper than one matrix.
_LARGEST_RADIX = 127
_FORWARD, _INVERSE = -1, 1


def fft(instruction: Instruction) -> Instruction:
    (x,) = operands_of(instruction)
    result, kind, lengths = instruction.array, instruction.attributes["fft_type"], instruction.attributes["fft_length"]
    if 0 in x.dims or 0 in result.dims:
        return full(result.element, result.dims, 0).instruction
    sign = _INVERSE if kind in ("IFFT", "IRFFT") else _FORWARD
    axes = list(range(x.rank - len(lengths), x.rank))
    if kind == "RFFT":
        x = _along(x, axes.pop(), sign)[..., : result.dims[-1]]
    for axis in axes:
        x = _from_half_spectrum(x, lengths[-1]) if kind == "IRFFT" and axis == axes[-1] else _along(x, axis, sign)
    return (_scaled(x, 1 / math.prod(lengths)) if sign == _INVERSE else x).instruction


def _from_half_spectrum(x: Array, n: int) -> Array:
    """A frequency and its omitted conjugate add up to twice the real part of the first."""
    frequency = iota(S64, x.dims[-1:])
    paired = (frequency > 0) & (2 * frequency < n)
    doubled = make_complex(where(paired, 2 * x.real, x.real), where(paired, 2 * x.imag, 0))
    return _along(doubled.pad_to((*x.dims[:-1], n)), x.rank - 1, _INVERSE).real


def _along(x: Array, axis: int, sign: int) -> Array:
    x = x.move_axis(axis, 0)
    n, others = x.dims[0], x.dims[1:]
    return _cooley_tukey(x.reshape((n, math.prod(others))), sign).reshape((*others, n)).move_axis(-1, axis)


def _cooley_tukey(x: Array, sign: int) -> Array:
    """With n = radix * rest, j = j1 * rest + j2 and k = k1 + radix * k2, the root of unity factors:

    w(j k / n) = w(j1 k1 / radix) * w(j2 k1 / n) * w(j2 k2 / rest).
    """
    n, batch = x.dims
    radices = _radices(n)
    rest = n
    for radix in radices:
        rest //= radix
        stage = _by_matrix if radix <= _LARGEST_RADIX else _bluestein
        x = stage(x.reshape((radix, n * batch // radix)), sign)
        if rest > 1:
            twiddles = _roots(_products(rest, radix), rest * radix, sign).convert(x.element)
            x = x.reshape((rest, n * batch // (rest * radix), radix)) * twiddles[:, None]
    # The digits of k came out least significant first.
    return x.reshape((batch, *radices)).transpose((0, *range(len(radices), 0, -1))).reshape((batch, n))


def _radices(n: int) -> list[int]:
    """Factors of `n`, few and of similar size. All the primes that are too large for a matrix form the last one."""
    primes = []
    for candidate in range(2, _LARGEST_RADIX + 1):
        while n % candidate == 0:
            primes.append(candidate)
            n //= candidate
    small = [prime for prime in primes if prime <= _PREFERRED_RADIX]
    groups = [1] * math.ceil(math.log2(math.prod(small)) / math.log2(_PREFERRED_RADIX))
    for prime in reversed(small):
        groups[groups.index(min(groups))] *= prime
    return [radix for radix in (*groups, *primes[len(small) :], n) if radix > 1] or [1]


def _by_matrix(x: Array, sign: int) -> Array:
    n = x.dims[0]
    matrix = _roots(_products(n, n), n, sign)
    if x.element.is_complex:
        return dot(x, matrix.convert(x.element), (0, 0))
    return make_complex(*(dot(x, part.convert(x.element), (0, 0)) for part in (matrix.real, matrix.imag)))


def _bluestein(x: Array, sign: int) -> Array:
    """Since j k = (j² + k² - (k - j)²) / 2, the transform is a convolution with a chirp, which may be padded."""
    n, batch = x.dims
    element = COMPLEX_OF[component_type(x.element)]
    padded = 1 << (2 * n - 2).bit_length()
    position = iota(S64, [padded])
    distance = elementwise("minimum", position, padded - position)
    chirp = _roots((distance * distance % (2 * n)).convert(F64), 2 * n, sign).convert(element)
    kernel = _cooley_tukey(where(distance < n, chirp.conj(), 0)[:, None], _FORWARD)
    signal = _cooley_tukey((x.convert(element) * chirp[:n, None]).pad_to((padded, batch)), _FORWARD)
    spectrum = signal * _scaled(kernel, 1 / padded)
    return _cooley_tukey(spectrum.transpose((1, 0)), _INVERSE)[:, :n] * chirp[:n]


def _products(rows: int, columns: int) -> Array:
    return iota(F64, (rows, columns), 0) * iota(F64, (rows, columns), 1)


def _roots(k: Array, n: int, sign: int) -> Array:
    """exp(sign 2πi k / n) in c128, for whole k ≥ 0. Quarter turns are taken out exactly, so 1, i, -1 and -i are too."""
    quarters = elementwise("round-nearest-even", k * (4 / n))
    angle = (4 * k - quarters * n) * (math.pi / 2 / n)
    cosine, sine = elementwise("cosine", angle), elementwise("sine", angle)
    quadrant = quarters - 4 * elementwise("floor", quarters * 0.25)
    odd, opposite = quadrant.eq(1) | quadrant.eq(3), quadrant >= 2
    real, imag = where(odd, -sine, cosine), where(odd, cosine, sine)
    return make_complex(where(opposite, -real, real), where(opposite, -imag, imag) * sign)


def _scaled(x: Array, factor: float) -> Array:
    return make_complex(x.real * factor, x.imag * factor) if x.element.is_complex else x * factor
