"""Reduces many f32 vectors, each of one or more of the machine's vectors, to one number."""

import math
from collections.abc import Callable

from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import F32, F64, I32, U32

_MAGNITUDE = 0x7FFFFFFF
_LONGEST_F32_SUM = 1024
"""The most additions into one f32 lane. A longer sum is accumulated in f64, to limit its rounding error."""


class Sum:
    def __init__(self, b: Builder, lanes: int, steps: int) -> None:
        self._total = b.variable(b.constant(F64 if steps > _LONGEST_F32_SUM else F32, 0, lanes))

    def add(self, value: Value, mask: Value | None) -> None:
        terms = _folded(_among(value, mask, 0), Value.__add__, self._total.lanes)
        self._total.set(self._total.get() + terms.to(self._total.type))

    def result(self) -> Value:
        return _folded(self._total.get(), Value.__add__).to(F32)


class Peak:
    """HLO's maximum, in three integer operations for each vector.

    If any float is positive, the greatest is the greatest signed integer, and otherwise it is the least unsigned one.
    A NaN with its sign set is the greatest unsigned integer.
    """

    def __init__(self, b: Builder, lanes: int) -> None:
        self._b, lowest = b, b.constant(F32, -math.inf, lanes)
        self._states = [b.variable(lowest.bitcast(type)) for type in (I32, U32, U32)]

    def add(self, value: Value, mask: Value | None) -> None:
        b, value = self._b, _among(value, mask, -math.inf)
        for state, combine in zip(self._states, (b.maximum, b.minimum, b.maximum)):
            state.set(combine(state.get(), _folded(value.bitcast(state.type), combine, state.lanes)))

    def result(self) -> Value:
        b, (positive, negative, nan) = self._b, (state.get() for state in self._states)
        # Flipping the magnitude of the negative floats puts all of them in order as signed integers.
        keys = b.select(positive >= 0, positive, negative.bitcast(I32) ^ _MAGNITUDE)
        key = _folded(b.select(nan > 0xFF800000, _MAGNITUDE, keys), b.maximum)
        return b.select(key >= 0, key, key ^ _MAGNITUDE).bitcast(F32)


class Magnitude:
    """The largest magnitude. It is NaN if any element is, because as integers the NaNs lie above infinity."""

    def __init__(self, b: Builder, lanes: int) -> None:
        self._b, self._largest = b, b.variable(b.constant(I32, 0, lanes))

    def add(self, value: Value, mask: Value | None) -> None:
        self._largest.set(self._b.maximum(self._largest.get(), _among(value, mask, 0).bitcast(I32) & _MAGNITUDE))

    def result(self) -> Value:
        return _folded(self._largest.get(), self._b.maximum).bitcast(F32)


def _among(value: Value, mask: Value | None, neutral: float) -> Value:
    return value if mask is None else value.builder.select(mask, value, neutral)


def _folded(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine the halves of a vector until that many `lanes` are left."""
    b = vector.builder
    while (half := vector.lanes // 2) >= lanes:
        vector = combine(b.shuffle(vector, range(half)), b.shuffle(vector, range(half, 2 * half)))
    return vector
