"""Steady load on a fleet's API nodes, which checks every artifact and follows every job."""

import itertools
import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import urllib3

import hlokiln
from tests.service.harness import ASYNC, BINARY, wait_for

_SENDERS = 3
_new_numbers = itertools.count(1000)


def module(number):
    return f"""HloModule shift
ENTRY main {{ x = f32[] parameter(0)  c = f32[] constant({number})  ROOT y = f32[] add(x, c) }}"""


def shift_of(artifact):
    """Run an artifact, and return the number of the module that it was made from."""
    return int(hlokiln.load(artifact)(np.float32(0))[0])


class Load:
    """Sends hits, misses and asynchronous misses to `nodes`, a list that a test may change, until its block ends."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.misses = []
        """When each miss that got its artifact was sent, and when it was answered."""
        self.refusals = []
        """The status of each request that was not answered. It is None if the node had gone."""
        self.answered = 0
        self.jobs = {}
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(_SENDERS)
        self._senders = [self._threads.submit(self._send, random.Random(seed)) for seed in range(_SENDERS)]

    def wait_for_misses(self, count=3):
        """Wait for the answers to `count` misses that are sent from now on."""
        start = time.monotonic()

        def has_enough():
            for sender in filter(Future.done, self._senders):
                sender.result()  # This raises the sender's error.
            return sum(sent > start for sent, _ in self.misses) >= count

        wait_for(has_enough)

    def longest_pause(self):
        """Return the most seconds that passed between the answers to two misses."""
        return max(np.diff(sorted(answered for _, answered in self.misses)))

    def check_jobs(self, node):
        """Check that every job that was accepted ends well, with the right artifact, as `node` reports it."""
        assert self.jobs
        for url, number in self.jobs.items():
            job = wait_for(lambda url=url: (job := node.get(url).json()).get("state") in ("done", "failed") and job)
            assert job["state"] == "done", job
            assert shift_of(node.get(job["result"]["artifact_url"]).data) == number

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        for sender in self._senders:
            sender.result()

    def _send(self, chance):
        while not self._stopping.wait(0.05):
            kind = chance.choice(["hit", "hit", "miss", "job"])
            number, sent = chance.randrange(5) if kind == "hit" else next(_new_numbers), time.monotonic()
            try:
                reply = chance.choice(self.nodes).post(module(number), ASYNC if kind == "job" else BINARY)
            except urllib3.exceptions.HTTPError:
                self.refusals.append(None)
                continue
            if reply.status == 202:
                self.jobs[reply.headers["Location"]] = number
            elif reply.status == 200:
                assert shift_of(reply.data) == number
                self.answered += 1
                self.misses += [(sent, time.monotonic())] * (kind == "miss")
            else:
                self.refusals.append(reply.status)
