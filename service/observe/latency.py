"""Compile times as a histogram of counters. Unlike percentiles, counters add up across nodes and over time."""

import itertools
import math
from collections.abc import Mapping

_PREFIX = "compile_time:"
_BUCKETS_PER_DOUBLING = 8  # So the middle of a bucket is within 5% of all that is in it.


def counter(seconds: float) -> str:
    """The name of the counter of compiles that took about this long."""
    return f"{_PREFIX}{round(math.log2(seconds) * _BUCKETS_PER_DOUBLING)}"


def percentile(counters: Mapping[str, int], percent: int) -> float | None:
    """The seconds within which so many percent of the counted compiles ended, if there were any."""
    buckets = sorted(
        (int(name.removeprefix(_PREFIX)), count) for name, count in counters.items() if name.startswith(_PREFIX)
    )
    totals = list(itertools.accumulate(count for _, count in buckets))
    for (bucket, _), total in zip(buckets, totals):
        if total * 100 >= totals[-1] * percent:
            return math.exp2(bucket / _BUCKETS_PER_DOUBLING)
    return None
