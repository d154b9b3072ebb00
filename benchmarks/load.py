"""Load tests of a real fleet on loopback. Run them from the checkout: python -m benchmarks.load --help"""

import asyncio
import collections
import hashlib
import itertools
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import click
import numpy as np
import orjson
import psutil
import uvloop

import hlokiln
from hlokiln.runtime import signatures
from tests.service.harness import RedisServer, Server, Worker, create_key, renamed, wait_for

_BINARY = "Accept: application/octet-stream\r\n"
_CONTRACTING = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
_ASYNC = "Prefer: respond-async\r\n"
_NO_KERNEL_CACHE = "--kernel-cache-bytes=0"  # The modules share their kernels, so with that cache a job is little work.


def module(number: int, layers: int = 0) -> str:
    """Return HLO text for `x + number`. Each layer adds a matrix product of a new shape, and so more to compile."""
    lines = ["x = f32[4] parameter(0)", f"c = f32[] constant({number})", "w = f32[4] broadcast(c), dimensions={}"]
    lines += ["y = f32[4] add(x, w)", "h0 = f32[64,32] parameter(1)"]
    for layer in range(layers):
        before, after = 32 + 8 * layer, 40 + 8 * layer
        lines += [
            f"p{layer} = f32[{before},{after}] parameter({layer + 2})",
            f"d{layer} = f32[64,{after}] dot(h{layer}, p{layer}), {_CONTRACTING}",
            f"h{layer + 1} = f32[64,{after}] tanh(d{layer})",
        ]
    lines.append(f"ROOT r = (f32[4], f32[64,{32 + 8 * layers}]) tuple(y, h{layers})")
    return "HloModule shift\nENTRY main {\n" + "\n".join(lines) + "\n}\n"


class Connection:
    """A minimal HTTP client. A library's client uses more CPU than the server does, and would dominate the results."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, server: Server) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port))

    async def send(self, request: str, body: str = "", headers: str = "") -> tuple[int, bytes]:
        head = f"{request} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        self._writer.write((head + body).encode())
        reply = await self._reader.readuntil(b"\r\n\r\n")
        length = int(reply.partition(b"content-length:")[2].partition(b"\r")[0])
        return int(reply[9:12]), await self._reader.readexactly(length)

    def close(self) -> None:
        self._writer.close()


class Fleet:
    """A Redis, and the API and worker nodes that a command starts on it."""

    def __init__(self, folder: Path, running: ExitStack) -> None:
        self._folders = (folder / str(number) for number in itertools.count())
        self._running = running
        self.key = folder / "signing.key"
        self.redis = running.enter_context(RedisServer(folder))

    def api(self, *flags: str, embedded: bool = False) -> Server:
        store = [] if embedded else [f"--redis-url={self.redis.url}", "--workers=0"]
        return self._running.enter_context(Server(next(self._folders), *store, *flags))

    def worker(self, *flags: str) -> Worker:
        return self._running.enter_context(Worker(next(self._folders), self.redis, *flags))


@contextmanager
def new_fleet() -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        yield Fleet(Path(folder), running)


@click.group()
def main() -> None:
    """Each command starts a fleet of its own, prints its figures, and fails on a wrong answer."""


@main.command()
@click.option("--requests", default=1000, type=click.IntRange(2, 10_000))
def burst(requests: int) -> None:
    """Send many requests at once to two API nodes, for one new module under ten different names."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def ask(nodes: list[Server]) -> list[tuple[int, bytes]]:
        connections = [await Connection.open(nodes[number % 2]) for number in range(requests)]
        bodies = (renamed(module(1, layers=12), f"m{number // 2 % 10}") for number in itertools.count())
        return await asyncio.gather(*(each.send("POST /compile", body) for each, body in zip(connections, bodies)))

    with new_fleet() as fleet:
        workers, nodes = [fleet.worker(), fleet.worker()], [fleet.api(), fleet.api()]
        for worker in workers:
            worker.worker()
        replies = uvloop.run(asyncio.wait_for(ask(nodes), 120))
        answers = [orjson.loads(body) for status, body in replies if status == 200]
        compiles = sum(worker.log.count(" compiled ") for worker in workers)
        errors, keys = requests - len(answers), len({answer["key"] for answer in answers})
        kinds = dict(collections.Counter(answer["cache"] for answer in answers))
        print(f"{requests} requests: {compiles} compiles, {errors} errors, {keys} keys, {kinds}")
        assert (compiles, nodes[0].stats()["compiles"], errors, keys) == (1, 1, 0, 1)


