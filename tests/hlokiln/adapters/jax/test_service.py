"""With a URL, modules are compiled by the service under useful names, and in this process while it is down."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import urllib3

import hlokiln
from hlokiln.names import EAGER_OPERATIONS


def names_on(server):
    entries = urllib3.request("GET", f"{server.url}/entries", fields={"limit": 100}).json()["entries"]
    return [entry["name"] for entry in entries]


def test_modules_go_to_the_service_under_useful_names(server, counted, monkeypatch):
    x = np.ones(random.randrange(1000, 1_000_000), np.float32)  # The server is shared, so this shape must be new to it.

    def factorise(x):
        return jnp.linalg.eigvalsh(jnp.diag(x[:40]))

    def program():
        jax.clear_caches()
        return jax.jit(factorise)(x), jax.jit(lambda x: x * 3)(x), jnp.cos(x)

    line = program.__code__.co_firstlineno + 2
    hlokiln.enable(server.url, fallback=False)
    with counted() as first:
        assert np.array_equal(program()[0], np.ones(40))
    assert first == {"compiled": 3, "hits": 0, "handed_back": {}}
    assert {"factorise", f"lambda at test_service.py:{line}", EAGER_OPERATIONS} <= set(names_on(server))

    asked, ask = [], hlokiln.Client.compile
    monkeypatch.setattr(hlokiln.Client, "compile", lambda *arguments: asked.append(1) or ask(*arguments))
    with counted() as second:
        program()
    assert second == {"compiled": 0, "hits": 3, "handed_back": {}}
    assert len(asked) == 2  # The eager operation now comes from the disk.


def test_a_service_that_is_down_is_asked_once_and_warned_of_once(unanswered_url, counted, caplog):
    hlokiln.enable(unanswered_url, fallback=False)
    with counted() as rise:
        assert [int(jax.jit(lambda x, n=n: x + n)(1)) for n in (41, 42, 43)] == [42, 43, 44]
    assert rise == {"compiled": 3, "hits": 0, "handed_back": {}}
    assert caplog.text.count("compiles in this process while it cannot use the service") == 1
