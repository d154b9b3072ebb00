"""Redis with a replica, behind Sentinels or behind one name, and the check of a fleet through its failover."""

import asyncio
import subprocess
import threading
from contextlib import ExitStack, suppress

import psutil
import redis

from tests.service.harness import Logged, RedisServer, Server, Worker, create_key, free_port, wait_for
from tests.service.load import Load


class Replicated(ExitStack):
    """A primary and its replica. With `tls`, they and the nodes talk only through TLS."""

    def __init__(self, folder, tls=False):
        super().__init__()
        self._folder, self._certificate = folder, folder / "redis.crt" if tls else None
        self.scheme, self.query = ("rediss", f"ssl_ca_certs={self._certificate}") if tls else ("redis", "")
        if tls:
            request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout redis.key -out redis.crt -subj /CN=redis"
            command = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        self.primary = self._redis("primary")
        self.replica = self._redis("replica", "--replicaof", "127.0.0.1", str(self.primary.public_port))
        wait_for(lambda: self.replica.client.info("replication")["master_link_status"] == "up")

    def _redis(self, name, *options):
        port = free_port()
        options += ("--masterauth", RedisServer.PASSWORD, "--repl-diskless-sync-delay", "0", *self._tls_options(port))
        server = self.enter_context(RedisServer(self._folder / name, *options))
        server.public_port = port if self._certificate else server.port  # The other port is for the test itself.
        return server

    def _tls_options(self, port):
        if not self._certificate:
            return []
        files = f"--tls-cert-file {self._certificate} --tls-ca-cert-file {self._certificate}"
        files += f" --tls-key-file {self._folder / 'redis.key'}"
        return f"--tls-port {port} {files} --tls-auth-clients no --tls-replication yes".split()


class Sentinels(Replicated):
    def __init__(self, folder, tls=False):
        super().__init__(folder, tls)
        self._clients, places = [], [f"127.0.0.1:{free_port()}"]  # The first Sentinel in the URL is down.
        for number in range(3):
            port, tls_port, file = free_port(), free_port(), folder / f"sentinel-{number}.conf"
            file.write_text(
                f"bind 127.0.0.1\nport {port}\nrequirepass watching\n"
                f"sentinel monitor kiln 127.0.0.1 {self.primary.public_port} 2\n"
                f"sentinel auth-pass kiln {RedisServer.PASSWORD}\n"
                "sentinel down-after-milliseconds kiln 2000\nsentinel failover-timeout kiln 10000\n"
            )
            sentinel = self.enter_context(Logged())
            command = [RedisServer.PROGRAM, file, "--sentinel", *self._tls_options(tls_port)]
            sentinel.launch(command, file.with_suffix(".log"), cwd=folder)
            sentinel.wait_for_log(r"\+monitor")
            self._clients.append(redis.Redis("127.0.0.1", port, password="watching"))
            places.append(f"127.0.0.1:{tls_port if tls else port}")
        self.url = f"{self.scheme}+sentinel://:{RedisServer.PASSWORD}@{','.join(places)}/kiln/2"
        self.url += f"?sentinel_password=watching&{self.query}"

    def wait_until_watching(self):
        for client in self._clients:
            wait_for(lambda client=client: client.sentinel_master("kiln")["num-other-sentinels"] == 2)
            wait_for(lambda client=client: client.sentinel_slaves("kiln"))

    def kill(self):
        self.primary.process.kill()

    def freeze(self):
        process = psutil.Process(self.primary.process.pid)
        process.suspend()
        self.callback(process.kill)

    def switch(self):
        """Promote the replica while the old primary goes on taking writes, which are then lost."""
        self._clients[0].execute_command("SENTINEL", "FAILOVER", "kiln")


class OneName(Replicated):
    """Stands in for a managed Redis. As with DNS, only new connections follow the address to another server."""

    def __init__(self, folder, tls=False):
        super().__init__(folder, tls)
        self.target, loop = self.primary, asyncio.new_event_loop()
        listener = loop.run_until_complete(asyncio.start_server(self._forward, "127.0.0.1", 0))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        self.callback(loop.call_soon_threadsafe, listener.close)
        port = listener.sockets[0].getsockname()[1]
        self.url = f"{self.scheme}://:{RedisServer.PASSWORD}@127.0.0.1:{port}?{self.query}"

    def wait_until_watching(self):
        pass

    def demote(self):
        self.replica.client.replicaof("NO", "ONE")
        self.primary.client.replicaof("127.0.0.1", self.replica.public_port)

    def switch(self):
        self.demote()
        self.target = self.replica

    async def _forward(self, reader, writer):
        async def copy(source, sink):
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    sink.write(data)
            sink.close()

        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target.public_port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


def check_failover(folder, store, fail):
    """Call `fail` under load on a signing fleet. No artifact may be wrong, no job lost, and no node restarted.

    Return the longest time for which no miss was answered.
    """
    create_key(folder / "signing.key")
    flags = [f"--redis-url={store.url}", f"--signing-key={folder / 'signing.key'}"]
    with (
        Worker(folder / "w", store, *flags[1:]) as worker,
        Server(folder / "a", *flags, "--workers=0") as a,
        Server(folder / "b", *flags, "--workers=0") as b,
    ):
        store.wait_until_watching()
        with Load([a, b]) as load:
            load.wait_for_misses()
            fail()
            store.replica.wait_for_log("MASTER MODE enabled")
            store.replica.client.close()  # A Sentinel drops the clients of the replica that it promotes.
            wait_for(lambda: "cmdstat_blpop" in store.replica.client.info("commandstats"))  # The worker has moved.
            load.wait_for_misses(10)
        for node in (a, b):
            load.check_jobs(node)
        assert set(load.refusals) <= {503}
        assert [node.get("/readyz").status for node in (a, b)] == [200, 200]
    logs = a.log + b.log + worker.log
    assert [secret for secret in (RedisServer.PASSWORD, "watching", "Traceback") if secret in logs] == [], logs
    seconds = load.longest_pause()
    print(f"{load.answered} artifacts, {len(load.jobs)} jobs, {len(load.refusals)} refusals, back in {seconds:.1f} s")
    return seconds
