"""LAPACK's calls are inlined or given to our routines. The reference is LAPACK itself, called by plain JAX."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emitters
from emitters.hlo.readers import read
from emitters.passes.inline import inline
from tests.emitters.passes.support import normal

BATCH = 1003
"""Enough matrices to be worth inlining, with a ragged last vector."""


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def hlo(function, *arguments):
    return jax.jit(function).lower(*arguments).compiler_ir("hlo").as_hlo_text()


def forwarded(text):
    """Return the targets that a module still calls once it is flat."""

    def targets(computation):
        for instruction in computation.instructions():
            if instruction.opcode == "external-call":
                yield instruction.attributes["callee"].target
            for callee in instruction.calls:
                yield from targets(callee)

    return sorted(set(targets(inline(read(text)))))


def both(function, *arguments):
    """Return our results, which must need no import, and JAX's."""
    artifact = emitters.compile(hlo(function, *arguments))
    assert not artifact.manifest.get("imports")
    assert "@nested" not in artifact.text("llvm"), "the map's body is called for one lane at a time"
    return artifact.load()(*arguments), [np.asarray(x) for x in jax.tree.leaves(jax.jit(function)(*arguments))]


def assert_agree(got, want, ulps=32):
    """Integers are equal, and each matrix is within `ulps` roundings of its largest finite element."""
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "i":
            np.testing.assert_array_equal(ours, theirs)
        else:
            sizes = np.where(np.isfinite(theirs), abs(theirs), 0)
            scale = sizes.max(axis=tuple(range(1, theirs.ndim)), keepdims=True)
            scale = np.where(scale > 0, scale, 1)
            np.testing.assert_allclose(ours / scale, theirs / scale, rtol=0, atol=ulps * np.finfo(ours.dtype).eps)


def raw_call(name, a, *integer_shapes, layout=(0, 2, 1), has_side_effect=False, **flags):
    """Call a factorisation directly, because JAX's own functions hide `info` and the other triangle."""
    integers = [jax.ShapeDtypeStruct((len(a), *shape), np.int32) for shape in integer_shapes]
    return jax.ffi.ffi_call(
        jax._src.lib.lapack.prepare_lapack_call(f"{name}_ffi", a.dtype),
        [a, *integers],
        input_layouts=[layout],
        output_layouts=[layout, *[None] * len(integers)],
        has_side_effect=has_side_effect,
    )(a, **{name: np.uint8(ord(letter)) for name, letter in flags.items()})


def getrf(a):
    return raw_call("getrf", a, (min(a.shape[1:]),), ())


def definite(n, dtype, count=BATCH):
    a = normal((count, n, n), dtype)
    return (a @ a.conj().swapaxes(1, 2) + n * np.eye(n)).astype(dtype)


def with_each_element(a, values):
    """Return `a` with one element of each leading matrix replaced, by each of `values` at each position."""
    for matrix, (value, position) in zip(a, itertools.product(values, np.ndindex(a.shape[1:]))):
        matrix[position] = value
    return a


@pytest.mark.parametrize(
    ("n", "dtype", "uplo"),
    [(1, "f4", "L"), (4, "f4", "U"), (9, "f8", "L"), (13, "f8", "U"), (3, "c8", "L"), (2, "c16", "U")],
)
def test_cholesky_leaves_the_other_triangle_and_reports_the_first_bad_minor(n, dtype, uplo):
    a = definite(n, dtype, 4 * BATCH)
    unread = np.triu(np.ones((n, n), bool), 1)
    a[:, unread if uplo == "L" else unread.T] = 777
    a = with_each_element(a, [0, -1] if a.dtype.kind == "c" else [0, -1, np.nan, np.inf, -np.inf])
    (factor, info), (their_factor, their_info) = both(lambda a: raw_call("potrf", a, (), uplo=uplo), a)
    # LAPACK stops at the first NaN on the diagonal, but older releases of OpenBLAS carry on and report success.
    is_nan = np.isnan(np.diagonal(their_factor, 0, 1, 2))
    their_info = np.where((their_info == 0) & is_nan.any(1), is_nan.argmax(1) + 1, their_info)
    assert set(their_info) == set(range(n + 1))
    np.testing.assert_array_equal(info, their_info)
    assert_agree([factor[info == 0]], [their_factor[info == 0]])


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(1, 1, "f4"), (4, 4, "f4"), (5, 2, "f8"), (2, 4, "f8"), (37, 35, "f8"), (3, 3, "c8"), (2, 2, "c16")],
)
def test_lu_has_lapacks_pivots_and_info(m, n, dtype):
    a = normal((BATCH, m, n), dtype)
    for column in range(n):
        a[column, :, column] = 0
    a[n] = 0
    a[n + 1, :, 0] = (-1) ** np.arange(m)  # The first of equal candidates is the pivot.
    got, want = both(getrf, a)
    assert set(want[2]) == set(range(min(m, n) + 1))
    assert_agree(got, want, ulps=256)


