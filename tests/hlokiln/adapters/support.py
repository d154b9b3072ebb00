import socket

import jax
import numpy as np

import hlokiln
from hlokiln.errors import UnsupportedModule


class CountingClient(hlokiln.Client):
    """A client that records the modules it sends. It can act as if the service were down, or refused some modules."""

    def __init__(self, url):
        super().__init__(url)
        self.modules, self.is_down, self.refuses = [], False, lambda module: False

    def compile(self, module, *rest):
        if self.is_down:
            with socket.socket() as closed:
                closed.bind(("127.0.0.1", 0))
                return hlokiln.Client(f"http://127.0.0.1:{closed.getsockname()[1]}", retries=0).compile(module, *rest)
        self.modules.append(module)
        if self.refuses(module):
            raise UnsupportedModule("the service refuses this module")
        return super().compile(module, *rest)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_same(ours, theirs, tolerance=1e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(np.asarray(got), np.asarray(expected), tolerance, tolerance, strict=True)
