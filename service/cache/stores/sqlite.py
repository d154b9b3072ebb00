"""The store of a node without Redis: SQLite files in WAL mode."""

import math
import sqlite3
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hlokiln.errors import ServiceError
from hlokiln.names import EAGER_OPERATIONS
from service.cache.stores import base
from service.cache.stores.base import Changes, EntryRow, Page, Selection, Sort, StoredEntry
from service.cache.stores.database import UNFOLDED, SqliteConnection, SqliteProbe, upgrade
from service.cache.stores.namespaces import Namespaces

_PINNED = "EXISTS (SELECT 1 FROM holders WHERE holders.key = entries.key)"
_HAS_TWIN = "rowid IN (SELECT entries.rowid FROM twins_v1 CROSS JOIN entries USING (key) WHERE instr(folded, :name))"
# A space and a signature may follow an alias's key, and `!` is the character after the space.
_ALIASES_OF = "FROM aliases WHERE key BETWEEN :key AND :key || '!'"
# The indexed columns for each sort order. They are unique together, so consecutive pages never overlap.
_ORDERS: dict[Sort, tuple[str, ...]] = {
    "name": ("name", "key"),
    "target": ("target", "name", "key"),
    "size": ("size", "rowid"),
    "hits": ("hits", "rowid"),
    "used": ("used", "rowid"),
}


def open_namespaces(folder: Path) -> Namespaces:
    return Namespaces(SqliteStore(folder), SqliteStore(folder, "cache.v2.sqlite3"))


