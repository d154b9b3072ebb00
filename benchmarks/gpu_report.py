"""Checks hlokiln on this machine's GPU, and prints what a report needs: the tests, the conformance cases and the race.

Run it from the root of a checkout. It needs the compiler's dependencies, cuda-bindings, pytest and JAX for CUDA, but
none of the service's libraries. Each part runs in processes of its own, so that one kernel's fault does not end the
others, and is stopped at its time limit, so that the whole takes under ten minutes.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_NEEDED = "cachetools cuda flatbuffers google.protobuf jax llvmlite ml_dtypes orjson pytest scipy urllib3 zstandard"
_CHECK_SECONDS, _TOTAL_SECONDS = 240, 585
_MOST_LINES = 400


def run(title: str, arguments: list[str], seconds: float, **environment: str) -> tuple[bool, str]:
    """Run Python with `arguments`, and return whether it succeeded in time, with its part of the report."""
    start = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # Its own processes can then be stopped with it.
    )
    try:
        output, _ = process.communicate(timeout=max(seconds, 1))
        verdict = "FAILED" if process.returncode else "passed"
    except BaseException as error:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        (output, _), verdict = process.communicate(), "STOPPED at the time limit"
    heading = f"\n== {title}: {verdict}, after {time.monotonic() - start:.0f} s\n$ python {' '.join(arguments)}"
    return verdict == "passed", "\n".join([heading, *output.splitlines()[-_MOST_LINES:]])


def is_installed(module: str) -> bool:
    return all(importlib.util.find_spec(name) for name in (module.split(".")[0], module))


def best_target() -> str:
    """Print what the GPU is, and return the latest target that it runs."""
    query = ["nvidia-smi", "--query-gpu=compute_cap,name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        gpu = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        sys.exit("nvidia-smi finds no GPU; --simulate tries this script without one")
    print(f"GPU (capability, name, driver, memory): {gpu}")
    return "sm_90" if float(gpu.split(",")[0]) >= 9 else "sm_80"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--conformance", type=Path, default=Path("../shared/conformance"), help="the cases' folder")
    parser.add_argument("--simulate", action="store_true", help="try a little of each part, with no GPU")
    options, deadline = parser.parse_args(), time.monotonic() + _TOTAL_SECONDS
    if missing := [module for module in _NEEDED.split() if not is_installed(module)]:
        sys.exit(f"these Python modules are missing: {', '.join(missing)}")
    target, jobs = "sm_90" if options.simulate else best_target(), max(min(len(os.sched_getaffinity(0)) // 2, 8), 1)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("llvmlite", "cuda-bindings", "jax", "numpy")]
    print(f"Python {sys.version.split()[0]}, {', '.join(versions)}", flush=True)

    # The suite's own conftest files start the service, so they are left out.
    pytest = ["-m", "pytest", "--noconftest", "-q", "--tb=line", "-p", "no:cacheprovider"]
    kernels = [*pytest, "tests/emitters/gpu", *(["-n", str(jobs)] if is_installed("xdist") and jobs > 1 else [])]
    loader = [*pytest, "tests/hlokiln/runtime/gpu/test_cuda.py", "tests/hlokiln/adapters/test_jax_on_gpu.py"]
    cases = ["-m", "tests.emitters.gpu.conformance", str(options.conformance), "--target", target, "--jobs", str(jobs)]
    race = ["-m", "benchmarks.gpu_race", "--target", target, "--megabytes"]
    if options.simulate:
        kernels, cases = [*kernels, "-k", "softmax"], [*cases, "--every", "300"]
        race += ["1", "--calls", "1", "-k", "half_tanh|cumsum", "--simulate"]
    else:
        kernels, cases = [*kernels, "-p", "tests.emitters.gpu.on_hardware"], [*cases, "--hardware"]
        race += ["256"]

    with ThreadPoolExecutor() as pool:
        checks = [
            pool.submit(run, "The kernels' tests", kernels, _CHECK_SECONDS, JAX_PLATFORMS="cpu"),
            pool.submit(run, "The loader's and JAX's tests", loader, _CHECK_SECONDS),
            pool.submit(run, "The conformance cases", cases, _CHECK_SECONDS),
        ]
        for check in checks:
            print(check.result()[1], flush=True)
    has_raced, report = run("The race against XLA:GPU", race, deadline - time.monotonic())  # It has the GPU to itself.
    print(report)
    sys.exit(0 if has_raced and all(check.result()[0] for check in checks) else 1)


if __name__ == "__main__":
    main()
