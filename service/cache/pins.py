"""Pins, which protect entries from eviction.

A pin keeps its module, target and options, so that any later compiler can compile the module again. A pin is stored in
the namespace of the entry that it holds. If its entries are in both namespaces, each namespace has a complete copy of
the pin that lists only the keys in that namespace. A node that knows only namespace 1 can then neither release an entry
in namespace 2 nor remove its module.
"""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Literal

import orjson
from pydantic import BaseModel, Field

from service.cache import compression
from service.cache.entry import Entry
from service.cache.stores.base import Namespace
from service.cache.stores.namespaces import Namespaces
from service.common import documents

_log = logging.getLogger(__name__)

_KEPT_COMPILERS = 2  # A rolling upgrade, or its rollback, has two compiler versions running at once.


class Pin(BaseModel):
    """A module that is kept compiled, under a label."""

    version: Literal[1] = 1
    label: str
    name: str
    target: str
    options: dict[str, bool]
    keys: dict[str, str] = Field(description="The keys that the pin holds, by the fingerprint of their compiler.")
    created: float = Field(description="When the module was pinned, in Unix seconds.")


class PinStore:
    """Reads and writes pins. It neither lists nor changes a pin that only a newer release can read."""

    def __init__(self, store: Namespaces) -> None:
        self._namespaces = store.by_number

    async def all(self) -> dict[str, Pin]:
        """Return the pins by id, each with its keys from both namespaces."""
        pins: dict[str, Pin] = {}
        async for _, pin_id, pin in self._copies():
            pins.setdefault(pin_id, pin).keys.update(pin.keys)
        return pins

    async def labels(self) -> defaultdict[str, set[str]]:
        """Return the labels of the pins on each key."""
        labels = defaultdict[str, set[str]](set)
        for pin in (await self.all()).values():
            for key in pin.keys.values():
                labels[key].add(pin.label)
        return labels

    async def module(self, pin_id: str) -> bytes | None:
        """Return the module that a pin keeps, or None if it has been lost."""
        for namespace in self._namespaces.values():
            if documents.read(Pin, await namespace.pin(pin_id)) and (
                module := await compression.read_blob(namespace, module_blob(pin_id))
            ):
                return module
        return None

    async def add(self, label: str, module: bytes, entry: Entry) -> Pin:
        """Pin an entry, and keep the module that it was compiled from."""
        record, key = entry.record, entry.artifact.key
        # A release from before `allow_contraction` refuses that name, and must still renew the pin after a rollback.
        options = {name: on for name, on in record.options.items() if (name, on) != ("allow_contraction", True)}
        keys = {record.compiler: key}
        pin = Pin(label=label, name=record.name, target=record.target, options=options, keys=keys, created=time.time())
        await self._hold(hashlib.sha256(f"{key}/{label}".encode()).hexdigest(), pin, module, entry)
        return pin

    async def extend(self, pin_id: str, module: bytes, entry: Entry) -> None:
        """Make a pin also hold the entry that another compiler made from its module, unless the pin is gone."""
        for namespace in self._namespaces.values():
            if pin := documents.read(Pin, await namespace.pin(pin_id)):
                return await self._hold(pin_id, pin, module, entry)

    async def remove(self, label: str, key: str | None) -> int:
        """Remove the pins with a label, or only those that hold `key`, and return how many there were."""
        pins = await self.all()
        chosen = {pin_id for pin_id, pin in pins.items() if pin.label == label and key in (None, *pin.keys.values())}
        async for namespace, pin_id, _ in self._copies():
            if pin_id in chosen:
                await _delete(namespace, pin_id)
        return len(chosen)

    async def drop_damaged(self) -> None:
        """Remove the pins that no release can read. They would otherwise hold their entries for ever."""
        for namespace in self._namespaces.values():
            for pin_id, document in (await namespace.pins()).items():
                if not documents.read(Pin, document) and not documents.is_newer(Pin, document):
                    _log.warning("dropping the damaged pin %s", pin_id)
                    await _delete(namespace, pin_id)

    async def _copies(self) -> AsyncIterator[tuple[Namespace, str, Pin]]:
        for namespace in self._namespaces.values():
            for pin_id, document in (await namespace.pins()).items():
                if pin := documents.read(Pin, document):
                    yield namespace, pin_id, pin

    async def _hold(self, pin_id: str, pin: Pin, module: bytes, entry: Entry) -> None:
        """Add the entry's key to the pin's copy in the entry's namespace, creating that copy from `pin` if need be."""
        namespace, compiler = self._namespaces[entry.namespace], entry.record.compiler
        document = await namespace.pin(pin_id) or b""
        if documents.is_newer(Pin, document):
            return
        # The stored JSON is edited as it is, so that fields which a newer release has added survive.
        fields = orjson.loads(document) if documents.read(Pin, document) else pin.model_dump() | {"keys": {}}
        others = [(other, key) for other, key in fields["keys"].items() if other != compiler]
        fields["keys"] = dict([*others, (compiler, entry.artifact.key)][-_KEPT_COMPILERS:])
        await compression.write_blob(namespace, module_blob(pin_id), module, seconds=None)
        await namespace.write_pin(pin_id, orjson.dumps(fields), set(fields["keys"].values()))


async def _delete(namespace: Namespace, pin_id: str) -> None:
    await namespace.write_pin(pin_id, None, ())
    await namespace.delete_blob(module_blob(pin_id))


def module_blob(pin_id: str) -> str:
    return f"pinned:{pin_id}"
