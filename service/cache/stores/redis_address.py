"""Where a fleet's Redis is: at one URL, or wherever the Sentinels in a URL say that its primary is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis import Sentinel, exceptions
from redis.asyncio.connection import parse_url

from hlokiln.errors import ServiceError, ServiceUnavailable
from service.cache.stores.base import StoreUnreachable

_FORMS = (
    "the Redis URL must look like redis://[:PASSWORD@]HOST[:PORT][/DATABASE], "
    "or redis+sentinel://[:PASSWORD@]HOST[:PORT],HOST[:PORT]/NAME[/DATABASE]"
)
_SENTINEL_SCHEME = "+sentinel"
_SENTINEL_PORT = 26379
_SENTINEL_SECONDS = 1
_UNREACHABLE = (
    TimeoutError,
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
)
# redis-py has no classes for these replies: a primary was demoted under a blocked command, or has lost its replicas.
_FAILOVER_REPLIES = ("UNBLOCKED", "NOREPLICAS")


@contextmanager
def translated_errors() -> Iterator[None]:
    """Turn an error from redis-py, or a time-out, into ServiceUnavailable."""
    try:
        yield
    except (exceptions.RedisError, TimeoutError) as error:
        # The message of redis-py can begin by quoting the command, which may contain part of a user's module.
        cause = str(error).rpartition("caused error: ")[2] or "no answer"
        is_unreachable = isinstance(error, _UNREACHABLE) or cause.startswith(_FAILOVER_REPLIES)
        kind = StoreUnreachable if is_unreachable else ServiceUnavailable
        raise kind(f"the cache in Redis failed: {cause}") from error


class RedisAddress:
    """A `--redis-url`, checked and taken apart."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._sentinel: Any = None
        try:
            if url.partition(":")[0].endswith(_SENTINEL_SCHEME):
                self._read_sentinels(url)
            self.database = int(parse_url(self._url).get("db", 0))
        except ValueError:
            raise ServiceError(_FORMS) from None  # The library's message can quote part of a password.

    @property
    def has_sentinels(self) -> bool:
        return self._sentinel is not None

    def primary(self) -> str:
        """Return the URL of the Redis that takes writes. With Sentinels this asks them, and blocks meanwhile."""
        if not self._sentinel:
            return self._url
        try:
            host, port = self._sentinel.discover_master(self._name)
        except exceptions.RedisError:  # The library's message lists the settings of each connection.
            cause = f"no Sentinel that accepts this node's credentials knows a live primary named {self._name!r}"
            raise StoreUnreachable(f"the cache in Redis failed: {cause}") from None
        parts = urlsplit(self._url)
        credentials = parts.netloc.rpartition("@")[0]
        return parts._replace(netloc=f"{credentials}@{f'[{host}]' if ':' in host else host}:{port}").geturl()

    def _read_sentinels(self, url: str) -> None:
        """Make the client of the Sentinels, and leave in `_url` the primary's URL with a stand-in for its host."""
        scheme, _, rest = url.partition("://")
        rest, _, query = rest.partition("?")
        authority, self._name, *database = rest.rstrip("/").split("/")
        credentials, _, hosts = authority.rpartition("@")
        places = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not all(place.hostname for place in places) or database[1:] or not all(map(str.isdecimal, database)):
            raise ValueError
        options = dict(parse_qsl(query))
        settings: dict[str, Any] = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        scheme = scheme.removesuffix(_SENTINEL_SCHEME)
        self._url = f"{scheme}://{credentials}@primary/{''.join(database)}?{urlencode(options)}"
        if scheme == "rediss":
            tls = {name: value for name, value in parse_url(self._url).items() if name.startswith("ssl_")}
            settings |= {"ssl": True, **tls}
        settings |= {"socket_timeout": _SENTINEL_SECONDS, "socket_connect_timeout": _SENTINEL_SECONDS}
        addresses = [(str(place.hostname), place.port or _SENTINEL_PORT) for place in places]
        self._sentinel = Sentinel(addresses, sentinel_kwargs=settings)