def test_lu_finds_exactly_singular_matrices_and_spreads_nan():
    a = normal((BATCH, 2, 2), "f8")
    a[:4] = [[[1, 2], [2, 4]], [[3, 6], [1, 2]], [[1, 1], [1, 1]], [[0, 0], [0, 5]]]
    a[4:] = with_each_element(a[4:], [np.nan])
    (factors, _, info), want = both(getrf, a)
    assert list(info[:4]) == list(want[2][:4]) == [2, 2, 2, 1]
    assert np.isnan(factors[4:8]).any(axis=(1, 2)).all()
    assert np.isfinite(factors[8:]).all()


@pytest.mark.parametrize(("dtype", "shape"), [("f4", (BATCH, 3, 2)), ("c16", (BATCH, 2, 2))])
def test_every_variant_of_the_triangular_solve(dtype, shape):
    names = "left_side", "lower", "transpose_a", "conjugate_a" if dtype == "c16" else "unit_diagonal"
    variants = [dict(zip(names, flags)) for flags in itertools.product([False, True], repeat=4)]

    def solve(left, right, b):
        return [lax.linalg.triangular_solve(left if each["left_side"] else right, b, **each) for each in variants]

    left, right = (normal((BATCH, n, n), dtype, n) + 8 * np.eye(n, dtype=dtype) for n in shape[1:])
    assert_agree(*both(solve, left, right, normal(shape, dtype)))


def test_a_singular_or_infinite_triangle_gives_lapacks_infinities():
    a = with_each_element(definite(3, "f4"), [0, np.inf, np.nan])
    solve = lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True, lower=True)  # noqa: E731
    got, want = both(solve, a, normal((BATCH, 3, 1), "f4"))
    assert np.isinf(want[0]).any()
    assert_agree(got, want)


@pytest.mark.parametrize(
    ("m", "n", "dtype", "mode"),
    [
        (3, 3, "f4", "reduced"),
        (4, 2, "f8", "complete"),
        (2, 3, "f8", "reduced"),
        (12, 10, "f4", "complete"),
        (2, 2, "c8", "reduced"),
    ],
)
def test_qr_has_lapacks_signs(m, n, dtype, mode):
    a = normal((BATCH, m, n), dtype) + 4 * np.eye(m, n, dtype=dtype)
    a[::2] *= -1
    a[0], a[1] = 0, np.triu(a[1])
    a[2, 0, 0], a[3, 0, 0] = 0.0, -0.0
    a[4] *= np.finfo(dtype).max ** 0.75
    a[5] *= np.finfo(dtype).tiny ** 0.75
    assert_agree(*both(lambda a: [*jnp.linalg.qr(a, mode), *jnp.linalg.qr(a, "raw")], a))


