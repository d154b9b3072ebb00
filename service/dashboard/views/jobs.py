"""The page of the fleet's jobs: running, queued and failed."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from fastapi import Request, Response

from hlokiln.names import EAGER_OPERATIONS
from service.compile.job import PRIORITIES, JobSummary, Priority
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import new_router
from service.observe import journal
from service.web.routing import node_of

_MOST_ROWS = 100
_QUEUED_READ = 400
_FAILURES_READ = 1000

Row = TypeVar("Row")

router = new_router()


class FoldedList(NamedTuple, Generic[Row]):
    """The rows that a table shows, the number of eager operations that it leaves out, and the number of all rows."""

    rows: list[Row]
    folded: int
    total: int


@router.get("/jobs")
async def jobs(request: Request, eager: bool = False) -> Response:
    node = node_of(request)
    failures: dict[tuple[str, ...], journal.FailureNote] = {}
    for note in await journal.FAILURES.latest(node.cache, _FAILURES_READ):
        later = failures.get(note.identity)
        failures[note.identity] = later.merged_with(note) if later else note
    queued: dict[str, tuple[Priority, JobSummary]] = {}
    for priority in PRIORITIES:  # A job whose priority was raised is in both queues, and is shown once.
        for job in await node.queue.waiting(priority, _QUEUED_READ):
            queued.setdefault(job.key, (priority, job))
    running = [(worker.name, job) for worker in await node.queue.workers() for job in worker.jobs]
    return render(
        request,
        "jobs",
        stats=await node.stats(),
        running=_fold(running, lambda row: row[1].name, eager),
        reading=node.parsers.modules,
        queued=_fold(list(queued.values()), lambda row: row[1].name, eager),
        failures=_fold(list(failures.values()), lambda note: note.name, eager),
        eager=eager,
    )


def _fold(rows: list[Row], name_of: Callable[[Row], str], shows_eager: bool) -> FoldedList[Row]:
    shown = [row for row in rows if shows_eager or name_of(row) != EAGER_OPERATIONS]
    return FoldedList(shown[:_MOST_ROWS], len(rows) - len(shown), len(rows))
