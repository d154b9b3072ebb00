"""The opcode `scan`, which JAX emits for cumulative sums when it lowers for a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emitters
from emitters.hlo import canonical
from emitters.hlo.proto_writer import to_proto
from emitters.hlo.readers import read
from hlokiln.errors import InvalidModule
from tests.emitters.hlo.support import to_json
from tests.emitters.support import cpu_and_gpu, loaded, whole

# Each step composes two affine maps, which is associative but not commutative.
AFFINE = """HloModule m
step {{ a = s32[3] parameter(0)  b = s32[3] parameter(1)  p = s32[3] parameter(2)  q = s32[3] parameter(3)
  ap = s32[3] multiply(a, p)  aq = s32[3] multiply(a, q)  next = s32[3] add(aq, b)
  ROOT r = (s32[3], s32[3], s32[3], s32[3]) tuple(ap, next, ap, next) }}
ENTRY e {{ a = s32[3,{n}] parameter(0)  b = s32[3,{n}] parameter(1)  p = s32[3] parameter(2)  q = s32[3] parameter(3)
  ROOT r = (s32[3,{n}], s32[3,{n}], s32[3], s32[3]) scan(a, b, p, q), dimensions={{1}}, num_carries=2,
    is_reverse={reverse}, is_associative={associative}, to_apply=step }}"""
# The output is the carry from before the step, and has another shape than the input.
EXCLUSIVE = """HloModule m
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
step { x = f32[4] parameter(0)  c = f32[] parameter(1)  next = f32[] reduce(x, c), dimensions={0}, to_apply=add
  ROOT r = (f32[], f32[]) tuple(c, next) }
ENTRY e { x = f32[5,4] parameter(0)  c = f32[] parameter(1)
  ROOT r = (f32[5], f32[]) scan(x, c), dimensions={0}, num_carries=1, is_associative=true, to_apply=step }"""


def _for_cuda(function, x):
    return jax.jit(function).trace(x).lower(lowering_platforms=("cuda",)).compiler_ir("hlo")


@cpu_and_gpu
@pytest.mark.parametrize(("shape", "axis", "dtype"), [((3, 300), 1, "f4"), ((9, 2, 5), 0, "i4"), ((1,), 0, "f2")])
def test_a_cumulative_sum_that_was_lowered_for_cuda(target, shape, axis, dtype):
    x = whole(*shape, dtype=dtype)
    text = _for_cuda(lambda x: jnp.cumsum(x, axis), x).as_hlo_text()
    np.testing.assert_array_equal(loaded(text, target)(x)[0], np.cumsum(x, axis, dtype), strict=True)


def test_every_form_is_the_same_module_and_needs_one_kernel():
    computation = _for_cuda(lambda x: jnp.cumsum(x, 1), whole(3, 300))
    text = computation.as_hlo_text()
    forms = text, computation.as_serialized_hlo_module_proto(), to_json(text), to_proto(read(text))
    assert len({canonical.encode(read(form)) for form in forms}) == 1
    listing = emitters.compile(text, "sm_90")
    assert "prefix-scan" in listing.text("optimized-hlo")
    assert listing.manifest["launches"] == 1


@cpu_and_gpu
@pytest.mark.parametrize("associative", ["true", "false"])
@pytest.mark.parametrize(("n", "reverse"), [(70, "false"), (9, "true"), (1, "true"), (0, "false")])
def test_carries_pass_through_the_steps_in_order(target, associative, n, reverse):
    (a, b), (p, q) = whole(2, 3, n, dtype="i4") | 1, whole(2, 3, dtype="i4")
    results = loaded(AFFINE.format(n=n, reverse=reverse, associative=associative), target)(a, b, p, q)
    ps, qs = np.empty_like(a), np.empty_like(b)
    for at in range(n)[:: -1 if reverse == "true" else 1]:
        ps[:, at], qs[:, at] = p, q = a[:, at] * p, a[:, at] * q + b[:, at]
    for got, want in zip(results, (ps, qs, p, q), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@cpu_and_gpu
def test_outputs_that_are_not_the_carries(target):
    x = whole(5, 4)
    before, total = loaded(EXCLUSIVE, target)(x, np.float32(7))
    np.testing.assert_array_equal([*before, total], np.cumsum([7, *x.sum(1)]))


def test_each_step_draws_its_own_random_numbers():
    module = """HloModule m
    step { x = f32[] parameter(0)  one = f32[] constant(1)  u = f32[] rng(x, one), distribution=rng_uniform
      ROOT r = (f32[]) tuple(u) }
    ENTRY e { x = f32[6] parameter(0)  ROOT r = (f32[6]) scan(x), dimensions={0}, num_carries=0, to_apply=step }"""
    assert len(set(loaded(module, "host")(np.zeros(6, "f4"))[0])) == 6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_carries=1", "num_carries=2", "num_carries must be in"),
        ("dimensions={0}, num", "dimensions={1}, num", "parameter 0"),
        ("(f32[], f32[]) tuple(c, next)", "(f32[], f32[4]) tuple(c, x)", "the next carry"),
        ("(f32[], f32[]) tuple(c, next)", "f32[] negate(next)", "must return a tuple"),
    ],
)
def test_a_malformed_scan_is_refused(old, new, message):
    with pytest.raises(InvalidModule, match=message):
        emitters.compile(EXCLUSIVE.replace(old, new))
