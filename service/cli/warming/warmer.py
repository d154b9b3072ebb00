"""Asks the service which modules it lacks, uploads those, and polls their jobs."""

import base64
import hashlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import orjson
import zstandard

from hlokiln.client.transport import Transport
from hlokiln.errors import ModuleTooLarge, QueueFull
from service.cli.warming.dumps import request_body
from service.cli.warming.sources import WarmItem

_DIGESTS_AT_ONCE = 1000
_JOBS_AT_ONCE = 64
_BATCH_BYTES = 4 << 20
_ATTEMPTS = 3
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class WarmResult:
    """How warming one item ended. `detail` is the error, or the reasons for the cache miss."""

    item: WarmItem
    state: Literal["cached", "compiled", "missing", "failed"]
    detail: str = ""


def warm(service: Transport, items: Sequence[WarmItem], pin: str | None, check: bool) -> Iterator[WarmResult]:
    """Yield the result for each item as soon as it is known. With `check`, only look the items up."""
    groups = defaultdict(list)
    for each in items:
        groups[each.target, each.options].append(each)
    for (target, options), group in groups.items():
        warmer = _Warmer(service, {"target": target, "options": dict(options)}, pin)
        to_send = []
        for result in warmer.look_up(group):
            # A pin stores its module, so a module to pin is uploaded even if it is cached.
            is_needed = result.state == "missing" or (result.state == "cached" and pin is not None)
            if is_needed and not check:
                to_send.append(result.item)
            else:
                yield result
        yield from warmer.compile(to_send)


class _Warmer:
    """Warms modules that have the same target and options."""

    def __init__(self, service: Transport, settings: dict[str, Any], pin: str | None) -> None:
        self._service, self._settings, self._pin = service, settings, pin
        self._unsent: deque[WarmItem] = deque()
        self._jobs: dict[str, WarmItem] = {}
        """The items whose jobs have not ended, by the URL to poll."""
        self._most_jobs = _JOBS_AT_ONCE
        self._attempts: Counter[WarmItem] = Counter()

    def look_up(self, items: Sequence[WarmItem]) -> Iterator[WarmResult]:
        for start in range(0, len(items), _DIGESTS_AT_ONCE):
            digests = {}
            for each in items[start : start + _DIGESTS_AT_ONCE]:
                try:
                    digests[each] = hashlib.sha256(request_body(each.path)).hexdigest()
                except OSError as error:
                    yield WarmResult(each, "failed", str(error))
            missing = set(self._post("/missing", digests=list(digests.values()))["missing"])
            yield from (
                WarmResult(each, "missing" if digest in missing else "cached") for each, digest in digests.items()
            )

    def compile(self, items: Sequence[WarmItem]) -> Iterator[WarmResult]:
        self._unsent.extend(items)
        while self._unsent or self._jobs:
            if batch := _take(self._unsent, self._most_jobs - len(self._jobs)):
                yield from self._send(batch)
            time.sleep(_POLL_SECONDS)
            yield from self._collect()

    def _send(self, batch: list[WarmItem]) -> Iterator[WarmResult]:
        """Start a job for each item of the batch. If the service refuses that many, try half as many next time."""
        modules = [base64.b64encode(request_body(each.path)).decode() for each in batch]
        try:
            accepted = self._post("/warm", modules=modules, pin=self._pin)["jobs"]
        except (QueueFull, ModuleTooLarge) as error:
            will_have_room = isinstance(error, QueueFull) and self._jobs
            if len(batch) > 1 or will_have_room:
                self._unsent.extendleft(reversed(batch))
                self._most_jobs = max(len(self._jobs) + len(batch) // 2, 1)
            else:
                yield WarmResult(batch[0], "failed", str(error))
        else:
            self._jobs |= {job["url"]: each for job, each in zip(accepted, batch)}

    def _collect(self) -> Iterator[WarmResult]:
        """Yield the results of the jobs that have ended. A job that failed on a busy service is sent again."""
        for url in list(self._jobs):
            job = self._service.request("GET", url).json()
            if job["state"] == "done":
                each, reply = self._jobs.pop(url), job["result"]
                yield WarmResult(
                    each, "cached" if reply["cache"] == "hit" else "compiled", "; ".join(reply.get("why", []))
                )
            elif job["state"] == "failed":
                each = self._jobs.pop(url)
                self._attempts[each] += 1
                if job["error"]["status"] in (429, 503) and self._attempts[each] < _ATTEMPTS:
                    self._unsent.append(each)
                else:
                    yield WarmResult(each, "failed", job["error"]["detail"])

    def _post(self, route: str, **fields: object) -> Any:
        headers = {"Content-Type": "application/json", "Content-Encoding": "zstd"}
        body = zstandard.compress(orjson.dumps(self._settings | fields))
        return self._service.request("POST", route, headers, body).json()


def _take(unsent: deque[WarmItem], most: int) -> list[WarmItem]:
    """Remove and return the next batch. A module that exceeds the size of a batch is a batch by itself."""
    batch, size = list[WarmItem](), 0
    while unsent and len(batch) < most:
        size += unsent[0].path.stat().st_size
        if batch and size > _BATCH_BYTES:
            break
        batch.append(unsent.popleft())
    return batch
