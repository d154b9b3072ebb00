"""Tests that the tiles at the edges of a small image skip its padding."""

import numpy as np
import pytest

import emitters
from emitters.hlo.readers import read
from tests.differential.compare import RUNNABLE_TARGETS
from tests.reference import evaluate


def layer(batch, side, features, window, result_side):
    return f"""HloModule m
    ENTRY main {{
      x = f32[{batch},{side},{side},{features}] parameter(0)
      w = f32[3,3,{features},40] parameter(1)
      ROOT y = f32[{batch},{result_side},{result_side},40] convolution(x, w), window={{size=3x3 {window}}},
        dim_labels=b01f_01io->b01f
    }}"""


@pytest.mark.parametrize("target", RUNNABLE_TARGETS[-2:])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 7, 700, "pad=1_1x1_1", 7),  # A slab takes a part of one run.
        (23, 7, 16, "pad=1_1x1_1", 7),  # The order repeats for each image, and the tiles do not.
        (6, 5, 40, "pad=2_2x5_0 stride=2x2 rhs_dilate=2x2", 3),  # Some windows hold nothing but padding.
    ],
)
def test_skipping_the_padding_changes_no_result(target, sizes):
    module = read(text := layer(*sizes))
    rng = np.random.default_rng(0)
    arguments = [rng.integers(-4, 5, each.array.dims).astype(np.float32) for each in module.entry.parameters]
    np.testing.assert_array_equal(emitters.compile(text, target).load()(*arguments)[0], evaluate(module, *arguments)[0])


def test_a_weight_that_only_meets_the_padding_is_not_read():
    x, w = np.ones((24, 2, 2, 16), np.float32), np.ones((3, 3, 16, 40), np.float32)
    w[0] = np.nan
    (y,) = emitters.compile(layer(24, 2, 16, "pad=1_1x1_1", 2)).load()(x, w)
    assert (y[:, 0] == 4 * 16).all()
    assert np.isnan(y[:, 1]).all()
