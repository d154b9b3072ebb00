"""Lets a client finish an upload that has been refused, so that it can read the refusal.

Closing a connection with unread data resets it, and most clients then report the reset instead of the reply. uvicorn
discards the rest of a body by itself only on a connection that stays open.
"""

import asyncio
from contextlib import suppress

from starlette.types import Message, Receive, Send

_LONGEST_SECONDS = 30
_IDLE_SECONDS = 2


def lingering(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Wrap a request's channels, so that its reply is sent at once but ends only when its body has."""
    has_more = True

    async def receive_and_note() -> Message:
        nonlocal has_more
        message = await receive()
        has_more = message.get("more_body", False)
        return message

    async def send_and_linger(message: Message) -> None:
        if not has_more or message["type"] != "http.response.body" or message.get("more_body"):
            return await send(message)
        await send({**message, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_SECONDS):
                while has_more:
                    await asyncio.wait_for(receive_and_note(), _IDLE_SECONDS)
        await send({"type": "http.response.body"})

    return receive_and_note, send_and_linger
