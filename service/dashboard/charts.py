"""Computes the overview's figures and chart series from the store's history. static/charts.js draws the series."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from service.cache.stores.base import HISTORY, Store, slot
from service.observe import latency

Slot = Mapping[str, int]
"""The counters and the peak readings for one interval of the history."""


class Span(NamedTuple):
    """A stretch of recent time that the overview can show."""

    title: str
    step_title: str
    step: int
    """The seconds between two points of a chart. The store must keep a history with slots of this length."""


SPANS = {
    "15m": Span("15 minutes", "10 s", 10),
    "2h": Span("2 hours", "minute", 60),
    "24h": Span("24 hours", "15 min", 15 * 60),
    "30d": Span("30 days", "6 h", 6 * 3600),
}


@dataclass(frozen=True)
class Activity:
    """What the fleet did during a span, slot by slot."""

    span: Span
    starts: range
    """The Unix time at which each slot begins."""
    slots: list[dict[str, int]]

    @classmethod
    async def of(cls, store: Store, span: Span) -> "Activity":
        """Read the span that ends at the present."""
        present = slot(span.step, time.time())
        starts = range(present - HISTORY[span.step] + span.step, present + 1, span.step)
        return cls(span, starts, await store.history(span.step, starts))

    def figures(self) -> dict[str, float | None]:
        """Return the figures for the overview's tiles, each over the whole span."""
        total: Counter[str] = Counter()
        for counts in self.slots:
            total.update(counts)
        return {
            "hit_rate": _hit_rate(total),
            "requests": _hits_and_joins(total) + total["misses"] + total["failures"],
            "failures": total["failures"],
            "compiles": total["compiles"],
            "median": latency.percentile(total, 50),
            "p99": latency.percentile(total, 99),
            "saved": _saved_seconds(total),
        }

    def charts(self, budget_bytes: int) -> list[dict[str, Any]]:
        """Return the data of each chart, in the form that static/charts.js reads."""
        per_step = f"per {self.span.step_title}"
        percentiles = [
            self._series(f"p{percent}", colour, partial(latency.percentile, percent=percent)) | {"sparse": True}
            for percent, colour in [(50, "blue"), (90, "violet"), (99, "amber")]
        ]
        requests = [
            self._series("hits", "green", _hits_and_joins),
            self._series("misses", "amber", lambda counts: counts.get("misses", 0)),
            self._series("failed", "red", lambda counts: counts.get("failures", 0)),
        ]
        # The API nodes take these readings, so a slot in which no node ran has None, which is drawn as a gap.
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


def _hits_and_joins(counts: Slot) -> int:
    """Return the number of requests that needed no compile of their own."""
    return counts.get("hits", 0) + counts.get("joins", 0)


def _hit_rate(counts: Slot) -> float | None:
    answered = _hits_and_joins(counts) + counts.get("misses", 0)
    return 100 * _hits_and_joins(counts) / answered if answered else None


def _saved_seconds(counts: Slot) -> float:
    return counts.get("saved_microseconds", 0) / 1e6
