import pytest

from hlokiln.errors import ServiceError
from service.cache.stores.base import StoreUnreachable
from service.cache.stores.redis_address import RedisAddress


@pytest.mark.parametrize(
    "url",
    [
        "http://h",
        "redis://:secret@h:port",
        "redis+sentinel://:secret@h",
        "redis+sentinel://h,/name",
        "x+sentinel://h/n",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(ServiceError, match="must look like") as refusal:
        RedisAddress(url)
    assert "secret" not in str(refusal.value)


def test_sentinels_that_do_not_answer_are_an_outage(unanswered_url):
    address = RedisAddress(unanswered_url.replace("http", "redis+sentinel") + "/kiln?sentinel_password=secret")
    with pytest.raises(StoreUnreachable, match=r"no Sentinel .* named 'kiln'$"):
        address.primary()


def test_the_primary_keeps_the_credentials_and_options_of_a_sentinel_url(monkeypatch):
    monkeypatch.setattr("redis.Sentinel.discover_master", lambda _, name: ({"kiln": "::1"}[name], 7000))
    address = RedisAddress("rediss+sentinel://me:p%40ss@[::1]:1,127.0.0.1/kiln/3?sentinel_password=s&ssl_ca_certs=ca")
    assert (address.primary(), address.database) == ("rediss://me:p%40ss@[::1]:7000/3?ssl_ca_certs=ca", 3)
