"""The steps of docs/fleet.md from the first release to a signing fleet, on one Redis that is under load throughout."""

import re
import subprocess
import sys
from contextlib import ExitStack

from tests.service.harness import FIRST_HOST, HLOKILN, Logged, Server, Worker, create_key, environment, wait_for
from tests.service.load import Load, module

# The released client asks the nodes that a file lists, and runs what it gets with the released loader.
OLD_CLIENT = """
import itertools, pathlib, sys, time
import numpy as np
import hlokiln
for turn in itertools.count():
    urls, number = pathlib.Path(sys.argv[1]).read_text().split(), turn % 7
    url = urls[turn % len(urls)]
    artifact = hlokiln.Client(url).compile(sys.argv[2].replace("NUMBER", str(number)))
    assert artifact.load()(np.float32(0))[0] == number
    print(url, "signed" in artifact.manifest, flush=True)
    time.sleep(0.2)
"""


def test_from_the_first_release_to_signatures_under_load(tmp_path, redis, released):
    key, listed, nodes, started = tmp_path / "signing.key", tmp_path / "urls", [], []
    public_key, signing = create_key(key), f"--signing-key={key}"

    with ExitStack() as running:

        def api(*flags, **release):
            node = Server(tmp_path / str(len(started)), f"--redis-url={redis.url}", "--workers=0", *flags, **release)
            started.append(running.enter_context(node))
            return node

        def worker(*flags, **release):
            started.append(running.enter_context(Worker(tmp_path / str(len(started)), redis, *flags, **release)))
            started[-1].worker()
            return started[-1]

        def balance(*chosen):
            """Send all clients to these nodes, as a load balancer would."""
            nodes[:] = chosen
            (tmp_path / "draft").write_text(" ".join(node.url for node in chosen))
            (tmp_path / "draft").replace(listed)

        def keep_loading():
            seen = len(old_client.log)
            load.wait_for_misses(5)
            wait_for(lambda: all(node.url in old_client.log[seen:] for node in nodes) or old_client.process.poll())
            assert old_client.process.poll() is None, old_client.log

        def sign_store():
            command = [HLOKILN, "key", "sign-store", signing, "--adopt-unsigned", f"--redis-url={redis.url}"]
            subprocess.run(command, env=environment(), check=True)

        old_worker, old_a, old_b = worker(**released), api(**released), api(**released)
        old_a.wait_for_job(*old_a.warm(module(99), pin="v1", target=FIRST_HOST))
        balance(old_a, old_b)
        old_client = running.enter_context(Logged())
        command = [sys.executable, "-c", OLD_CLIENT, listed, module("NUMBER")]
        variables = environment(PYTHONPATH=released["PYTHONPATH"])
        old_client.launch(command, tmp_path / "client.log", env=variables, cwd=tmp_path)

        with Load(nodes) as load:
            keep_loading()
            worker(signing)
            new_a = api()
            for leaving, staying in [(old_a, [new_a, old_b]), (old_b, [new_a])]:
                balance(*staying)
                keep_loading()
                leaving.stop()
            old_worker.stop()
            keep_loading()
        load.check_jobs(new_a)  # Those of the old nodes too.
        refusals, first_jobs = load.refusals, len(load.jobs)

        with Load(nodes) as load:
            sign_store()
            signed = api(signing, HLOKILN_TRUSTED_KEYS=public_key)
            balance(new_a, signed)
            keep_loading()
            balance(signed)
            keep_loading()
        load.check_jobs(new_a)
        assert refusals + load.refusals == []
        ((label, keys),) = [(pin["label"], pin["keys"]) for pin in signed.get("/pins").json()["pins"]]
        assert (label, len(keys), signed.client.compile(module(99), FIRST_HOST).cache) == ("v1", 2, "hit")
        assert [signed.client.fetch(each).signer for each in keys.values()] == [public_key] * 2
        assert f"{signed.url} True" in old_client.log
    assert not re.search("Traceback|damaged", "".join(node.log for node in started))
    print(f"{first_jobs + len(load.jobs)} jobs, and {len(old_client.log.splitlines())} requests by the old client")
