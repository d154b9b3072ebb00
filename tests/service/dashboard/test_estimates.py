"""The facts that the pages show as estimates: a failed module's name, and the percentiles of compile latency."""

import random

import pytest
from jax import lax

from service.common.naming import guess_name
from service.observe import latency
from tests.emitters.support import lower, normal
from tests.service.harness import new_module


def test_a_name_is_guessed_from_the_first_bytes():
    bodies = [
        f"\n{new_module()}".encode(),
        lower(lax.sort, normal(4)),
        b'{"module": {"name": "m.1"}}',
        b"\xff nonsense",
    ]
    assert list(map(guess_name, bodies)) == ["shift", "jit_sort", "m.1", ""]


def test_percentiles_are_within_five_percent():
    rng, counters = random.Random(0), {"hits": 7}
    times = sorted(rng.lognormvariate(-3, 2) for _ in range(1000))
    for name in map(latency.counter, times):
        counters[name] = counters.get(name, 0) + 1
    for percent in (1, 50, 90, 99, 100):
        assert latency.percentile(counters, percent) == pytest.approx(times[percent * 10 - 1], rel=0.05)
    assert latency.percentile({"hits": 7}, 50) is None
