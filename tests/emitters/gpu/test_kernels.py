"""Tests the GPU's schedules in the simulator, with the threads in both orders, and assembles them with ptxas."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emitters
from emitters.gpu import grid, simulate
from emitters.pipeline import assembly
from emitters.simulator import SimulatedModule
from hlokiln.errors import ModuleTooLarge
from tests.differential.compare import compiler_mismatch
from tests.differential.generator import generate
from tests.emitters.gcds import assert_gcds, gcd_module
from tests.emitters.gpu.assemble import assemble
from tests.emitters.gpu.programs import PROGRAMS, artifact_of, assert_right, module_of
from tests.emitters.support import lower, normal


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_are_right_in_either_order_and_do_not_spill(name):
    module = module_of(name, "sm_90")
    assert assemble(module.artifact) == 0
    for reverse in (False, True):
        assert_right(name, module.load(reverse))


@pytest.mark.parametrize("name", ["narrow_vectors", "argmax", "large_tiles", "scatter_bytes"])
def test_programs_assemble_for_sm_80(name):
    assert assemble(artifact_of(name, "sm_80")) == 0


@pytest.mark.parametrize("seed", range(2, 10))
def test_random_modules(seed):
    assert compiler_mismatch(generate(seed), "sm_90") is None


def _ptx(name):
    return assembly(artifact_of(name, "sm_90"))


@pytest.mark.parametrize("name", ["vectors", "long_odd_length", "row_per_warp", "column_sums"])
def test_aligned_arrays_are_read_128_bits_at_a_time(name):
    assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)|cp\.async\.cg", _ptx(name))


def test_schedules_use_shared_memory_shuffles_atomics_and_narrow_indices():
    assert "ld.shared" in _ptx("transpose")
    assert artifact_of("split_matmul", "sm_90").manifest["launches"] > 1
    assert "shfl.sync" in _ptx("row_sums")
    assert re.search(r"(atom|red)\S*\.max\.s32", _ptx("scatter_max"))
    assert artifact_of("row_past_shared_memory", "sm_90").manifest["arena_bytes"] >= 8 * 13000 * 4
    assert not re.search(r"(mul\.lo|div|rem)\.[su]64", _ptx("vectors") + _ptx("convolution"))


def test_nothing_flushes_subnormals_or_contracts_on_its_own():
    ptx = "".join(map(_ptx, ["vectors", "matmul", "narrow_vectors"]))
    assert not re.search(r"\.ftz|\.approx", ptx)
    # ptxas may fuse a multiplication and an addition unless they name their rounding.
    assert not re.search(r"\b(add|sub|mul)\.f32", ptx)


def _layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("function", [jax.nn.softmax, _layer_norm])
def test_softmax_and_layer_norm_are_one_kernel(function):
    x = normal(16, 768)
    module = SimulatedModule(lower(function, x), "sm_80")
    assert module.artifact.manifest["launches"] == 1
    np.testing.assert_allclose(module.load()(x)[0], function(x), rtol=1e-5, atol=1e-6)


def test_indices_past_32_bits():
    module = """ENTRY e { x = u8[3,3000000000] parameter(0)  ROOT y = u8[3,3000000000] reverse(x), dimensions={0} }"""
    artifact = emitters.compile(module, "sm_90")
    assert re.search(r"mul i64 \S+, -?3000000000\b", artifact.text("llvm"))
    assert assemble(artifact) == 0


def test_a_block_does_several_work_items_when_scratch_is_limited(monkeypatch):
    monkeypatch.setattr(grid, "_MAX_LAUNCH_SCRATCH_BYTES", 3 * 13000 * 4)
    module = SimulatedModule(lower(*PROGRAMS["row_past_shared_memory"]))
    assert module.artifact.manifest["arena_bytes"] < 8 * 13000 * 4
    assert_right("row_past_shared_memory", module.load())


def test_nested_computations_with_loops_are_device_functions():
    module = SimulatedModule(gcd_module(45))
    assert ".func" in assembly(module.artifact)
    assemble(module.artifact)
    assert_gcds(module.load(), 45)


def test_a_device_function_runs_every_kind_of_kernel():
    def heavy(a):
        m = (jnp.arange(144).reshape(12, 12) * a) % 7
        ordered = jnp.sort((m @ m).cumsum(1).T.ravel() % 11)
        best = jax.lax.top_k(m.ravel(), 5)[1]
        return jnp.zeros(11, jnp.int32).at[ordered].add(ordered).argmax() + ordered[70] + best @ jnp.arange(5)

    x = np.arange(40, dtype=np.int32)
    callee = jax.jit(heavy).lower(x[0]).compiler_ir("hlo").as_hlo_text()
    name = re.search(r"ENTRY (\S+)", callee)[1]
    module = f"""{callee.split(chr(10), 1)[1].replace("ENTRY ", "")}
    ENTRY e {{ x = s32[40] parameter(0)  ROOT y = s32[40] map(x), dimensions={{0}}, to_apply={name} }}"""
    simulated = SimulatedModule(module)
    np.testing.assert_array_equal(simulated.load()(x)[0], jax.jit(jax.vmap(heavy))(x))
    assemble(simulated.artifact)


def test_a_scatter_of_several_arrays_keeps_them_together():
    module = """
    best { a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
      wins = pred[] compare(b, a), direction=GT  v = f32[] select(wins, b, a)  k = s32[] select(wins, j, i)
      ROOT t = (f32[], s32[]) tuple(v, k) }
    ENTRY e { x = f32[20,70] parameter(0)  at = s32[20] parameter(1)  row = s32[20,70] iota(), iota_dimension=0
      low = f32[] constant(-inf)  lows = f32[70,2] broadcast(low), dimensions={}
      rows = s32[70,2] iota(), iota_dimension=0
      ROOT s = (f32[70,2], s32[70,2]) scatter(lows, rows, at, x, row), update_window_dims={1}, inserted_window_dims={1},
        scatter_dims_to_operand_dims={1}, index_vector_dim=1, to_apply=best }"""
    x, at = normal(20, 70), np.arange(20, dtype=np.int32) // 10
    values, rows = simulate(module, reverse=True)(x, at)
    np.testing.assert_array_equal(values.T, x.reshape(2, 10, 70).max(1))
    np.testing.assert_array_equal(rows.T, x.reshape(2, 10, 70).argmax(1) + np.array([[0], [10]]))


def test_an_operation_with_more_buffers_than_a_kernel_takes_is_refused():
    count = 2100
    scalars = " ".join(f"p{n} = s8[] parameter({n})" for n in range(2 * count))
    arrays = " ".join(f"x{n} = s8[2] parameter({n})" for n in range(count))
    module = f"""less {{ {scalars} ROOT l = pred[] compare(p0, p1), direction=LT }}
    ENTRY e {{ {arrays} ROOT s = ({", ".join(["s8[2]"] * count)}) sort({", ".join(f"x{n}" for n in range(count))}),
      dimensions={{0}}, to_apply=less }}"""
    with pytest.raises(ModuleTooLarge, match="4200 operands and results"):
        emitters.compile(module, "sm_90")
