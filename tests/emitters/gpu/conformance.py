"""Runs the conformance cases for a GPU target: in the simulator, or with --hardware on this machine's GPU."""

import argparse
import base64
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import emitters
from emitters.gpu import simulate
from hlokiln.errors import DeviceError
from hlokiln.format.targets import COMPUTE_CAPABILITIES

SKIPS = Path(__file__).parents[2] / "conformance-skips.txt"


def failures(options, share):
    """Run one process's share of the cases, print each failure, and return the numbers of failures and of cases."""
    sys.path.insert(0, str(options.folder))
    import cases

    skipped = set(re.findall(r"(?m)^\S+", SKIPS.read_text()))
    every = (case for file in sorted(options.folder.glob("*.xz")) for case in cases.read(file))
    wanted = [case for case in every if re.search(options.k, case["name"]) and case["name"] not in skipped]
    chosen, failed = wanted[:: options.every][share :: options.jobs], 0
    for number, case in enumerate(chosen):
        try:
            artifact = emitters.compile(base64.b64decode(case["proto"]), options.target)
            run = artifact.load() if options.hardware else simulate(artifact)
            why = cases.mismatch(run(*map(cases.unpack, case["inputs"])), case)
        except DeviceError as error:  # After a kernel's fault, CUDA refuses all further work from this process.
            print(f"FAIL {case['name']}: {error}; {len(chosen) - number - 1} later cases were not run", flush=True)
            return failed + len(chosen) - number, len(chosen)
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
        if why:
            failed += 1
            print(f"FAIL {case['name']}: {why[:300]}", flush=True)
    return failed, len(chosen)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the conformance folder")
    parser.add_argument("--target", choices=COMPUTE_CAPABILITIES, default="sm_90")
    parser.add_argument("--hardware", action="store_true", help="run on the GPU")
    parser.add_argument("-k", default="", help="only cases whose name matches this pattern")
    parser.add_argument("--every", type=int, default=1, help="only every Nth case")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        failed, total = map(sum, zip(*pool.map(failures, [options] * options.jobs, range(options.jobs))))
    print(f"{options.target}: {total - failed} passed, {failed} failed")
    sys.exit(1 if failed or not total else 0)


if __name__ == "__main__":
    main()
