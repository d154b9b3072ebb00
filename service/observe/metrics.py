"""This node's Prometheus metrics, which Prometheus sums over the nodes, and the fleet's totals for `/stats`."""

from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from pydantic import BaseModel, Field

from service.cache.cache import Cache
from service.cache.entry import CacheStatus, Entry

COUNTERS = {
    "compiles": "Compilations run for this node's requests.",
    "hits": "Requests answered from the cache.",
    "misses": "Requests that caused a compile.",
    "joins": "Requests that waited for a compile that another request had started.",
    "failures": "Requests to compile that were refused, or whose module could not be compiled.",
    "evictions": "Entries evicted for the budget or the time to live.",
}
_COUNTER_OF = {"hit": "hits", "miss": "misses", "joined": "joins"}
_SHARED = {
    "artifacts": ("hlokiln_cache_entries", "Entries in the cache."),
    "bytes": ("hlokiln_cache_bytes", "The size of the cache, as the budget counts it."),
    "budget_bytes": ("hlokiln_cache_budget_bytes", "The cache's budget."),
    "workers": ("hlokiln_workers", "Compile workers that serve this node."),
}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 100, 300)


class Stats(BaseModel):
    """Totals for all the nodes that share the cache, counted since the cache was created."""

    compiles: int = Field(description="Compilations run.")
    hits: int
    misses: int
    joins: int
    failures: int
    evictions: int
    saved_seconds: float = Field(description="The compile time that hits and joins would otherwise have taken.")
    artifacts: int = Field(description="The number of entries that are in the cache.")
    bytes: int = Field(description="The size of those entries, as the budget counts it.")
    budget_bytes: int
    workers: int = Field(description="The number of live compile workers that have this node's compiler version.")
    running: int
    queued: int


class Guards(NamedTuple):
    """The readings of a node's admission by bytes, and of its checks of signatures."""

    held_bytes: int
    shed: int
    untrusted: int


class Metrics:
    """Counts this node's requests, both for Prometheus and in the totals that the store keeps."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        registry = self._registry = CollectorRegistry()
        self._counters = {name: Counter(f"hlokiln_{name}", text, registry=registry) for name, text in COUNTERS.items()}
        self._stages = Histogram(
            "hlokiln_stage_seconds", "Time in each stage of a compile.", ["stage"], registry=registry, buckets=_BUCKETS
        )

    def count(self, counter: str, amount: int = 1) -> None:
        """Add to a counter, both on this node and in the fleet's totals."""
        self._counters[counter].inc(amount)
        self._cache.count(counter, amount)

    def count_request(self, entry: Entry, status: CacheStatus) -> None:
        """Count a request that has been answered with this entry."""
        self.count(_COUNTER_OF[status])
        if status == "miss":
            # Prometheus cannot scrape a worker node, so the node that asked for a compile reports it. The worker has
            # already added the compile to the fleet's totals.
            self._counters["compiles"].inc()
            self.observe(entry.record.timings)
        else:
            self._cache.use(entry)

    def observe(self, timings: Mapping[str, float]) -> None:
        for stage, seconds in timings.items():
            self._stages.labels(stage).observe(seconds)

    def exposition(self, parsing: tuple[int, int], stats: Mapping[str, float] | None, guards: Guards) -> bytes:
        """Return the metrics in Prometheus's text format.

        `parsing` is the numbers of waiting and of running parses. `stats` is None if the store did not answer, and the
        gauges that come from the store are then left out.
        """
        now = CollectorRegistry()
        waiting = Gauge("hlokiln_jobs_waiting", "Jobs that wait for a worker.", ["pool"], registry=now)
        running = Gauge("hlokiln_jobs_running", "Jobs that a worker is running.", ["pool"], registry=now)
        Gauge("hlokiln_cache_up", "Whether the store answers as the primary.", registry=now).set(stats is not None)
        Gauge("hlokiln_held_bytes", "The memory that unanswered requests hold.", registry=now).set(guards.held_bytes)
        Counter("hlokiln_shed", "Requests refused for their bytes.", registry=now).inc(guards.shed)
        Counter("hlokiln_untrusted", "Reads that no trusted key had signed.", registry=now).inc(guards.untrusted)
        pools: dict[str, tuple[float, float]] = {"parse": parsing}
        if stats:
            pools["compile"] = stats["queued"], stats["running"]
            for field, (name, text) in _SHARED.items():
                Gauge(name, text, registry=now).set(stats[field])
        for pool, (waits, runs) in pools.items():
            waiting.labels(pool).set(waits)
            running.labels(pool).set(runs)
        return generate_latest(self._registry) + generate_latest(now)
