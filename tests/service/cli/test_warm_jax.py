"""Warming for a JAX program that runs under `hlokiln.enable`, with real processes."""

import json
import subprocess
import sys

from hlokiln.names import EAGER_OPERATIONS
from tests.service.harness import environment, new_module

PROGRAM = """
import json, sys
import jax, jax.numpy as jnp, numpy as np

@jax.jit
def step(x):
    return jnp.sinh(x) * np.arange(x.size, dtype=np.float32)

x = np.ones(int(sys.argv[1]), np.float32)
total = jax.jit(lambda y: y.sum() * 2, donate_argnums=0)(-step(x))
import hlokiln
print(json.dumps(hlokiln.report()))
"""


def start(folder, length, **variables):
    """Start the program in a folder of its own, with an empty disk cache. Each length gives new modules."""
    folder.mkdir()
    (folder / "train.py").write_text(PROGRAM)
    variables = environment(XDG_CACHE_HOME=str(folder / "cache"), **variables)
    return subprocess.Popen(
        [sys.executable, "train.py", str(length)], cwd=folder, env=variables, stdout=subprocess.PIPE
    )


def report(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def test_a_program_that_was_dumped_or_recorded_compiles_nothing(server, command, tmp_path):
    enabled = {"HLOKILN_ENABLE": "1", "HLOKILN_FALLBACK": "0"}
    runs = [
        start(tmp_path / "plain", 3001, JAX_DUMP_IR_TO="jax", XLA_FLAGS="--xla_dump_to=xla"),
        start(tmp_path / "enabled", 3002, HLOKILN_RECORD="recorded", XLA_FLAGS="--xla_dump_to=xla", **enabled),
    ]
    assert [report(run)["compiled"] for run in runs] == [0, 3]
    assert command("warm", "plain/xla").endswith("\n3 compiled\n")
    names = {entry["name"] for entry in server.get("/entries").json()["entries"]}
    assert {"step", "lambda at train.py:10", EAGER_OPERATIONS} <= names
    assert command("warm", "plain/jax").endswith("\n3 cached\n")  # So both kinds of dump give the same keys.
    assert "Skipped 3 of XLA's dumps" in command("warm", "enabled/xla")
    assert command("warm", "enabled/recorded").endswith("\n3 compiled\n")

    fresh = [start(tmp_path / str(length), length, HLOKILN_URL=server.url, **enabled) for length in (3001, 3002)]
    assert [(each["compiled"], each["hits"]) for each in map(report, fresh)] == [(0, 3), (0, 3)]


def test_processes_that_start_together_compile_each_module_once_and_warm_the_next(server, tmp_path):
    before, variables = server.stats()["compiles"], {"HLOKILN_ENABLE": "1", "HLOKILN_URL": server.url}
    together = [start(tmp_path / name, 3003, **variables) for name in ("first", "second")]
    assert sum(report(each)["compiled"] for each in together) == 3
    later = report(start(tmp_path / "later", 3003, **variables))
    assert (later["compiled"], later["hits"], server.stats()["compiles"] - before) == (0, 3, 3)


def test_a_text_dump_without_its_constants_names_the_flag_that_keeps_them(command, tmp_path):
    (tmp_path / "dump").mkdir()
    elided = new_module().replace("broadcast(c), dimensions={}", "constant({...})")
    for stage in ("before_optimizations", "cpu_after_optimizations"):
        (tmp_path / "dump" / f"module_0000.jit_f.{stage}.txt").write_text(elided)
    output = command("warm", "dump", status=1)
    assert "--xla_dump_large_constants=true" in output and output.endswith("\n1 failed\n")
