"""The list of artifacts, and the actions on an artifact: download, pin, unpin and evict."""

import re
from typing import Annotated, Literal

from fastapi import Query, Request, Response

from hlokiln.names import EAGER_OPERATIONS
from service.cache.stores.base import Selection, Sort
from service.common.naming import checked_label
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import done, form, new_router, stored_entry
from service.web import actions
from service.web.routing import node_of
from service.web.schemas import Listing

_PAGE_ENTRIES = 50
# A shorter search is matched against names only. It would match many keys by chance, and bury the names.
_SHORTEST_KEY = 6

router = new_router()


@router.get("/artifacts")
async def artifacts(
    request: Request,
    search: str = "",
    target: str = "",
    pinned: bool = False,
    sort: Sort = "used",
    order: Literal["ascending", "descending"] = "descending",
    page: Annotated[int, Query(ge=1, le=1 << 30)] = 1,
) -> Response:
    store, sought = node_of(request).store, search.strip().casefold()
    # A search is never folded, so it finds an eager operation by its key, and all of them by their name.
    by_key, descending = len(sought) >= _SHORTEST_KEY, order == "descending"
    selection = Selection(sought, by_key, target, pinned, sort, descending, folds=not sought)
    found = await store.browse(selection, (page - 1) * _PAGE_ENTRIES, _PAGE_ENTRIES)
    pages = max(-(-found.total // _PAGE_ENTRIES), 1)
    if page > pages:  # This happens after the only entry on the last page is evicted.
        page, found = pages, await store.browse(selection, (pages - 1) * _PAGE_ENTRIES, _PAGE_ENTRIES)
    # A word such as "add" could be a key too, but is hardly meant as one if it finds names.
    is_short_key = not by_key and re.fullmatch("[0-9a-f]+", sought) and not (sought.isalpha() and found.total)
    return render(
        request,
        "artifacts",
        search=search,
        selection=selection,
        shortest_key=_SHORTEST_KEY if is_short_key else None,
        order=order,
        entries=Listing.of(found.entries),
        labels=await node_of(request).pins.labels() if any(each.pinned for each in found.entries) else {},
        total=found.total,
        folded=found.folded,
        eager_name=EAGER_OPERATIONS,
        page=page,
        pages=pages,
    )


@router.get("/artifacts/{key}/download")
async def download(request: Request, key: str) -> Response:
    entry, _ = await stored_entry(request, key)
    stem = re.sub(r"\W+", "_", entry.record.name, flags=re.ASCII)[:64] or "module"
    headers = {"Content-Disposition": f'attachment; filename="{stem}-{key[:12]}.kiln"'}
    return Response(bytes(entry.artifact), headers=headers, media_type="application/octet-stream")


@router.post("/artifacts/{key}/pin")
async def pin(request: Request, key: str) -> Response:
    async with form(request) as fields:
        label = checked_label(str(fields.get("label", "")))
    entry, _ = await stored_entry(request, key)
    await actions.pin_entry(node_of(request), label, entry)
    return done()


@router.post("/artifacts/{key}/unpin")
async def unpin(request: Request, key: str) -> Response:
    """Remove the pins that the page showed, and none that were added since."""
    async with form(request) as fields:
        labels = str(fields.get("labels", "")).split(", ")
    for label in labels:
        await node_of(request).pins.remove(label, key)
    return done()


@router.post("/artifacts/{key}/evict")
async def evict(request: Request, key: str) -> Response:
    await actions.delete_entry(node_of(request), key)
    return done()
