"""Helpers for route handlers: error handling, and access to the node and its entries."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from hlokiln.errors import ServiceUnavailable
from service.cache.entry import Entry
from service.common.naming import is_key
from service.compile.node import Node
from service.web import openapi, problems
from service.web.async_requests import AsyncRequests

Key = Annotated[str, Path(description="The `key` of a reply from `POST /compile`.")]
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


async def answer(
    handler: Handler, request: Request, report: Callable[[Exception], Response] = problems.respond
) -> Response:
    """Return the handler's response or, if the handler raises, the response that `report` makes of the exception."""
    try:
        return await handler(request)
    except asyncio.CancelledError:  # uvicorn cancels open requests once the drain time is over.
        return report(ServiceUnavailable(problems.SHUTTING_DOWN))
    except Exception as error:
        return report(error)


class _ProblemRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        return partial(answer, super().get_route_handler())


def new_router() -> APIRouter:
    """Return a router whose routes answer every exception with a problem document."""
    return APIRouter(route_class=_ProblemRoute, responses=openapi.problems(401, 403))


def node_of(request: Request) -> Node:
    node: Node = request.app.state.node
    return node


def jobs_of(request: Request) -> AsyncRequests:
    jobs: AsyncRequests = request.app.state.jobs
    return jobs


async def entry_at(request: Request, key: str) -> Entry:
    """Return the entry under a key, or raise a 404 error."""
    entry = await node_of(request).cache.get(key) if is_key(key) else None
    if entry is None:
        raise no_such_artifact(key)
    return entry


def no_such_artifact(key: str) -> HTTPException:
    return HTTPException(404, f"there is no artifact {key!r} in the cache")


def json_reply(document: BaseModel, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(document.model_dump_json(exclude_none=True), status, headers, "application/json")
