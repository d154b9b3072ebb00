"""The tables that a round reads, which are computed at compile time and become constants of the module.

Every root of unity is computed directly, in f64, so errors do not build up along a table. Only IEEE arithmetic is used,
because a library's sines differ from one machine to another, and one key must mean the same bytes.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from emitters.cpu.fft.rounds import STRAIGHT_RADICES, Round, padded_length, prime_factors, radices
from emitters.indexing.sizes import ceil_div, ceil_power_of_two

Roots: TypeAlias = NDArray[np.float64]
"""Complex numbers, with a last dimension for their two parts."""
Places: TypeAlias = NDArray[np.int32]
"""For each point, where its two vectors lie in a block, as numbers of elements from the block's start."""

# Taylor's series for the cosine, and for the sine divided by its angle, in the angle's square from the highest power.
_SERIES = np.array([[(-1) ** n / math.factorial(2 * n + odd) for odd in (0, 1)] for n in range(8, -1, -1)])
_QUARTER_TURNS = np.array([1, -1j, -1, 1j])


def roots_of_unity(k: ArrayLike, n: int) -> Roots:
    """Return exp(-2πi k / n) for whole numbers k. Quarter turns are removed first, so 1, i, -1 and -i are exact."""
    exponents = np.asarray(k, np.float64)
    quarters = np.rint(exponents * (4 / n))
    angle = (4 * exponents - quarters * n) * (math.pi / 2 / n)
    square, series = angle * angle, np.zeros((2, *angle.shape))
    for coefficients in _SERIES.reshape(-1, 2, *[1] * angle.ndim):
        series *= square
        series += coefficients
    series[1] *= -angle
    # NumPy may contract a complex product, but every term of this one is exact.
    turned = (series[0] + 1j * series[1]) * _QUARTER_TURNS[quarters.astype(np.int64) & 3]
    return np.asarray(turned[..., None].view(np.float64))


def of_round(round: Round, sign: int, scale: float) -> dict[str, Roots | Places]:
    """Return a round's tables by name. They alone hold its sign and its scale, so an inverse needs no other code.

    An inverse transform is the forward one of the same points in reverse order.
    """
    n, padded = round.length, padded_length(round.length)
    order = np.arange(n) if padded else _digit_reversed(n)
    # A real transform has one more frequency than it has pairs of samples, which goes last.
    orders = {"input": np.append(order[np.arange(n) * -sign], n), "output": np.arange(n + 1)}
    roots = {"passes": _pass_roots(padded or n, scale)}
    if padded:
        order = _digit_reversed(padded)
        orders |= {"forward": order, "inverse": order[-np.arange(padded)], "unmoved": np.arange(n)}
        roots |= {"chirp": chirp(n), "response": chirp_response(n, padded)}
    if round.untangles:
        roots["untangling"] = _untangling(range(n // 2 + 1), n, sign)
    if round.is_twiddled:
        roots["coarse"], roots["fine"] = _twiddles_between(round, sign)
    places = {name: np.asarray((2 * each[:, None] + [0, 1]) * round.lanes, np.int32) for name, each in orders.items()}
    for name, layout in (("input", round.reads), ("output", round.writes)):
        if layout == "samples":  # Only the real parts are loaded or stored.
            places[name] = places[name][:, 0]
    return {**places, **roots}


def _digit_reversed(n: int) -> NDArray[np.int64]:
    """Return the position at which the passes expect each point."""
    return np.arange(n).reshape(radices(n)[::-1]).transpose().reshape(-1)


def _pass_roots(n: int, scale: float) -> Roots:
    """Return the scale, and then each pass's twiddle factors, and its matrix if it has no straight-line butterfly."""
    span, exponents = 1, [np.zeros(1, np.int64)]
    for radix in radices(n):
        exponents.append(np.outer(np.arange(span), np.arange(1, radix)).reshape(-1) * (n // (span * radix)))
        if radix not in STRAIGHT_RADICES:
            exponents.append(prime_matrix(radix) * (n // radix))
        span *= radix
    table = roots_of_unity(np.concatenate(exponents), n)
    table[0] = scale, 0
    return table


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


def fine_width(round: Round) -> int:
    """Return the length of a row of fine twiddle factors. The block at a ragged end can straddle two steps."""
    return fine_step(round.count, round.lanes) + (round.lanes if round.count % round.lanes else 0)


def _twiddles_between(round: Round, sign: int) -> tuple[Roots, Roots]:
    """Return the coarse and the fine table, whose products are the twiddle factors after the first of two rounds.

    One table of them would be as large as the transform. For n points, these two hold about n^(3/4) numbers each.
    """
    n, step, k = round.length * round.count, fine_step(round.count, round.lanes), -sign * np.arange(round.length)
    coarse = roots_of_unity(np.outer(np.arange(0, round.count - round.lanes + 1, step), k), n)
    return coarse, roots_of_unity(np.outer(k, np.arange(fine_width(round))), n).swapaxes(1, 2)


def untangling_roots(pairs: int, lanes: int, sign: int) -> tuple[Roots, Roots]:
    """Return the coarse and the fine table, whose products untangle the frequencies from 1 to `pairs // 2`."""
    step = fine_step(pairs // 2, lanes)
    fine = roots_of_unity(-sign * np.arange(step + lanes), 2 * pairs)
    return _untangling(range(1, pairs // 2 + 1, step), pairs, sign), fine.transpose()


def chirp(n: int) -> Roots:
    """Return exp(-πi j² / n) for each j below `n`. The square is reduced as an integer, so it loses nothing.

    Since j k = (j² + k² - (k - j)²) / 2, a transform is a product with this chirp, a convolution with its conjugate,
    and another product. That is Bluestein's algorithm. The convolution may be padded to any length from 2n - 1.
    """
    half = roots_of_unity(np.arange(n // 2 + 1) ** 2 % (2 * n), 2 * n)
    return np.concatenate([half, half[(n - 1) // 2 : 0 : -1] * (-1) ** n])  # (n - j)² is j² + n², modulo 2n.


@functools.lru_cache(maxsize=4)
def chirp_response(n: int, padded: int) -> Roots:
    """Return the spectrum of the conjugate chirp from 1 - n to n - 1, divided by the `padded` length."""
    conjugate = chirp(n) * [1, -1]
    return _spectrum(np.concatenate([conjugate, np.zeros((padded - 2 * n + 1, 2)), conjugate[:0:-1]])) / padded


def _spectrum(signal: Roots) -> Roots:
    """Return the DFT of `signal`. After each step, row r holds the transform of `span` points, evenly spaced from r."""
    n, span = len(signal), 1
    (real, imag), (cosines, sines) = signal.transpose(), roots_of_unity(np.arange(n), n).transpose()
    for prime in prime_factors(n):
        reals, imags = (part.reshape(prime, -1, 1, span) for part in (real, imag))
        frequencies = np.arange(prime * span).reshape(prime, span)
        real, imag, span = reals[0], imags[0], span * prime
        for q in range(1, prime):
            cosine, sine = (part[q * frequencies % span * (n // span)] for part in (cosines, sines))
            real, imag = real + (reals[q] * cosine - imags[q] * sine), imag + (reals[q] * sine + imags[q] * cosine)
    return np.stack([real.reshape(-1), imag.reshape(-1)], -1)
