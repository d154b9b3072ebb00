"""The store that a fleet shares: Redis. The steps that must be atomic are in redis.lua."""

import asyncio
import copy
import secrets
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

import orjson

from hlokiln.errors import ServiceUnavailable
from hlokiln.names import EAGER_OPERATIONS
from service.cache.stores import base, redis_search
from service.cache.stores.base import Changes, EntryRow, Page, Selection, StoredEntry
from service.cache.stores.namespaces import Namespaces
from service.cache.stores.redis_link import RedisLink

PREFIX = "hlokiln:v1"
"""The start of every key in namespace 1, and of every key of the fleet's queue."""
_SECOND_PREFIX = "hlokiln:v2"
_STEPS = files(__package__).joinpath("redis.lua").read_text()
_STAGING_SECONDS = 60
_SCAN_STEP = 2000  # The entries that one script indexes. Redis serves no other client for those milliseconds.

Command = tuple[Any, ...]


class RedisStore:
    """Namespace 1 in Redis. The fleet's queue also uses its connections, through `link`."""

    def __init__(self, url: str) -> None:
        self.link = RedisLink(url)
        self._indexing = asyncio.Lock()
        self._prefix = PREFIX

    def namespaces(self) -> Namespaces:
        """Return this namespace together with namespace 2, which shares its connections."""
        second = copy.copy(self)
        second._prefix = _SECOND_PREFIX
        return Namespaces(self, second)

    async def entry(self, key: str) -> StoredEntry | None:
        (record,), data = await self._read(
            f"{self._prefix}:chunks:{key}", ("HGET", f"{self._prefix}:entry:{key}", "record")
        )
        return None if record is None and not data else StoredEntry(record or b"", data)

    async def present(self, keys: Collection[str]) -> set[str]:
        found = await self.send(
            *(("EXISTS", f"{self._prefix}:entry:{key}", f"{self._prefix}:chunks:{key}") for key in keys)
        )
        return {key for key, parts in zip(keys, found) if parts == 2}

    async def aliases(self, digests: Sequence[str]) -> list[str | None]:
        keys = await self.send(*(("GET", f"{self._prefix}:alias:{digest}") for digest in digests))
        return [None if key is None else key.decode(errors="replace") for key in keys]

    async def counters(self) -> dict[str, int]:
        counters, entries = await self.send(("HGETALL", f"{self._prefix}:counters"), ("ZCARD", f"{self._prefix}:used"))
        return {"artifacts": entries, "bytes": 0} | {name.decode(): int(value) for name, value in counters.items()}

    async def listed(self, keys: Sequence[str]) -> list[EntryRow]:
        rows = await self._step("describe", [keys])
        return [
            EntryRow(key, record, int(size or 0), int(hits or 0), float(used or 0), bool(pinned), _names(twins))
            for key, (record, size, hits, used, pinned, twins) in zip(keys, rows)
            if record is not None
        ]

    async def browse(self, selection: Selection, skip: int, count: int) -> Page:
        is_filtered = selection.search or selection.target or selection.only_pinned
        index = "columns" if is_filtered else "unfolded" if selection.folds else "index"
        with suppress(ServiceUnavailable):  # A Redis that is full can still be read.
            await self._update_index(index)
        if is_filtered:
            survey = await self._step("survey", [selection.by_key and selection.search, selection.only_pinned])
            keys, total, folded = await redis_search.search(
                self.send, self._prefix, redis_search.Survey(*survey), selection, skip, count
            )
        else:
            total, found, folded = await self._step("range", [index, selection.sort, selection.descending, skip, count])
            keys = [key.decode() for key in found]
        return Page(await self.listed(keys), total, folded)

    async def history(self, step: int, starts: range) -> list[dict[str, int]]:
        slots = await self.send(*(("HGETALL", f"{self._prefix}:history:{step}:{start}") for start in starts))
        return [{name.decode(): int(value) for name, value in slot.items()} for slot in slots]

    async def notes(self, journal: str, count: int) -> list[str]:
        (notes,) = await self.send(("LRANGE", f"{self._prefix}:journal:{journal}", 0, count - 1))
        return [note.decode(errors="replace") for note in notes]

    async def write(self, changes: Changes) -> None:
        entries = [
            (key, await self._stage(stored.artifact), str(stored.size), base.index_fields(stored.record))
            for key, stored in changes.entries.items()
        ]
        now = time.time()
        arguments = {
            # Numbers are sent as text, because Lua would convert them to floats.
            "now": repr(now),
            "counts": {name: str(amount) for name, amount in changes.counts.items()},
            "peaks": {name: str(reading) for name, reading in changes.peaks.items()},
            "slots": {f"{step}:{base.slot(step, now)}": reach + step for step, reach in base.HISTORY.items()},
            "entries": entries,
            "aliases": changes.aliases,
            "uses": changes.uses,
            "notes": changes.notes,
            "twins": [(key, name, name.casefold()) for key, name in changes.twins],
            "twins_per_key": base.TWINS_PER_KEY,
            "alias_seconds": base.ALIAS_SECONDS,
            "aliases_per_key": base.ALIASES_PER_KEY,
            "journal_length": base.JOURNAL_LENGTH,
        }
        await self._step("write", [arguments], *(stored.record for stored in changes.entries.values()))

    async def delete(self, key: str) -> bool:
        return bool(await self._step("delete", [key]))

    async def evict(self, max_bytes: int, used_before: float, spare_after: float | None = None) -> list[str]:
        keys = await self._step("evict", [max_bytes, used_before, spare_after, base.EVICTION_BATCH])
        return [key.decode() for key in keys]

    async def oldest_use(self) -> float | None:
        (oldest,) = await self.send(("ZRANGE", f"{self._prefix}:evictable", 0, 1))
        if len(oldest) < 2:
            return None
        (used,) = await self.send(("ZSCORE", f"{self._prefix}:evictable", oldest[0]))
        return None if used is None else float(used)

    async def digests(self, key: str) -> list[str]:
        (digests,) = await self.send(("LRANGE", f"{self._prefix}:aliases:{key}", 0, -1))
        return [digest.decode(errors="replace") for digest in reversed(digests)]

    async def pin(self, pin_id: str) -> bytes | None:
        document: bytes | None = (await self.send(("HGET", f"{self._prefix}:pins", pin_id)))[0]
        return document

    async def pins(self) -> dict[str, bytes]:
        async with self.link.client() as redis:
            stored = redis.hscan_iter(f"{self._prefix}:pins")
            return {name.decode(errors="replace"): document async for name, document in stored}

    async def write_pin(self, pin_id: str, document: bytes | None, keys: Collection[str]) -> None:
        await self._step("pin", [pin_id, list(keys)], *([document] if document else []))

    async def blob(self, name: str) -> bytes | None:
        return (await self._read(f"{self._prefix}:blob:{name}"))[1] or None

    async def write_blob(self, name: str, data: bytes, seconds: float | None, even_if_full: bool = False) -> None:
        if even_if_full:
            await self._step("force_blob", [name, seconds and int(seconds * 1000)], data)
            return
        staged, final = await self._stage(data), f"{self._prefix}:blob:{name}"
        expiry = ("PERSIST", staged) if seconds is None else ("PEXPIRE", staged, int(seconds * 1000))
        await self.send(expiry, ("RENAME", staged, final), atomic=True)

    async def delete_blob(self, name: str) -> None:
        await self.send(("UNLINK", f"{self._prefix}:blob:{name}"))

    async def ping(self) -> None:
        # A replica refuses this write, which changes nothing. A Redis that is merely full accepts it.
        await self.send(("UNLINK", f"{self._prefix}:nothing"))

    async def close(self) -> None:
        await self.link.close()

    async def send(self, *commands: Command, atomic: bool = False) -> list[Any]:
        """Run commands in one round trip, and return their replies.

        With `atomic` they run as a transaction. A full Redis refuses a transaction even if it only reads.
        """
        async with self.link.client() as redis, redis.pipeline(transaction=atomic) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return await pipeline.execute()

    async def run_script(self, source: str, *arguments: str | bytes | int) -> Any:
        async with self.link.client() as redis:
            return await redis.register_script(source)(args=arguments)

    async def _step(self, step: str, arguments: list[Any], *documents: bytes) -> Any:
        """Run one step of redis.lua. `documents` are passed as raw bytes, after the JSON arguments."""
        encoded = orjson.dumps([EAGER_OPERATIONS, *arguments], default=list)
        return await self.run_script(_STEPS, self._prefix, step, encoded, *documents)

    async def _update_index(self, wanted: str) -> None:
        """Bring an index up to date with any entries that a release without that index has added or removed."""
        async with self._indexing:
            for index in dict.fromkeys(["index", wanted]):  # Adding a twin to the columns needs the first index.
                behind, unindexed = await self._step("audit", [index])
                for start in range(0, len(unindexed), _SCAN_STEP):
                    found = await self.listed([key.decode() for key in unindexed[start : start + _SCAN_STEP]])
                    await self._step("index", [index, {each.key: base.index_fields(each.record) for each in found}])
                if behind:
                    await self.send(("INCRBY", f"{self._prefix}:{index}:bytes", behind))

    async def _stage(self, data: bytes) -> str:
        """Upload data as a list with a temporary name, and return that name.

        Each chunk is a command of its own, so Redis serves other clients in between.
        """
        staged = f"{self._prefix}:staged:{secrets.token_hex(16)}"
        for chunk in base.chunks(data):
            await self.send(("RPUSH", staged, chunk), ("EXPIRE", staged, _STAGING_SECONDS), atomic=True)
        return staged

    async def _read(self, name: str, *others: Command) -> tuple[list[Any], bytes]:
        """Download a list of chunks, and return the replies to `others` together with the list's data.

        `others` share the first round trip. The data is empty if the list is removed during the download.
        """
        count, first, *replies = await self.send(("LLEN", name), ("LINDEX", name, 0), *others)
        pieces = [first] + [(await self.send(("LINDEX", name, position)))[0] for position in range(1, count)]
        return replies, b"" if None in pieces else b"".join(pieces)


def _names(twins: bytes | None) -> list[str]:
    """Return the names in an entry's list of twins, which pairs each name with its case-folded form."""
    return [name for name, _ in orjson.loads(twins or b"[]")]
