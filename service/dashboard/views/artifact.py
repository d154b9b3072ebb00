"""The pages of one artifact: its summary and its listings."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from hlokiln.format.dtypes import itemsize
from hlokiln.runtime.artifact import Artifact
from service.cache.cache import Cache
from service.dashboard import picture
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import new_router, stored_entry
from service.dashboard.listings import excerpts
from service.observe.lineage import lineages
from service.web.routing import entry_at, node_of
from service.web.schemas import Listing

router = new_router()


@router.get("/artifacts/{key}")
async def summary(request: Request, key: str) -> Response:
    artifact, heading = await _open(request, key)
    drawn = await asyncio.to_thread(picture.draw, artifact)
    why = await _why(node_of(request).cache, heading["entry"])
    facts = {"manifest": artifact.manifest, "memory": _memory(artifact.manifest), "why": why}
    return render(request, "artifact", **heading, **facts, part="", picture=drawn)


@router.get("/artifacts/{key}/{part}.txt")
async def plain_listing(request: Request, key: str, part: str) -> Response:
    return PlainTextResponse(await excerpts.text(request, (await entry_at(request, key)).artifact, part))


@router.get("/artifacts/{key}/{part}")
async def listing(request: Request, key: str, part: str, line: int = 1, find: str = "", function: str = "") -> Response:
    artifact, heading = await _open(request, key)
    if function:
        line = await excerpts.first_line(request, artifact, part, function)
        return RedirectResponse(f"{request.url.path}?line={line}#L{line}")
    excerpt = await excerpts.excerpt(request, artifact, part, line, find)
    return render(request, "listing", **heading, part=part, excerpt=excerpt, line=line, find=find)


async def _open(request: Request, key: str) -> tuple[Artifact, dict[str, Any]]:
    """Return the artifact, and the template values for the heading that all its pages share."""
    entry, listed = await stored_entry(request, key)
    labels = await node_of(request).pins.labels() if listed.pinned else {}
    return entry.artifact, {"entry": listed, "labels": labels, "parts": excerpts.titles(listed.target)}


async def _why(cache: Cache, entry: Listing) -> list[str]:
    """Return the reasons that Recompiles gives for the entry's latest compile, or else those in its record."""
    lineage = (await lineages(cache)).get(entry.name)
    keys = [note.key for note in lineage.notes[:-1]] if lineage else []
    return await lineage.changes(cache, keys.index(entry.key)) if lineage and entry.key in keys else entry.why


def _memory(manifest: Mapping[str, Any]) -> dict[str, int]:
    """Return the bytes that the artifact needs when it runs, by what they are used for."""

    def total(side: str) -> int:
        return sum(math.prod(array["shape"]) * itemsize(array["dtype"]) for array in manifest[side])

    # The compressed sections are the listings and the outline, which are never loaded.
    sections = {each["name"]: each["size"] for each in manifest["sections"] if not each["name"].endswith(".zst")}
    memory = {
        "parameters": total("parameters"),
        "results": total("results"),
        "arena": manifest["arena_bytes"],
        "scratch per thread": manifest.get("scratch_bytes_per_thread"),  # A GPU's scratch is in the arena.
        "constants": sections.pop("constants"),
        "code": sum(sections.values()),
    }
    return {use: size for use, size in memory.items() if size is not None}
