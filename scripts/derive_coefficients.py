"""Derives every coefficient and table of the elementary functions, and writes emitters/kernel/maths/coefficients.py.

    python scripts/derive_coefficients.py

Each polynomial nearly minimises the worst relative error of the function that it is part of. It is found by Lawson's
method: least squares on Chebyshev points, repeated with more weight where the error was large. The coefficients are
then rounded to the float type one at a time, lowest power first, and after each rounding the rest are fitted again to
make up for it.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import mpmath as mp  # type: ignore[import-untyped]

Real: TypeAlias = Any
Curve: TypeAlias = Callable[[Real], Real]

OUTPUT = Path(__file__).parent.parent / "emitters/kernel/maths/coefficients.py"
PRECISIONS = {"F32": 24, "F64": 53}
"""The bits in each type's significand."""
# For each type, a little past the argument from which erf rounds to 1.
ERF_LIMITS = {"F32": 4.0, "F64": 6.0}
POINTS_PER_TERM = 12
"""How many points a polynomial is fitted at, for each of its coefficients."""
REWEIGHTINGS = 12
"""How many rounds of Lawson's method are run."""


class Fit(NamedTuple):
    """A polynomial P to fit to `target` on [low, high]. `weight * (P - target)` is the function's relative error."""

    name: str
    formula: str
    """How the function uses P, for the comment above the coefficients."""
    target: Curve
    weight: Curve
    low: Real
    high: Real
    terms: dict[str, int]
    """The number of coefficients for each float type."""
    is_in_f64: bool = False
    """Whether the polynomial is evaluated in f64 even for f32."""


def odd_series(name: str, function: Curve, reach: Real, terms: dict[str, int]) -> Fit:
    """Return the fit of an odd function as x + x^3 P(x^2), for |x| up to `reach`."""

    def target(z: Real) -> Real:
        return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    return Fit(
        name, f"{name.lower()}(x) = x + x^3 P(x^2)", target, lambda z: z / (1 + z * target(z)), 0, reach**2, terms
    )


def exponential(name: str, base_name: str, base: Real, terms: dict[str, int]) -> Fit:
    """Return the fit of base^r as 1 + r P(r), over a little more than the range that r is reduced to."""
    reach = mp.log(2, base) / 2 * 1.001
    formula = f"{base_name}^r = 1 + r P(r)"
    return Fit(name, formula, lambda r: (base**r - 1) / r, lambda r: r / base**r, -reach, reach, terms)


def erf_fit(type: str, terms: int) -> Fit:
    """Return the fit of log(erfc(x)), weighted by its effect on erf(x)."""

    def weight(x: Real) -> Real:
        # erfc is so small at the far end that, without a floor on the weight, the fit there might not round to 1.
        return x * max(mp.erfc(x), mp.ldexp(8, -PRECISIONS[type])) / mp.erf(x)

    formula = "log(erfc(x)) = x P(x) - x"
    return Fit("ERF", formula, lambda x: mp.log(mp.erfc(x)) / x + 1, weight, 0, ERF_LIMITS[type], {type: terms})


def atanh_ratio(z: Real) -> Real:
    """Return log((1 + s) / (1 - s)) / s, where z = s^2."""
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def gamma_fits() -> list[Fit]:
    """Return the fits of lgamma and digamma: around 1.5, and in the tails of Stirling's series from 8 on."""
    zero = mp.findroot(mp.digamma, 1.46)

    def lgamma(u: Real) -> Real:
        return mp.loggamma(u + 1.5) / (u * u - 0.25)

    def digamma(u: Real) -> Real:
        return mp.digamma(u + 1.5) / (u + 1.5 - zero)

    def lgamma_tail(z: Real) -> Real:
        x = 1 / mp.sqrt(z)
        return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x

    def digamma_tail(z: Real) -> Real:
        x = 1 / mp.sqrt(z)
        return (mp.digamma(x) - mp.log(x) + 1 / (2 * x)) / z

    return [
        Fit("LGAMMA", "lgamma(y) = (y - 1) (y - 2) P(y - 1.5)", lgamma, lambda u: 1 / lgamma(u), -0.75, 0.75,
            {"F32": 14, "F64": 29}, True),
        Fit("DIGAMMA", "digamma(y) = (y - zero) P(y - 1.5)", digamma, lambda u: 1 / digamma(u), -0.75, 0.75,
            {"F32": 16, "F64": 32}, True),
        Fit("LGAMMA_TAIL", "Stirling's series for lgamma(x) ends with P(1/x^2) / x", lgamma_tail, lambda z: 1 / 64,
            0, 1 / 64, {"F32": 3, "F64": 6}, True),
        Fit("DIGAMMA_TAIL", "digamma(x) = log(x) - 1/2x + P(1/x^2) / x^2", digamma_tail, lambda z: 1 / 128,
            0, 1 / 64, {"F32": 3, "F64": 6}, True),
    ]  # fmt: skip


