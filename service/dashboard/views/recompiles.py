"""The pages that show which module names miss most, and what changed between the versions of a name."""

from fastapi import Request, Response

from service.dashboard.common.rendering import render
from service.dashboard.common.routing import new_router
from service.observe.lineage import Lineage, lineages
from service.web.routing import node_of

_MOST_NAMES = 100
_MOST_VERSIONS = 200

router = new_router()


@router.get("/recompiles")
async def recompiles(request: Request, name: str | None = None) -> Response:
    cache = node_of(request).cache
    by_name = await lineages(cache)
    if name is None:
        repeated = sorted((each for each in by_name.values() if each.notes[1:]), key=lambda each: -len(each.notes))
        rows = [(lineage, await lineage.changes(cache, 0)) for lineage in repeated[:_MOST_NAMES]]
        return render(request, "recompiles", rows=rows, compiles=sum(len(each.notes) for each in by_name.values()))
    lineage = by_name.get(name, Lineage(name, []))
    notes = lineage.notes[:_MOST_VERSIONS]
    shown = [(note, await lineage.changes(cache, position)) for position, note in enumerate(notes)]
    cached = await cache.store.present({note.key for note in notes})
    return render(request, "versions", lineage=lineage, shown=shown, cached=cached)
