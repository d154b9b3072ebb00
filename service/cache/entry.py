"""A cache entry: an artifact, and the record of how it came to be compiled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from hlokiln.runtime.artifact import Artifact

CacheStatus = Literal["miss", "hit", "joined"]
"""How a request got its entry: it caused a compile, it found the entry cached, or it waited for another's compile."""


class Record(BaseModel):
    """The facts about an artifact that do not follow from its key. Readers skip fields that they do not know."""

    version: Literal[1] = 1
    name: str
    """The name of the module whose request caused the compile."""
    target: str
    options: dict[str, bool]
    compiler: str
    size: int
    created: float
    timings: dict[str, float]
    why: list[str] = []
    """What had changed since the last module of the same name."""


@dataclass(frozen=True)
class Entry:
    """What the cache holds under one key."""

    artifact: Artifact
    record: Record

    @cached_property
    def compile_seconds(self) -> float:
        return sum(self.record.timings.values())

    def why(self, status: CacheStatus) -> list[str]:
        """Return the reasons for the miss to tell a request that got this entry. A hit is told none."""
        return [] if status == "hit" else self.record.why
