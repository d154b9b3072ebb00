"""Fourier transforms of any length, by the mixed-radix Cooley-Tukey algorithm with a matrix product for each radix.

A GPU uses this expansion, and a CPU has kernels of its own, in `cpu/fft/`. So `fft` is not among the `EXPANSIONS`: it
stays in flat HLO, and `split_complex` is given the target's way to rebuild it.

The length is split into a few factors, the radices. Each round multiplies by the small DFT matrix of one radix and then
by twiddle factors, so most of the work runs in the matmul kernel and the graph grows only with log n. A prime factor
too large for a matrix goes through Bluestein's algorithm. Every root of unity is computed directly in f64, not by a
recurrence, so errors do not build up along the length.

The functions on `[n, batch]` arrays transform the columns and return them as rows, `[batch, n]`. That is the order in
which a dot leaves them, and it puts the next round's digit of the index first.
"""

import math

from emitters.hlo.builder import (
    HloArray,
    concatenate,
    dot,
    elementwise,
    full,
    iota,
    make_complex,
    operands_of,
    where,
)
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import COMPLEX_OF, F64, S64, ElementType, component_type

# Small factors are grouped into radices of about this size. A round costs each element as many multiplications as its
# radix, plus a pass over memory, so this balances arithmetic against the number of rounds.
_PREFERRED_RADIX = 32
# The largest prime that gets a DFT matrix. Beyond it, Bluestein's three transforms of at least twice the length cost
# less.
_LARGEST_RADIX = 127
# The sign of the exponent in the transform's roots of unity.
FORWARD, INVERSE = -1, 1


def fft(instruction: Instruction) -> Instruction:
    """Transform the last dimensions one after another. The inverse transforms divide by the number of points."""
    (x,) = operands_of(instruction)
    result, kind, lengths = instruction.array, instruction.attributes["fft_type"], instruction.attributes["fft_length"]
    if 0 in x.dims or 0 in result.dims:
        return full(result.element, result.dims, 0).instruction
    sign = INVERSE if kind in ("IFFT", "IRFFT") else FORWARD
    axes = list(range(x.rank - len(lengths), x.rank))
    if kind == "RFFT":
        x = _transform_axis(x, axes.pop(), sign)[..., : result.dims[-1]]
    for axis in axes:
        if kind == "IRFFT" and axis == axes[-1]:
            x = _transform_axis(one_sided(x, lengths[-1]), axis, sign).real
        else:
            x = _transform_axis(x, axis, sign)
    return (_scaled(x, 1 / math.prod(lengths)) if sign == INVERSE else x).instruction


def one_sided(x: HloArray, n: int) -> HloArray:
    """Return `n` frequencies, whose inverse transform has as its real part the signal whose spectrum begins with `x`.

    A frequency's term and the term of its omitted conjugate add up to twice the real part of the first. So the
    frequencies that have a conjugate are doubled, and the omitted ones are zero.
    """
    frequency = iota(S64, x.dims[-1:])
    paired = (frequency > 0) & (2 * frequency < n)
    doubled = make_complex(where(paired, 2 * x.real, x.real), where(paired, 2 * x.imag, 0))
    return doubled.pad_to((*x.dims[:-1], n))


def _transform_axis(x: HloArray, axis: int, sign: int) -> HloArray:
    x = x.move_axis(axis, 0)
    n, others = x.dims[0], x.dims[1:]
    return _cooley_tukey(x.reshape((n, math.prod(others))), sign).reshape((*others, n)).move_axis(-1, axis)