class SqliteStore:
    """A namespace in one SQLite file."""

    def __init__(self, folder: Path, file_name: str = "cache.sqlite3") -> None:
        path = folder / file_name
        try:
            # The folder is private, because anyone who can write to it can run code on every client.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            upgrade(path)
            # Hits have their own connection, so they wait neither for a large write nor for a search.
            self._writer, self._reader, self._searcher = (
                SqliteConnection(path),
                SqliteConnection(path),
                SqliteConnection(path),
            )
            self._probe = SqliteProbe(path)
        except (OSError, sqlite3.Error) as error:
            raise ServiceError(f"cannot open the cache {path}: {error}") from error

    async def entry(self, key: str) -> StoredEntry | None:
        def read(database: sqlite3.Connection) -> StoredEntry | None:
            row = database.execute("SELECT record FROM entries WHERE key = ?", (key,)).fetchone()
            return None if row is None else StoredEntry(row[0], _read(database, key))

        return None if self._probe.lacks("entries", "key", key) else await self._reader.transact(read)

    async def present(self, keys: Collection[str]) -> set[str]:
        return {key for key in await self._look_up("SELECT key FROM entries WHERE key = ?", keys) if key}

    async def aliases(self, digests: Sequence[str]) -> list[str | None]:
        if len(digests) == 1 and self._probe.lacks("aliases", "digest", digests[0]):
            return [None]
        return await self._look_up("SELECT key FROM aliases WHERE digest = ?", digests)

    async def counters(self) -> dict[str, int]:
        return dict(await self._reader.select("SELECT name, value FROM counters"))

    async def listed(self, keys: Sequence[str]) -> list[EntryRow]:
        return await self._reader.transact(lambda database: _listed(database, keys))

    async def browse(self, selection: Selection, skip: int, count: int) -> Page:
        conditions = {
            f"(instr(name, :name) OR (:by_key AND instr(key, :search) = 1) OR {_HAS_TWIN})": selection.search,
            "target = :target": selection.target,
            "key IN (SELECT key FROM holders)": selection.only_pinned,
        }
        chosen = " AND ".join(condition for condition, applies in conditions.items() if applies) or "1"
        # A search that followed an index would visit the table's rows in random order. A plus sign before a column
        # hides its index, so SQLite scans the table and then sorts the matches.
        sign, direction = "+" * bool(selection.search), "DESC" if selection.descending else "ASC"
        order = ", ".join(f"{sign}{column} {direction}" for column in _ORDERS[selection.sort])
        values = vars(selection) | {"name": selection.search.casefold(), "skip": skip, "count": count}

        def read(database: sqlite3.Connection) -> Page:
            (total,) = database.execute(f"SELECT count(*) FROM entries WHERE {chosen}", values).fetchone()
            shown, folded = chosen, 0
            if selection.folds:
                shown, eager = f"{chosen} AND {UNFOLDED}", f"{chosen} AND name = '{EAGER_OPERATIONS}'"
                (folded,) = database.execute(f"SELECT count(*) FROM entries WHERE {eager}", values).fetchone()
            query = f"SELECT key FROM entries WHERE {shown} ORDER BY {order} LIMIT :count OFFSET :skip"
            return Page(_listed(database, [key for (key,) in database.execute(query, values)]), total - folded, folded)

        return await self._searcher.transact(read)

    async def history(self, step: int, starts: range) -> list[dict[str, int]]:
        slots: dict[int, dict[str, int]] = {start: {} for start in starts}
        query = "SELECT start, name, value FROM history WHERE step = ? AND start BETWEEN ? AND ?"
        for start, name, value in await self._searcher.select(query, step, starts[0], starts[-1]):
            slots[start][name] = value
        return list(slots.values())

    async def notes(self, journal: str, count: int) -> list[str]:
        query = "SELECT note FROM notes WHERE journal = ? ORDER BY number DESC LIMIT ?"
        return [note for (note,) in await self._searcher.select(query, journal, count)]

    async def write(self, changes: Changes) -> None:
        def apply(database: sqlite3.Connection) -> None:
            now = time.time()
            kept_twins = [(key, name) for key in changes.entries for name in _twins(database, key)]
            for key, stored in changes.entries.items():
                _remove(database, key)
                row = key, stored.record, stored.size, now, *base.index_fields(stored.record)
                database.execute("INSERT INTO entries VALUES (?, ?, ?, 0, ?, ?, ?)", row)
                _write(database, key, stored.artifact)
                _count(database, {"artifacts": 1, "bytes": stored.size})
            for digest, alias in changes.aliases.items():
                database.execute("REPLACE INTO aliases VALUES (?, ?, ?)", (digest, alias, now))
                surplus = f"SELECT digest {_ALIASES_OF} ORDER BY written DESC LIMIT -1 OFFSET {base.ALIASES_PER_KEY}"
                database.execute(f"DELETE FROM aliases WHERE digest IN ({surplus})", {"key": alias.partition(" ")[0]})
            for key, name in kept_twins + changes.twins:
                _add_twin(database, key, name)
            uses = [(hits, now, key) for key, hits in changes.uses.items()]
            database.executemany("UPDATE entries SET hits = hits + ?, used = ? WHERE key = ?", uses)
            _count(database, changes.counts)
            _add_to_history(database, now, changes.counts, "value + excluded.value")
            _add_to_history(database, now, changes.peaks, "max(value, excluded.value)")
            for journal, note in changes.notes:
                _append(database, journal, note)

        await self._writer.transact(apply)

    async def delete(self, key: str) -> bool:
        return await self._writer.transact(lambda database: _delete(database, key))

    async def evict(self, max_bytes: int, used_before: float, spare_after: float | None = None) -> list[str]:
        def apply(database: sqlite3.Connection) -> list[str]:
            # SQLite cannot expire rows by itself, so old aliases, blobs and history are deleted here too.
            slots = [(step, time.time() - reach - step) for step, reach in base.HISTORY.items()]
            database.executemany("DELETE FROM history WHERE step = ? AND start < ?", slots)
            database.execute("DELETE FROM aliases WHERE written < ?", (time.time() - base.ALIAS_SECONDS,))
            for (name,) in database.execute("SELECT name FROM blobs WHERE expires < ?", (time.time(),)).fetchall():
                _delete_blob(database, name)
            (total,) = database.execute("SELECT value FROM counters WHERE name = 'bytes'").fetchone()
            query = f"SELECT key, size, used FROM entries WHERE NOT {_PINNED} ORDER BY used LIMIT ?"
            oldest, evicted = database.execute(query, (base.EVICTION_BATCH,)).fetchall(), []
            for key, size, used in oldest:
                is_spared = key == oldest[-1][0] or (spare_after is not None and used > spare_after)
                if used >= used_before and (total <= max_bytes or is_spared):
                    break
                _delete(database, key)
                evicted.append(key)
                total -= size
            return evicted

        return await self._writer.transact(apply)

    async def oldest_use(self) -> float | None:
        oldest = await self._reader.select(f"SELECT used FROM entries WHERE NOT {_PINNED} ORDER BY used LIMIT 2")
        return oldest[0][0] if len(oldest) == 2 else None

    async def digests(self, key: str) -> list[str]:
        query = f"SELECT digest {_ALIASES_OF} ORDER BY written"
        return await self._reader.transact(lambda database: [each for (each,) in database.execute(query, {"key": key})])

    async def pin(self, pin_id: str) -> bytes | None:
        rows = await self._reader.select("SELECT document FROM pins WHERE id = ?", pin_id)
        return rows[0][0] if rows else None

    async def pins(self) -> dict[str, bytes]:
        return dict(await self._reader.select("SELECT id, document FROM pins"))

    async def write_pin(self, pin_id: str, document: bytes | None, keys: Collection[str]) -> None:
        def apply(database: sqlite3.Connection) -> None:
            database.execute("DELETE FROM pins WHERE id = ?", (pin_id,))
            database.execute("DELETE FROM holders WHERE pin = ?", (pin_id,))
            if document:
                database.execute("INSERT INTO pins VALUES (?, ?)", (pin_id, document))
            database.executemany("INSERT INTO holders VALUES (?, ?)", [(key, pin_id) for key in keys])

        await self._writer.transact(apply)

    async def blob(self, name: str) -> bytes | None:
        def read(database: sqlite3.Connection) -> bytes | None:
            row = database.execute("SELECT 1 FROM blobs WHERE name = ? AND expires > ?", (name, time.time())).fetchone()
            return None if row is None else _read(database, f"blob:{name}")

        return None if self._probe.lacks("blobs", "name", name) else await self._reader.transact(read)

    async def write_blob(self, name: str, data: bytes, seconds: float | None, even_if_full: bool = False) -> None:
        def apply(database: sqlite3.Connection) -> None:
            _delete_blob(database, name)
            database.execute("INSERT INTO blobs VALUES (?, ?)", (name, time.time() + (seconds or math.inf)))
            _write(database, f"blob:{name}", data)

        await self._writer.transact(apply)

    async def delete_blob(self, name: str) -> None:
        await self._writer.transact(lambda database: _delete_blob(database, name))

    async def ping(self) -> None:
        await self._reader.select("SELECT 1 FROM entries LIMIT 1")

    async def close(self) -> None:
        for connection in (self._probe, self._searcher, self._reader, self._writer):
            connection.close()

    async def _look_up(self, query: str, names: Collection[str]) -> list[str | None]:
        def read(database: sqlite3.Connection) -> list[str | None]:
            return [(database.execute(query, (name,)).fetchone() or [None])[0] for name in names]

        return await self._reader.transact(read)


