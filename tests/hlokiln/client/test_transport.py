"""The time-outs of connecting and of sending, against sockets that the tests control."""

import contextlib
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hlokiln.client import transport
from hlokiln.client.transport import Transport
from hlokiln.errors import ServiceUnavailable

BODY = bytes(range(256)) * (1 << 17)  # 32 MiB, far more than the sockets' buffers hold.


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(autouse=True)
def short_limit_on_connecting(monkeypatch):
    monkeypatch.setattr(transport, "_CONNECT_SECONDS", 0.2)


@contextlib.contextmanager
def slow_server(pauses):
    """Serve one connection. Each request's body is read in as many parts as there are pauses, one before each."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            parts = []
            for seconds in pauses:
                time.sleep(seconds)
                parts.append(self.rfile.read(len(BODY) // len(pauses)))
            self.send_response(200 if b"".join(parts) == BODY else 400)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield url_of(server.socket)


def test_an_upload_may_take_longer_than_connecting_may():
    with slow_server([0.5]) as url, contextlib.closing(Transport(url, timeout=30, retries=0)) as connection:
        for _ in ("a new connection", "a kept one"):
            assert connection.request("POST", "/", body=BODY).status == 200


def test_an_upload_that_keeps_moving_outlasts_the_time_out():
    with slow_server([0.04] * 64) as url, contextlib.closing(Transport(url, timeout=2, retries=0)) as connection:
        assert connection.request("POST", "/", body=BODY).status == 200


def test_an_upload_that_stalls_times_out():
    with socket.create_server(("127.0.0.1", 0)) as deaf, pytest.raises(ServiceUnavailable, match="timed out"):
        Transport(url_of(deaf), timeout=0.3, retries=0).request("POST", "/", body=BODY)


def test_a_host_that_never_accepts_fails_at_the_limit_on_connecting():
    # Once the one place in its backlog is taken, the listener drops further attempts without a word.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
        pytest.raises(ServiceUnavailable, match="timed out"),
    ):
        Transport(url_of(full), timeout=86400, retries=0).request("GET", "/")


def test_a_tls_handshake_counts_as_connecting():
    with socket.create_server(("127.0.0.1", 0)) as deaf, pytest.raises(ServiceUnavailable, match="timed out"):
        Transport(url_of(deaf).replace("http", "https"), timeout=86400, retries=0).request("GET", "/")