@pytest.mark.parametrize(("n", "dtype", "lower"), [(2, "f8", True), (3, "f4", False), (3, "f8", True)])
def test_eigenvalues_of_clustered_graded_and_extreme_matrices(n, dtype, lower):
    rng, count = np.random.default_rng(0), 20_000
    scales = 10.0 ** rng.uniform(-18, 0, (3, count, n))
    q = np.linalg.qr(normal((count, n, n), "f8"))[0]
    a = np.concatenate(
        [
            normal((count, n, n), "f8"),
            rng.integers(-2, 3, (count, n, n)),
            q * (1 + scales[0, :, None]) @ q.swapaxes(1, 2),
            normal((count, n, n), "f8") * scales[1, :, None] * scales[1, :, :, None] + 1e-20 * np.eye(n),
            normal((count, n, n), "f8") * scales[2, :, None] + np.eye(n),
            normal((100, n, n), "f8") * (float(np.finfo(dtype).max) / 64),
            normal((100, n, n), "f8") * float(np.finfo(dtype).tiny) ** 0.75,
        ]
    ).astype(dtype)
    a[0, 0, 0], a[1, -1, -1] = np.nan, np.inf
    (got,), (want,) = both(lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False)[1], a)
    assert np.isnan(got[:2]).all()  # LAPACK can return finite nonsense for these.
    assert_agree([got[2:]], [want[2:]], ulps=16)


@pytest.mark.parametrize(("dtype", "lower"), [("f4", True), ("f8", False)])
def test_bisection_of_split_graded_and_extreme_matrices(dtype, lower):
    n, limits = 41, np.finfo(dtype)
    x, grades = normal((n, n), "f8"), np.logspace(-20, 0, n)
    wilkinson = np.diag(abs(np.arange(n) - 20.0)) + np.eye(n, k=1) + np.eye(n, k=-1)
    extremes = [x * (float(limits.max) / 64), x * (float(limits.tiny) * 64)]
    a = np.stack([x, x, np.diag(grades), 0 * x, x, 0 * x + 1, wilkinson, x * grades * grades[:, None], *extremes])
    a[0, 3, 3], a[1, 5, 5] = np.nan, np.inf
    a = a.astype(dtype)
    (got,), _ = both(lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False)[1], a)
    assert np.isnan(got[:2]).all()
    np.testing.assert_array_equal(got[2:4], np.diagonal(a[2:4], 0, 1, 2))
    assert_agree([got[4:]], [np.linalg.eigvalsh(a[4:].astype("f8"), "L" if lower else "U").astype(dtype)], ulps=16)


def test_the_library_is_not_asked_for_unused_eigenvectors():
    a = definite(6, "f8", 1)
    artifact = emitters.compile(hlo(jnp.linalg.eigvalsh, a))
    assert [call["attributes"] for call in artifact.manifest["imports"]] == ["{mode = 78 : ui8, uplo = 76 : ui8}"]
    assert_agree(artifact.load()(a), [np.linalg.eigvalsh(a)])


@pytest.mark.parametrize(("shape", "options"), [((150, 40), {"full_matrices": False}), ((2, 40, 100), {})])
def test_only_the_triangle_of_an_oblong_svd_is_left_to_lapack(shape, options):
    def decompose(a):
        return *jnp.linalg.svd(a, **options), jnp.linalg.svd(2 * a, compute_uv=False)

    a = normal(shape, "f8")
    artifact = emitters.compile(hlo(decompose, a))
    assert [tuple(call["operands"][0]["shape"][-2:]) for call in artifact.manifest["imports"]] == [(40, 40)] * 2
    for got, want in zip(artifact.load()(a), decompose(a), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-11)


@pytest.mark.parametrize(("batch", "n", "k", "dtype"), [(301, 17, 2, "f8"), (5, 70, 43, "f4"), (2001, 1, 1, "f4")])
def test_tridiagonal_solves_pivot_and_fail_alone(batch, n, k, dtype):
    below, middle, above = normal((3, batch, n), dtype)
    below[0], above[0] = below[0] + 8, above[0] + 8  # With a zero on the diagonal, this one needs its rows exchanged.
    middle[0, 0], middle[1:] = 0, middle[1:] + 8
    below[1, n // 2] = middle[1, n // 2] = above[1, n // 2] = 0
    below[:, 0] = above[:, -1] = np.nan  # These lie outside the matrix.
    got, want = both(lax.linalg.tridiagonal_solve, below, middle, above, normal((batch, n, k), dtype))
    assert np.isnan(want[0][1]).all()
    assert np.isfinite(want[0][2:]).all()
    assert_agree(got, want)


def test_nothing_is_transposed_between_the_calls_of_a_solve():
    listing = emitters.compile(hlo(jnp.linalg.solve, np.ones((20, 20)), np.ones((20, 1)))).text("optimized-hlo")
    assert len(re.findall(r"f64\[20,20\] transpose", listing)) == 1


def test_eigenvectors_are_left_to_lapack():
    assert forwarded(hlo(jnp.linalg.eigh, definite(3, "f4"))) == ["lapack_ssyevd_ffi"]


def test_whole_functions_and_their_gradients_with_several_batch_dimensions():
    def functions(a, b):
        def loss(a):
            solved = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), b)
            return (solved * jnp.linalg.solve(a, b)).sum() + jnp.linalg.slogdet(a)[1].sum()

        return jax.grad(loss)(a), jnp.linalg.inv(a), jnp.linalg.det(a)

    assert_agree(*both(functions, definite(4, "f8", 1000).reshape(10, 100, 4, 4), normal((10, 100, 4, 1), "f8")))


