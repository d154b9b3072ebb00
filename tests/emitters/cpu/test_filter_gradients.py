"""Tests the forms that the CPU gives to the gradient of a filter. The inputs' sums are exact in any order."""

import numpy as np
import pytest

import emitters
from emitters.hlo.readers import read
from tests.reference import evaluate


def gradient(image, errors, result, window, labels="f01b_i01o->fb01", groups=1):
    return f"""HloModule m
    ENTRY main {{
      x = f32{list(image)} parameter(0)
      e = f32{list(errors)} parameter(1)
      ROOT w = f32{list(result)} convolution(x, e), window={{size={errors[1]}x{errors[2]} {window}}},
        dim_labels={labels}, batch_group_count={groups}
    }}"""


CASES = {
    "in parts": (gradient((2, 48, 45, 5), (2, 48, 45, 9), (9, 5, 3, 3), "pad=1_1x1_1"), "f32[2,2,1,1,5,3,3,9] matmul"),
    "batch innermost": (
        gradient((9, 4, 4, 8), (9, 4, 4, 16), (16, 8, 3, 3), "pad=1_1x1_1"),
        "f32[8,6,6,16] materialize",
    ),
    "taps first": (
        gradient((1, 9, 9, 8), (1, 9, 9, 16), (3, 3, 8, 16), "pad=1_1x1_1", "f01b_i01o->01bf"),
        "f32[1,3,3,8,16] matmul",
    ),
    "one tap, fewer outputs": (
        gradient((3, 9, 9, 40), (3, 5, 5, 16), (16, 40, 1, 1), "rhs_dilate=2x2"),
        "f32[1,16,40] matmul",
    ),
    "depthwise, in parts": (
        gradient((2, 24, 23, 19), (2, 24, 23, 19), (19, 1, 3, 3), "pad=1_1x1_1", groups=19),
        "f32[2,2,1,1,3,3,19] matmul",
    ),
    "depthwise, too long for one part": (
        gradient((1, 1, 2053, 8), (1, 1, 2053, 8), (8, 1, 1, 3), "pad=0_0x1_1", groups=8),
        " reduce(",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_form_gives_the_gradient(case):
    text, expected_form = CASES[case]
    module, rng = read(text), np.random.default_rng(0)
    arguments = [rng.integers(-4, 5, each.array.dims).astype(np.float32) for each in module.entry.parameters]
    np.testing.assert_array_equal(emitters.compile(text).load()(*arguments)[0], evaluate(module, *arguments)[0])
    assert expected_form in emitters.compile(text, "x86-64-v3").text("optimized-hlo")
