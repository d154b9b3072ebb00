"""The routes. openapi.yaml is generated from them: run `make openapi` after a change."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Annotated, Any

import orjson
from fastapi import FastAPI, Path, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hlokiln.client import CACHE_HEADER, WHY_HEADER
from hlokiln.errors import ServiceUnavailable
from hlokiln.format.targets import TARGETS
from service.api import catalog
from service.common.concurrency import SharedTasks
from service.common.naming import PARTS
from service.compile import pin_renewal
from service.dashboard import views
from service.observe.metrics import Stats
from service.web import openapi, problems, uploads
from service.web.async_requests import AsyncRequests
from service.web.routing import Key, answer, entry_at, jobs_of, json_reply, new_router, node_of
from service.web.schemas import Compiled, Health, Job, Targets

_BINARY = "application/octet-stream"


class _Application(FastAPI):
    """Sends POST /compile straight to its handler, since FastAPI's layers would be a quarter of the work of a hit.

    So a check that must see every request wraps the application, as Gate does; `add_middleware` is too deep.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == "/compile" and scope.get("method") == "POST":
            reply = await answer(compile_module, Request({**scope, "app": self}, receive))
            await reply(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        openapi.add_security(document)
        return document


_router = new_router()


def create_app() -> FastAPI:
    """The application. Before it runs, it needs a Node as `state.node` and a Keyring as `state.keyring`."""
    return _Application(
        title="hlokiln",
        summary="Compiles XLA HLO modules to native code, and caches the result.",
        version=version("hlokiln"),
        routes=[*_router.routes, *catalog.router.routes, *views.ROUTES],
        lifespan=_lifespan,
        exception_handlers={HTTPException: _no_such_route},
        # FastAPI's own pages would load scripts from a CDN.
        docs_url=None,
        redoc_url=None,
    )


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    node, background = app.state.node, SharedTasks[None]()
    app.state.jobs = AsyncRequests(node)
    await node.start()
    background.start("pins", lambda: pin_renewal.keep_renewing(node))
    yield
    await background.close()
    await app.state.jobs.close(node.settings.drain_seconds)
    await node.close()


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    detail = f"there is no route {request.method} {request.scope['path']}; /openapi.json lists the routes"
    return problems.respond(HTTPException(error.status_code, detail, error.headers))


@_router.post(
    "/compile",
    operation_id="compile",
    response_model=Compiled,
    responses=openapi.COMPILE_RESPONSES,
    openapi_extra=openapi.COMPILE_REQUEST,
)
async def compile_module(request: Request) -> Response:
    """Compile a module, or find it in the cache."""
    node = node_of(request)
    compile_request = await uploads.receive(request, node.settings)
    if "respond-async" in _weights(request, "prefer"):
        (job,) = await jobs_of(request).accept([compile_request], "interactive")
        return json_reply(job, 202, {"Location": job.url, "Preference-Applied": "respond-async"})
    entry, status = await node.compile(await node.digest(compile_request), compile_request)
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
        headers[WHY_HEADER] = json.dumps(why)  # Unlike orjson, it writes only ASCII.
    return Response(bytes(artifact), headers=headers, media_type=_BINARY)


@_router.head("/artifacts/{key}", include_in_schema=False)
@_router.get("/artifacts/{key}", operation_id="artifact", response_class=Response, responses=openapi.immutable(_BINARY))
async def get_artifact(request: Request, key: Key) -> Response:
    """The artifact's bytes, which never change."""
    artifact = (await entry_at(request, key)).artifact
    return _not_modified(request, key) or Response(bytes(artifact), headers=_immutable(key), media_type=_BINARY)


@_router.get(
    "/artifacts/{key}/{part}",
    operation_id="artifact_part",
    response_class=Response,
    responses=openapi.immutable("text/plain", "application/json") | openapi.problems(422, 429),
)
async def get_part(
    request: Request, key: Key, part: Annotated[str, Path(json_schema_extra={"enum": [*PARTS]})]
) -> Response:
    """The artifact's manifest as JSON, or one of its listings as text."""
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


@_router.get("/jobs/{id}", operation_id="job", response_model=Job, responses=openapi.problems(404, 503))
async def get_job(request: Request, job_id: Annotated[str, Path(alias="id")]) -> Response:
    """The state of a request that was sent with `Prefer: respond-async`."""
    job = await jobs_of(request).find(job_id)
    if job is None:
        raise HTTPException(404, f"there is no job {job_id!r}; jobs are kept for an hour")
    return json_reply(job)


@_router.get("/stats", operation_id="stats", responses=openapi.problems(503))
async def get_stats(request: Request) -> Stats:
    """Totals of all the nodes that share the cache."""
    return await node_of(request).stats()


@_router.get("/targets", operation_id="targets")
async def get_targets(request: Request) -> Targets:
    """The targets that this node compiles for."""
    return Targets(targets=list(TARGETS), host=node_of(request).host_target)


@_router.get("/healthz", operation_id="health")
async def get_health() -> Health:
    """Answers while the process is alive."""
    return Health()


@_router.get("/readyz", operation_id="readiness", responses=openapi.problems(503))
async def get_readiness(request: Request) -> Health:
    """Answers 200 once the cache answers and this node's workers are warm."""
    await node_of(request).check_ready()
    return Health()


@_router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
async def get_metrics(request: Request) -> Response:
    """This node's metrics, for Prometheus."""
    node, stats = node_of(request), None
    with suppress(ServiceUnavailable):
        stats = (await node.stats()).model_dump()
    parsing = node.parsers.pool.waiting, len(node.parsers.pool.running)
    return Response(node.metrics.exposition(parsing, stats), media_type=CONTENT_TYPE_LATEST)


def _immutable(tag: str) -> dict[str, str]:
    return {"ETag": f'"{tag}"', "Cache-Control": "max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}


def _not_modified(request: Request, tag: str) -> Response | None:
    held = request.headers.get("if-none-match", "")
    return Response(status_code=304, headers=_immutable(tag)) if held == "*" or f'"{tag}"' in held else None


def _weights(request: Request, header: str) -> dict[str, float]:
    """The items of a comma-separated header, each with its `q` parameter."""
    weights = {}
    for item in ",".join(request.headers.getlist(header)).lower().split(","):
        name, _, parameters = item.partition(";")
        weight = re.search(r"\bq=([01](\.\d*)?)", parameters)
        weights[name.strip()] = float(weight[1]) if weight else 1.0
    return weights
