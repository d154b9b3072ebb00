"""Rebuilds an `fft` from the internal operations `fft-round` and `fft-untangle`, one axis at a time.

Those take and give real arrays whose last dimension holds the two parts of a complex number, as a module's own
parameters and results do. So nothing is copied between one and the next, or at the module's boundary.
"""

import math

import numpy as np
from numpy.typing import NDArray

from emitters.cpu.fft import tables
from emitters.cpu.fft.rounds import Chooser, Layout, Round
from emitters.hlo.builder import HloArray, concatenate, full, make_complex, operands_of, operation, stack
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import COMPLEX_OF, S32, ElementType, component_type
from emitters.indexing.sizes import floor_power_of_two
from emitters.machine import Machine
from emitters.passes.expand.fft import FORWARD, INVERSE, one_sided

_FEWEST_PAIRS = 2
"""A real transform of fewer pairs of samples is done as a complex one."""
_CYCLES_FOR_CHIRPS = 1.5
"""The cost of the products around Bluestein's transforms, for each padded point."""


def lower_fft(instruction: Instruction, machine: Machine) -> Instruction:
    """Return an equivalent graph over the operand of an `fft`."""
    (x,), result = operands_of(instruction), instruction.array
    kind, lengths = instruction.attributes["fft_type"], instruction.attributes["fft_length"]
    if 0 in x.dims or 0 in result.dims:
        return full(result.element, result.dims, 0).instruction
    lowering = _Lowering(component_type(x.element), machine)
    sign, axes = INVERSE if kind in ("IFFT", "IRFFT") else FORWARD, range(x.rank - len(lengths), x.rank)
    if kind == "RFFT":
        pairs = lowering.along(lowering.from_real(x), axes[:-1], sign)
    elif kind == "IRFFT":
        return lowering.to_real(lowering.along(_pairs(x), axes[:-1], sign), lengths[-1]).instruction
    elif x.instruction.opcode == "transpose":
        # HLO transforms only the last axes, so a framework moves others there and back. These two moves then cancel.
        (source,), order = operands_of(x.instruction), x.instruction.attributes["dimensions"]
        return _complex(lowering.along(_pairs(source), sorted(order[axes[0] :]), sign)).transpose(order).instruction
    else:
        pairs = lowering.along(_pairs(x), axes, sign)
    return _complex(pairs).instruction


def _pairs(x: HloArray) -> HloArray:
    return stack([x.real, x.imag], x.rank)


def _complex(pairs: HloArray) -> HloArray:
    return make_complex(pairs[..., 0], pairs[..., 1])


def _constant(element: ElementType, table: NDArray[np.float64] | NDArray[np.int32]) -> HloArray:
    return operation("constant", element, table.shape, literal=np.ascontiguousarray(table, element.dtype))


