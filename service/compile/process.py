"""One worker process, and calls of functions in it.

The event loop talks to the process over a socket of its own, with no thread in between. Waking a thread takes a good
part of the time that a small module takes to parse, and a process that shares nothing can be killed at any moment.
"""

import asyncio
import multiprocessing
import pickle
import signal
import socket
import struct
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_LENGTH = struct.Struct("<Q")
"""Each message is a pickle, after its length. Both ends are this node's own processes."""


class DiedIdle(Exception):
    """The process had ended before it read the call."""


class DiedWorking(Exception):
    """The process ended during the call. The message names the signal or the exit status."""


class WorkerProcess:
    """A process that runs one call at a time. After a call that is cancelled, it can only be stopped."""

    def __init__(self) -> None:
        self._socket, self._far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_serve, args=[self._far_end], daemon=True
        )

    @property
    def pid(self) -> int | None:
        return self._process.pid

    async def start(self) -> None:
        def start() -> None:
            with self._far_end:
                self._process.start()  # This blocks until the fork server has finished its imports.

        await asyncio.to_thread(start)

    async def stop(self) -> None:
        self._socket.close()  # A process that is still being started ends when it finds this.
        if self._process.is_alive():
            self._process.kill()
            await asyncio.to_thread(self._process.join)

    async def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Return `function(*arguments)`, computed in the process, or raise the exception that it raises there."""
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, _message((function, arguments)))
            (length,) = _LENGTH.unpack(await self._receive(_LENGTH.size))
            outcome, trace = pickle.loads(await self._receive(length))
        except ConnectionError:  # Linux resets the connection, instead of ending it, if the peer left data unread.
            raise DiedIdle from None
        except EOFError:
            await asyncio.to_thread(self._process.join)
            code = self._process.exitcode or 0
            raise DiedWorking(signal.strsignal(-code) if code < 0 else f"status {code}") from None
        if trace:
            raise outcome from RuntimeError(f"in the worker process:\n{trace}")
        result: Result = outcome
        return result

    async def _receive(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, rest)):
                raise EOFError
            rest = rest[count:]
        return data


def _message(contents: object) -> bytes:
    pickled = pickle.dumps(contents, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(pickled)) + pickled


def _serve(connection: socket.socket) -> None:
    """Answer calls until the node closes the connection or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the node decides when to stop.
    connection.setblocking(True)
    with suppress(ConnectionError), connection.makefile("rb") as incoming:
        while header := incoming.read(_LENGTH.size):
            connection.sendall(_answer(*pickle.loads(incoming.read(*_LENGTH.unpack(header)))))


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        return _message((function(*arguments), None))
    except Exception as error:
        return _message((error, traceback.format_exc()))
