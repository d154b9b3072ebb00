import functools

import pytest

import hlokiln
from tests.hlokiln.adapters.support import CountingClient
from tests.service.conftest import server, shared_bytecode  # noqa: F401


@pytest.fixture
def client(server):  # noqa: F811
    return CountingClient(server.url)


@pytest.fixture
def jit(client):
    return functools.partial(hlokiln.jit, client=client)
