"""Nothing is contracted, merged or moved across an `opt-barrier`, and a barrier costs no copy and no kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.lax import optimization_barrier as barrier

import emitters
from hlokiln.format import outline
from tests.emitters.support import check, compiled, cpu_and_gpu, loaded, lower, normal, whole


def _in_a_reducer(function, a, c):
    """Reduce a single row, so that the reducer is applied once, to that row and the initial values."""

    def combine(left, right):
        return function(left[0] + right[0], left[1] + right[1]), left[1]

    zero = jnp.zeros((), a.dtype)
    return lax.reduce((a[None], c[None]), (zero, zero), combine, (0,))[0]


# Each applies an elementwise function of two arrays in a different kind of computation.
PLACES = {
    "entry": lambda function, a, c: function(a, c),
    "loop": lambda function, a, c: lax.fori_loop(0, 2, lambda _, s: (*s[:2], function(*s[:2])), (a, c, c))[2],
    "scalar loop": lambda function, a, c: lax.map(lambda pair: function(*pair), (a, c)),
    "branch": lambda function, a, c: lax.cond(a[0] > 0, function, lambda a, c: a, a, c),
    "reducer": _in_a_reducer,
}


@cpu_and_gpu
@pytest.mark.parametrize("place", PLACES)
def test_a_product_is_rounded_at_a_barrier(place, target):
    a = np.full(20, 1 + 2**-12, np.float32)
    module = lower(lambda a, c: PLACES[place](lambda a, c: barrier(a * a) - c, a, c), a, a)
    assert not loaded(module, target)(a, a * a)[0].any()


@cpu_and_gpu
@pytest.mark.parametrize("place", PLACES)
def test_excess_precision_ends_at_a_barrier(place, target):
    a, one = np.full(20, 512, ml_dtypes.bfloat16), np.ones(20, ml_dtypes.bfloat16)
    module = lower(lambda a, c: PLACES[place](lambda a, c: barrier(a + c) - a, a, c), a, a)
    assert not loaded(module, target, allow_excess_precision=True)(a, one)[0].any()


@cpu_and_gpu
def test_a_loop_that_only_passes_a_product_through_a_barrier_still_hides_it(target):
    a = np.full(20, 1 + 2**-12, np.float32)
    module = lower(lambda a, c: lax.fori_loop(0, 2, lambda _, x: barrier(x), a * a) - c, a, a)
    assert not loaded(module, target)(a, a * a)[0].any()


def _count(opcode, artifact):
    """Return how many instructions with `opcode` the artifact's kernels hold."""
    return artifact.text("optimized-hlo").count(f" {opcode}(")


def test_equal_work_on_the_two_sides_of_a_barrier_is_not_merged():
    x = normal(50)
    assert _count("sine", compiled(lambda x: jnp.sin(x) + jnp.sin(x), x)) == 1
    assert _count("sine", compiled(lambda x: jnp.sin(x) + jnp.sin(barrier(x)), x)) == 2
    assert _count("sine", compiled(lambda x: jnp.sin(barrier(x)) + jnp.sin(barrier(x)), x)) == 2


@pytest.mark.parametrize("place", ["entry", "reducer"])
def test_a_constant_is_not_known_after_a_barrier(place):
    def divisions(hide):
        x = normal(20)
        halved = compiled(lambda a, c: PLACES[place](lambda a, c: a / hide(jnp.float32(2)), a, c), x, x)
        return halved.text("llvm").count("fdiv")

    assert divisions(lambda x: x) == 0 < divisions(barrier)


def _kernel_order(artifact):
    """Return the main operation of each kernel, in the order in which the kernels run."""
    plan = outline.decode(artifact.text("outline"))
    return [plan.kernels[step.callee].hero for step in plan.steps]


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_90"])
@pytest.mark.parametrize("is_used", [True, False])
def test_users_wait_for_every_operand(is_used, target):
    def function(x, y):
        early = jnp.exp(x)  # Without the barrier, the sine would join this kernel.
        x, late = barrier((x, jnp.tanh(y)))
        return early, jnp.sin(x), *[late] * is_used

    order = _kernel_order(compiled(function, normal(300), normal(7, 11), target=target))
    assert order.index("tanh") < order.index("sine")


def _scan_with_weights(through, x, w):
    return lax.while_loop(lambda s: s[0] < 30, lambda s: through((s[0] + 1, s[1] + s[2], s[2])), (0, x, w))[1:]


def _update_in_a_branch(through, x, w):
    return lax.cond(w[0, 0] > 0, lambda x: through(x).at[0].set(1), through, x + w)


# Each is a function of the barrier, or of the identity in its place, and of two matrices.
FREE_BARRIERS = {
    "parameters": lambda through, x, w: jnp.matmul(*through((x, w))),
    "results": lambda through, x, w: through((x @ w, w @ w)),
    "a transposed product": lambda through, x, w: through((x @ w).T) @ w,
    "one after another": lambda through, x, w: through(through(x @ w)) @ w,
    "the same array twice": lambda through, x, w: jnp.subtract(*through((x, x))),
    "views": lambda through, x, w: through(x.T[::-1]) + through(jnp.broadcast_to(w[None], (2, 48, 48))),
    "all parts of a split": lambda through, x, w: jnp.matmul(*through((x[:24], x[24:].T))),
    "constants": lambda through, x, w: x * through(np.float32(3)) + through(whole(48)) + through(jnp.ones((48, 48))),
    "an unused result": lambda through, x, w: through((x, w))[0] + 1,
    "an update in place": lambda through, x, w: through(x @ w).at[3].set(1),
    "a loop's state": _scan_with_weights,
    "a branch": _update_in_a_branch,
}


