"""Working memory that only the calling thread can use is reserved once, and not for every thread."""

import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
from jax import lax

import emitters
from tests.emitters.support import check, compiled, normal

LENGTH = 100_000
SORT_SCRATCH = 24 * LENGTH  # In bytes: 4 for each position, 4 for each key, and two arrays of 8-byte pairs.


def test_sorts_of_one_row_share_one_workspace_in_the_arena():
    def function(x):
        first = jnp.sort(jnp.abs(x) * 2)
        return lax.fori_loop(0, 3, lambda _, y: jnp.sort(x - y[::-1]), first), first

    manifest = check(function, normal(LENGTH)).manifest
    assert manifest["scratch_bytes_per_thread"] == 64
    assert 2 * SORT_SCRATCH <= manifest["arena_bytes"] < 3 * SORT_SCRATCH  # The row is sorted in two parts.


def test_a_small_serial_sort_beside_a_parallel_kernel_takes_no_scratch_from_other_threads():
    manifest = check(lambda x, y: (jnp.argsort(x), y * 2), normal(3000), normal(1 << 20)).manifest
    assert manifest["scratch_bytes_per_thread"] == 64


def test_a_parallel_sort_has_a_scratch_for_each_thread():
    manifest = check(jnp.sort, normal(3, LENGTH)).manifest
    assert manifest["scratch_bytes_per_thread"] >= SORT_SCRATCH


def test_a_kernel_in_line_takes_a_large_scratch_from_the_arena():
    module = f"""
    less {{ a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT l = pred[] compare(a, b), direction=LT }}
    least {{ a = s32[] parameter(0)  all = s32[{LENGTH}] broadcast(a), dimensions={{}}
      at = s32[{LENGTH}] iota(), iota_dimension=0  down = s32[{LENGTH}] subtract(all, at)
      up = s32[{LENGTH}] sort(down), dimensions={{0}}, to_apply=less
      first = s32[1] slice(up), slice={{[0:1]}}  ROOT r = s32[] reshape(first) }}
    more {{ x = s32[2] parameter(0)  first = s32[1] slice(x), slice={{[0:1]}}  a = s32[] reshape(first)
      zero = s32[] constant(0)  ROOT go = pred[] compare(a, zero), direction=GT }}
    step {{ x = s32[2] parameter(0)  ROOT y = s32[2] map(x), dimensions={{0}}, to_apply=least }}
    ENTRY e {{ x = s32[2] parameter(0)  ROOT w = s32[2] while(x), condition=more, body=step }}"""
    artifact = emitters.compile(module)
    assert artifact.manifest["scratch_bytes_per_thread"] == 64
    assert artifact.load()(np.int32([2 * LENGTH, 0]))[0].tolist() == [3 - LENGTH, 3 - 3 * LENGTH]


def test_a_long_sort_runs_on_a_machine_with_many_cores(tmp_path):
    """If each of the 1,024 threads had its own scratch, the call would ask for 24 GB."""
    compiled(jnp.sort, normal(10 * LENGTH)).save(tmp_path / "sort.kiln")
    code = f"""
import resource, sys, numpy as np, hlokiln
run, x = hlokiln.load(sys.argv[1]), np.arange({10 * LENGTH}, dtype=np.float32)
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
assert (run(x[::-1])[0] == x).all()
"""
    variables = {**os.environ, "HLOKILN_THREADS": "1024", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", code, tmp_path / "sort.kiln"], env=variables, check=True)
