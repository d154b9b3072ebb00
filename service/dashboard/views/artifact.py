"""One artifact: what the compiler made of a module."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from hlokiln.artifact import Artifact
from hlokiln.dtypes import DTYPES
from service.dashboard import excerpts, picture
from service.dashboard.rendering import render
from service.dashboard.routing import new_router
from service.routing import entry_at, node_of, pins_of
from service.schemas import Listing

router = new_router()


@router.get("/artifacts/{key}")
async def summary(request: Request, key: str) -> Response:
    artifact, heading = await _open(request, key)
    drawn = await asyncio.to_thread(picture.draw, await excerpts.text(request, artifact, "optimized-hlo"))
    manifest = artifact.manifest
    return render(request, "artifact", **heading, part="", manifest=manifest, memory=_memory(manifest), picture=drawn)


@router.get("/artifacts/{key}/{part}.txt")
async def plain_listing(request: Request, key: str, part: str) -> Response:
    return PlainTextResponse(await excerpts.text(request, (await entry_at(request, key)).artifact, part))


@router.get("/artifacts/{key}/{part}")
async def listing(request: Request, key: str, part: str, line: int = 1, find: str = "") -> Response:
    artifact, heading = await _open(request, key)
    excerpt = await excerpts.excerpt(request, artifact, part, line, find)
    return render(request, "listing", **heading, part=part, excerpt=excerpt, line=line, find=find)


async def _open(request: Request, key: str) -> tuple[Artifact, dict[str, Any]]:
    """The artifact, and what the heading of each of its pages needs."""
    # The store is asked too, since this node's memory may outlast another node's eviction.
    artifact, listed = (await entry_at(request, key)).artifact, Listing.of(await node_of(request).store.listed([key]))
    if not listed:
        raise HTTPException(404, f"there is no artifact {key!r} in the cache")
    labels = await pins_of(request).labels(key) if listed[0].pinned else []
    return artifact, {"entry": listed[0], "labels": labels, "parts": excerpts.titles(artifact.target)}


def _memory(manifest: Mapping[str, Any]) -> dict[str, int]:
    def total(side: str) -> int:
        return sum(math.prod(array["shape"]) * DTYPES[array["dtype"]].itemsize for array in manifest[side])

    sections = {each["name"]: each["size"] for each in manifest["sections"] if not each["name"].endswith(".zst")}
    memory = {
        "parameters": total("parameters"),
        "results": total("results"),
        "arena": manifest["arena_bytes"],
        "scratch per thread": manifest.get("scratch_bytes_per_thread"),  # On a GPU it is part of the arena.
        "constants": sections.pop("constants"),
        "code": sum(sections.values()),
    }
    return {use: size for use, size in memory.items() if size is not None}
