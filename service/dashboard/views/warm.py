"""The page that warms the cache with dropped files, and shows their jobs as they compile."""

import asyncio
import secrets
from typing import Literal, NamedTuple

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from emitters.options import Options
from service.common import documents
from service.common.naming import checked_label, is_key
from service.compile.job import CompileRequest
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import MOST_FILES, done, form, new_router
from service.web import actions, refusals
from service.web.async_requests import KEPT_SECONDS
from service.web.routing import entry_at, jobs_of, node_of
from service.web.schemas import Job

router = new_router()


class Batch(BaseModel):
    """The files that were dropped on one Warm page, and the settings of the latest drop."""

    version: Literal[1] = 1
    target: str = "host"
    label: str = ""
    files: dict[str, str] = {}
    """The name of each file, by the id of its job."""
    labels: dict[str, str] = {}
    """The label that each job pins its module under, if it does."""


class Row(NamedTuple):
    """One file of a batch, as it stands now."""

    file: str
    job: Job
    is_warm: bool
    """Whether the file has been compiled, and its artifact is still in the cache."""
    pins: list[str]
    """The labels of the pins on its artifact."""


@router.get("/warm")
async def warm(request: Request, batch: str = "") -> Response:
    shown = await _stored(request, batch)
    if batch and not shown.files:
        raise HTTPException(404, "there is no such batch; batches are kept for an hour")
    rows = await _rows(request, shown)
    return render(request, "warm", batch=shown, batch_id=batch, rows=rows, most_files=MOST_FILES)


@router.post("/warm")
async def start(request: Request) -> Response:
    """Warm the files that were sent. If none was, pin the files of the batch that are already warm."""
    async with form(request, has_modules=True) as fields:
        target, label, earlier_id = (str(fields.get(name, "")) for name in ("target", "label", "batch"))
        uploads = [each for each in fields.getlist("files") if isinstance(each, UploadFile) and each.filename]
        bodies = [await upload.read() for upload in uploads]
    node, earlier = node_of(request), await _stored(request, earlier_id)
    rows = await _rows(request, earlier)
    if not uploads:
        await _pin(request, rows, label)
        return done()
    pin = checked_label(label) if label else None
    compile_requests = [CompileRequest(body, None if target in ("", "host") else target, Options()) for body in bodies]
    with refusals.noted(node, target, bodies[0]):
        jobs = await jobs_of(request).accept(compile_requests, "warming", pin)
    files = {job.id: str(upload.filename) for job, upload in zip(jobs, uploads)}
    # A file that failed is taken to be corrected by a later one of the same name.
    kept = [row for row in rows if not (row.job.error and row.file in files.values())][: MOST_FILES - len(files)]
    labels = {row.job.id: earlier.labels.get(row.job.id, "") for row in kept} | dict.fromkeys(files, label)
    files |= {row.job.id: row.file for row in kept}
    batch_id, batch = secrets.token_hex(32), Batch(target=target, label=label, files=files, labels=labels)
    await node.store.write_blob(f"batch:{batch_id}", batch.model_dump_json().encode(), KEPT_SECONDS)
    return done(f"{request.url.path}?batch={batch_id}")


async def _rows(request: Request, batch: Batch) -> list[Row]:
    node, jobs = node_of(request), await asyncio.gather(*map(jobs_of(request).find, batch.files))
    found = [(file, job, job.result.key if job.result else "") for file, job in zip(batch.files.values(), jobs) if job]
    cached, labels = await node.store.present({key for _, _, key in found if key}), await node.pins.labels()
    return [Row(file, job, key in cached, sorted(labels[key])) for file, job, key in found]


async def _pin(request: Request, rows: list[Row], label: str) -> None:
    if not rows:
        raise HTTPException(400, "no file was sent; drop or choose at least one module")
    if not label:
        raise HTTPException(400, "type a label to pin the files under")
    if any(row.job.state in ("queued", "running") for row in rows):
        raise HTTPException(409, "some files are still being compiled; pin them when they have finished")
    keys = [row.job.result.key for row in rows if row.job.result and row.is_warm and label not in row.pins]
    for key in dict.fromkeys(keys):
        await actions.pin_entry(node_of(request), checked_label(label), await entry_at(request, key))


async def _stored(request: Request, batch_id: str) -> Batch:
    document = await node_of(request).store.blob(f"batch:{batch_id}") if is_key(batch_id) else None
    return documents.read(Batch, document) or Batch()
