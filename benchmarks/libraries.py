"""Times whole programs that use the libraries built on JAX: under plain JAX, and under hlokiln cold and warm.

Each file in `programs/` is an ordinary program that knows nothing of hlokiln. Its time runs from the start of its
process to the end, so it includes imports, tracing and compiling. A cold run starts with an empty disk cache, and the
warm run after it finds every module there. Run this with the Python of `make test-libraries`.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import emitters
import hlokiln
from benchmarks.timing import once

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


def run(program, cache=None, **variables):
    """Run a program to its end: under hlokiln with the disk cache in the folder `cache`, or else under plain JAX."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HLOKILN_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise most of the time might go to compiling Python.
    if cache:
        environment |= {"HLOKILN_ENABLE": "1", "HLOKILN_FALLBACK": "0", "XDG_CACHE_HOME": str(cache)}
    finished = subprocess.run([sys.executable, program], env=environment | variables, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"{program} ended with status {finished.returncode}:\n{finished.stderr}")
    return finished


def one_round(program):
    """Return the program's seconds cold, warm and under plain JAX. The cold run pays for any file's first read."""
    with tempfile.TemporaryDirectory() as cache:
        return [once(lambda folder=folder: run(program, folder))[0] for folder in (cache, cache, None)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="run only the programs whose names contain this text")
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many rounds")
    arguments = parser.parse_args()
    programs = [program for program in PROGRAMS if arguments.k in program.stem]
    if not programs or arguments.rounds < 1:
        parser.error("there is nothing to run")

    for package in (emitters, hlokiln):  # Installing a package compiles its Python, but a checkout may be newer.
        compileall.compile_dir(package.__path__[0], quiet=1)
    print(f"{'program':18}{'JAX':>9}{'cold':>9}{'warm':>9}{'JAX/cold':>10}{'JAX/warm':>10}")
    for program in programs:
        rounds = [one_round(program) for _ in range(arguments.rounds)]
        cold, warm, plain = map(statistics.median, zip(*rounds))
        times = "".join(f"{seconds:7.2f} s" for seconds in (plain, cold, warm))
        print(f"{program.stem:18}{times}{plain / cold:9.2f}x{plain / warm:9.2f}x", flush=True)


if __name__ == "__main__":
    main()
