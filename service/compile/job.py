"""A request to compile a module, and the job that compiles it.

A parser process turns each request into a job. Requests for the same key share one job, whose result is a cache entry.
"""

import time
from dataclasses import dataclass, field
from typing import Literal

from emitters.options import Options

Priority = Literal["interactive", "warming"]
PRIORITIES: tuple[Priority, ...] = ("interactive", "warming")
Progress = Literal["queued", "running"]


@dataclass(frozen=True)
class CompileRequest:
    """A request as it arrived: its unparsed body, and the target and options from its query string."""

    body: bytes
    target: str | None
    options: Options
    name: str | None = None
    """A name to record in place of the module's own."""


@dataclass(frozen=True)
class JobSummary:
    """What the dashboard shows of a job. Heartbeats store these fields, so their names must not change."""

    key: str
    name: str
    target: str
    since: float
    """When the job began to wait or, once it has a worker, when it began to run."""


@dataclass
class CompileJob:
    """The compile of one key, with everything that a worker needs to run it."""

    key: str
    name: str
    canonical: bytes
    """The module in canonical form."""
    target: str
    options: Options
    priority: Priority = "interactive"
    """The highest priority among the requests that wait for this job."""
    created: float = field(default_factory=time.time)

    def summary(self, since: float) -> JobSummary:
        return JobSummary(self.key, self.name, self.target, since)
