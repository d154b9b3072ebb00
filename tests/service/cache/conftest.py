import pytest

from tests.service.cache.support import open_namespaces


@pytest.fixture(params=["sqlite", "redis"])
def location(request, tmp_path):
    """The data folder, and the URL of a Redis or None."""
    return tmp_path / "data", request.getfixturevalue("redis").url if request.param == "redis" else None


@pytest.fixture
async def namespaces(location):
    opened = open_namespaces(*location)
    yield opened
    await opened.close()


@pytest.fixture
def store(namespaces):
    return namespaces.by_number[1]
