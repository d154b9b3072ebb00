"""Runs an API node under uvicorn."""

import gc
import signal
import sys

import uvicorn

from hlokiln.errors import ServiceError
from service.api import create_app
from service.common.settings import Settings
from service.compile.node import Node
from service.observe import logs
from service.web import tokens
from service.web.gate import Gate


def serve(settings: Settings) -> None:
    logs.configure(settings.log_format)
    tokens.read(settings.tokens_file)  # Report an unreadable file at the start, instead of refusing every caller later.
    keyring = tokens.Keyring(settings.tokens_file)
    if not (keyring.required or settings.is_loopback or settings.allow_unauthenticated):
        raise ServiceError(
            f"--host {settings.host} is not a loopback address, and there are no tokens in {settings.tokens_file}. "
            "Make one with `hlokiln token create`, or add --allow-unauthenticated to serve everyone who can reach it."
        )
    app = create_app()
    app.state.node, app.state.keyring = Node(settings), keyring
    # After draining, uvicorn raises SIGTERM again. The default action would skip multiprocessing's clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.freeze()  # A full garbage collection over all imported objects would stall a request for tens of milliseconds.
    uvicorn.run(
        Gate(app, keyring, any_host_name=settings.allow_unauthenticated),
        host=settings.host,
        port=settings.port,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
