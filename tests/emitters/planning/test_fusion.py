"""What fuses, what does not, and what is compiled only once."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import emitters
from tests.emitters.support import check, compiled, lower, normal, whole


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain


def adam(p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v * v + 0.001 * g * g
    return p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v


ONE_KERNEL = {
    "softmax": (jax.nn.softmax, normal(70, 333)),
    "layer norm": (layer_norm, normal(4, 33, 100), normal(100)),
    "adam": (adam, *(normal(5003, seed=seed) for seed in range(4))),
    "dense layer": (lambda x, w, b: jax.nn.gelu(x @ w.T + b), normal(50, 70), normal(90, 70), normal(90)),
    "embedding bag": (lambda table, ids: table[ids].sum(1), normal(100, 40), np.arange(600).reshape(30, 20) % 100),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_arena(name):
    function, *arguments = ONE_KERNEL[name]
    arguments = [x.astype(np.int32) if x.dtype == np.int64 else x for x in arguments]
    manifest = check(function, *arguments, tolerance=2e-5).manifest
    assert (manifest["launches"], manifest["arena_bytes"]) == (1, 0)


@pytest.mark.parametrize(("row", "launches"), [(10, 2), (200, 1)])
def test_costly_work_on_each_row_s_total_joins_only_long_rows(row, launches):
    x = normal(64, row)
    assert check(lambda x: jnp.tanh(jnp.log((x * x).sum(1))), x, tolerance=1e-6).manifest["launches"] == launches
    assert check(lambda x: (x * x).sum(1) * 2, x, tolerance=1e-5).manifest["launches"] == 1


@pytest.mark.parametrize("dims", [(65537,), (65539,), (1025, 16), (257, 300)])
def test_a_split_reduction_may_leave_a_very_short_part(dims):
    x = whole(*dims)
    x[-1, ...] += 7  # Wins in most columns, and lies in the short part.
    check(lambda x: x.argmax(0), x)


def test_equal_layers_share_their_kernels_and_their_memory():
    def model(x, weights):
        for w in weights:
            x = jax.nn.softmax(x @ w)
        return x

    few, many = (check(model, normal(40, 48), [normal(48, 48)] * n, tolerance=1e-5).manifest for n in (3, 12))
    assert many["kernels"] == few["kernels"] and many["arena_bytes"] <= few["arena_bytes"]
    assert many["launches"] == 4 * few["launches"]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x[1:] + x[:-1]) / 2,
        lambda x: (jnp.pad(x[:-1], (0, 1)) + x) / 2,
        lambda x: jnp.concatenate([x[:100], x[100:]])[::-1] / 2 + x / 2,
        lambda x: x.reshape(8, 25).T.reshape(10, 20).T.reshape(200),
    ],
)
def test_chains_that_read_a_value_twice_stay_linear(step):
    def chain(length):
        return lambda x: [x := step(x) for _ in range(length)][-1]

    x = normal(200)
    short, long = (compiled(chain(length), x) for length in (15, 60))
    assert len(long.text("llvm")) < 6 * len(short.text("llvm"))
    # One operation at a time, because XLA's own compile of the last chain does not end.
    np.testing.assert_allclose(long.load()(x)[0], chain(60)(x), 1e-5, 1e-6)


def test_a_recomputed_value_rounds_alike_in_every_copy():
    def function(x, y):
        z = x * y + 1
        return (z - z.max(0)).max(0)

    x, y = normal(300, 50), normal(300, 50, seed=1)
    assert not emitters.compile(lower(function, x, y)).load()(x, y)[0].any()


def test_excess_precision_is_opt_in():
    module = """ENTRY e {
      a = bf16[40] parameter(0)  b = bf16[40] parameter(1)
      sum = bf16[40] add(a, b)  ROOT back = bf16[40] subtract(sum, a)
    }"""
    a, b = np.full(40, 512, ml_dtypes.bfloat16), np.ones(40, ml_dtypes.bfloat16)
    assert set(emitters.compile(module).load()(a, b)[0]) == {0}
    assert set(emitters.compile(module, options={"allow_excess_precision": True}).load()(a, b)[0]) == {1}
