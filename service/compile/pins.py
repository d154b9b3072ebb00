"""Pins. Each keeps a module's bytes, target and options, so that any later compiler can make its artifact again."""

import asyncio
import hashlib
import logging
import time
from collections import defaultdict

from starlette.exceptions import HTTPException

from emitters.options import Options
from hlokiln.errors import Error, ModuleError, ServiceUnavailable
from service.cache.entry import Entry
from service.common.concurrency import SharedTasks, repeat
from service.compile import work
from service.compile.job import CompileRequest
from service.compile.node import Node
from service.web.schemas import Pin

_log = logging.getLogger(__name__)

_REFRESH_SECONDS = 60
_KEPT_COMPILERS = 2  # Both sides of a rolling upgrade, or of its rollback.


class Pins:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._background: SharedTasks[None] = SharedTasks()

    def start(self) -> None:
        self._background.start("refresh", lambda: repeat(self._refresh, _REFRESH_SECONDS))

    async def close(self) -> None:
        await self._background.close()

    async def all(self) -> dict[str, Pin]:
        return {
            pin_id: Pin.model_validate_json(document) for pin_id, document in (await self._node.store.pins()).items()
        }

    async def labels(self) -> defaultdict[str, set[str]]:
        """The labels of the pins on each key."""
        labels = defaultdict[str, set[str]](set)
        for pin in (await self.all()).values():
            for key in pin.keys.values():
                labels[key].add(pin.label)
        return labels

    async def refuse_if_pinned(self, key: str) -> None:
        if labels := sorted((await self.labels())[key]):
            raise HTTPException(409, f"the entry is pinned as {', '.join(labels)}; remove the pins first")

    async def add_cached(self, label: str, entry: Entry) -> Pin:
        """Pin an entry, with the module that its artifact lists."""
        text, record = (await asyncio.to_thread(entry.artifact.text, "hlo")).encode(), entry.record
        request = CompileRequest(text, record.target, Options.parse(record.options))
        try:
            await self._node.parsers.identify(entry.artifact.key, request, "warming")
        except ModuleError:
            detail = (
                "the artifact does not list its module's large constants, so pin the module itself: "
                "by POST /warm with `pin`, or on the dashboard's Warm page"
            )
            raise HTTPException(409, detail) from None
        return await self.add(label, text, entry)

    async def add(self, label: str, body: bytes, entry: Entry) -> Pin:
        record, key = entry.record, entry.artifact.key
        pin_id = hashlib.sha256(f"{key}/{label}".encode()).hexdigest()
        # A release from before `allow_contraction` refuses that name, and must still renew the pin after a rollback.
        options = {name: on for name, on in record.options.items() if (name, on) != ("allow_contraction", True)}
        pin = Pin(
            label=label,
            name=record.name,
            target=record.target,
            options=options,
            keys={record.compiler: key},
            created=time.time(),
        )
        await self._node.cache.keep_module(_module(pin_id), body, seconds=None)
        await self._write(pin_id, pin)
        return pin

    async def remove(self, label: str, key: str | None) -> int:
        """Remove a label's pins, or only those on one key, and say how many there were."""
        pins = await self.all()
        chosen = [pin_id for pin_id, pin in pins.items() if pin.label == label and key in (None, *pin.keys.values())]
        for pin_id in chosen:
            await self._node.store.write_pin(pin_id, None, ())
            await self._node.store.delete_blob(_module(pin_id))
        return len(chosen)

    async def _refresh(self) -> None:
        """Compile what is pinned but not cached for this compiler: after an upgrade, or after damage."""
        pins = await self.all()
        present = await self._node.store.present([pin.keys.get(work.COMPILER, "") for pin in pins.values()])
        for pin_id, pin in pins.items():
            if pin.keys.get(work.COMPILER) not in present:
                try:
                    await self._renew(pin_id, pin)
                except ServiceUnavailable:
                    raise
                except Error as error:
                    _log.warning("could not compile %r, pinned as %r: %s", pin.name, pin.label, error)

    async def _renew(self, pin_id: str, pin: Pin) -> None:
        body = await self._node.cache.kept_module(_module(pin_id))
        if body is None:
            _log.warning("the module of %r, pinned as %r, is lost; pin it again", pin.name, pin.label)
            return
        # A module that was pinned by its key is canonical, and so has lost its name.
        request = CompileRequest(body, pin.target, Options.parse(pin.options), pin.name)
        entry, _ = await self._node.compile(await self._node.digest(request), request, "warming")
        if await self._node.store.blob(_module(pin_id)):  # Unless it was unpinned meanwhile.
            keys = [*pin.keys.items(), (work.COMPILER, entry.artifact.key)]
            await self._write(pin_id, pin.model_copy(update={"keys": dict([*dict(keys).items()][-_KEPT_COMPILERS:])}))

    async def _write(self, pin_id: str, pin: Pin) -> None:
        await self._node.store.write_pin(pin_id, pin.model_dump_json().encode(), set(pin.keys.values()))


def _module(pin_id: str) -> str:
    return f"pinned:{pin_id}"
