"""Times many small JAX functions under XLA and under hlokiln, to find the ones that lose: python -m benchmarks.sweep

Each ratio is XLA's time for a call divided by hlokiln's. Every result is checked against XLA's first.
"""

import argparse
import importlib
import os
import pkgutil
import re
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import jax
import numpy as np

import hlokiln
from benchmarks.sweep import families
from benchmarks.timing import once

# These are relative to a result's largest element. Other types must agree exactly.
TOLERANCES = {"bfloat16": 8e-2, "float32": 5e-4, "complex64": 5e-4, "float64": 1e-9, "complex128": 1e-9}
CLIFF = 0.9
ROUNDS = 2
SECONDS_PER_ROUND = 0.006
HEADING = f"{'XLA us':>10}{'ours':>10}{'ratio':>8}  case"


class Row(NamedTuple):
    name: str
    theirs: float
    ours: float

    @property
    def ratio(self):
        return self.theirs / self.ours

    def __str__(self):
        return f"{self.theirs * 1e6:10.1f}{self.ours * 1e6:10.1f}{self.ratio:8.2f}  {self.name}"


def all_cases():
    """Yield each case, with a name that starts with that of its family."""
    for family in pkgutil.iter_modules(families.__path__):
        for case in importlib.import_module(f"{families.__name__}.{family.name}").cases():
            yield f"{family.name}: {case.name}", case


def compiled_call(function, arguments):
    """Compile `function` with whichever compiler is in force, and return a call of it that waits for the results."""
    jitted = jax.jit(lambda *values: function(*values))  # A new function, so that JAX compiles it again.
    jitted(*arguments)
    return lambda: jax.block_until_ready(jitted(*arguments))


def check(case, results, expected):
    """Raise an `AssertionError` unless `results` agree with XLA's."""
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), "the shape or the type differs"
        if np.array_equal(got, want):
            continue
        tolerance = case.tolerance or TOLERANCES.get(want.dtype.name, 0)
        got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
        largest = abs(want[np.isfinite(want)]).max(initial=0)
        wrong = ~np.isclose(got, want, rtol=0, atol=tolerance * largest, equal_nan=True)
        assert wrong.mean() <= case.outliers, f"{wrong.sum()} of {wrong.size} elements differ"


def call_time(call):
    """Return the median seconds of a call. The pause lets the other side's spinning threads go to sleep."""
    time.sleep(0.004)
    times = [once(call)[0]]
    while sum(times) < SECONDS_PER_ROUND:
        times.append(once(call)[0])
    return statistics.median_low(times)


def measure(name, case, is_timed):
    """Check a case, and return its row if it `is_timed`. Each side's time is that of its better round."""
    jax.config.update("jax_enable_x64", case.x64)
    arguments = case.arguments()
    theirs = compiled_call(case.function, arguments)
    hlokiln.enable(fallback=False)
    try:
        ours = compiled_call(case.function, arguments)
    finally:
        hlokiln.disable()
    check(case, ours(), theirs())
    if not is_timed:
        return None
    return Row(name, *map(min, zip(*[(call_time(theirs), call_time(ours)) for _ in range(ROUNDS)])))


def report(rows, worst):
    """Print each family's figures, and the `worst` rows of all."""
    print(f"\n{'family':20}{'cases':>6}{'mean':>8}{'worst':>8}{f'under {CLIFF}':>11}")
    by_family = {}
    for row in rows:
        by_family.setdefault(row.name.partition(":")[0], []).append(row.ratio)
    for family, ratios in (*by_family.items(), ("all", [row.ratio for row in rows])):
        mean, cliffs = statistics.geometric_mean(ratios), sum(ratio < CLIFF for ratio in ratios)
        print(f"{family:20}{len(ratios):6}{mean:8.2f}{min(ratios):8.2f}{cliffs:11}")
    print(f"\nThe worst rows, with JAX {jax.__version__}:\n{HEADING}")
    print(*sorted(rows, key=lambda row: row.ratio)[:worst], sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="only cases whose name matches this pattern, such as '^sort: .*f64'")
    parser.add_argument("-v", action="store_true", help="print every row as it is measured")
    parser.add_argument("--worst", type=int, default=20, help="how many of the worst rows to print at the end")
    parser.add_argument("--check-only", action="store_true", help="compile and check each case, and time nothing")
    parser.add_argument("--cache", help="keep both compilers' code in this folder, so that a second run is quicker")
    options = parser.parse_args()
    chosen = [(name, case) for name, case in all_cases() if re.search(options.k, name)]
    if not chosen:
        parser.error("-k matches no case")
    if options.cache:
        jax.config.update("jax_compilation_cache_dir", os.path.join(options.cache, "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    rows, failures = [], 0
    with tempfile.TemporaryDirectory() as empty:
        os.environ["XDG_CACHE_HOME"] = options.cache or empty
        for name, case in chosen:
            try:
                row = measure(name, case, not options.check_only)
            except Exception as error:
                failures += 1
                print(f"FAILED {name}: {error!r:.300}", flush=True)
                continue
            if row:
                rows.append(row)
                if options.v:
                    print(row, flush=True)
    if rows:
        report(rows, options.worst)
    sys.exit(f"{failures} of {len(chosen)} cases failed" if failures else 0)


if __name__ == "__main__":
    main()
