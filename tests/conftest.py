import os

import pytest
from hypothesis import settings

# Every compile in the tests, and in the processes that they start, runs a verifier after each pass.
os.environ.setdefault("HLOKILN_VERIFY", "1")

# The same examples on every run, and no deadline: a busy machine is not a failure.
settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def _spare_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
