"""A node under a cap on its memory, while large uploads arrive faster than it can take them."""

import resource
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import urllib3
import zstandard

from tests.service.harness import ASYNC, HLOKILN, Server, new_module, problem, wait_for

CAP, UPLOAD = 1 << 30, 48 << 20
CAPPED = f"import os, resource, sys; resource.setrlimit({resource.RLIMIT_DATA}, ({CAP}, {CAP})); "
CAPPED += "os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """Its limits are the defaults, which follow the cap. Fifty uploads are more than twice the cap."""
    with Server(tmp_path_factory.mktemp("capped"), program=[sys.executable, "-c", CAPPED, HLOKILN]) as server:
        yield server
    assert "Traceback" not in server.log


def test_a_client_that_closes_its_connections_can_read_a_refusal(capped):
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.urlopen(f"{capped.url}/compile", bytes(CAP // 4 + 1))


@pytest.mark.parametrize("form", ["plain", "chunked", "zstd", "async"])
def test_fifty_large_uploads(capped, form):
    padding, hit = b" " * UPLOAD, new_module()
    persistence = "close" if form in ("plain", "chunked") else "keep-alive"
    packed = zstandard.compress(padding)
    capped.compile(hit)

    def post(body, headers):
        with urllib3.connection_from_url(capped.url, retries=False, timeout=120) as connection:
            return connection.request("POST", "/compile", body, headers=headers | {"Connection": persistence})

    def upload(_):
        text = new_module().encode()
        if form == "zstd":
            return post(zstandard.compress(text) + packed, {"Content-Encoding": "zstd"})
        pieces = [text, *(memoryview(padding)[start : start + (1 << 20)] for start in range(0, UPLOAD, 1 << 20))]
        length = {} if form == "chunked" else {"Content-Length": str(len(text) + UPLOAD)}
        return post(iter(pieces), length | (ASYNC if form == "async" else {}))

    with ThreadPoolExecutor(50) as threads:
        with capped.stalled():  # Whichever upload is taken stays in the queue, so the rest are refused meanwhile.
            replies = as_completed([threads.submit(upload, number) for number in range(50)], timeout=120)
            early = [next(replies).result() for _ in range(50 if form == "async" else 49)]
            assert capped.compile(hit)["cache"] == capped.compile(hit + "\n")["cache"] == "hit"
            small = capped.submit(new_module())
            wait_for(lambda: capped.metric("hlokiln_held_bytes") > UPLOAD)
        taken = [reply.result() for reply in replies] + [reply for reply in early if reply.status != 429]
    assert [reply.status for reply in taken] == [202 if form == "async" else 200]
    refusal = next(reply for reply in early if reply.status == 429)
    assert ("--max-held-bytes" in problem(refusal, 429), refusal.headers["Retry-After"]) == (True, "1")
    assert capped.wait_for_job(small)["state"] == "done"
    wait_for(lambda: capped.metric("hlokiln_held_bytes") == 0)
    print(f"{form}: peak {capped.peak_bytes() >> 20} MiB")
    assert capped.peak_bytes() < CAP // 2