def _cooley_tukey(x: HloArray, sign: int) -> HloArray:
    """Transform the columns of `x`, one radix at a time.

    Write w(t) for exp(sign 2πi t). With n = radix * rest, an input index j = j1 * rest + j2 and an output index k = k1
    + radix * k2, the root of unity factors into a transform of length radix, a twiddle factor, and a transform of
    length rest:

        w(j k / n) = w(j1 k1 / radix) * w(j2 k1 / n) * w(j2 k2 / rest)
    """
    n, batch = x.dims
    radices = _radices(n)
    rest = n
    for radix in radices:
        rest //= radix
        transform = _by_matrix if radix <= _LARGEST_RADIX else _bluestein
        x = transform(x.reshape((radix, n * batch // radix)), sign)
        if rest > 1:
            twiddles = _roots_of_unity(_index_products(rest, radix), rest * radix, sign).convert(x.element)
            x = x.reshape((rest, n * batch // (rest * radix), radix)) * twiddles[:, None]
    # The rounds leave the digits of k with the least significant first, so they are reversed.
    return x.reshape((batch, *radices)).transpose((0, *range(len(radices), 0, -1))).reshape((batch, n))


def _radices(n: int) -> list[int]:
    """Return a few factors of `n` of similar size. The product of all primes too large for a matrix comes last."""
    primes = []
    for candidate in range(2, _LARGEST_RADIX + 1):
        while n % candidate == 0:
            primes.append(candidate)
            n //= candidate
    small = [prime for prime in primes if prime <= _PREFERRED_RADIX]
    groups = [1] * math.ceil(math.log2(math.prod(small)) / math.log2(_PREFERRED_RADIX))
    # Give each prime, from the largest, to the group whose product is smallest so far.
    for prime in reversed(small):
        groups[groups.index(min(groups))] *= prime
    return [radix for radix in (*groups, *primes[len(small) :], n) if radix > 1] or [1]


def _by_matrix(x: HloArray, sign: int) -> HloArray:
    """Transform the columns of `x` with the DFT matrix. A real `x` needs only two real products."""
    n = x.dims[0]
    matrix = _roots_of_unity(_index_products(n, n), n, sign)
    if x.element.is_complex:
        return dot(x, matrix.convert(x.element), (0, 0))
    return make_complex(*(dot(x, part.convert(x.element), (0, 0)) for part in (matrix.real, matrix.imag)))


def _bluestein(x: HloArray, sign: int) -> HloArray:
    """Transform the columns of `x` by Bluestein's algorithm, which suits any length.

    Since j k = (j² + k² - (k - j)²) / 2, the transform is a convolution with the chirp exp(sign πi j² / n). A
    convolution may be padded to a power of two, where it takes three quick transforms.
    """
    n, batch = x.dims
    element = COMPLEX_OF[component_type(x.element)]
    padded = 1 << (2 * n - 2).bit_length()
    chirp, kernel = chirp_and_kernel(n, padded, sign, element)
    kernel = _cooley_tukey(kernel[:, None], FORWARD)
    signal = _cooley_tukey((x.convert(element) * chirp[:, None]).pad_to((padded, batch)), FORWARD)
    spectrum = signal * _scaled(kernel, 1 / padded)
    return _cooley_tukey(spectrum.transpose((1, 0)), INVERSE)[:, :n] * chirp


def chirp_and_kernel(n: int, padded: int, sign: int, element: ElementType) -> tuple[HloArray, HloArray]:
    """Return the chirp of Bluestein's algorithm, and its conjugate from 1 - n to n - 1 as a periodic kernel."""
    position = iota(S64, [n])
    # The square is reduced modulo 2n as an integer, so the angle loses no precision however long the transform is.
    chirp = _roots_of_unity((position * position % (2 * n)).convert(F64), 2 * n, sign).convert(element)
    return chirp, concatenate([chirp, full(element, [padded - 2 * n + 1], 0), chirp[1:].reverse(0)], 0).conj()


def _index_products(rows: int, columns: int) -> HloArray:
    """Return the matrix whose element (i, j) is i * j, in f64."""
    return iota(F64, (rows, columns), 0) * iota(F64, (rows, columns), 1)


def _roots_of_unity(k: HloArray, n: int, sign: int) -> HloArray:
    """Return exp(sign 2πi k / n) in c128, for whole numbers k ≥ 0.

    Whole quarter turns are removed exactly before the sine and cosine are taken, so 1, i, -1 and -i come out exact.
    """
    quarters = elementwise("round-nearest-even", k * (4 / n))
    angle = (4 * k - quarters * n) * (math.pi / 2 / n)
    cosine, sine = elementwise("cosine", angle), elementwise("sine", angle)
    quadrant = quarters - 4 * elementwise("floor", quarters * 0.25)
    odd, opposite = quadrant.eq(1) | quadrant.eq(3), quadrant >= 2
    real, imag = where(odd, -sine, cosine), where(odd, cosine, sine)
    return make_complex(where(opposite, -real, real), where(opposite, -imag, imag) * sign)


def _scaled(x: HloArray, factor: float) -> HloArray:
    return make_complex(x.real * factor, x.imag * factor) if x.element.is_complex else x * factor