def _listed(database: sqlite3.Connection, keys: Sequence[str]) -> list[EntryRow]:
    query = f"SELECT key, record, size, hits, used, {_PINNED} FROM entries WHERE key = ?"
    return [
        EntryRow._make([*row, bool(pinned), _twins(database, key)])
        for key in keys
        for *row, pinned in database.execute(query, (key,))
    ]


def _twins(database: sqlite3.Connection, key: str) -> list[str]:
    return [name for (name,) in database.execute("SELECT name FROM twins_v1 WHERE key = ? ORDER BY rowid", (key,))]


def _add_twin(database: sqlite3.Connection, key: str, name: str) -> None:
    database.execute("REPLACE INTO twins_v1 SELECT key, ?, ? FROM entries WHERE key = ?", (name, name.casefold(), key))
    surplus = "SELECT rowid FROM twins_v1 WHERE key = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?"
    database.execute(f"DELETE FROM twins_v1 WHERE rowid IN ({surplus})", (key, base.TWINS_PER_KEY))


def _read(database: sqlite3.Connection, name: str) -> bytes:
    chunks = database.execute("SELECT data FROM chunks WHERE name = ? ORDER BY position", (name,))
    return b"".join([data for (data,) in chunks])


def _write(database: sqlite3.Connection, name: str, data: bytes) -> None:
    rows = [(name, position, chunk) for position, chunk in enumerate(base.chunks(data))]
    database.executemany("INSERT INTO chunks VALUES (?, ?, ?)", rows)


def _count(database: sqlite3.Connection, counts: Mapping[str, int]) -> None:
    query = "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = value + excluded.value"
    database.executemany(query, counts.items())


def _add_to_history(database: sqlite3.Connection, now: float, values: Mapping[str, int], merged: str) -> None:
    rows = [(step, base.slot(step, now), *value) for step in base.HISTORY for value in values.items()]
    merge = f"ON CONFLICT (step, start, name) DO UPDATE SET value = {merged}"
    database.executemany(f"INSERT INTO history VALUES (?, ?, ?, ?) {merge}", rows)


def _append(database: sqlite3.Connection, journal: str, note: str) -> None:
    (number,) = database.execute(
        "SELECT ifnull(max(number), 0) + 1 FROM notes WHERE journal = ?", (journal,)
    ).fetchone()
    database.execute("INSERT INTO notes VALUES (?, ?, ?)", (journal, number, note))
    database.execute("DELETE FROM notes WHERE journal = ? AND number <= ?", (journal, number - base.JOURNAL_LENGTH))


def _remove(database: sqlite3.Connection, key: str) -> bool:
    """Remove an entry but keep its aliases, and return whether the entry existed."""
    database.execute("DELETE FROM chunks WHERE name = ?", (key,))
    row = database.execute("SELECT size FROM entries WHERE key = ?", (key,)).fetchone()
    if row:
        database.execute("DELETE FROM entries WHERE key = ?", (key,))
        _count(database, {"artifacts": -1, "bytes": -row[0]})
    return row is not None


def _delete(database: sqlite3.Connection, key: str) -> bool:
    """Remove an entry and its aliases, and return whether the entry existed."""
    database.execute(f"DELETE {_ALIASES_OF}", {"key": key})
    return _remove(database, key)


def _delete_blob(database: sqlite3.Connection, name: str) -> None:
    database.execute("DELETE FROM blobs WHERE name = ?", (name,))
    database.execute("DELETE FROM chunks WHERE name = ?", (f"blob:{name}",))
