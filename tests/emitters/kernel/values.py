"""Test values for each element type, and the comparison of results."""

import ml_dtypes
import numpy as np

from emitters.hlo.shapes import ELEMENT_TYPES, PRED
from tests.reference.elementwise import element_of

REALS = [element for element in ELEMENT_TYPES.values() if element.bits and not element.is_complex]


def every_value(element):
    if element is PRED:
        return np.array([False, True])
    return np.arange(1 << element.bits, dtype=f"u{element.size}").view(element.dtype)


def random_bits(rng, element, count):
    if element.bits <= 8:
        return rng.choice(every_value(element), count)
    return np.frombuffer(rng.bytes(count * element.size), element.dtype)


def edge_values(element):
    """Return the values at which operations tend to go wrong: zeros, extremes, ties and special values."""
    if element.bits < 8 or element is PRED:
        return every_value(element)
    if element.is_integer:
        info = np.iinfo(element.dtype)
        near = [0, 1, 2, 3, 7, element.bits - 1, element.bits, -1, -2, info.min, info.min + 1, info.max]
        return np.array([number % 2**element.bits for number in near], f"u{element.size}").view(element.dtype)
    info = ml_dtypes.finfo(element.dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 1.5, 2, 2.5, 3, info.max, np.inf, np.nan]
    sizes = np.array([float(size) for size in sizes])
    return np.concatenate([sizes, -sizes]).astype(element.dtype)


def all_combinations(values, arity):
    """Return `arity` arrays that together hold every tuple of `values`."""
    return [grid.ravel() for grid in np.meshgrid(*[values] * arity)]


def assert_same(got, want, *inputs, what=""):
    """Assert that the bits are equal, except that any NaN matches any other. `inputs` are for the message."""
    assert got.dtype == want.dtype, what
    wrong = got.view(f"u{got.itemsize}") != want.view(f"u{got.itemsize}")
    if element_of(got).is_float:
        wrong &= ~(np.isnan(got) & np.isnan(want))
    at = wrong.argmax()
    assert not wrong.any(), f"{what} of {[x[at] for x in inputs]}: {got[at]!r}, not {want[at]!r} ({wrong.sum()} wrong)"
