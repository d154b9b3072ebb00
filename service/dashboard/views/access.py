"""Signing in and out. The sign-in form has no URL of its own: it is shown in place of any page that needs an admin."""

from fastapi import Request, Response

from service.dashboard.common.routing import done, form, new_router
from service.dashboard.common.sessions import sessions_of

router = new_router(public=True)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    reply = done()
    async with form(request) as fields:
        await sessions_of(request).begin(request, str(fields.get("token", "")).strip(), reply)
    return reply


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    reply = done()
    await sessions_of(request).end(request, reply)
    return reply