@main.command()
@click.option("--seconds", default=3.0, type=click.FloatRange(0.1, 60), help="How long to measure each rate.")
@click.option("--embedded", is_flag=True, help="Measure one node on SQLite instead of a fleet.")
def hits(seconds: float, embedded: bool) -> None:
    """Measure the rate of hits against that of /healthz, and then again while every worker is busy."""

    async def measure(server: Server, label: str, request: str, body: str = "") -> float:
        async def ask() -> None:
            connection = await Connection.open(server)
            while (started := time.perf_counter()) < end:
                assert (await connection.send(request, body))[0] == 200
                latencies.append(time.perf_counter() - started)

        process, latencies, end = psutil.Process(server.process.pid), list[float](), time.perf_counter() + seconds
        cpu = sum(process.cpu_times()[:2])
        await asyncio.gather(*(ask() for _ in range(16)))
        cpu = (sum(process.cpu_times()[:2]) - cpu) / len(latencies)
        median, tail = np.percentile(latencies, [50, 99]) * 1e3
        rate = len(latencies) / seconds
        print(f"{label:12}{rate:7.0f}/s  p50 {median:.2f} ms  p99 {tail:.2f} ms  CPU {cpu * 1e6:.0f} us")
        return rate

    with new_fleet() as fleet:
        if not embedded:
            fleet.worker(_NO_KERNEL_CACHE)
        server, body = fleet.api(_NO_KERNEL_CACHE, embedded=embedded), module(0, layers=12)
        server.compile(body)
        health = uvloop.run(measure(server, "/healthz", "GET /healthz"))
        idle = uvloop.run(measure(server, "hits", "POST /compile", body))
        for number in range(1, 1 + int(20 * seconds)):
            server.submit(module(number, layers=48))
        wait_for(lambda: server.metric('hlokiln_jobs_running{pool="parse"}') == 0)
        busy = uvloop.run(measure(server, "hits, busy", "POST /compile", body))
        assert server.stats()["queued"], "the worker ran out of work"
        print(f"hits / healthz: {idle / health:.2f}, and {busy / health:.2f} while the worker is busy")
        server.kill()  # A clean stop would wait for the backlog to drain.


@main.command()
@click.option("--modules", default=100, type=click.IntRange(10, 5000))
@click.option("--layers", default=4, type=click.IntRange(0, 100), help="The matrix products in each module.")
def signed(modules: int, layers: int) -> None:
    """Time `Client.compile` on hits, in turn with signatures checked by the node and the client, and by neither."""
    with new_fleet() as fleet:
        public_key, signing = create_key(fleet.key), f"--signing-key={fleet.key}"
        fleet.worker(signing)
        filler, bodies = fleet.api(signing), [module(number, layers) for number in range(modules)]
        for body in bodies:
            filler.compile(body)
        nodes = {"": fleet.api(), public_key: fleet.api(signing)}

        def measure(label: str, loads: bool = False) -> None:
            seconds: dict[str, list[float]] = {keys: [] for keys in nodes}
            for body, (keys, node) in itertools.product(bodies, nodes.items()):
                os.environ["HLOKILN_TRUSTED_KEYS"] = keys
                started = time.perf_counter()
                artifact = node.client.compile(body)
                if loads:
                    artifact.load()
                seconds[keys].append(time.perf_counter() - started)
                assert artifact.cache == "hit"
            plain, checked = (statistics.median(each) * 1e3 for each in seconds.values())
            print(f"{label:40}{plain:6.2f} ms unsigned {checked:6.2f} ms signed {checked / plain:6.2f}")

        measure("new to the node and to the client")
        signatures._is_valid.cache_clear()
        measure("in the node's memory, new to the client")
        signatures._is_valid.cache_clear()
        measure("the same, and then loaded", loads=True)
        measure("seen by both")


@main.command()
@click.option("--modules", default=16, type=click.IntRange(2, 1000))
def scaling(modules: int) -> None:
    """Time the compiling of distinct modules on one worker node, and then on two."""
    numbers, seconds = itertools.count(), []

    async def compile_all(server: Server, count: int) -> None:
        connections = [await Connection.open(server) for _ in range(count)]
        replies = await asyncio.gather(*(each.send("POST /compile", module(next(numbers), 24)) for each in connections))
        assert all(orjson.loads(body)["cache"] == "miss" for _, body in replies)

    with new_fleet() as fleet:
        server = fleet.api()
        for workers in (1, 2):
            fleet.worker(_NO_KERNEL_CACHE).worker()
            uvloop.run(compile_all(server, 4))  # This untimed round lets the new node begin to take jobs.
            started = time.perf_counter()
            uvloop.run(compile_all(server, modules))
            seconds.append(time.perf_counter() - started)
            print(f"{workers} workers: {modules} modules in {seconds[-1]:.2f} s")
        print(f"speed-up: {seconds[0] / seconds[1]:.2f}")


