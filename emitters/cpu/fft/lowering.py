"""Rebuilds an `fft` from the internal operations `fft-round` and `fft-untangle`, one axis at a time.

Those take and give real arrays whose last dimension holds the two parts of a complex number, as a module's own
parameters and results do. So nothing is copied between one and the next, or at the module's boundary.
"""

import math

import numpy as np
from numpy.typing import NDArray

from emitters.cpu.fft import tables
from emitters.cpu.fft.rounds import Chooser, Layout, Round
from emitters.hlo.builder import HloArray, full, make_complex, operands_of, operation, stack
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import COMPLEX_OF, S32, ElementType, component_type
from emitters.indexing.sizes import floor_power_of_two
from emitters.machine import Machine
from emitters.passes.expand.fft import FORWARD, INVERSE, chirp_and_kernel, fft, one_sided

_SEPARATE_KERNELS = 1.4
"""How much a real transform's extra kernels add to the cost of its complex rounds, as a factor."""
_LONGEST_STORED_RESPONSE = 1 << 16
"""A longer chirp and its spectrum would slow the compile and swell the artifact, so they are computed at run time."""
_LONGEST_TRANSFORM = 1 << 30
"""Two rounds of a longer transform would need too much scratch and too large tables. The expansion needs neither."""
_CYCLES_TO_TRANSPOSE = 4
"""The cost of transposing an array, for each complex number."""


def lower_fft(instruction: Instruction, machine: Machine) -> Instruction:
    """Return an equivalent graph over the operand of an `fft`."""
    (x,), result = operands_of(instruction), instruction.array
    kind, lengths = instruction.attributes["fft_type"], instruction.attributes["fft_length"]
    if 0 in x.dims or 0 in result.dims:
        return full(result.element, result.dims, 0).instruction
    if max(lengths) > _LONGEST_TRANSFORM:
        return fft(instruction)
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
        if n % 2 and (round := self._only_round(count, n, "samples", "rows")):
            spectrum = self._round(x, round, FORWARD, 1)
        elif n % 2 or half == 1:
            spectrum = _pairs(_complex(self.along(_pairs(x), [x.rank - 1], FORWARD))[..., : half + 1])
        elif round := self._only_round(count, half, "pairs", "rows"):
            spectrum = self._round(x, round, FORWARD, 0.5)
        else:
            spectrum = self._untangle(self._rows(x.reshape((count, half, 2)), FORWARD, 0.5), half, FORWARD)
        return spectrum.reshape((*batch, half + 1, 2))

    def to_real(self, x: HloArray, n: int) -> HloArray:
        """Return the rows of `n` real samples whose spectra begin with the rows of `x`."""
        batch, half = x.dims[:-2], n // 2
        count = math.prod(batch)
        if n % 2 and (round := self._only_round(count, n, "rows", "samples")):
            signal = self._round(x, round, INVERSE, 2 / n)
        elif n % 2 or half == 1:
            signal = self.along(_pairs(one_sided(_complex(x), n)), [len(batch)], INVERSE)[..., 0]
        elif round := self._only_round(count, half, "rows", "pairs"):
            signal = self._round(x, round, INVERSE, 1 / n)
        else:
            signal = self._rows(self._untangle(x.reshape((count, half + 1, 2)), half, INVERSE), INVERSE, 1 / n)
        return signal.reshape((*batch, n))

    def _only_round(self, count: int, n: int, reads: Layout, writes: Layout) -> Round | None:
        """Return one round that does a whole real transform, unless that would cost more than separate kernels."""
        if n == 1:
            return None
        round = Round.of(1, count, n, self._chooser.most_lanes, reads, writes)
        is_cheaper = self._chooser.cycles(round) <= _SEPARATE_KERNELS * self._chooser.cycles_of_rows(count, n)
        return round if is_cheaper else None

    def _columns(self, x: HloArray, sign: int, scale: float) -> HloArray:
        """Transform the second axis of `x`, which is [outer, n, inner, 2]."""
        (outer, n, inner, _), chooser = x.dims, self._chooser
        if inner == 1:
            return self._rows(x.reshape((outer, n, 2)), sign, scale)
        round = Round.of(outer, inner, n, chooser.most_lanes, "columns", "columns")
        # Columns that are too long or too few become rows, which costs two transposes.
        if (
            chooser.cycles(round)
            <= chooser.cycles_of_rows(outer * inner, n) + 2 * _CYCLES_TO_TRANSPOSE * outer * n * inner
        ):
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
        if padded := self._chooser.for_convolution(count, n):
            return self._bluestein(x, padded, sign, scale)
        for round in self._chooser.for_rows(count, n):
            x = self._round(x, round, sign, 1 if round.is_twiddled else scale)
        return x.reshape((count, n, 2))

    def _bluestein(self, x: HloArray, padded: int, sign: int, scale: float) -> HloArray:
        """Transform the rows of `x` by a convolution of the `padded` length, as `tables.chirp` explains."""
        count, n, _ = x.dims
        if padded <= _LONGEST_STORED_RESPONSE:
            forward = tables.chirp(n), tables.chirp_response(n, padded)
            chirp, response = (_complex(_constant(self._element, roots * [1, -sign])) for roots in forward)
        else:
            chirp, kernel = chirp_and_kernel(n, padded, sign, COMPLEX_OF[self._element])
            response = _complex(self._rows(_pairs(kernel[None]), FORWARD, 1 / padded))
        spectrum = _complex(self._rows(_pairs((_complex(x) * chirp).pad_to((count, padded))), FORWARD, 1))
        return _pairs(_complex(self._rows(_pairs(spectrum * response), INVERSE, scale))[:, :n] * chirp)

    def _round(self, x: HloArray, round: Round, sign: int, scale: float) -> HloArray:
        named = tables.of_round(round, sign, scale)
        constants = [_constant(S32 if table.dtype.kind == "i" else self._element, table) for table in named.values()]
        operands = x.reshape(round.input_dims), *constants
        return operation("fft-round", self._element, round.output_dims, *operands, round=round, tables=tuple(named))

    def _untangle(self, x: HloArray, half: int, sign: int) -> HloArray:
        """Convert between the spectra of `half` pairs of samples, and twice those of the real samples."""
        lanes = floor_power_of_two(min(self._chooser.most_lanes, half // 2))
        roots = [_constant(self._element, table) for table in tables.untangling_roots(half, lanes, sign)]
        dims = x.dims[0], half + (sign == FORWARD), 2
        return operation("fft-untangle", self._element, dims, x, *roots, lanes=lanes)
