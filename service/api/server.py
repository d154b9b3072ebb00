"""Runs a node under uvicorn."""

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
    tokens.read(settings.tokens_file)  # A file that cannot be read is better reported now than to every caller.
    keyring = tokens.Keyring(settings.tokens_file)
    if not (keyring.required or settings.is_loopback or settings.allow_unauthenticated):
        raise ServiceError(
            f"--host {settings.host} is not a loopback address, and there are no tokens in {settings.tokens_file}. "
            "Make one with `hlokiln token create`, or add --allow-unauthenticated to serve everyone who can reach it."
        )
    app = create_app()
    app.state.node, app.state.keyring = Node(settings), keyring
    # Once it has drained, uvicorn raises the signal again. Dying of it would skip multiprocessing's clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.freeze()  # A full collection of all that is imported would stall a request for tens of milliseconds.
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
