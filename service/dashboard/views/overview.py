"""The overview page: the fleet's figures and charts, its latest compiles and its workers."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from service.dashboard.charts import SPANS, Activity
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import new_router
from service.observe import journal
from service.web.routing import node_of

_LATEST_MODULES = 8

router = new_router()


@router.get("")
@router.get("/")
async def overview(request: Request, span: str = "15m") -> Response:
    if span not in SPANS:
        raise HTTPException(422, f"unknown span {span!r}; the spans are {', '.join(SPANS)}")
    node = node_of(request)
    stats, activity = await node.stats(), await Activity.of(node.store, SPANS[span])
    latest = await journal.COMPILES.latest(node.cache, _LATEST_MODULES)
    return render(
        request,
        "overview",
        spans=SPANS,
        span=span,
        stats=stats,
        figures=activity.figures(),
        charts=activity.charts(stats.budget_bytes),
        workers=await node.queue.workers(),
        latest=latest,
        cached=await node.store.present({note.key for note in latest}),
        has_redis=bool(node.settings.redis_url),
        needs_token=request.app.state.keyring.required,
    )
