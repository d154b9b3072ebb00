"""Tests conversions, constants and sort keys, for every element type."""

import ml_dtypes
import numpy as np
import pytest

from emitters.hlo.shapes import BF16, ELEMENT_TYPES, F16, F32, F64, PRED, S64, U8, U64
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.kernel.bare_loops import (
    BEST_TARGET,
    apply,
    compile_loop,
    each_target,
    literal,
    operation,
    parameter,
)
from tests.emitters.kernel.values import REALS, assert_same, edge_values, every_value, random_bits

NARROW = [element for element in REALS if element.is_float and element.bits < 32]
E8M0 = ELEMENT_TYPES["f8e8m0fnu"]


def exactly(x):
    """Return `x` in a type that holds every f64 and every 64-bit integer exactly."""
    return (x if x.itemsize == 8 else x.astype(np.float64)).astype(np.longdouble)


def expected_conversion(x, element):
    exact = exactly(x)
    if element is PRED:
        return exact != 0
    if element.is_integer:
        if x.dtype.name.startswith(("float", "bfloat")):
            info = ml_dtypes.iinfo(element.dtype)
            exact = np.where(np.isnan(exact), 0, np.clip(exact, np.longdouble(info.min), np.longdouble(info.max)))
        whole = np.where(exact < 0, exact.astype(np.int64).view(np.uint64), exact.astype(np.uint64))
        return (whole & np.uint64(2**element.bits - 1)).astype(f"u{element.size}").view(element.dtype)
    # ml_dtypes rounds wide numbers twice, so the rounding is done here. It decides only overflow and NaN.
    info = ml_dtypes.finfo(element.dtype)
    place = np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant
    rounded = np.ldexp(np.rint(np.ldexp(exact, -place)), place)
    if element is E8M0:
        rounded = np.where(exact > 0, np.maximum(rounded, 2.0**-127), np.nan)
    if element.bits < 8:
        rounded = np.where(np.isnan(exact), -0.0, rounded)
    return rounded.astype(np.float64).astype(element.dtype)


def ties_and_their_neighbours(element, dtype):
    """Return the numbers halfway between adjacent values of `element`, and their neighbours in `dtype`."""
    values = np.unique(every_value(element).astype(np.float64))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    ties = ((values[1:] + values[:-1]) / 2).astype(dtype)
    return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


def sources(element):
    """Return the values of `element` to convert from: all of them for a byte, and otherwise hard and random ones."""
    if element.bits <= 8:
        return every_value(element)
    rng = np.random.default_rng(0)
    if element.is_float:
        powers = np.ldexp([[1], [-1]], np.arange(66)).ravel().astype(element.dtype)
        below = (powers.view(f"u{element.size}") - 1).view(element.dtype)
        extra = [powers, below, (rng.normal(size=1000) * 2 ** rng.uniform(-20, 66, 1000)).astype(element.dtype)]
    else:
        # These integers lie halfway between two values of some float type, or next to such a tie.
        ties = [
            sign * ((1 << top) + (odd << (top - digits)) + side) % 2**element.bits
            for digits in (1, 3, 4, 8, 11, 24, 53)
            for top in range(digits, element.bits)
            for odd in (1, 3)
            for side in (-1, 0, 1)
            for sign in (1, -1)
        ]
        extra = [np.array(ties, f"u{element.size}").view(element.dtype)]
    return np.concatenate([edge_values(element), random_bits(rng, element, 1000), *extra])


@pytest.mark.parametrize("source", REALS, ids=repr)
def test_each_type_converts_to_every_type(source):
    x, p = sources(source), parameter(source)
    # A float of 8 bits or fewer is converted by way of f32, and f32 is tried against every type, so a few are enough.
    elements = [F32, F64, BF16, S64, U8, PRED] if source in NARROW and source.bits <= 8 else REALS
    wanted = [expected_conversion(x, element) for element in elements]
    for target in RUNNABLE_TARGETS:
        results = compile_loop(target, [p], [operation("convert", p, to=element) for element in elements], 4)(x)
        for element, got, want in zip(elements, results, wanted):
            assert_same(got, want, x, what=f"{target} {element}")


@pytest.mark.parametrize("element", NARROW, ids=repr)
def test_every_narrow_value_widens_and_every_tie_rounds_once(element):
    values = every_value(element)
    for target in RUNNABLE_TARGETS:
        assert_same(apply(target, "convert", values, to=F32), values.astype(np.float32), values)
    for wide in (F32, F64):
        x = np.concatenate([ties_and_their_neighbours(element, wide.dtype), values.astype(wide.dtype), sources(wide)])
        want, p = expected_conversion(x, element), parameter(wide)
        narrowed = operation("convert", p, to=element)
        for target in RUNNABLE_TARGETS:
            bits, back = compile_loop(target, [p], [narrowed, operation("convert", narrowed, to=F32)])(x)
            assert_same(bits, want, x, what=target)
            assert_same(back, want.astype(np.float32), x, what=f"{target} round trip")


@each_target
@pytest.mark.parametrize("element", [F16, BF16], ids=repr)
def test_every_nan_narrows_to_a_nan(target, element):
    x = np.array([0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    got = apply(target, "convert", x, to=element)
    assert np.isnan(got).all()
    assert np.signbit(got).tolist() == [False, False, True, True]


def test_constants_keep_their_bits():
    signalling = {F16: 0xFC01, BF16: 0x7F81, F32: 0xFF800123, F64: 0x7FF0000000000123}
    cases = [(element, value) for element in REALS for value in edge_values(element)]
    cases += [(element, np.array(bits, f"u{element.size}").view(element.dtype)) for element, bits in signalling.items()]
    for start in range(0, len(cases), 50):
        batch = cases[start : start + 50]
        run = compile_loop(BEST_TARGET, [parameter(U8)], [literal(value, element) for element, value in batch], 2)
        assert [got.tobytes() for got in run(np.zeros(1, np.uint8))] == [value.tobytes() for _, value in batch]


def test_loads_tolerate_stray_bits_in_preds_and_small_integers():
    stray = np.array([0x00, 0x02, 0xF7, 0x1F], np.uint8)
    assert apply(BEST_TARGET, "convert", stray.view(np.bool_), to=U64).tolist() == [0, 1, 1, 1]
    assert apply(BEST_TARGET, "convert", stray.view(ml_dtypes.int4), to=S64).tolist() == [0, 2, 7, -1]
    assert apply(BEST_TARGET, "convert", stray.view(ml_dtypes.uint4), to=S64).tolist() == [0, 2, 7, 15]


@pytest.mark.parametrize("element", REALS, ids=repr)
def test_order_keys_sort_as_the_elements_do(element):
    x, p = every_value(element) if element.bits <= 16 else sources(element), parameter(element)
    unsigned = ELEMENT_TYPES[f"u{8 * element.size}"]
    roots = [operation("order-key", p, to=unsigned, total_order=total) for total in (False, True)]
    partial, total = compile_loop(BEST_TARGET, [p], roots)(x)
    exact = exactly(x)
    is_number = ~np.isnan(exact)

    def ranks(values):
        return np.unique(values[is_number], return_inverse=True)[1].tolist()

    assert ranks(partial) == ranks(exact)
    assert ranks(total) == ranks(np.where((exact == 0) & np.signbit(exact), -(np.longdouble(2) ** -2000), exact))
    if not element.name.endswith("fnuz"):
        assert (total[~is_number & np.signbit(exact)] < total[is_number].min()).all()
        assert (total[~is_number & ~np.signbit(exact)] > total[is_number].max()).all()