def fits() -> list[Fit]:
    half_ln2, quarter_pi, largest_z = mp.ln2 / 2 * 1.001, mp.pi / 4 * 1.02, mp.mpf(1) / 25
    return [
        exponential("EXP", "e", mp.e, {"F32": 6, "F64": 11}),
        exponential("EXP2", "2", mp.mpf(2), {"F32": 6, "F64": 11}),
        exponential("EXP10", "10", mp.mpf(10), {"F32": 6, "F64": 11}),
        Fit("EXPM1", "e^r - 1 = r + r^2 P(r)", lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r),
            -half_ln2, half_ln2, {"F32": 5, "F64": 11}),
        odd_series("SINH", mp.sinh, 1, {"F32": 4, "F64": 7}),
        erf_fit("F32", 8),
        erf_fit("F64", 24),
        Fit("LOG", "log(1 + f) = f + f^2 P(f)", lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / mp.log1p(f),
            -0.25, 0.5, {"F32": 8}),
        Fit("LOG", "2 atanh(s) = 2s + s^3 P(s^2)", lambda z: (atanh_ratio(z) - 2) / z, lambda z: z / 2,
            0, largest_z, {"F64": 8}),
        Fit("POWER_LOG", "2 atanh(s) = 2s + 2s^3 / 3 + s^5 P(s^2)", lambda z: (atanh_ratio(z) - 2 - 2 * z / 3) / z**2,
            lambda z: z**2 / 2, 0, largest_z, {"F64": 8}),
        Fit("POWER_LOG2", "2 atanh(s) / log(2) = s P(s^2)", lambda z: atanh_ratio(z) / mp.ln2,
            lambda z: mp.ln2 / atanh_ratio(z), 0, largest_z, {"F64": 5}),
        exponential("POWER_EXP2", "2", mp.mpf(2), {"F64": 6}),
        Fit("CBRT", "cbrt(z) = P(z)", mp.cbrt, lambda z: 1 / mp.cbrt(z), 0.375, 3, {"F32": 3, "F64": 5}),
        odd_series("SIN", mp.sin, quarter_pi, {"F32": 3, "F64": 6}),
        Fit("COS", "cos(x) = 1 + x^2 P(x^2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z / mp.cos(mp.sqrt(z)),
            0, quarter_pi**2, {"F32": 4, "F64": 7}),
        odd_series("TAN", mp.tan, mp.pi / 4 * 1.0001, {"F32": 7, "F64": 15}),
        odd_series("ASIN", mp.asin, mp.mpf(0.5), {"F32": 5, "F64": 12}),
        odd_series("ATAN", mp.atan, 1, {"F32": 8, "F64": 20}),
        *gamma_fits(),
    ]  # fmt: skip


def rounded(number: Real, bits: int, rounding: str = "n") -> float:
    """Return `number` rounded to `bits` significant bits: to nearest with "n", and toward zero with "d"."""
    return float(mp.fadd(number, 0, prec=bits, rounding=rounding))


def pieces(number: Real, lengths: Sequence[int], rounding: str = "n") -> list[float]:
    """Return floats, with the numbers of significant bits in `lengths`, whose sum approximates `number`."""
    parts: list[float] = []
    for bits in lengths:
        parts.append(rounded(number - mp.fsum(parts), bits, rounding))
    return parts


def least_squares(columns: list[list[Real]], values: list[Real], emphasis: list[Real]) -> list[Real]:
    """Return the combination of `columns` that is closest to `values`, with each point weighted by `emphasis`."""
    weighted = [[entry * share for entry, share in zip(column, emphasis)] for column in columns]
    gram = mp.matrix([[mp.fdot(left, right) for right in columns] for left in weighted])
    return list(mp.lu_solve(gram, [mp.fdot(left, values) for left in weighted]))


def derive(fit: Fit, type: str) -> tuple[list[float], Real]:
    """Return the rounded coefficients of `fit` for `type`, and their worst relative error at the fitted points."""
    terms, count = fit.terms[type], POINTS_PER_TERM * fit.terms[type]
    middle, radius = mp.mpf(fit.high + fit.low) / 2, mp.mpf(fit.high - fit.low) / 2
    points = [middle + radius * mp.cospi(mp.mpf(2 * index + 1) / (2 * count)) for index in range(count)]
    columns = [[fit.weight(x) * x**power for x in points] for power in range(terms)]
    values = [fit.weight(x) * fit.target(x) for x in points]
    emphasis = [mp.mpf(1)] * count
    for _ in range(REWEIGHTINGS):
        solution = least_squares(columns, values, emphasis)
        errors = [abs(mp.fdot(row, solution) - value) for row, value in zip(zip(*columns), values)]
        emphasis = [share * error for share, error in zip(emphasis, errors)]
    coefficients, bits = [], PRECISIONS["F64" if fit.is_in_f64 else type]
    for power in range(terms):
        coefficients.append(rounded(least_squares(columns[power:], values, emphasis)[0], bits))
        values = [value - coefficients[-1] * entry for value, entry in zip(values, columns[power])]
    return coefficients, max(map(abs, values))


