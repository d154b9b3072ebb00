import functools
from collections import Counter

import pytest
import torch

import hlokiln


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    """Gives each test an empty cache, a fixed seed and no fallback."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HLOKILN_FALLBACK", "0")
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def fast():
    return functools.partial(torch.compile, backend="hlokiln")


@pytest.fixture
def counted():
    """A function that returns what `hlokiln.report()` has gained since its last call."""

    def totals():
        report = hlokiln.report()
        return Counter({name: report[name] for name in ("compiled", "hits", "deferred")} | report["handed_back"])

    last = totals()

    def gained():
        nonlocal last
        before, last = last, totals()
        return last - before

    return gained
