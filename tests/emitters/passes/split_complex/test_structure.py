"""Complex numbers work in the operations that call computations, and in those that mix them with real types."""

import numpy as np
import pytest

import emitters
from tests.emitters.passes.support import module_text, normal, run

Z = (2 * normal((3, 9), "c8")).round()
W = (2 * normal((3, 9), "c8", seed=1)).round()
COMPUTATIONS = """
product { a = c64[] parameter(0)  b = c64[] parameter(1)  ROOT r = c64[] multiply(a, b) }
by_second {
  a = s32[] parameter(0)  b = s32[] parameter(1)  z = c64[] parameter(2)  w = c64[] parameter(3)
  ROOT r = pred[] compare(z, w), direction=LT
}
"""


def test_sort_by_a_complex_key():
    positions = np.indices(Z.shape, np.int32)[1]
    root = "(s32[3,9], c64[3,9]) sort(p0, p1), dimensions={1}, to_apply=by_second"
    order, values = run(root, positions, Z, computations=COMPUTATIONS)
    np.testing.assert_array_equal(order, np.argsort(Z, kind="stable"))
    np.testing.assert_array_equal(values, np.sort(Z))


@pytest.mark.parametrize(
    ("root", "arguments", "want"),
    [
        ("c64[9] reduce(p0, p1), dimensions={0}, to_apply=product", (Z, np.complex64(1j)), 1j * Z.prod(0)),
        ("c64[3,9] map(p0, p1), to_apply=product", (Z, W), Z * W),
        ("c64[3,9] maximum(p0, p1)", (Z, W), np.maximum(Z, W)),
        ("c64[3,9] clamp(p0, p1, p2)", (np.complex64(-1j), Z, W), np.minimum(np.maximum(Z, -1j), W)),
        ("c64[3,3] dot(p0, p1), lhs_contracting_dims={1}, rhs_contracting_dims={1}", (Z, W), Z @ W.T),
        ("c64[3,3] dot(p0, p1), lhs_contracting_dims={1}, rhs_contracting_dims={1}", (Z.real, W), Z.real @ W.T),
        ("c64[3] iota(), iota_dimension=0", (), np.arange(3, dtype=np.complex64)),
        ("c128[3,9] convert(p0)", (Z,), Z.astype(np.complex128)),
        ("s32[3,9] convert(p0)", (Z,), Z.real.astype(np.int32)),
        ("pred[3,9] convert(p0)", (Z,), Z != 0),
        ("c64[2] convert(p0)", (np.array([True, False]),), np.complex64([1, 0])),
    ],
)
def test_an_operation_matches_numpy(root, arguments, want):
    (got,) = run(root, *arguments, computations=COMPUTATIONS)
    np.testing.assert_array_equal(got, want, strict=True)


def test_a_backward_running_sum_is_a_scan():
    z = (np.arange(500) % 7 + 1j * (np.arange(500) % 5)).astype(np.complex64)
    add = "add { a = c64[] parameter(0)  b = c64[] parameter(1)  ROOT r = c64[] add(a, b) }"
    root = "c64[500] reduce-window(p0, c64[] constant((0, 0))), window={size=500 pad=0_499}, to_apply=add"
    artifact = emitters.compile(module_text(root, z, computations=add))
    np.testing.assert_array_equal(artifact.load()(z)[0], z[::-1].cumsum()[::-1])
    assert "prefix-scan" in artifact.text("optimized-hlo")
