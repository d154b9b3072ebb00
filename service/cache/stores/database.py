"""The SQLite file: its schema, the upgrades between format versions, and connections that stay off the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from hlokiln.errors import ServiceError, ServiceUnavailable
from hlokiln.names import EAGER_OPERATIONS
from service.cache.stores.base import index_fields

Result = TypeVar("Result")

# Item n holds the statements that turn format version n into n + 1. A new file is at version 0, and runs them all.
_UPGRADES = [
    """
    CREATE TABLE entries (
        key TEXT PRIMARY KEY, record BLOB NOT NULL, size INTEGER NOT NULL, hits INTEGER NOT NULL, used REAL NOT NULL
    );
    CREATE INDEX entries_by_use ON entries (used);
    CREATE TABLE chunks (name TEXT, position INTEGER, data BLOB NOT NULL, PRIMARY KEY (name, position));
    CREATE TABLE aliases (digest TEXT PRIMARY KEY, key TEXT NOT NULL, written REAL NOT NULL) WITHOUT ROWID;
    CREATE INDEX aliases_by_key ON aliases (key, written);
    CREATE INDEX aliases_by_age ON aliases (written);
    CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
    INSERT INTO counters VALUES ('artifacts', 0), ('bytes', 0);
    CREATE TABLE blobs (name TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
    CREATE INDEX blobs_by_expiry ON blobs (expires);
    CREATE TABLE pins (id TEXT PRIMARY KEY, document BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE holders (key TEXT, pin TEXT, PRIMARY KEY (key, pin)) WITHOUT ROWID
    """,
    """
    ALTER TABLE entries ADD COLUMN name TEXT NOT NULL DEFAULT '';
    ALTER TABLE entries ADD COLUMN target TEXT NOT NULL DEFAULT '';
    UPDATE entries SET name = name_of(record), target = target_of(record);
    CREATE INDEX entries_by_name ON entries (name, key);
    CREATE INDEX entries_by_target ON entries (target, name, key);
    CREATE INDEX entries_by_size ON entries (size);
    CREATE INDEX entries_by_hits ON entries (hits);
    CREATE TABLE history (
        step INTEGER, start INTEGER, name TEXT, value INTEGER NOT NULL, PRIMARY KEY (step, start, name)
    ) WITHOUT ROWID;
    CREATE TABLE notes (journal TEXT, number INTEGER, note TEXT NOT NULL, PRIMARY KEY (journal, number))
    """,
]
UNFOLDED = f"name != '{EAGER_OPERATIONS}'"
"""The condition of the partial indexes. SQLite uses such an index only for a query that repeats its condition."""
# Earlier releases can still use a file with these indexes, and SQLite keeps them up to date, so they need no version.
_PARTIAL_INDEXES = [
    f"CREATE INDEX IF NOT EXISTS unfolded_by_{column} ON entries ({column}) WHERE {UNFOLDED}"
    for column in ("used", "size", "hits")
]
# The same holds for the twins, since the trigger also runs when an earlier release removes an entry.
_TWINS = [
    "CREATE TABLE IF NOT EXISTS twins_v1 (key TEXT, name TEXT, folded TEXT NOT NULL, UNIQUE (key, name))",
    "CREATE TRIGGER IF NOT EXISTS remove_twins_v1 AFTER DELETE ON entries "
    "BEGIN DELETE FROM twins_v1 WHERE key = old.key; END",
]


def upgrade(path: Path) -> None:
    """Create the file, or bring it to this release's format in one transaction."""
    database = _connect(path)
    try:
        database.create_function("name_of", 1, lambda record: index_fields(record).name)
        database.create_function("target_of", 1, lambda record: index_fields(record).target)
        database.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; BEGIN IMMEDIATE")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > len(_UPGRADES):
            raise ServiceError(f"{path} has format version {version}; this release reads up to {len(_UPGRADES)}")
        for statements in _UPGRADES[version:]:
            for statement in statements.split(";"):
                database.execute(statement)
        for statement in (*_PARTIAL_INDEXES, *_TWINS):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(_UPGRADES)}")
        database.commit()
    finally:
        database.close()


class SqliteConnection:
    """A connection with a thread of its own, which runs all of its queries."""

    def __init__(self, path: Path) -> None:
        self._database = _connect(path)
        self._thread = ThreadPoolExecutor(1, "sqlite")

    async def transact(self, body: Callable[[sqlite3.Connection], Result]) -> Result:
        """Run `body` in one transaction on the connection's thread, and return its result."""

        def transaction() -> Result:
            with self._database:
                self._database.execute("BEGIN")
                return body(self._database)

        try:
            return await asyncio.wrap_future(self._thread.submit(transaction))
        except sqlite3.DatabaseError as error:
            raise ServiceUnavailable(f"the cache's database failed: {error}") from error

    async def select(self, query: str, *values: object) -> list[Any]:
        return await self.transact(lambda database: database.execute(query, values).fetchall())

    def close(self) -> None:
        self._thread.shutdown()
        self._database.close()


class SqliteProbe:
    """A connection that tells at once, on the event loop, that a row is missing.

    A miss makes several lookups that find nothing. In WAL mode each takes microseconds and waits for no writer, and
    handing it to a thread would take many times as long.
    """

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)

    def lacks(self, table: str, column: str, value: str) -> bool:
        """Return whether it is certain that no row has this value in the column, which must have an index."""
        try:
            return not self._database.execute(f"SELECT 1 FROM {table} WHERE {column} = ?", (value,)).fetchall()
        except sqlite3.DatabaseError:
            return False

    def close(self) -> None:
        self._database.close()


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    # In WAL mode, NORMAL syncs only at checkpoints. A power cut can lose the latest entries, but cannot damage the
    # file.
    database.execute("PRAGMA synchronous = NORMAL")
    return database