@cpu_and_gpu
@pytest.mark.parametrize("name", FREE_BARRIERS)
def test_a_barrier_costs_no_copy_and_no_kernel(name, target):
    arguments = whole(48, 48), whole(48, 48, seed=1)
    plain, guarded = (partial(FREE_BARRIERS[name], through) for through in (lambda x: x, barrier))
    results = loaded(lower(guarded, *arguments), target)(*arguments)
    np.testing.assert_equal(list(results), jax.tree.leaves(jax.device_get(jax.jit(plain)(*arguments))))
    without, within = (compiled(function, *arguments, target=target).manifest for function in (plain, guarded))
    assert within["launches"] <= without["launches"] and within["arena_bytes"] <= without["arena_bytes"]


def test_tokens_and_nested_tuples_pass_through():
    module = """ENTRY e {
      x = f32[9] parameter(0)  token = token[] after-all()  alone = token[] opt-barrier(token)
      inner = (token[], f32[9]) tuple(alone, x)  outer = ((token[], f32[9]), f32[9]) tuple(inner, x)
      held = ((token[], f32[9]), f32[9]) opt-barrier(outer)
      pair = (token[], f32[9]) get-tuple-element(held), index=0
      y = f32[9] get-tuple-element(pair), index=1  ROOT z = f32[9] negate(y)
    }"""
    artifact, x = emitters.compile(module), whole(9)
    np.testing.assert_array_equal(artifact.load()(x)[0], -x)
    assert artifact.manifest["launches"] == 1


def test_a_complex_parameter_is_not_copied_into_its_parts():
    z = (whole(500) + 1j * whole(500, seed=1)).astype(np.complex64)
    manifest = check(lambda z: barrier(z) * z, z).manifest
    assert (manifest["launches"], manifest["arena_bytes"]) == (1, 0)


def test_a_parameter_in_another_layout_is_not_copied():
    module = """ENTRY e {
      x = f32[30,20]{0,1} parameter(0)  held = f32[30,20]{0,1} opt-barrier(x)  ROOT y = f32[30,20]{0,1} negate(held)
    }"""
    artifact, x = emitters.compile(module), whole(30, 20)
    np.testing.assert_array_equal(artifact.load()(x)[0], -x)
    assert artifact.manifest["launches"] == 1


@pytest.mark.parametrize(
    ("step", "copies"),
    [
        (lambda x: barrier(x).at[3].set(1), 0),
        (lambda x: barrier(x).at[3].set(x[5]), 0),
        (lambda x: barrier((x.at[3].set(1), x))[0], 0),
        (lambda x: jnp.add(*barrier((x.at[3].set(1), x))), 1),  # The old contents are needed after the update.
        (lambda x: barrier(x)[::-1] + x, 1),
    ],
)
def test_a_donated_buffer_is_overwritten_only_when_no_name_for_it_is_read_again(step, copies):
    x = whole(100, 100)
    artifact = compiled(step, x, donate_argnums=0)
    np.testing.assert_array_equal(artifact.load()(x.copy(), donate=True)[0], step(jnp.asarray(x)))
    assert artifact.manifest["arena_bytes"] // x.nbytes == copies


def _mlp(x, w):
    return x + jnp.tanh(x @ w) @ w.T


def _attention(x, w):
    q, k, v = jnp.split(checkpoint_name(x @ w, "qkv"), [16, 32], axis=1)
    return x + jax.nn.softmax(q @ k.T) @ v @ w[:, 32:].T


def _chain(block):
    def run(x, weights):
        for w in weights:
            x = block(x, w)
        return x

    return run


def _nested(block):
    return lambda x, weights: _chain(jax.checkpoint(_chain(block)))(x, [weights[n : n + 4] for n in (0, 4, 8)])


def _scanned(block):
    return lambda x, weights: lax.scan(lambda x, w: (block(x, w), None), x, jnp.stack(weights))[0]


@pytest.mark.parametrize(
    ("block", "model", "policy"),
    [
        (_mlp, _chain, None),
        (_mlp, _nested, None),
        (_mlp, _scanned, None),
        (_attention, _chain, jax.checkpoint_policies.save_only_these_names("qkv")),
    ],
)
def test_checkpoints_keep_only_one_block_s_activations(block, model, policy):
    x, weights = normal(512, 16), [normal(16, 128, seed=n) / 16 for n in range(12)]

    def step(block):
        def clipped_gradients(x, weights):
            # The norm reads every gradient, so nothing but the barriers makes a gradient be computed early.
            gradients = jax.grad(lambda weights: (model(block)(x, weights) ** 2).mean())(weights)
            norm = jnp.sqrt(sum((each * each).sum() for each in gradients))
            return [each / norm for each in gradients]

        return clipped_gradients

    checkpointed = step(jax.checkpoint(block, policy=policy))
    arena = check(checkpointed, x, weights, tolerance=1e-5).manifest["arena_bytes"]
    assert arena < compiled(step(block), x, weights).manifest["arena_bytes"] / 2
    assert arena <= jax.jit(checkpointed).lower(x, weights).compile().memory_analysis().temp_size_in_bytes * 1.05
