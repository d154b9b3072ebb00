"""Scripts and styles, which the sign-in page needs too, and the page for a URL that is nobody's."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from service.dashboard.routing import new_router

_FILES = StaticFiles(packages=[("service.dashboard", "static")])

router = new_router(public=True)


@router.get("/static/{path:path}")
async def static_file(request: Request, path: str) -> Response:
    reply = await _FILES.get_response(path, request.scope)
    reply.headers["Cache-Control"] = "no-cache"  # Checked by its ETag each time, so an upgrade shows at once.
    return reply


@router.get("/{path:path}")
async def no_such_page() -> Response:
    raise HTTPException(404, "the dashboard has no such page")