def tuple_lines(start: str, items: Sequence[object], end: str, indent: str = "", per_line: int = 4) -> Iterator[str]:
    """Yield the source lines of a tuple of `items`, between the texts `start` and `end`."""
    yield f"{indent}{start}("
    for first in range(0, len(items), per_line):
        yield f"{indent}    " + " ".join(f"{item}," for item in items[first : first + per_line])
    yield f"{indent}){end}"


def table_lines(name: str, comment: str, rows: dict[str, list[float]]) -> Iterator[str]:
    """Yield the source lines of a dictionary with a tuple for each float type."""
    yield from ("", f"# {comment}", f"{name} = {{")
    for type, row in rows.items():
        yield from tuple_lines(f"{type}: ", row, ",", indent="    ")
    yield "}"


def polynomials() -> Iterator[str]:
    """Fit every polynomial, and yield the source lines of their coefficients."""
    every_fit = fits()
    for name in dict.fromkeys(fit.name for fit in every_fit):
        yield from ("", f"{name} = {{")
        for fit, type in ((each, type) for each in every_fit if each.name == name for type in each.terms):
            coefficients, error = derive(fit, type)
            interval = f"[{float(fit.low):.3g}, {float(fit.high):.3g}]"
            yield f"    # {fit.formula}, P on {interval}; relative error 2^{float(mp.log(error, 2)):.1f}"
            yield from tuple_lines(f"{type}: ", coefficients, ",", indent="    ")
        yield "}"


def constants() -> Iterator[str]:
    """Yield the source lines of the constants that the range reductions use."""
    for name, formula, number in (("LN2", "log(2)", mp.ln2), ("LOG10_2", "log10(2)", mp.log10(2))):
        comment = f"{formula} in two positive pieces. The first is so short that its product with an exponent is exact."
        yield from table_lines(
            name, comment, {"F32": pieces(number, (15, 24), "d"), "F64": pieces(number, (41, 53), "d")}
        )
    full = {type: pieces(mp.pi / 2, [bits] * 3) for type, bits in PRECISIONS.items()}
    yield from table_lines("HALF_PI", "pi/2 in three pieces of full length.", full)
    yield from ("", "# pi/2 in four f64 pieces. Multiplying any of the first three by an integer below 2^20 is exact.")
    yield from tuple_lines("HALF_PI_SHORT = ", pieces(mp.pi / 2, (33, 33, 33, 53)), "")
    yield from ("", "# 2/3 as an f64, and the error of that.")
    yield f"TWO_THIRDS = {tuple(pieces(mp.mpf(2) / 3, (53, 53)))}"
    yield from ("", "# The positive zero of digamma as an f64, and the error of that.")
    yield f"DIGAMMA_ZERO = {tuple(pieces(mp.findroot(mp.digamma, 1.46), (53, 53)))}"
    limits = ", ".join(f"{type}: {limit}" for type, limit in ERF_LIMITS.items())
    yield from ("", "# From this argument on, erf rounds to 1.", f"ERF_LIMIT = {{{limits}}}")
    words = 20  # The reduction reads four consecutive words, and these reach far enough for the largest exponent.
    with mp.workprec(64 * words + 64):
        digits = int(mp.ldexp(2 / mp.pi, 64 * (words - 1)))
    yield from ("", "# The bits of 2/pi in 64-bit words, starting 64 places before the binary point.")
    table = [f"0x{(digits >> 64 * index) % 2**64:016X}" for index in reversed(range(words))]
    yield from tuple_lines("TWO_OVER_PI_WORDS = ", table, "", per_line=5)


def main() -> None:
    mp.mp.prec = 320
    header = [
        '"""The constants of the elementary functions. Each polynomial P is listed from its lowest power up.',
        "",
        "This file is written by scripts/derive_coefficients.py, so edit that script instead.",
        '"""',
        "",
        "from emitters.kernel.ir.types import F32, F64",
        "",
        "# fmt: off",
    ]
    OUTPUT.write_text("\n".join([*header, *constants(), *polynomials(), ""]))


if __name__ == "__main__":
    main()
