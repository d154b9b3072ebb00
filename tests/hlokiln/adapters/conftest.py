import functools

import pytest

import hlokiln
from tests.hlokiln.adapters.support import CountingClient


@pytest.fixture
def client(server):
    return CountingClient(server.url)


@pytest.fixture
def jit(client):
    return functools.partial(hlokiln.jit, client=client)