class Soak:
    """Sends a mix of hits, renamed hits, misses, asynchronous requests and bad modules, and checks every artifact."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.workers = fleet, [fleet.worker(), fleet.worker()]
        self.nodes = [fleet.api("--cache-bytes=200000", "--memory-cache-bytes=100000") for _ in range(2)]
        self.counts: collections.Counter[str] = collections.Counter()
        self.memory: dict[str, list[int]] = collections.defaultdict(list)
        self._random = random.Random(0)
        self._hashes: dict[int, bytes] = {}

    async def run(self, seconds: float, rate: float) -> None:
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._kill_and_watch(end))
            while time.monotonic() < end:
                tasks.create_task(self._ask())
                await asyncio.sleep(1 / rate)

    async def _ask(self) -> None:
        number = self._random.randrange(self._random.choice([10, 2000]))
        kind = self._random.choices(["same", "renamed", "job", "bad"], [5, 2, 2, 1])[0]
        body = renamed(module(number), f"m{self._random.getrandbits(32)}") if kind == "renamed" else module(number)
        connection, other = [await Connection.open(node) for node in self._random.sample(self.nodes, 2)]
        try:
            async with asyncio.timeout(120):
                if kind == "bad":
                    good = (await connection.send("POST /compile", body.replace("add(", "ad(")))[0] in (400, 422)
                elif kind == "job":
                    job = orjson.loads((await connection.send("POST /compile", body, _ASYNC))[1])
                    while job.get("state") in ("queued", "running"):
                        await asyncio.sleep(0.2)
                        job = orjson.loads((await other.send(f"GET {job['url']}"))[1])
                    good = job.get("state") == "done"
                else:
                    status, data = await connection.send("POST /compile", body, _BINARY)
                    good = status == 200
                    self.counts["wrong artifacts"] += good and not self._is_right(number, data)
        except TimeoutError:
            good = False
        connection.close()
        other.close()
        self.counts[kind] += 1
        self.counts["lost or failed"] += not good

    def _is_right(self, number: int, data: bytes) -> bool:
        shifted, _ = hlokiln.load(data)(np.arange(4, dtype=np.float32), np.zeros((64, 32), np.float32))
        digest = hashlib.sha256(data).digest()
        return shifted.tolist() == list(range(number, number + 4)) and self._hashes.setdefault(number, digest) == digest

    async def _kill_and_watch(self, end: float) -> None:
        while time.monotonic() < end:
            await asyncio.sleep(self._random.uniform(5, 15))
            place = self._random.randrange(2)
            victim = await asyncio.to_thread(self.workers[place].worker)
            # The process is suspended first, so that it has a job when it dies.
            with suppress(psutil.NoSuchProcess):
                victim.suspend()
                await asyncio.sleep(1)
                if self._random.random() < 0.5:
                    victim.kill()
                    self.counts["processes killed"] += 1
                else:
                    self.workers[place].kill()
                    self.workers[place] = self.fleet.worker()
                    self.counts["nodes killed"] += 1
            for number, node in enumerate(self.nodes):
                self.memory[f"API node {number}"].append(psutil.Process(node.process.pid).memory_info().rss)
            self.memory["Redis"].append(self.fleet.redis.client.info("memory")["used_memory"])


@main.command()
@click.option("--seconds", default=600.0, type=click.FloatRange(30, 3600))
@click.option("--rate", default=10.0, type=click.FloatRange(1, 200), help="Requests a second.")
def soak(seconds: float, rate: float) -> None:
    """Put mixed load on two API nodes and a cache small enough to evict, while killing workers."""
    with new_fleet() as fleet:
        load = Soak(fleet)
        uvloop.run(load.run(seconds, rate))
        print(dict(load.counts), stats := load.nodes[0].stats(), sep="\n")
        for name, samples in load.memory.items():
            parts = [statistics.median(part) / 2**20 for part in np.array_split(samples, min(4, len(samples)))]
            print(f"{name}, MiB by quarter: {' '.join(f'{part:.1f}' for part in parts)}")
        assert (load.counts["wrong artifacts"], load.counts["lost or failed"], stats["queued"]) == (0, 0, 0)
        assert stats["evictions"]


if __name__ == "__main__":
    main()