class _Lowering:
    """Builds transforms of one element type. Its complex arrays are pairs, and an inverse divides by its length."""

    def __init__(self, element: ElementType, machine: Machine) -> None:
        self._element = element
        self._chooser = Chooser(element.size, machine.vector_bytes // element.size)

    def along(self, x: HloArray, axes: range | list[int], sign: int) -> HloArray:
        """Transform `x` along each of the `axes`."""
        for axis in axes:
            outer, n, inner = math.prod(x.dims[:axis]), x.dims[axis], math.prod(x.dims[axis + 1 : -1])
            if n > 1:
                scale = 1 / n if sign == INVERSE else 1
                x = self._columns(x.reshape((outer, n, inner, 2)), sign, scale).reshape(x.dims)
        return x

    def from_real(self, x: HloArray) -> HloArray:
        """Return the first half of the spectrum of each row of the real `x`."""
        *batch, n = x.dims
        count, half = math.prod(batch), n // 2
        if n % 2 or half < _FEWEST_PAIRS:
            return _pairs(_complex(self.along(_pairs(x), [x.rank - 1], FORWARD))[..., : half + 1])
        pairs = x.reshape((count, half, 2))
        if round := self._real_round(count, half, "real", "rows"):
            spectrum = self._round(pairs, round, FORWARD, 0.5)
        else:
            spectrum = self._untangle(self._rows(pairs, FORWARD, 0.5), half, FORWARD)
        return spectrum.reshape((*batch, half + 1, 2))

    def to_real(self, x: HloArray, n: int) -> HloArray:
        """Return the rows of `n` real samples whose spectra begin with the rows of `x`."""
        batch, half = x.dims[:-2], n // 2
        count = math.prod(batch)
        if n % 2 or half < _FEWEST_PAIRS:
            return self.along(_pairs(one_sided(_complex(x), n)), [len(batch)], INVERSE)[..., 0]
        if round := self._real_round(count, half, "rows", "real"):
            pairs = self._round(x, round, INVERSE, 1 / n)
        else:
            pairs = self._rows(self._untangle(x.reshape((count, half + 1, 2)), half, INVERSE), INVERSE, 1 / n)
        return pairs.reshape((*batch, n))

    def _real_round(self, count: int, half: int, reads: Layout, writes: Layout) -> Round | None:
        """Return the round that does a whole real transform, if one round is the best way for its pairs."""
        first, *others = self._chooser.for_rows(count, half)
        return None if others or self._padded_length(count, half) else first._replace(reads=reads, writes=writes)

    def _columns(self, x: HloArray, sign: int, scale: float) -> HloArray:
        """Transform the second axis of `x`, which is [outer, n, inner, 2]."""
        (outer, n, inner, _), chooser = x.dims, self._chooser
        if inner == 1:
            return self._rows(x.reshape((outer, n, 2)), sign, scale)
        round = Round.of(outer, inner, n, chooser.most_lanes, "columns", "columns")
        # Columns that are too long or too few become rows, which costs two transposes.
        if chooser.cycles(round) <= self._cycles_of_rows(outer * inner, n) + 8 * outer * n * inner:
            return self._round(x, round, sign, scale)
        rows = _pairs(_complex(x).transpose((0, 2, 1))).reshape((outer * inner, n, 2))
        return _pairs(_complex(self._rows(rows, sign, scale)).reshape((outer, inner, n)).transpose((0, 2, 1)))

    def _rows(self, x: HloArray, sign: int, scale: float) -> HloArray:
        """Transform the rows of `x`, which is [count, n, 2].

        Two rounds treat each row as a matrix. Write w(t) for exp(sign 2πi t). With an input index j = j1 * width + j2
        and an output index k = k1 + height * k2, the root of unity factors into a transform down the columns, a twiddle
        factor, and a transform along the rows, whose results are stored as columns:

            w(j k / n) = w(j1 k1 / height) * w(j2 k1 / n) * w(j2 k2 / width)
        """
        count, n, _ = x.dims
        if padded := self._padded_length(count, n):
            return self._bluestein(x, padded, sign, scale)
        *earlier, last = self._chooser.for_rows(count, n)
        for round in earlier:
            x = self._round(x, round, sign, 1, *tables.twiddles_between(round, sign))
        return self._round(x, last, sign, scale).reshape((count, n, 2))

    def _cycles_of_rows(self, count: int, n: int) -> float:
        padded = self._padded_length(count, n)
        return self._cycles_of_bluestein(count, padded) if padded else self._cycles_of_rounds(count, n)

    def _cycles_of_rounds(self, count: int, n: int) -> float:
        return self._chooser.cycles(*self._chooser.for_rows(count, n))

    def _cycles_of_bluestein(self, count: int, padded: int) -> float:
        transforms = 2 * self._cycles_of_rounds(count, padded) + self._cycles_of_rounds(1, padded)
        return transforms + _CYCLES_FOR_CHIRPS * count * padded

    def _padded_length(self, count: int, n: int) -> int | None:
        """Return the length that Bluestein's algorithm pads the rows to, if it is the best way to transform them."""
        if pow(2 * 3 * 5 * 7 * 11 * 13, n.bit_length(), n) == 0:  # No prime factor is large enough for that.
            return None
        padded = self._chooser.padded_length(count, n)
        return padded if self._cycles_of_bluestein(count, padded) <= self._cycles_of_rounds(count, n) else None

    def _bluestein(self, x: HloArray, padded: int, sign: int, scale: float) -> HloArray:
        """Transform the rows of `x` by Bluestein's algorithm, which suits any length.

        Since j k = (j² + k² - (k - j)²) / 2, the transform is a convolution with the chirp exp(sign πi j² / n). A
        convolution may be padded to a length that is quick to transform.
        """
        count, n, _ = x.dims
        chirp = _complex(_constant(self._element, tables.chirp(n, sign)))
        gap = full(COMPLEX_OF[self._element], [padded - 2 * n + 1], 0)
        kernel = concatenate([chirp, gap, chirp[1:].reverse(0)], 0).conj()[None]
        signal = (_complex(x) * chirp).pad_to((count, padded))
        signal, response = (_complex(self._rows(_pairs(each), FORWARD, 1)) for each in (signal, kernel))
        return _pairs(_complex(self._rows(_pairs(signal * response), INVERSE, scale / padded))[:, :n] * chirp)

    def _round(self, x: HloArray, round: Round, sign: int, scale: float, *twiddles: tables.Roots) -> HloArray:
        operands = [
            x.reshape(round.input_dims),
            *(_constant(S32, places) for places in (tables.places(round, sign), tables.places_in_order(round))),
            *(_constant(self._element, roots) for roots in (tables.pass_roots(round, sign, scale), *twiddles)),
        ]
        return operation("fft-round", self._element, round.output_dims, *operands, round=round)

    def _untangle(self, x: HloArray, half: int, sign: int) -> HloArray:
        """Convert between the spectra of `half` pairs of samples, and twice those of the real samples."""
        lanes = floor_power_of_two(min(self._chooser.most_lanes, half // 2))
        roots = [_constant(self._element, table) for table in tables.untangling_roots(half, lanes, sign)]
        dims = x.dims[0], half + (sign == FORWARD), 2
        return operation("fft-untangle", self._element, dims, x, *roots, lanes=lanes)
