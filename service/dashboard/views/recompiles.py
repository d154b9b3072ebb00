"""The pages that show which module names miss most, and what changed between the versions of a name."""

from collections import defaultdict
from typing import NamedTuple

from fastapi import Request, Response

from hlokiln.names import EAGER_OPERATIONS
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import new_router
from service.observe import journal
from service.observe.journal import CompileNote
from service.web.routing import node_of

_MOST_NAMES = 100
_MOST_VERSIONS = 200

router = new_router()


class Version(NamedTuple):
    """One compile of a module name, and how it differed from the compile before."""

    note: CompileNote
    changes: list[str]


class Lineage(NamedTuple):
    """Every compile of one module name that the journal still holds."""

    name: str
    versions: list[Version]
    """The compiles, with the newest first."""

    @property
    def seconds(self) -> float:
        return sum(version.note.seconds for version in self.versions)


@router.get("/recompiles")
async def recompiles(request: Request, name: str | None = None) -> Response:
    node, by_name = node_of(request), defaultdict[str, list[CompileNote]](list)
    # Only a node of an earlier release writes notes on eager operations.
    notes = [note for note in await journal.COMPILES.latest(node.cache) if note.name != EAGER_OPERATIONS]
    for note in notes:
        by_name[note.name].append(note)
    if name is None:
        repeated = sorted((name for name in by_name if by_name[name][1:]), key=lambda name: -len(by_name[name]))
        lineages = [_lineage(name, by_name[name]) for name in repeated[:_MOST_NAMES]]
        return render(request, "recompiles", lineages=lineages, compiles=len(notes))
    lineage = _lineage(name, by_name[name])
    shown = lineage.versions[:_MOST_VERSIONS]
    cached = await node.store.present({version.note.key for version in shown})
    return render(request, "versions", lineage=lineage, shown=shown, cached=cached)


def _lineage(name: str, newest_first: list[CompileNote]) -> Lineage:
    versions, seen = [], set[str]()
    for note in reversed(newest_first):
        if note.key in seen:
            changes = ["compiled before, but its artifact had left the cache"]
        elif seen:
            changes = note.why or ["unknown, because the previous version had left the cache"]
        else:
            changes = note.why or ["the first compile on record"]
        versions.append(Version(note, changes))
        seen.add(note.key)
    return Lineage(name, versions[::-1])
