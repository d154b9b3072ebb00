"""Races hlokiln against XLA:CPU on the same programs and inputs. Each ratio is XLA's time divided by hlokiln's.

run:   the median time of a call. Both sides read the same buffers and allocate their results.
cold:  a request, compile, download and load on an empty cache, against XLA compiling in its own process.
hit:   a request, download and load on a warm cache, against that same compile by XLA.
"""

import argparse
import contextlib
import importlib
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import jax
import numpy as np

import hlokiln
from benchmarks.instruction_sets import hold_peers_to
from benchmarks.timing import median_time, once
from benchmarks.workloads import hlo_proto
from hlokiln.runtime.cores import available_cores

# Each of hlokiln's times is compared with one of XLA's.
BASELINES = {"run": "xla_run", "cold": "xla_compile", "hit": "xla_compile"}
# These are relative to a result's largest element. The one for bf16 is loose because XLA keeps extra precision inside
# a fusion, while hlokiln rounds after each operation as HLO says.
TOLERANCES = {"bfloat16": 8e-2, "float16": 4e-3, "float32": 5e-4}


@contextlib.contextmanager
def empty_service():
    """Start a service with an empty cache, and yield its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("hlokiln"), "serve", f"--port={port}", f"--data-dir={folder}"]
        server, url = subprocess.Popen(command, stderr=subprocess.DEVNULL), f"http://127.0.0.1:{port}"
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/readyz"):
                    break
                time.sleep(0.05)
            yield url
        finally:
            server.terminate()
            server.wait()


def measure(name, build, url, target, donates):
    """Check one workload's results against XLA's, and return both sides' times in seconds."""
    function, arguments = build()
    jax.clear_caches()
    arguments = list(jax.device_put(arguments))
    flat = [np.array(x) if donates else np.asarray(x) for x in jax.tree.leaves(arguments)]
    lowered = jax.jit(function, keep_unused=True, donate_argnums=(0,) * donates).lower(*arguments)
    module = hlo_proto(lowered)
    first, second = hlokiln.Client(url), hlokiln.Client(url)
    xla_compile, compiled = once(lowered.compile)
    cold, loaded = once(lambda: first.compile(module, target).load())
    hit, _ = once(lambda: second.compile(module, target).load())

    def theirs():
        results = jax.block_until_ready(compiled(*arguments))
        if donates:
            arguments[0] = results[0]
        return results

    def ours():
        return loaded(*flat, donate=donates)

    for got, want in zip(ours(), map(np.array, jax.tree.leaves(theirs())), strict=True):
        tolerance = TOLERANCES.get(want.dtype.name, 0)
        got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_allclose(got, want, tolerance, tolerance * abs(want).max(), err_msg=name)
    return {
        "xla_run": median_time(theirs),
        "run": median_time(ours),
        "xla_compile": xla_compile,
        "cold": cold,
        "hit": hit,
    }


def report(times):
    """Print a Markdown table, and return the ratios."""
    print("| workload | XLA run | ours | ratio | XLA compile | cold | ratio | hit | ratio |\n|---|" + "--:|" * 8)
    ratios = {}
    for name, rounds in times.items():
        ms = {key: 1e3 * statistics.median(each[key] for each in rounds) for key in rounds[0]}
        ratio = ratios[name] = {ours: ms[theirs] / ms[ours] for ours, theirs in BASELINES.items()}
        print(
            f"| `{name}` | {ms['xla_run']:.3f} | {ms['run']:.3f} | **{ratio['run']:.2f}** | {ms['xla_compile']:.0f} "
            f"| {ms['cold']:.0f} | {ratio['cold']:.2f} | {ms['hit']:.1f} | {ratio['hit']:.0f} |"
        )
    run, cold, hit = (statistics.geometric_mean(ratio[key] for ratio in ratios.values()) for key in BASELINES)
    print(f"| geometric mean | | | **{run:.2f}** | | | {cold:.2f} | | {hit:.0f} |")
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", choices=("workloads", "awkward", "donated"), default="workloads", help="what to run")
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--rounds", type=int, default=3, help="how many times to measure, each on a new service")
    parser.add_argument("--target", default="host", help="the CPU to compile for; XLA is held to its instruction set")
    parser.add_argument("--json", type=Path, help="also write the ratios here, for benchmarks.chart")
    options = parser.parse_args()
    hold_peers_to(options.target)
    workloads = importlib.import_module(f"benchmarks.{options.suite}").WORKLOADS
    cores = available_cores()
    times = {name: [] for name in workloads if re.search(options.k, name)}
    if not times:
        parser.error(f"-k matches none of: {', '.join(workloads)}")
    for _ in range(options.rounds):
        with empty_service() as url:
            measure("warm-up", lambda: (lambda x: x * 3, (np.ones(1 << 20, np.float32),)), url, options.target, False)
            for name in times:
                times[name].append(measure(name, workloads[name], url, options.target, options.suite == "donated"))
    print(f"JAX {jax.__version__}, {cores} cores; milliseconds, medians of {options.rounds} rounds\n")
    ratios = report(times)
    if options.json:
        options.json.write_text(json.dumps(ratios))


if __name__ == "__main__":
    main()
