"""Signs what a store already holds with one key: to retire an older key, or to adopt a store that is unsigned."""

import asyncio
import itertools
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import orjson

from hlokiln.errors import ArtifactError
from service.cache import compression
from service.cache.entry import decode
from service.cache.kernels.sharing import Location
from service.cache.pins import Pin, module_blob
from service.cache.stores import sqlite
from service.cache.stores.base import Changes, EntryRow, Namespace, Selection, StoredEntry
from service.cache.stores.signed import SignedNamespace, UntrustedEntry
from service.common import documents
from service.common.keys import Keys, public_key

KINDS = ("entries", "aliases", "pins", "kernels")
OUTCOMES = SIGNED, DONE, SKIPPED = "signed", "signed already", "skipped"

_UNITS_AT_A_TIME = 64
_PAGE_ROWS = 2000
_NO_BUDGET = 1 << 53


async def sign_store(place: Path | str, keys: Keys, adopt_unsigned: bool) -> Counter[tuple[str, str]]:
    """Sign the store in a folder or at a URL, and return how many of each kind of thing had each outcome."""
    if isinstance(place, Path):
        store = sqlite.open_namespaces(place)
    else:
        from service.cache.stores.redis import RedisStore

        store = RedisStore(place).namespaces()
    signer = _Signer(replace(keys, trusted=frozenset()) if adopt_unsigned else keys)
    try:
        for namespace in store.by_number.values():
            # The order of eviction survives, because each entry that is written becomes the most recently used.
            for key, hits in (await _hits_by_key(namespace)).items():
                await signer.entry(namespace, key, hits)
                await signer.aliases(store.by_number[1], key)
            for pin_id in await namespace.pins():
                await signer.pin(namespace, pin_id)
    finally:
        await store.close()
    await asyncio.to_thread(signer.kernels, place)
    return signer.counts


class _Signer:
    """Reads each thing as a node with `keys` would, and writes it back as that node would."""

    def __init__(self, keys: Keys) -> None:
        assert keys.private
        self.counts: Counter[tuple[str, str]] = Counter()
        self._keys = keys
        self._own = Keys(frozenset([public_key(keys.private)]))

    async def entry(self, raw: Namespace, key: str, hits: int) -> None:
        outcome, namespace = SKIPPED, SignedNamespace(raw, self._keys)
        with suppress(UntrustedEntry, ArtifactError):
            if stored := await namespace.entry(key):
                outcome = await self._sign_entry(raw, key, stored, hits)
        self.counts["entries", outcome] += 1

    async def aliases(self, raw: Namespace, key: str) -> None:
        digests, namespace = await raw.digests(key), SignedNamespace(raw, self._keys)
        found, own = await namespace.aliases(digests), await SignedNamespace(raw, self._own).aliases(digests)
        outcomes = [_outcome(each, mine) for each, mine in zip(found, own)]
        if aliases := {digest: each for digest, each, mine in zip(digests, found, own) if each and not mine}:
            await namespace.write(Changes(aliases=aliases))
        self.counts.update(("aliases", outcome) for outcome in outcomes)

    async def pin(self, raw: Namespace, pin_id: str) -> None:
        namespace, own, name = SignedNamespace(raw, self._keys), SignedNamespace(raw, self._own), module_blob(pin_id)
        document, module = await namespace.pin(pin_id), await namespace.blob(name)
        outcome = _outcome(module and document, await own.blob(name) and await own.pin(pin_id))
        if outcome == SIGNED and document and module:
            if pin := documents.read(Pin, document):
                await namespace.write_blob(name, module, None)
                await namespace.write_pin(pin_id, document, set(pin.keys.values()))
            else:
                outcome = SKIPPED
        self.counts["pins", outcome] += 1

    def kernels(self, place: Path | str) -> None:
        with closing(Location(place, self._keys).open()) as store, closing(Location(place, self._own).open()) as own:
            keys = store.all_keys()
            for start in range(0, len(keys), _UNITS_AT_A_TIME):
                some = keys[start : start + _UNITS_AT_A_TIME]
                found, mine = store.get(some), own.get(some)
                store.put({key: data for key, data in found.items() if key not in mine}, [], _NO_BUDGET)
                self.counts.update(("kernels", _outcome(found.get(key), mine.get(key))) for key in some)

    async def _sign_entry(self, raw: Namespace, key: str, stored: StoredEntry, hits: int) -> str:
        artifact = bytes((await decode(key, stored)).artifact)
        signed = self._keys.signed_artifact(artifact)
        with suppress(UntrustedEntry):
            if signed == artifact and await SignedNamespace(raw, self._own).entry(key):
                return DONE
        # The JSON is edited as it is, so that fields which a newer release has added survive.
        record = orjson.dumps(orjson.loads(stored.record) | {"size": len(signed)})
        changes = Changes({key: StoredEntry(record, compression.compress(signed))}, uses=Counter({key: hits}))
        await SignedNamespace(raw, self._keys).write(changes)
        return SIGNED


def _outcome(trusted: object, own: object) -> str:
    """Return what becomes of a thing, given how it reads with the trusted keys and with the signing key alone."""
    return DONE if own else SIGNED if trusted else SKIPPED


async def _hits_by_key(namespace: Namespace) -> dict[str, int]:
    """Return the hits of every entry, least recently used first."""
    rows: dict[str, EntryRow] = {}
    # New entries and evictions move entries between the pages meanwhile, so the pages overlap by half.
    for skip in itertools.count(0, _PAGE_ROWS // 2):
        page = await namespace.browse(Selection(sort="name"), skip, _PAGE_ROWS)
        rows |= {row.key: row for row in page.entries}
        if skip + _PAGE_ROWS >= page.total:
            break
    return {row.key: row.hits for row in sorted(rows.values(), key=lambda row: row.used)}
