"""The checks, headers and error pages that every route of the dashboard shares.

A GET returns a page and changes nothing. A POST is an action, which only the dashboard's script can send. An action's
reply is empty or a problem document, never a page, so a form that fails stays on screen with what was typed into it.
"""

import asyncio
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.types import Message

from service.cache.entry import Entry
from service.cache.stores.base import chunks
from service.dashboard.common import addresses
from service.dashboard.common.rendering import render
from service.dashboard.common.sessions import sessions_of
from service.web import problems, uploads
from service.web.gate import DASHBOARD
from service.web.routing import Handler, answer, entry_at, no_such_artifact, node_of
from service.web.schemas import Listing

# Every action must carry this header, which stops cross-site request forgery: a page of another origin can add a
# header only after a preflight request, and the service never grants one.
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
    """Return a router for routes under /admin. Unless `public` is true, its routes answer only an admin."""

    class Route(APIRoute):
        def get_route_handler(self) -> Handler:
            return partial(_serve, super().get_route_handler(), public)

    return APIRouter(prefix=DASHBOARD, route_class=Route, include_in_schema=False)


async def stored_entry(request: Request, key: str) -> tuple[Entry, Listing]:
    """Return the entry under `key`, with the facts that the store lists about it, or raise a 404.

    This node may still hold in memory an entry that another node has evicted, so the store has the last word.
    """
    entry, listed = await entry_at(request, key), Listing.of(await node_of(request).store.listed([key]))
    if not listed:
        raise no_such_artifact(key)
    return entry, listed[0]


def done(location: str | None = None) -> Response:
    """Return the reply to a successful action. The script then goes to `location`, or else reloads its page."""
    return Response(status_code=204, headers={"Location": location} if location else None)


@asynccontextmanager
async def form(request: Request, has_modules: bool = False) -> AsyncIterator[FormData]:
    """Read the request's form within the node's limits on size and time, which Starlette alone would not apply."""
    settings = node_of(request).settings
    if not has_modules:
        settings = replace(settings, max_body_bytes=_SMALL_FORM_BYTES)
    body = await uploads.read_body(request, settings)
    pieces = iter(chunks(body))

    async def receive() -> Message:
        await asyncio.sleep(0)  # Let other requests be served between the pieces of a large form.
        piece = bytes(next(pieces, b""))
        return {"type": "http.request", "body": piece, "more_body": bool(piece)}

    async with Request(request.scope, receive).form(max_files=MOST_FILES, max_part_size=len(body)) as fields:
        yield fields


async def _serve(handler: Handler, public: bool, request: Request) -> Response:
    is_action = request.method == "POST"

    async def guarded(request: Request) -> Response:
        if is_action and ACTION_HEADER not in request.headers:
            raise HTTPException(403, "only the dashboard's own script can send this request, so enable JavaScript")
        if not public:
            await sessions_of(request).require_admin(request)
        return await handler(request)

    reply = await answer(guarded, request, problems.respond if is_action else partial(_problem_page, request))
    reply.headers.update(_HEADERS)
    reply.headers.setdefault("Cache-Control", "no-store")
    return reply


def _problem_page(request: Request, error: Exception) -> Response:
    problem = problems.describe(addresses.refusal(error) if isinstance(error, RequestValidationError) else error)
    if problem.status == 401:
        tokens_file = node_of(request).settings.tokens_file.absolute()
        page = render(request, "sign_in", tokens_file=shlex.quote(str(tokens_file)))
    else:
        page = render(request, "problem", problem=problem)
    page.status_code = problem.status
    page.headers.update(problems.headers(error))
    return page
