"""A session whose mark the store does not take. This test needs no browser."""

import asyncio
import sqlite3

import pytest
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from service.cache.stores.sqlite import SqliteStore
from service.dashboard.common.sessions import Sessions
from service.web import gate, tokens

pytestmark = pytest.mark.anyio


def request(cookie=""):
    return Request({"type": "http", "headers": [(b"cookie", cookie.encode())], gate._GRANTED: None})


async def test_an_admin_signs_in_while_sqlite_cannot_be_written_to_and_other_nodes_learn_it_later(tmp_path):
    secret, keyring = tokens.create(tmp_path / "tokens", "a", "admin"), tokens.Keyring(tmp_path / "tokens")
    store, reply = SqliteStore(tmp_path), Response()
    here, elsewhere, database = (
        Sessions(store, keyring),
        Sessions(store, keyring),
        sqlite3.connect(tmp_path / "cache.sqlite3"),
    )
    database.execute("CREATE TRIGGER no_room BEFORE INSERT ON blobs BEGIN SELECT raise(FAIL, 'the disk is full'); END")
    await here.begin(request(), secret, reply)
    cookie = reply.headers["set-cookie"].partition(";")[0]
    await here.require_admin(request(cookie))
    with pytest.raises(HTTPException, match="401"):
        await elsewhere.require_admin(request(cookie))

    database.execute("DROP TRIGGER no_room")
    async with asyncio.timeout(30):
        while not database.execute("SELECT 1 FROM blobs").fetchall():
            await asyncio.sleep(0.02)
    await elsewhere.require_admin(request(cookie))
    await here.close()
    await store.close()
    database.close()
