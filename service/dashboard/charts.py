"""From the store's history to the overview's figures and series. static/charts.js draws them."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from service.cache.stores.base import HISTORY, Store, slot
from service.observe import latency

Slot = Mapping[str, int]


class Span(NamedTuple):
    title: str
    step_title: str
    step: int
    """One of the lengths of slot in the store's history."""


SPANS = {
    "15m": Span("15 minutes", "10 s", 10),
    "2h": Span("2 hours", "minute", 60),
    "24h": Span("24 hours", "15 min", 15 * 60),
    "30d": Span("30 days", "6 h", 6 * 3600),
}


@dataclass(frozen=True)
class Activity:
    span: Span
    starts: range
    slots: list[dict[str, int]]

    @classmethod
    async def of(cls, store: Store, span: Span) -> "Activity":
        present = slot(span.step, time.time())
        starts = range(present - HISTORY[span.step] + span.step, present + 1, span.step)
        return cls(span, starts, await store.history(span.step, starts))

    def figures(self) -> dict[str, float | None]:
        """The whole span's."""
        total: Counter[str] = Counter()
        for counts in self.slots:
            total.update(counts)
        return {
            "hit_rate": _hit_rate(total),
            "requests": _spared(total) + total["misses"] + total["failures"],
            "failures": total["failures"],
            "compiles": total["compiles"],
            "median": latency.percentile(total, 50),
            "p99": latency.percentile(total, 99),
            "saved": _saved_seconds(total),
        }

    def charts(self, budget_bytes: int) -> list[dict[str, Any]]:
        per_step = f"per {self.span.step_title}"
        percentiles = [
            self._series(f"p{percent}", colour, partial(latency.percentile, percent=percent)) | {"sparse": True}
            for percent, colour in [(50, "blue"), (90, "violet"), (99, "amber")]
        ]
        requests = [
            self._series("hits", "green", _spared),
            self._series("misses", "amber", lambda counts: counts.get("misses", 0)),
            self._series("failed", "red", lambda counts: counts.get("failures", 0)),
        ]
        # A gauge has no reading while no API node runs.
        queued = self._series("waiting", "violet", lambda peaks: peaks.get("queued"))
        stored = self._series("stored", "blue", lambda peaks: peaks.get("bytes"))
        budget = self._series("budget", "grey", lambda _: budget_bytes) | {"limit": True}
        charts = {
            "Hit rate": ("percent", [self._series("hit rate", "green", _hit_rate)]),
            f"Requests {per_step}": ("count", requests),
            "Compile latency": ("seconds", percentiles),
            "Queue depth": ("count", [queued]),
            "Cache size": ("bytes", [stored, budget]),
            f"Compile time saved {per_step}": ("seconds", [self._series("saved", "green", _saved_seconds)]),
        }
        return [
            {"title": title, "unit": unit, "times": list(self.starts), "series": series}
            for title, (unit, series) in charts.items()
        ]

    def _series(self, label: str, colour: str, value: Callable[[Slot], float | None]) -> dict[str, Any]:
        return {"label": label, "colour": colour, "values": [value(each) for each in self.slots]}


def _spared(counts: Slot) -> int:
    """The requests that cost no compile of their own."""
    return counts.get("hits", 0) + counts.get("joins", 0)


def _hit_rate(counts: Slot) -> float | None:
    answered = _spared(counts) + counts.get("misses", 0)
    return 100 * _spared(counts) / answered if answered else None


def _saved_seconds(counts: Slot) -> float:
    return counts.get("saved_microseconds", 0) / 1e6
