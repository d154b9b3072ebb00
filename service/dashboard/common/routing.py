"""What every route of the dashboard passes through.

A GET is a page, and changes nothing. A POST is an action, which only the dashboard's script can send. It is answered
with no content or with a problem document, so a form that fails keeps what was typed into it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.types import Message

from service.cache.entry import Entry
from service.cache.stores.base import chunks
from service.dashboard.common import sessions
from service.dashboard.common.rendering import render
from service.web import problems, uploads
from service.web.gate import DASHBOARD
from service.web.routing import Handler, answer, entry_at, no_such_artifact, node_of
from service.web.schemas import Listing

# A page of another origin can add a header only after a preflight request, which the service never grants.
ACTION_HEADER = "Hlokiln-Dashboard"
MOST_FILES = 200

_SMALL_FORM_BYTES = 4096
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def new_router(public: bool = False) -> APIRouter:
    """Unless they are public, its routes need an admin."""

    class Route(APIRoute):
        def get_route_handler(self) -> Handler:
            return partial(_serve, super().get_route_handler(), public)

    return APIRouter(prefix=DASHBOARD, route_class=Route, include_in_schema=False)


async def stored_entry(request: Request, key: str) -> tuple[Entry, Listing]:
    """The store is asked too, since this node's memory may outlast another node's eviction."""
    entry, listed = await entry_at(request, key), Listing.of(await node_of(request).store.listed([key]))
    if not listed:
        raise no_such_artifact(key)
    return entry, listed[0]


def done(location: str | None = None) -> Response:
    """The reply to an action. The script goes to the location, or without one loads its page again."""
    return Response(status_code=204, headers={"Location": location} if location else None)


@asynccontextmanager
async def form(request: Request, has_modules: bool = False) -> AsyncIterator[FormData]:
    """The request's form, within the limits on a body's size and time. Starlette would read any."""
    settings = node_of(request).settings
    if not has_modules:
        settings = replace(settings, max_body_bytes=_SMALL_FORM_BYTES)
    body = await uploads.read_body(request, settings)
    pieces = iter(chunks(body))

    async def receive() -> Message:
        await asyncio.sleep(0)  # Other requests are served between the pieces of a large form.
        piece = bytes(next(pieces, b""))
        return {"type": "http.request", "body": piece, "more_body": bool(piece)}

    async with Request(request.scope, receive).form(max_files=MOST_FILES, max_part_size=len(body)) as fields:
        yield fields


async def _serve(handler: Handler, public: bool, request: Request) -> Response:
    is_action = request.method == "POST"

    async def guarded(request: Request) -> Response:
        if is_action and ACTION_HEADER not in request.headers:
            raise HTTPException(403, "only the dashboard's own script can send this; it needs JavaScript")
        if not public:
            await sessions.require_admin(request)
        return await handler(request)

    reply = await answer(guarded, request, problems.respond if is_action else partial(_problem_page, request))
    reply.headers.update(_HEADERS)
    reply.headers.setdefault("Cache-Control", "no-store")
    return reply


def _problem_page(request: Request, error: Exception) -> Response:
    problem = problems.describe(error)
    page = render(request, "sign_in" if problem.status == 401 else "problem", problem=problem)
    page.status_code = problem.status
    page.headers.update(problems.headers(error))
    return page
