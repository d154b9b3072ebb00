"""Whole programs that never mention hlokiln, run with its environment variables."""

import os
import re
import subprocess
import sys

from tests.hlokiln.support import in_new_process
from tests.service.harness import ROOT

PROGRAM = """
import emitters  # The user's own module, which has the same name as hlokiln's compiler.
import jax, jax.numpy as jnp

jax.config.update("jax_compilation_cache_dir", "jax-cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
def quarter(x):
    return x * 0.25
print(emitters.PARTICLES, float(jax.jit(quarter)(jnp.float32(2.0**-126))) > 0)
print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.asarray([1, 2])))
"""


def test_the_variable_alone_enables_it_and_a_second_run_compiles_nothing(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "emitters.py").write_text("PARTICLES = 7")
    shared = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_NUM_CPU_DEVICES": "2", "HLOKILN_REPORT": "1"}

    def run(enable):
        variables = os.environ | shared | {"HLOKILN_ENABLE": enable}
        ended = subprocess.run(
            [sys.executable, "train.py"], cwd=tmp_path, env=variables, capture_output=True, text=True, check=True
        )
        counts = re.search(r"hlokiln: (\d+) compiled, (\d+) hits, (\d+) handed back", ended.stderr)
        return ended.stdout, counts and tuple(map(int, counts.groups())), ended.stderr

    # XLA flushes the subnormal result to zero, which tells whose code ran. JAX's cache must not mix the two up.
    plain = run("")
    assert plain == ("7 False\n[3 3]\n", None, "")
    output, (compiled, hits, handed_back), log = run("1")
    assert output == "7 True\n[3 3]\n" and compiled > 0 and handed_back > 0
    assert log.count("hlokiln leaves") == 1
    assert re.search(r"handed back: it runs on several devices.*\n +1 from .*train\.py:10", log)
    assert run("1")[:2] == (output, (0, compiled + hits, handed_back))
    assert run("0") == plain


def test_a_warm_run_imports_neither_the_compiler_nor_the_network():
    program = """
import sys, jax
jax.numpy.arange(7) + 7
print(*sorted({"emitters.pipeline", "hlokiln.format.schema", "urllib3"} & sys.modules.keys()))
"""
    runs = [in_new_process(program, HLOKILN_ENABLE="1") for _ in range(2)]
    assert runs == ["emitters.pipeline hlokiln.format.schema\n", "\n"]


def test_unless_it_is_enabled_jax_imports_next_to_nothing_of_hlokiln():
    program = """
import sys, jax
jax.devices()
print("hlokiln.jax_plugin" in sys.modules, *{"emitters", "llvmlite", "orjson", "urllib3"} & sys.modules.keys())
"""
    assert in_new_process(program, HLOKILN_ENABLE="") == "True\n"


def test_the_readmes_example_agrees_with_xla():
    program = f"""
import runpy, hlokiln
runpy.run_path({str(ROOT / "examples/unchanged.py")!r})
print(*sorted(check["name"] for check in hlokiln.report()["checks"] if not check["difference"]))
"""
    answer, checked = in_new_process(program, HLOKILN_ENABLE="1", HLOKILN_FALLBACK="0", HLOKILN_CHECK="1").splitlines()
    assert answer == "The damping is 0.300."
    assert {"improve", "swing"} <= set(checked.split())
