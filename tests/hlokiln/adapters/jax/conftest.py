import contextlib

import jax
import pytest

import hlokiln


@pytest.fixture(scope="module", autouse=True)
def cache_home(tmp_path_factory):
    """Give each file a disk cache of its own, and afterwards leave none of hlokiln's code in JAX's caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder
    jax.clear_caches()


@pytest.fixture
def enabled():
    hlokiln.enable(fallback=False)
    yield
    hlokiln.disable()


@pytest.fixture
def counted():
    """Return a block whose dictionary says afterwards how the counts of `hlokiln.report()` rose within it."""

    @contextlib.contextmanager
    def block():
        before, rise = hlokiln.report(), {}
        yield rise
        after = hlokiln.report()
        rise.update({name: after[name] - before[name] for name in ("compiled", "hits")})
        rise["handed_back"] = {
            reason: count - before["handed_back"].get(reason, 0)
            for reason, count in after["handed_back"].items()
            if count != before["handed_back"].get(reason)
        }

    yield block
    hlokiln.disable()
