"""The routes that need no sign-in: scripts and styles, the node's health, and the page for an unknown URL."""

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from hlokiln.errors import ServiceUnavailable
from service.dashboard.common.routing import new_router
from service.web.routing import node_of

_FILES = StaticFiles(packages=[("service.dashboard", "static")])

router = new_router(public=True)


@router.get("/static/{path:path}")
async def static_file(request: Request, path: str) -> Response:
    reply = await _FILES.get_response(path, request.scope)
    reply.headers["Cache-Control"] = "no-cache"  # The browser checks the ETag each time, so it sees an upgrade.
    return reply


@router.get("/trouble")
async def trouble(request: Request) -> Response:
    """Return the text of the outage banner, which is empty while the node and its cache are healthy."""
    try:
        await node_of(request).check_ready()
    except ServiceUnavailable as error:
        return PlainTextResponse(str(error))
    return PlainTextResponse(node_of(request).cache.write_failure or "")


@router.get("/{path:path}")
async def no_such_page(request: Request, path: str) -> Response:
    if path.endswith("/"):
        return RedirectResponse(f"{request.url.path.rstrip('/')}?{request.url.query}".removesuffix("?"))
    raise HTTPException(404, "the dashboard has no such page")
