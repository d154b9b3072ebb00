"""Tests `topk` on long rows, where a bound filters the elements or only the best groups are sorted."""

import ml_dtypes
import numpy as np
import pytest

from tests.emitters.passes.support import module_text, shape_of
from tests.emitters.support import loaded, normal, whole


def top_k(x, k, largest, target="host"):
    dims = (*x.shape[:-1], k)
    root = f"({shape_of(x, dims)}, {shape_of(np.int32(0), dims)}) topk(p0), k={k}, largest={str(largest).lower()}"
    return loaded(module_text(root, x), target)


def assert_best(run, x, k, largest):
    """The positions are those that a stable sort in the total order gives."""
    bits = x.view(f"i{x.itemsize}").astype(object)
    keys = bits if x.dtype.kind == "i" else np.where(bits < 0, -(bits & (1 << 8 * x.itemsize - 1) - 1) - 1, bits)
    want = np.argsort(-keys if largest else keys, stable=True)[..., :k]
    values, positions = run(x)
    np.testing.assert_array_equal(positions, want)
    assert values.tobytes() == np.take_along_axis(x, want, -1).tobytes()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.int32])
@pytest.mark.parametrize(("length", "k"), [(1501, 20), (9001, 130)])
def test_ties_extremes_and_sorted_rows(length, k, dtype, largest):
    plain = (100 * normal(2, length)).astype(dtype)
    odd = [-(2**31), 2**31 - 1] if dtype is np.int32 else [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    extremes = np.array(odd).astype(dtype)[whole(2, length, dtype=int) % len(odd)]
    run = top_k(plain, k, largest)
    for x in plain, np.sort(plain), np.sort(plain)[:, ::-1].copy(), whole(2, length, dtype=dtype), extremes:
        assert_best(run, x, k, largest)
    for number in odd:
        assert_best(run, np.full(plain.shape, number).astype(dtype), k, largest)


def test_the_best_groups_on_a_gpu():
    x = whole(8400)
    assert_best(top_k(x, 130, True, "sm_90"), x, 130, True)
