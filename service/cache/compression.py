"""The zstd compression of stored artifacts and modules. Its checksum is also what detects damage to a module."""

import asyncio
import logging

import zstandard

from service.cache.stores.base import Store
from service.common.concurrency import sized_call

_log = logging.getLogger(__name__)

_STEP_BYTES = 1 << 20


def compress(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(data)


def decompress(packed: bytes, limit: int | None = None) -> bytes:
    """Return the data. With a `limit`, raise OverflowError for more bytes than that, without holding them."""
    if limit is not None:
        with zstandard.ZstdDecompressor().stream_reader(packed) as reader:
            for _ in range(0, limit + 1, _STEP_BYTES):
                if not reader.read(_STEP_BYTES):
                    break
            else:
                raise OverflowError
    # The streaming decoder ignores the size in the frame's header, so a damaged size cannot cause a huge allocation.
    decoder = zstandard.ZstdDecompressor().decompressobj()
    data = decoder.decompress(packed)
    if not decoder.eof:
        raise zstandard.ZstdError("the compressed data ends early")
    return data


async def write_blob(store: Store, name: str, data: bytes, seconds: float | None) -> None:
    """Store a blob compressed, for `seconds` or, if that is None, until it is deleted."""
    await store.write_blob(name, await sized_call(len(data), lambda: compress(data)), seconds)


async def read_blob(store: Store, name: str) -> bytes | None:
    """Return what `write_blob` stored, or None if it is gone. A damaged blob is deleted."""
    packed = await store.blob(name)
    try:
        return packed and await asyncio.to_thread(decompress, packed)
    except zstandard.ZstdError as error:
        _log.warning("dropping the damaged blob %s: %s", name, error)
        await store.delete_blob(name)
        return None
