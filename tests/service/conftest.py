import io
import socket
import subprocess
import sys
import tarfile

import pytest
from click.testing import CliRunner

from service.cli import main
from tests.service.harness import PACKAGES, PROGRAM, ROOT, RedisServer, Server

FIRST_RELEASE = "b85127f"

collect_ignore = ["drills", "faults"]  # Those tests run only when they are named, as their make targets do.


@pytest.fixture(scope="session", autouse=True)
def shared_bytecode(tmp_path_factory):
    """Let child processes share bytecode even under PYTHONDONTWRITEBYTECODE, which would slow every server's start."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.dont_write_bytecode:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
        yield


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server on SQLite that tests share. Each test makes its own modules with `new_module`."""
    with Server(tmp_path_factory.mktemp("server"), "--max-body-bytes=4000000") as running:
        yield running
    assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def server_on_redis(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server-on-redis")
    # With nothing kept in memory, every hit comes from Redis.
    with RedisServer(folder) as redis, Server(folder, f"--redis-url={redis.url}", "--memory-cache-bytes=0") as running:
        yield running


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The settings that make a `Server` or a `Worker` run the first release."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, *PACKAGES], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history that has the first release")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"program": PROGRAM, "PYTHONPATH": str(folder)}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as running:
        yield running


@pytest.fixture
def unanswered_url():
    with socket.socket() as held:  # The port is bound, so nothing else can take it, but it never listens.
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        result = CliRunner().invoke(main, map(str, words), env={"HLOKILN_URL": server.url}, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run
