"""Reads and decompresses the body of an HTTP request, within the limits on size and time, without parsing it."""

import asyncio
import io
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
import zstandard
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from emitters.options import Options
from hlokiln.errors import InvalidRequest, MalformedModule, ModuleTooLarge
from service.common.settings import Settings
from service.compile.admission import SMALL_BYTES, Hold
from service.compile.job import CompileRequest

HOLD = "hlokiln.hold"
"""The name, in a request's scope, of the `Hold` that counts its body until it has been answered."""

_DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(wbits=16 + zlib.MAX_WBITS),
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(),
}
# Compressed data is fed to the decoder this many bytes at a time. Four bytes of zstd can expand to 128 KiB, so one step
# exceeds the size limit by at most 8 MiB.
_STEP_BYTES = 256
# Each thread can be one step past what it holds, so there are few of them, however many cores the machine has.
_DECOMPRESSORS = ThreadPoolExecutor(3, "decompress")


async def receive(request: Request, settings: Settings) -> CompileRequest:
    """Return the compile request that an HTTP request's body and query string describe."""
    query = request.query_params
    if unknown := sorted(query.keys() - {"target", "options"}):
        raise InvalidRequest(f"unknown query parameter {unknown[0]!r}; the parameters are target and options")
    options = _options(query.get("options", "{}"))
    body = await read_body(request, settings)
    if not body:
        raise MalformedModule("the body is empty; send a module")
    return CompileRequest(body, query.get("target"), options)


async def read_body(request: Request, settings: Settings) -> bytes:
    """Return the request's body, decompressed. Raise QueueFull as soon as the node has no room for it."""
    limit, hold = settings.max_body_bytes, request.scope[HOLD]
    coding = request.headers.get("content-encoding", "identity").lower()
    if coding != "identity" and coding not in _DECODERS:
        codings = ", ".join(_DECODERS)
        raise HTTPException(415, f"unknown Content-Encoding {coding!r}; use {codings}", {"Accept-Encoding": codings})
    try:
        async with asyncio.timeout(settings.upload_seconds):
            body = await _read(request, limit, hold)
    except TimeoutError:
        detail = f"the body did not arrive within {settings.upload_seconds:g} seconds (--upload-seconds)"
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    if coding == "identity":
        return body
    return await asyncio.wrap_future(_DECOMPRESSORS.submit(_decompress, body, coding, limit, hold))


def _options(text: str) -> Options:
    try:
        given = orjson.loads(text)
    except orjson.JSONDecodeError:
        given = None
    if not isinstance(given, dict):
        raise InvalidRequest('the options parameter must be a JSON object, such as {"allow_excess_precision": true}')
    return Options.parse(given)


async def _read(request: Request, limit: int, hold: Hold) -> bytes:
    announced = int(request.headers.get("content-length", 0))
    _check_size(announced, limit, "the body")
    # A large body is refused before it is read. A small one counts only as it arrives, so that idle connections cannot
    # take up the small requests' budget.
    if announced > SMALL_BYTES:
        hold.grow_to(announced)
    # The block frees the buffer at once on an error, whose traceback would otherwise keep it.
    with io.BytesIO() as body:
        try:
            async for piece in request.stream():
                _check_size(body.tell() + len(piece), limit, "the body")
                hold.grow_to(body.tell() + len(piece))
                body.write(piece)
        except ClientDisconnect:
            raise HTTPException(400, "the connection closed before the body ended") from None
        return body.getvalue()


def _decompress(body: bytes, coding: str, limit: int, hold: Hold) -> bytes:
    source, decoder = io.BytesIO(body), _DECODERS[coding]()
    with io.BytesIO() as output:
        try:
            while piece := source.read(_STEP_BYTES):
                if decoder.eof:  # Both formats allow several frames in a row.
                    decoder = _DECODERS[coding]()
                output.write(decoder.decompress(piece))
                _check_size(output.tell(), limit, "once decompressed, the body")
                hold.grow_to(len(body) + output.tell())
                source.seek(-len(decoder.unused_data), io.SEEK_CUR)
        except (zlib.error, zstandard.ZstdError) as error:
            raise MalformedModule(f"the body is not valid {coding}: {error}") from None
        if not decoder.eof:
            raise MalformedModule(f"the body is not valid {coding}: it ends early")
        return output.getvalue()


def _check_size(size: int, limit: int, subject: str) -> None:
    if size > limit:
        raise ModuleTooLarge(f"{subject} is larger than this service's limit of {limit} bytes (--max-body-bytes)")
