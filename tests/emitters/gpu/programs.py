"""Programs that together take every path through the GPU's schedules.

`PROGRAMS` maps a name to a JAX function and its arguments. The arguments are chosen so that every sum is exact, and
results can be compared for equality.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from emitters.simulator import SimulatedModule
from tests.emitters.support import lower, normal, whole


def _ids(count, bound):
    """Return `count` random indices for an axis of `bound` elements, some of which are out of range."""
    return np.random.default_rng(count).integers(-2, bound + 2, count, dtype=np.int32)


def _centred(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted * shifted.sum(-1, keepdims=True)


def _conv(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC"))


def _collatz(n):
    def step(state):
        n, steps = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


def _branches(x):
    def step(i, x):
        x = lax.switch(i - 1, [lambda x: x + 1, jnp.flip, lambda x: x * 2], x)
        return lax.cond(i % 2 == 0, lambda: x - 3, lambda: x)

    return lax.fori_loop(0, 6, step, x)


def _unseeded(x):
    """Reduce with a reducer whose initial value cannot seed every thread's accumulator."""
    return [lax.reduce(x, np.int32(-1), lambda a, b: a + b + 1, (axis,)) for axis in (0, 1)]


def _on_tensor_cores(x, y):
    """Multiply in each type and layout. The f16 operand is subnormal, which the ISA would let tensor cores flush."""
    tiny, small = (x * 2.0**-20).astype(np.float16), x.astype(np.int8)
    return (
        jnp.matmul(x.astype(jnp.bfloat16), y.astype(jnp.bfloat16).T, preferred_element_type=np.float32),
        jnp.matmul(tiny.T, y.astype(np.float16), preferred_element_type=np.float32),
        jnp.matmul(small, y.astype(np.int8), preferred_element_type=np.int32),
    )


def _attend_to_one_key(picks, values):
    """Each query matches one key so well that its result is exactly that key's value."""
    queries, keys = (jax.nn.one_hot(at, 48, dtype=jnp.bfloat16) * 16 for at in (picks % 48, jnp.arange(48)))
    return (jax.nn.softmax(queries @ keys.T) @ values.astype(jnp.bfloat16)).astype(np.float32)


def _with_nans(x):
    x[::3, 5::41] = np.nan
    return x


PROGRAMS = {
    "vectors": (lambda x, b: jnp.maximum(x + b, 0) * 3, whole(37, 200), whole(200)),
    "odd_length": (lambda x: x * 2, whole(1031)),
    "long_odd_length": (lambda x: x + lax.iota(np.float32, x.size), whole(65539)),
    "narrow_vectors": (lambda x, y: (x * x, y + 1), whole(40, 104, dtype=np.float16), whole(4160, dtype=np.int8)),
    "offset_vectors": (lambda x: x[1:-3] + x[2:-2] + x[4:][::-1], whole(2052)),
    "masked_vectors": (lambda x: jnp.concatenate([jnp.pad(x[2:], ((1, 1), (3, 2))), x[:, :3]], 1), whole(40, 64)),
    "gathered_vectors": (lambda x, at: x[at], whole(99), _ids(2048, 99)),
    "transpose": (lambda x, y: x.transpose(0, 2, 1) + y, whole(2, 70, 45), whole(2, 45, 70)),
    "row_sums": (lambda x: (x.sum(1), x.max(1)), whole(13, 1200)),
    "short_row_sums": (lambda x: x.sum(1), whole(301, 7)),
    "column_sums": (lambda x: x.sum(0), whole(150, 148)),
    "narrow_column_sums": (lambda x: x.sum((0, 2)), whole(9, 5, 33, dtype=np.int32)),
    "whole_sum": (jnp.sum, whole(70001)),
    "unseeded_sums": (_unseeded, whole(45, 77, dtype=np.int32)),
    "argmax": (lambda x: (x.argmax(1), x.argmin(0)), _with_nans(whole(70, 600))),
    "row_per_warp": (_centred, whole(24, 100)),
    "row_per_block": (_centred, whole(9, 3000, dtype=np.int32)),
    "row_past_shared_memory": (lambda x: _centred(x * x * x - x), whole(8, 13000, dtype=np.int32)),
    "matmul": (lambda x, y, b: jnp.maximum(x @ y + b, 0), whole(70, 37), whole(37, 45), whole(45)),
    "transposed_matmul": (lambda x, y: jnp.einsum("bkm,bnk->bmn", x, y), whole(2, 40, 36), whole(2, 64, 40)),
    "large_tiles": (jnp.matmul, whole(33, 130, 3), whole(33, 3, 132)),
    "long_matmul": (jnp.matmul, whole(3, 4099, dtype=np.int32), whole(4099, 6, dtype=np.int32)),
    "split_matmul": (lambda x, y: jnp.einsum("biak,bank->bni", x, y), whole(2, 7, 3, 1200), whole(2, 3, 6, 1200)),
    "tensor_cores": (_on_tensor_cores, whole(80, 80), whole(80, 80, seed=1)),
    "attention": (_attend_to_one_key, _ids(70, 48), whole(48, 24)),
    "convolution": (_conv, whole(2, 9, 10, 4), whole(3, 3, 4, 8)),
    "update_slice": (lambda x, u, i: lax.dynamic_update_slice(x, u, (i, i)), whole(50, 70), whole(40, 64), np.int32(3)),
    "scatter_add": (lambda x, at: jax.ops.segment_sum(x, at, 5), whole(300, 3), _ids(300, 5)),
    "scatter_max": (lambda x, at: jax.ops.segment_max(x, at, 5), whole(300, dtype=np.int32), _ids(300, 5)),
    "scatter_bytes": (lambda x, at: jax.ops.segment_sum(x, at, 5), whole(300, dtype=np.int8), _ids(300, 5)),
    "scatter_complex": (lambda x, at: jax.ops.segment_sum(x * (1 + 2j), at, 5), whole(99), _ids(99, 5)),
    "scans": (lambda x: (lax.cumsum(x, 1), lax.cummax(x, 0, reverse=True)), whole(11, 75)),
    "long_scan": (lambda x: lax.cumsum(x, 0), whole(5001, 2)),
    "top_k": (lambda x: lax.top_k(x, 5), whole(6, 100)),
    "loop_on_one_thread": (_collatz, np.int32(27)),
    "loop_on_one_block": (_branches, normal(1000)),
    "loop_on_the_host": (_branches, normal(20_000)),
}  # fmt: skip


@functools.cache
def module_of(name, target):
    return SimulatedModule(lower(*PROGRAMS[name]), target)


def artifact_of(name, target):
    return module_of(name, target).artifact


@functools.cache
def _expected(name):
    function, *arguments = PROGRAMS[name]
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.leaves(jax.jit(function)(*arguments))


def assert_right(name, run):
    """Assert that `run` gives exactly JAX's results on the CPU for the program called `name`."""
    for got, want in zip(run(*PROGRAMS[name][1:]), _expected(name), strict=True):
        np.testing.assert_array_equal(got, np.asarray(want), strict=True)
