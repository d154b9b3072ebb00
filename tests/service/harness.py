"""Starts real servers, workers and Redis as child processes on loopback."""

import base64
import contextlib
import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import redis
import urllib3

import hlokiln
from hlokiln.format import targets
from service.cache.entry import _FIRST_TARGETS
from service.common import keys

ROOT = Path(__file__).resolve().parents[2]
HLOKILN = str(Path(sys.executable).with_name("hlokiln"))
PACKAGES = ["emitters", "hlokiln", "service"]
# Every release has this entry point, whatever the installed `hlokiln` script names.
PROGRAM = [sys.executable, "-c", "from service.cli import main; main()"]
FIRST_HOST = next(target for target in targets.runnable() if target in _FIRST_TARGETS)
"""What `host` means to the first release on this machine."""
HOST_PREFIX = "hlokiln:v1" if targets.resolve("host") == FIRST_HOST else "hlokiln:v2"
"""The Redis prefix of the namespace that has the entries for `host`, and their pins."""
BINARY = {"Accept": "application/octet-stream"}
ASYNC = {"Prefer": "respond-async"}

_constants = itertools.count(1)


def new_module():
    """Return the HLO text of `x + c`, with a constant that no server has seen."""
    return f"""HloModule shift
ENTRY main {{
  x = f32[4] parameter(0)
  c = f32[] constant({next(_constants)})
  wide = f32[4] broadcast(c), dimensions={{}}
  ROOT y = f32[4] add(x, wide)
}}
"""


def renamed(module, name="other"):
    return module.replace("HloModule shift", f"HloModule {name}")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def create_key(path):
    """Write a private key, and return its public key."""
    return keys.public_key(keys.create(path))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("HLOKILN_")} | variables


def python(server, *words, **variables):
    ended = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, env=environment(HLOKILN_URL=server.url, **variables)
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def problem(reply, status):
    """Check that a reply is a problem document with this status, and return its detail."""
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/problem+json"), reply.data
    document = reply.json()
    assert document.keys() == {"type", "title", "status", "detail"}
    assert document["status"] == status
    return document["detail"]


class Logged:
    """A child process whose output goes to a file."""

    def launch(self, command, log, **options):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, **options)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_for(found)

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


class Node(Logged):
    def worker(self, role="compile"):
        """Return the newest process with this role, once it is warm."""

        def newest():
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                process = psutil.Process(int(re.findall(rf"{role} worker (\d+) is warm", self.log)[-1]))
                return not has_ended(process) and process

        return wait_for(newest)

    @contextlib.contextmanager
    def stalled(self, role="compile"):
        """Suspend a worker process, so that its job lasts as long as a test needs."""
        worker = self.worker(role)
        worker.suspend()
        try:
            yield worker
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()

    def peak_bytes(self):
        """Return the most memory that the node's own process has used."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) << 10

    def kill(self):
        """`kill -9` the node and all its processes, as the loss of its machine would."""
        for process in [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Worker(Node):
    def __init__(self, folder, redis, *flags, program=(HLOKILN,), **variables):
        folder.mkdir(exist_ok=True)
        command = [*program, "worker", f"--redis-url={redis.url}", "--workers=1", *flags]
        self.launch(command, folder / "worker.log", env=environment(**variables), cwd=folder)


class Server(Node):
    def __init__(self, folder, *flags, program=(HLOKILN,), **variables):
        folder.mkdir(exist_ok=True)
        self.data_dir = folder / "data"
        command = [*program, "serve", "--port=0", f"--data-dir={self.data_dir}", "--workers=1", "--parsers=1", *flags]
        self.launch(command, folder / "server.log", env=environment(**variables), cwd=folder)
        try:
            self.url = self.wait_for_log(r"running on (http://[\d.:]+)")[1]
            self._http = urllib3.connection_from_url(self.url, retries=False, timeout=120, maxsize=64)
            wait_for(lambda: self.get("/readyz").status == 200)
        except BaseException:
            self.stop()
            raise
        self.client = hlokiln.Client(self.url, retries=0)

    def request(self, method, route, **options):
        return self._http.request(method, route, **options)

    def get(self, route, headers=None):
        return self.request("GET", route, headers=headers)

    def post(self, body, headers=None, query=""):
        options = {"json": body} if isinstance(body, dict) else {"body": body}
        return self.request("POST", f"/compile{query}", headers=headers, **options)

    def compile(self, body, headers=None, query=""):
        reply = self.post(body, headers, query)
        assert reply.status == 200, reply.data
        return reply.json()

    def submit(self, body):
        """Start a job, and return its URL."""
        reply = self.post(body, ASYNC)
        assert reply.status == 202, reply.data
        return reply.headers["Location"]

    def wait_for_job(self, url, *states):
        return wait_for(lambda: (job := self.get(url).json())["state"] in (states or ("done", "failed")) and job)

    def warm(self, *modules, headers=None, **fields):
        """Start jobs at low priority, and return their URLs."""
        encoded = [base64.b64encode(module.encode()).decode() for module in modules]
        reply = self.request("POST", "/warm", json={"modules": encoded, **fields}, headers=headers)
        assert reply.status == 202, reply.data
        return [job["url"] for job in reply.json()["jobs"]]

    def cached_keys(self):
        return [entry["key"] for entry in self.get("/entries").json()["entries"]]

    def stats(self):
        return self.get("/stats").json()

    def metric(self, name):
        return float(re.search(rf"(?m)^{re.escape(name)} (\S+)", self.get("/metrics").data.decode())[1])


class RedisServer(Logged):
    PASSWORD = "open-sesame"
    PROGRAM = os.environ.get("REDIS_SERVER", "redis-server")

    def __init__(self, folder, *options):
        if not shutil.which(self.PROGRAM):
            pytest.fail("these tests need redis-server; on Debian or Ubuntu: sudo apt-get install redis-server")
        folder.mkdir(exist_ok=True)
        self._folder, self._options = folder, options
        self.port = free_port()
        self.url = f"redis://:{self.PASSWORD}@127.0.0.1:{self.port}"
        self.start()
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.PASSWORD, "--save", "3600 1"]
        self.launch([self.PROGRAM, *options, *self._options], self._folder / "redis.log", cwd=self._folder)
        self.wait_for_log("Ready to accept connections")
