"""The tables that a round reads, which are computed at compile time and become constants of the module.

Every root of unity is computed directly, in f64, so errors do not build up along a table. Only IEEE arithmetic is used,
because a library's sines differ from one machine to another, and one key must mean the same bytes.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from emitters.cpu.fft.rounds import STRAIGHT_RADICES, Round, radices
from emitters.indexing.sizes import ceil_div, ceil_power_of_two

Roots: TypeAlias = NDArray[np.float64]
"""Complex numbers, with a last dimension for their two parts."""

# Taylor's series for the cosine, and for the sine divided by its angle, in the angle's square from the highest power.
_SERIES = np.array([[(-1) ** n / math.factorial(2 * n + odd) for odd in (0, 1)] for n in range(8, -1, -1)])


def roots_of_unity(k: ArrayLike, n: int) -> Roots:
    """Return exp(-2πi k / n) for whole numbers k. Quarter turns are removed first, so 1, i, -1 and -i are exact."""
    exponents = np.asarray(k, np.int64)
    quarters = (8 * exponents + n) // (2 * n)
    angle = (4 * exponents - quarters * n) * (math.pi / 2 / n)
    square, series = angle * angle, np.zeros((2, *angle.shape))
    for coefficients in _SERIES.reshape(-1, 2, *[1] * angle.ndim):
        series *= square
        series += coefficients
    cosine, sine = series[0], series[1] * angle
    real, imag = np.where(quarters & 1, -sine, cosine), np.where(quarters & 1, -cosine, -sine)
    return np.asarray(np.stack([real, imag], -1) * (1 - (quarters & 2))[..., None])


def places(round: Round, sign: int) -> NDArray[np.int32]:
    """Return where each vector of the input goes in a block: in digit-reversed order, and backward for an inverse.

    The extra frequency of a real transform goes last.
    """
    digits = radices(round.length) or ()
    order = np.arange(round.length).reshape(digits[::-1]).transpose().reshape(-1)
    return _vectors(order[np.arange(round.length) * -sign], round)


def places_in_order(round: Round) -> NDArray[np.int32]:
    """Return where each vector of the output is in a block."""
    return _vectors(np.arange(round.length), round)


def _vectors(order: NDArray[np.int64], round: Round) -> NDArray[np.int32]:
    return np.asarray((2 * np.append(order, round.length)[:, None] + [0, 1]) * round.lanes, np.int32)


def pass_roots(round: Round, sign: int, scale: float) -> Roots:
    """Return a round's own table. It holds the scale, then each pass's roots in turn, and then those for untangling.

    A pass has its twiddle factors, followed by its matrix if it has no straight-line butterfly. The scale is here, and
    not in the code, so that a transform shares its kernel with its inverse.
    """
    n, span, exponents = round.length, 1, [np.zeros(1, np.int64)]
    for radix in radices(n) or ():
        exponents.append(np.outer(np.arange(span), np.arange(1, radix)).reshape(-1) * (n // (span * radix)))
        if radix not in STRAIGHT_RADICES:
            exponents.append(prime_matrix(radix) * (n // radix))
        span *= radix
    table = roots_of_unity(np.concatenate(exponents), n)
    table[0] = scale, 0
    return np.concatenate([table, _untangling(range(n // 2 + 1), n, sign)]) if round.is_real else table


def prime_matrix(radix: int) -> NDArray[np.int64]:
    """Return the exponents k q of a quarter of a DFT matrix, from k = 0 and q = 1, with each two rows interleaved."""
    half = radix // 2
    rows = np.minimum(np.arange(2 * ceil_div(half + 1, 2)), half).reshape(-1, 1, 2)
    return np.asarray(rows * np.arange(1, half + 1)[:, None]).reshape(-1)


def _untangling(k: Sequence[int], pairs: int, sign: int) -> Roots:
    """Return the roots that `Points.untangled` takes for the frequencies `k`."""
    return roots_of_unity(-sign * (2 * np.asarray(k) + pairs), 4 * pairs)


def fine_step(count: int, lanes: int) -> int:
    """Return the step by which an exponent below `count` is split into a coarse part and a fine part."""
    return max(lanes, ceil_power_of_two(math.isqrt(count)))


def twiddles_between(round: Round, sign: int) -> tuple[Roots, Roots]:
    """Return the coarse and the fine table, whose products are the twiddle factors after the first of two rounds.

    One table of them would be as large as the transform. For n points, these two hold about n^(3/4) numbers each.
    """
    n, step, k = round.length * round.count, fine_step(round.count, round.lanes), -sign * np.arange(round.length)
    coarse = roots_of_unity(np.outer(np.arange(0, round.count - round.lanes + 1, step), k), n)
    width = step + (round.lanes if round.count % round.lanes else 0)  # A ragged end's block can straddle a step.
    return coarse, roots_of_unity(np.outer(k, np.arange(width)), n).swapaxes(1, 2)


def untangling_roots(pairs: int, lanes: int, sign: int) -> tuple[Roots, Roots]:
    """Return the coarse and the fine table, whose products untangle the frequencies from 1 to `pairs // 2`."""
    step = fine_step(pairs // 2, lanes)
    fine = roots_of_unity(-sign * np.arange(step + lanes), 2 * pairs)
    return _untangling(range(1, pairs // 2 + 1, step), pairs, sign), fine.transpose()


def chirp(n: int, sign: int) -> Roots:
    """Return exp(sign πi j² / n) for each j below `n`. The square is reduced as an integer, so it loses nothing."""
    half = roots_of_unity(-sign * (np.arange(n // 2 + 1) ** 2 % (2 * n)), 2 * n)
    return np.concatenate([half, half[(n - 1) // 2 : 0 : -1] * (-1) ** n])  # (n - j)² is j² + n², modulo 2n.
