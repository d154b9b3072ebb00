"""Runs random modules for a given time: `python -m tests.differential --minutes 10 --out findings`.

The first failure of each kind is shrunk, and saved as HLO text with its arguments beside it. `--replay` runs a saved
failure again.
"""

import argparse
import itertools
import multiprocessing
import time
import traceback
from pathlib import Path

import numpy as np
import pebble

from emitters.hlo.printer import print_module
from emitters.hlo.readers import read
from hlokiln.format.targets import COMPUTE_CAPABILITIES
from tests.differential.compare import RUNNABLE_TARGETS, compiler_mismatch, xla_mismatch
from tests.differential.generator import Case, generate
from tests.differential.shrink import shrink

_SECONDS_PER_CASE = 60


def _encode(case):
    """Return a case as text and bytes, which can be sent to another process or saved."""
    return print_module(case.module), [np.frombuffer(x.tobytes(), np.uint8) for x in case.arguments]


def _decode(text, buffers):
    module = read(text)
    return Case(module, [x.view(s.element.dtype).reshape(s.dims) for x, s in zip(buffers, module.parameter_shapes)])


def _mismatch(case, target):
    return xla_mismatch(case) if target == "xla" else compiler_mismatch(case, target)


def _check(text, buffers, target):
    """Return a description of the case's failure, or None. The words before its first colon name the kind."""
    try:
        return _mismatch(_decode(text, buffers), target)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {Path(place.filename).name} line {place.lineno}: {str(error)[:300]}"


def _check_in_worker(pool, case, target):
    """Run `_check` in a worker process, because generated code can crash or hang."""
    try:
        return pool.schedule(_check, (*_encode(case), target), timeout=_SECONDS_PER_CASE).result()
    except (pebble.ProcessExpired, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"


def _kind(problem):
    return problem and problem.partition(":")[0]


def _investigate(pool, case, target, problem, seen):
    """Return the shrunk case and its failure, or None if an earlier failure was of the same kind."""
    kind = _kind(problem)
    if kind in seen:
        return None
    case = shrink(case, lambda smaller: _kind(_check_in_worker(pool, smaller, target)) == kind)
    opcodes = frozenset(instruction.opcode for instruction in case.module.entry.instructions())
    # An exception is identified by the line that raised it, and any other failure by the shrunk case's opcodes.
    signature = kind if " line " in kind else (kind, opcodes)
    if signature in seen:
        return None
    seen.add(signature)
    return case, _check_in_worker(pool, case, target) or f"intermittently, {problem}"


def _generate(seed, target, gradients):
    if not gradients:
        return generate(seed, portable=target == "xla")
    from tests.differential.gradients import generate_gradient  # JAX is slow to import, and the worker needs none.

    return generate_gradient(seed)


def _search(options):
    """Run cases until the time is up, and return how many failed."""
    options.out.mkdir(parents=True, exist_ok=True)
    deadline, seen, failures = time.monotonic() + 60 * options.minutes, set(), 0
    with pebble.ProcessPool(1, context=multiprocessing.get_context("spawn")) as pool:
        for seed, target in zip(itertools.count(options.seed), itertools.cycle(options.target or RUNNABLE_TARGETS)):
            case = _generate(seed, target, options.gradients)
            if problem := _check_in_worker(pool, case, target):
                failures += 1
                if finding := _investigate(pool, case, target, problem, seen):
                    path = options.out / f"{seed}_{target}.hlo"
                    text, buffers = _encode(finding[0])
                    path.write_text(text)
                    np.savez(path.with_suffix(".npz"), *buffers)
                    print(f"{path}: {finding[1]}", flush=True)
            if time.monotonic() > deadline:
                print(f"seeds {options.seed} to {seed}: {failures} failed, in {len(seen)} ways")
                return failures


def _replay(options):
    """Run a saved case on each target, and return whether it failed on any."""
    with np.load(options.replay.with_suffix(".npz")) as saved:
        case = _decode(options.replay.read_text(), saved.values())
    problems = {target: _mismatch(case, target) for target in options.target or RUNNABLE_TARGETS}
    for target, problem in problems.items():
        print(f"{target}: {problem or 'agrees'}")
    return any(problems.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=1, help="how long to search")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first case")
    parser.add_argument("--gradients", action="store_true", help="generate the gradients of random networks")
    parser.add_argument("--out", type=Path, default=Path("findings"), help="the folder to save failures in")
    parser.add_argument("--replay", type=Path, help="a saved .hlo file to run in this process")
    parser.add_argument(
        "--target",
        action="append",
        choices=[*RUNNABLE_TARGETS, *COMPUTE_CAPABILITIES, "xla"],
        help="may be repeated; by default, each CPU target that this machine runs. A GPU target runs in the simulator, "
        "and xla checks the evaluator itself against XLA:CPU",
    )
    options = parser.parse_args()
    raise SystemExit(bool(_replay(options) if options.replay else _search(options)))
