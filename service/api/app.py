"""The ASGI application, which joins the API's routes and the dashboard's."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from service.api import catalog, routes
from service.common.concurrency import SharedTasks
from service.compile import pin_renewal
from service.compile.admission import Hold
from service.dashboard import views
from service.dashboard.common.sessions import Sessions
from service.web import openapi, problems, uploads
from service.web.async_requests import AsyncRequests
from service.web.routing import answer


class _Application(FastAPI):
    """A FastAPI application that sends POST /compile straight to its handler.

    FastAPI's middleware and routing would be a quarter of the work of a hit. So a check that must see every request has
    to wrap the application, as Gate does. One that is installed with `add_middleware` would miss this route.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Hold(self.state.node.admission) as scope[uploads.HOLD]:
            if scope.get("path") == "/compile" and scope.get("method") == "POST":
                reply = await answer(routes.compile_module, Request({**scope, "app": self}, receive))
                await reply(scope, receive, send)
            else:
                await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        openapi.add_security(document)
        return document


def create_app() -> FastAPI:
    """Return the application. Before it runs, set `state.node` to a Node and `state.keyring` to a Keyring."""
    return _Application(
        title="hlokiln",
        summary="Compiles XLA HLO modules to native code, and caches the result.",
        version=version("hlokiln"),
        routes=[*routes.router.routes, *catalog.router.routes, *views.ROUTES],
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
    app.state.sessions = Sessions(node.store, app.state.keyring)
    await node.start()
    background.start("pins", lambda: pin_renewal.keep_renewing(node))
    yield
    await background.close()
    await app.state.sessions.close()
    await app.state.jobs.close(node.settings.drain_seconds)
    await node.close()


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    detail = f"there is no route {request.method} {request.scope['path']}; /openapi.json lists the routes"
    return problems.respond(HTTPException(error.status_code, detail, error.headers))
