"""The changes to a cached entry that both the API and the dashboard offer: pinning it and deleting it."""

import asyncio

from starlette.exceptions import HTTPException

from emitters.options import Options
from hlokiln.errors import ModuleError
from service.cache.entry import Entry
from service.cache.pins import Pin
from service.common.naming import is_key
from service.compile.job import CompileRequest
from service.compile.node import Node
from service.web.routing import no_such_artifact


async def pin_entry(node: Node, label: str, entry: Entry) -> Pin:
    """Pin an entry, taking the module from the artifact's own HLO listing."""
    module, record = (await asyncio.to_thread(entry.artifact.text, "hlo")).encode(), entry.record
    request = CompileRequest(module, record.target, Options.parse(record.options))
    try:
        await node.parsers.identify(entry.artifact.key, request, "warming")
    except ModuleError:
        detail = (
            "the artifact does not list its module's large constants, so pin the module itself: "
            "by POST /warm with `pin`, or on the dashboard's Warm page"
        )
        raise HTTPException(409, detail) from None
    return await node.pins.add(label, module, entry)


async def delete_entry(node: Node, key: str) -> None:
    """Delete an entry, unless it is pinned or only a newer release can read it."""
    if labels := sorted((await node.pins.labels())[key]):
        raise HTTPException(409, f"the entry is pinned as {', '.join(labels)}; remove the pins first")
    if any(row.pinned for row in await node.store.listed([key])):
        raise HTTPException(
            409, "a newer release, or a node without a trusted key, has pinned the entry; unpin it there"
        )
    if not (is_key(key) and await node.cache.delete(key)):
        raise no_such_artifact(key)
