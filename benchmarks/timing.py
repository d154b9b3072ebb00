"""The timers that the CPU benchmarks share."""

import statistics
import time


def once(function):
    """Call `function`, and return the seconds that it took and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def median_time(function):
    """Return the median seconds of a call, over at least three calls and 80 ms, after one call to warm up.

    The pause at the start lets another library's spinning threads go to sleep, so that they do not take our cores.
    """
    time.sleep(0.02)
    function()
    times = []
    while len(times) < 3 or sum(times) < 0.08:
        times.append(once(function)[0])
    return statistics.median(times)
