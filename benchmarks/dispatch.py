"""Measures what a call costs under `hlokiln.enable` and under `hlokiln.jit`, beside plain `jax.jit`.

The arrays are so small that the dispatch is all of the cost. Run `python -m benchmarks.dispatch`.
"""

import argparse
import functools
import statistics
import time

import jax
import jax.numpy as jnp

import hlokiln
from benchmarks.race import empty_service

SECONDS_PER_ROUND = 0.01


def jitted_call(jit, count):
    """Return a call of a new jitted function, which takes and returns `count` arrays."""
    if count == 1:
        return functools.partial(jit(lambda x: x + 1), jnp.ones(4))
    return functools.partial(jit(lambda arrays: [x + 1 for x in arrays]), [jnp.ones(4) for _ in range(count)])


def eager_call(size):
    """Return an eager addition. JAX keeps one executable for each shape, so each contender needs a size of its own."""
    x = jnp.ones(size)
    return lambda: x + x


def compiled(call, *, is_enabled=False):
    """Make the first call, which decides whose code all later calls run."""
    if is_enabled:
        hlokiln.enable(fallback=False)
    call()
    hlokiln.disable()
    return call


def seconds_per_call(call, calls, clock):
    start = clock()
    for _ in range(calls - 1):
        call()
    jax.block_until_ready(call())
    return (clock() - start) / calls


def row(name, contenders, rounds, clock):
    """Return a row of the table. The contenders take turns, and each ratio is the median of those within a round."""
    calls = 1 + int(SECONDS_PER_ROUND / seconds_per_call(contenders[0], 100, clock))
    plain, *others = zip(*([seconds_per_call(call, calls, clock) for call in contenders] for _ in range(rounds)))
    cells = [f"{1e6 * statistics.median(plain):.1f}"]
    for times in others:
        ratio = statistics.median(ours / theirs for ours, theirs in zip(times, plain))
        cells.append(f"{1e6 * statistics.median(times):.1f} ({ratio:.2f}x)")
    return f"| {name} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="How many turns each contender takes.")
    parser.add_argument("--cpu-time", action="store_true", help="Count CPU time, which a busy machine disturbs less.")
    flags = parser.parse_args()
    clock = time.process_time if flags.cpu_time else time.perf_counter
    with empty_service() as url:
        rows = {
            name: [
                compiled(jitted_call(jax.jit, count)),
                compiled(jitted_call(jax.jit, count), is_enabled=True),
                compiled(jitted_call(functools.partial(hlokiln.jit, url=url), count)),
            ]
            for name, count in (("1 array", 1), ("200 arrays", 200))
        }
    # XLA runs the last of these, in a process that uses `hlokiln.jit`, which must leave it no slower.
    rows["an eager operation"] = [
        compiled(eager_call(5)),
        compiled(eager_call(6), is_enabled=True),
        compiled(eager_call(7)),
    ]
    print("| microseconds per call | `jax.jit` | `hlokiln.enable` | `hlokiln.jit` |\n|---|--:|--:|--:|")
    for name, contenders in rows.items():
        print(row(name, contenders, flags.rounds, clock))


if __name__ == "__main__":
    main()
