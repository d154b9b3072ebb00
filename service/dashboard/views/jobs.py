"""The page of the fleet's jobs: running, queued and failed."""

from collections import defaultdict

from fastapi import Request, Response

from service.compile.job import PRIORITIES, JobSummary, Priority
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import new_router
from service.observe import journal
from service.web.routing import node_of

_MOST_QUEUED = 100
_MOST_FAILURES = 100
_FAILURES_READ = 1000

router = new_router()


@router.get("/jobs")
async def jobs(request: Request) -> Response:
    node = node_of(request)
    repeats = defaultdict[tuple[str, ...], list[journal.FailureNote]](list)
    for note in await journal.FAILURES.latest(node.cache, _FAILURES_READ):
        repeats[note.identity].append(note)
    queued: dict[str, tuple[Priority, JobSummary]] = {}
    for priority in PRIORITIES:  # A job whose priority was raised is in both queues, and is shown once.
        for job in await node.queue.waiting(priority, _MOST_QUEUED):
            queued.setdefault(job.key, (priority, job))
    return render(
        request,
        "jobs",
        stats=await node.stats(),
        running=[(worker.name, job) for worker in await node.queue.workers() for job in worker.jobs],
        reading=node.parsers.modules,
        queued=list(queued.values()),
        failures=list(repeats.values())[:_MOST_FAILURES],
    )
