"""Compile times as a histogram of counters. Unlike percentiles, counters add up across nodes and over time."""

import itertools
import math
from collections.abc import Mapping

_PREFIX = "compile_time:"
_BUCKETS_PER_DOUBLING = 8  # With 8, every time in a bucket is within 5% of the bucket's middle.


def counter(seconds: float) -> str:
    """Return the name of the counter for the bucket that a compile of this duration falls in."""
    return f"{_PREFIX}{round(math.log2(seconds) * _BUCKETS_PER_DOUBLING)}"


def percentile(counters: Mapping[str, int], percent: int) -> float | None:
    """Return the time in seconds within which `percent` of the counted compiles ended, or None if there were none."""
    buckets = sorted(
        (int(name.removeprefix(_PREFIX)), count) for name, count in counters.items() if name.startswith(_PREFIX)
    )
    totals = list(itertools.accumulate(count for _, count in buckets))
    for (bucket, _), total in zip(buckets, totals):
        if total * 100 >= totals[-1] * percent:
            return math.exp2(bucket / _BUCKETS_PER_DOUBLING)
    return None
