"""Small made-up entries, and stores to put them in."""

import struct

import orjson

from hlokiln.format.container import pack
from hlokiln.runtime.artifact import Artifact
from service.cache.compression import compress
from service.cache.entry import Entry, Record
from service.cache.stores import sqlite
from service.cache.stores.base import StoredEntry
from service.cache.stores.redis import RedisStore

KEY, OTHER_KEY = "a" * 64, "b" * 64
EMPTY = {"artifacts": 0, "bytes": 0}


def open_namespaces(folder, url):
    return RedisStore(url).namespaces() if url else sqlite.open_namespaces(folder)


def artifact_bytes(key, version=None, **manifest):
    """Return an artifact that has no real code. `version` replaces the format version in its header."""
    data = pack({"key": key, "target": "aarch64", "options": {}, "compiler": "c", **manifest}, {"code": b"code"}, {})
    return data if version is None else data[:8] + struct.pack("<I", version) + data[12:]


def entry(key, compiler="c"):
    data = artifact_bytes(key, compiler=compiler)
    record = Record(name="m", target="aarch64", options={}, compiler=compiler, size=len(data), created=0, timings={})
    return Entry(Artifact(data), record)


def stored_entry(data, namespace=1, **record):
    """Return an artifact's bytes in stored form, with a record in which `record` replaces some fields."""
    return StoredEntry(orjson.dumps(entry(KEY).record.model_dump() | record), compress(data), namespace)
