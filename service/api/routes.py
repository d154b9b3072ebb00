"""The routes that compile modules, serve artifacts and report on the node. After a change, run `make openapi`."""

import json
import re
from contextlib import suppress
from typing import Annotated

import orjson
from fastapi import Path, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from hlokiln.client import CACHE_HEADER, WHY_HEADER
from hlokiln.errors import ServiceUnavailable
from hlokiln.format.targets import TARGETS
from service.cache.stores import signed
from service.common.naming import PARTS
from service.observe.metrics import Guards, Stats
from service.web import openapi, refusals, uploads
from service.web.routing import Key, entry_at, jobs_of, json_reply, new_router, node_of
from service.web.schemas import Compiled, Health, Job, Targets

_BINARY = "application/octet-stream"

router = new_router()


@router.post(
    "/compile",
    operation_id="compile",
    response_model=Compiled,
    responses=openapi.COMPILE_RESPONSES,
    openapi_extra=openapi.COMPILE_REQUEST,
)
async def compile_module(request: Request) -> Response:
    """Compile a module, or find it in the cache."""
    node = node_of(request)
    with refusals.noted(node, request.query_params.get("target")):
        compile_request = await uploads.receive(request, node.settings)
    with refusals.noted(node, compile_request.target, compile_request.body):
        if "respond-async" in _weights(request, "prefer"):
            (job,) = await jobs_of(request).accept([compile_request], "interactive")
            return json_reply(job, 202, {"Location": job.url, "Preference-Applied": "respond-async"})
        digest = await node.digest(compile_request)
    entry, status = await node.compile(digest, compile_request)
    accepted = _weights(request, "accept")
    if accepted.get(_BINARY, 0) <= accepted.get("application/json", 0):
        return json_reply(Compiled.of(entry, status), headers={CACHE_HEADER: status})
    artifact = entry.artifact
    headers = {
        CACHE_HEADER: status,
        "ETag": f'"{artifact.key}"',
        "Content-Location": f"/artifacts/{artifact.key}",
    }
    if why := entry.why(status):
        headers[WHY_HEADER] = json.dumps(why)  # A header must be ASCII, and orjson cannot escape the rest.
    return Response(bytes(artifact), headers=headers, media_type=_BINARY)


@router.head("/artifacts/{key}", include_in_schema=False)
@router.get("/artifacts/{key}", operation_id="artifact", response_class=Response, responses=openapi.immutable(_BINARY))
async def get_artifact(request: Request, key: Key) -> Response:
    """Return the artifact's bytes, which never change."""
    artifact = (await entry_at(request, key)).artifact
    return _not_modified(request, key) or Response(bytes(artifact), headers=_immutable(key), media_type=_BINARY)


@router.get(
    "/artifacts/{key}/{part}",
    operation_id="artifact_part",
    response_class=Response,
    responses=openapi.immutable("text/plain", "application/json") | openapi.problems(422, 429),
)
async def get_part(
    request: Request, key: Key, part: Annotated[str, Path(json_schema_extra={"enum": [*PARTS]})]
) -> Response:
    """Return the artifact's manifest as JSON, or one of its listings as text."""
    if part not in PARTS:
        raise HTTPException(404, f"there is no part {part!r}; the parts are {', '.join(PARTS)}")
    artifact, tag = (await entry_at(request, key)).artifact, f"{key}/{part}"
    if reply := _not_modified(request, tag):
        return reply
    if part == "manifest":
        return Response(orjson.dumps(artifact.manifest), headers=_immutable(tag), media_type="application/json")
    return Response(
        await node_of(request).listings.text(artifact, part), headers=_immutable(tag), media_type="text/plain"
    )


@router.get("/jobs/{id}", operation_id="job", response_model=Job, responses=openapi.problems(404, 503))
async def get_job(request: Request, job_id: Annotated[str, Path(alias="id")]) -> Response:
    """Return the state of a job that `POST /warm`, or `POST /compile` with `Prefer: respond-async`, has started."""
    job = await jobs_of(request).find(job_id)
    if job is None:
        raise HTTPException(404, f"there is no job {job_id!r}; jobs are kept for an hour")
    return json_reply(job)


@router.get("/stats", operation_id="stats", responses=openapi.problems(503))
async def get_stats(request: Request) -> Stats:
    """Return the totals for all the nodes that share the cache."""
    return await node_of(request).stats()


@router.get("/targets", operation_id="targets")
async def get_targets(request: Request) -> Targets:
    """List the targets that this node compiles for."""
    return Targets(targets=list(TARGETS), host=node_of(request).host_target)


@router.get("/healthz", operation_id="health")
async def get_health() -> Health:
    """Answer 200 while the process is alive."""
    return Health()


@router.get("/readyz", operation_id="readiness", responses=openapi.problems(503))
async def get_readiness(request: Request) -> Health:
    """Answer 200 if this node's processes have started and the store answers as the primary."""
    await node_of(request).check_ready()
    return Health()


@router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
async def get_metrics(request: Request) -> Response:
    """Return this node's metrics, for Prometheus."""
    node, stats = node_of(request), None
    with suppress(ServiceUnavailable):
        await node.store.ping()
        stats = (await node.stats()).model_dump()
    parsing = node.parsers.pool.waiting, len(node.parsers.pool.running)
    guards = Guards(node.admission.held_bytes, node.admission.refusals, signed.refusals(node.store))
    return Response(node.metrics.exposition(parsing, stats, guards), media_type=CONTENT_TYPE_LATEST)


def _immutable(tag: str) -> dict[str, str]:
    return {"ETag": f'"{tag}"', "Cache-Control": "max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}


def _not_modified(request: Request, tag: str) -> Response | None:
    held = request.headers.get("if-none-match", "")
    return Response(status_code=304, headers=_immutable(tag)) if held == "*" or f'"{tag}"' in held else None


def _weights(request: Request, header: str) -> dict[str, float]:
    """Return the items of a comma-separated header, each with the weight that its `q` parameter gives it."""
    weights = {}
    for item in ",".join(request.headers.getlist(header)).lower().split(","):
        name, _, parameters = item.partition(";")
        weight = re.search(r"\bq=([01](\.\d*)?)", parameters)
        weights[name.strip()] = float(weight[1]) if weight else 1.0
    return weights
