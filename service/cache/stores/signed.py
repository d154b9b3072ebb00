"""A namespace whose contents are signed, so that whoever can write to the store cannot decide what a node believes.

Each signature covers the name that the data is stored under, and is checked before the data is decompressed or parsed.
What fails the check counts as absent, and is left where it is: it may be an older release's, or await `hlokiln key
sign-store`. Counters, journals and the rows of lists are not signed, since nothing acts on them.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from cachetools import TTLCache

from hlokiln.errors import ServiceUnavailable
from service.cache.stores.base import Changes, Namespace, StoredEntry
from service.cache.stores.namespaces import Namespaces
from service.common.concurrency import sized_call
from service.common.keys import Keys, subject_with

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 60
_BYTES_PER_CHECK = 128 << 10  # Checking one signature takes about as long as hashing this many bytes.


class UntrustedEntry(ServiceUnavailable):
    """The store has an entry under the key, but no trusted key has signed it."""


class SignedNamespace:
    """Wraps a `Namespace`. With no keys, it writes no signatures, and drops those that it reads."""

    def __init__(self, raw: Namespace, keys: Keys) -> None:
        self.refusals = 0
        """How many reads have failed their check."""
        self._raw = raw
        self._keys = keys
        self._reported: TTLCache[str, None] = TTLCache(16, _QUIET_SECONDS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    async def entry(self, key: str) -> StoredEntry | None:
        """Return the entry or None, or raise UntrustedEntry. The record's signature covers the artifact too."""
        stored = await self._raw.entry(key)
        if stored is None:
            return None
        record = self._verified(await self._entry_subject(key, stored), stored.record)
        if record is None:
            raise UntrustedEntry(f"the entry {key} is not signed by a key that this node trusts")
        return stored._replace(record=record)

    async def aliases(self, digests: Sequence[str]) -> list[str | None]:
        def check(digest: str, alias: str | None) -> str | None:
            key, _, signature = (alias or "").partition(" ")
            return key if key and self._keys.accepts(f"alias {digest}", key.encode(), signature) else None

        stored = await self._raw.aliases(digests)
        keys = await sized_call(len(stored) * _BYTES_PER_CHECK, lambda: list(map(check, digests, stored)))
        for digest, alias, key in zip(digests, stored, keys):
            if alias and not key:
                self._refuse(f"alias {digest}")
        return keys

    async def write(self, changes: Changes) -> None:
        if self._keys.private:
            entries = {
                key: stored._replace(record=self._keys.signed(await self._entry_subject(key, stored), stored.record))
                for key, stored in changes.entries.items()
            }
            aliases = {
                digest: f"{key} {self._keys.signature(f'alias {digest}', key.encode())}"
                for digest, key in changes.aliases.items()
            }
            changes = replace(changes, entries=entries, aliases=aliases)
        await self._raw.write(changes)

    async def blob(self, name: str) -> bytes | None:
        signed = await self._raw.blob(name)
        if signed is None:
            return None
        data = await sized_call(len(signed), partial(self._keys.verified, blob_subject(name), signed))
        if data is None:
            self._refuse(blob_subject(name))
        return data

    async def write_blob(self, name: str, data: bytes, seconds: float | None, even_if_full: bool = False) -> None:
        if seconds is None and self._keys.is_temporary:
            raise ServiceUnavailable("this node has no --signing-key, so it cannot pin")
        signed = await sized_call(len(data), partial(self._keys.signed, blob_subject(name), data))
        await self._raw.write_blob(name, signed, seconds, even_if_full)

    async def pin(self, pin_id: str) -> bytes | None:
        signed = await self._raw.pin(pin_id)
        return signed and self._verified(f"pin {pin_id}", signed)

    async def pins(self) -> dict[str, bytes]:
        found = {pin_id: self._verified(f"pin {pin_id}", signed) for pin_id, signed in (await self._raw.pins()).items()}
        return {pin_id: document for pin_id, document in found.items() if document is not None}

    async def write_pin(self, pin_id: str, document: bytes | None, keys: Collection[str]) -> None:
        await self._raw.write_pin(pin_id, document and self._keys.signed(f"pin {pin_id}", document), keys)

    async def _entry_subject(self, key: str, stored: StoredEntry) -> str:
        if not (self._keys.trusted or self._keys.private):
            return ""
        return await sized_call(len(stored.artifact), partial(subject_with, f"entry {key}", stored.artifact))

    def _verified(self, subject: str, signed: bytes) -> bytes | None:
        data = self._keys.verified(subject, signed)
        if data is None:
            self._refuse(subject)
        return data

    def _refuse(self, subject: str) -> None:
        self.refusals += 1
        kind, name, *_ = subject.split(" ")
        if kind not in self._reported:
            self._reported[kind] = None
            _log.warning("ignoring the %s %r and any other that no trusted key has signed", kind, name)


def blob_subject(name: str) -> str:
    return f"blob {name}"


def signed_store(raw: Namespaces, keys: Keys) -> Namespaces:
    return Namespaces(*(cast(Namespace, SignedNamespace(each, keys)) for each in raw.by_number.values()))


def refusals(store: Namespaces) -> int:
    """Return how many reads from a `signed_store` have failed their check."""
    return sum(cast(SignedNamespace, each).refusals for each in store.by_number.values())