def test_one_matrix_in_a_loop():
    def step(x, a):
        factor = jnp.linalg.cholesky(a)
        x = jnp.linalg.solve(a[::-1], x + 1) + jax.scipy.linalg.solve_triangular(factor, x, lower=True)
        return x, (x, factor)

    assert_agree(*both(lambda a, x: lax.scan(step, x, a)[1], definite(3, "f4", 7), normal((3, 5), "f4")))


def test_only_a_call_that_repays_its_compile_time_is_replaced():
    def calls(*shape, in_loop=False):
        function = (lambda a: lax.map(jnp.linalg.inv, a)) if in_loop else jnp.linalg.inv
        return forwarded(hlo(function, jax.ShapeDtypeStruct(shape, "f4")))

    everything = ["lapack_sgetrf_ffi", "lapack_strsm_ffi"]
    assert calls(3, 3) == calls(4, 3, 3) == calls(30, 30) == calls(10_000, 10_000) == everything
    assert calls(10_000, 3, 3) == calls(100, 3, 3, in_loop=True) == []
    assert calls(500, 500) == calls(10_000, 40, 40) == calls(100, 40, 40, in_loop=True) == []
    skinny = jax.ShapeDtypeStruct((10_000, 20), "f4")
    assert forwarded(hlo(lambda a: jnp.linalg.qr(a, "r"), skinny)) == ["lapack_sgeqrf_ffi"]


def test_the_arithmetic_is_emitted_once_and_runs_in_the_lanes():
    def square_roots(function):
        listing = emitters.compile(hlo(function, definite(3, "f4", 1024)), "x86-64-v4").text("llvm")
        return re.findall(r"call (.*) @llvm\.sqrt", listing)

    # The first is followed by a loop over each matrix, and the second by one concatenation of the map's results.
    assert square_roots(jnp.linalg.cholesky) == ["<16 x float>"] * 3
    assert square_roots(lambda a: jnp.linalg.qr(a, "raw")[1]) == ["<16 x float>"] * 2


@pytest.mark.parametrize(
    "difference",
    [{"uplo": "X"}, {"new_flag": "N"}, {"layout": (0, 1, 2)}, {"has_side_effect": True}],
    ids=lambda difference: next(iter(difference)),
)
def test_a_call_that_is_not_understood_is_forwarded(difference):
    def calls(**arguments):
        return forwarded(hlo(lambda a: raw_call("potrf", a, (), **arguments), definite(3, "f4")))

    assert calls(uplo="L") == []
    assert calls(**{"uplo": "L", **difference}) == ["lapack_spotrf_ffi"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("76 : ui8", "76 : i32"),
        ("{uplo = 76 : ui8}", "{}"),
        ("spotrf", "dpotrf"),
        ("spotrf", "sgetrf"),
        ("s32", "s64"),
        (f"[{BATCH}", "[0"),
    ],
)
def test_a_call_with_the_wrong_interface_or_no_matrices_is_forwarded(old, new):
    text = hlo(lambda a: raw_call("potrf", a, (), uplo="L"), definite(3, "f4"))
    assert len(forwarded(text.replace(old, new))) == 1
