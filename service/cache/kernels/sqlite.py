"""The kernel cache of a node without Redis: one SQLite file, which the node writes and its workers read."""

import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from hlokiln.errors import ServiceUnavailable

FILE_NAME = "cache.kernels-v1.sqlite3"
"""The schema's version is in the name. The contents are disposable, so a new schema starts a new file."""

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS units (key TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, used REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS uses_by_time ON uses (used);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS bytes;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON units BEGIN UPDATE total SET bytes = bytes + length(new.data); END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON units BEGIN
    UPDATE total SET bytes = bytes - length(old.data);
    DELETE FROM uses WHERE key = old.key;
END;
"""


class SqliteKernelStore:
    """A `KernelStore` for one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._database: sqlite3.Connection | None = None

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        with self._transaction("BEGIN") as database:
            query = "SELECT key, CAST(data AS BLOB) FROM units WHERE key = ?"
            return dict(row for key in keys for row in database.execute(query, (key,)))

    def all_keys(self) -> list[str]:
        with self._transaction("BEGIN") as database:
            return [key for (key,) in database.execute("SELECT key FROM uses ORDER BY used")]

    def put(self, units: Mapping[str, bytes], used: Collection[str], max_bytes: int) -> None:
        with self._transaction("BEGIN IMMEDIATE") as database:
            now = time.time()
            database.executemany("DELETE FROM units WHERE key = ?", [(key,) for key in units])
            database.executemany("INSERT INTO units VALUES (?, ?)", units.items())
            database.executemany("INSERT INTO uses VALUES (?, ?)", [(key, now) for key in units])
            database.executemany("UPDATE uses SET used = ? WHERE key = ?", [(now, key) for key in used])
            evict = """DELETE FROM units
                WHERE key = (SELECT key FROM uses ORDER BY used LIMIT 1) AND (SELECT bytes FROM total) > ?"""
            while database.execute(evict, (max_bytes,)).rowcount:
                pass

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            if self._database is None:
                self._database = sqlite3.connect(self._path, timeout=1, isolation_level=None, check_same_thread=False)
                self._database.executescript(_SCHEMA)
            with self._database:
                self._database.execute(begin)
                yield self._database
        except sqlite3.Error as error:
            self.close()
            raise ServiceUnavailable(f"the kernel cache {self._path} failed: {error}") from error
