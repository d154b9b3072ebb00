"""The page that warms the cache with dropped files, and shows their jobs as they compile."""

import asyncio
import secrets
from typing import Literal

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
from service.web.async_requests import KEPT_SECONDS
from service.web.routing import jobs_of, node_of

router = new_router()


class Batch(BaseModel):
    """The files that were dropped on one Warm page, and the settings of the latest drop."""

    version: Literal[1] = 1
    target: str = "host"
    label: str = ""
    files: dict[str, str] = {}
    """The name of each file, by the id of its job."""


@router.get("/warm")
async def warm(request: Request, batch: str = "") -> Response:
    shown = await _stored(request, batch)
    if batch and not shown.files:
        raise HTTPException(404, "there is no such batch; batches are kept for an hour")
    jobs = await asyncio.gather(*map(jobs_of(request).find, shown.files))
    rows = [(file, job) for file, job in zip(shown.files.values(), jobs) if job]
    return render(request, "warm", batch=shown, batch_id=batch, rows=rows, most_files=MOST_FILES)


@router.post("/warm")
async def start(request: Request) -> Response:
    async with form(request, has_modules=True) as fields:
        target, label, earlier = (str(fields.get(name, "")) for name in ("target", "label", "batch"))
        uploads = [each for each in fields.getlist("files") if isinstance(each, UploadFile) and each.filename]
        bodies = [await upload.read() for upload in uploads]
    if not uploads:
        raise HTTPException(400, "no file was sent; drop or choose at least one module")
    compile_requests = [CompileRequest(body, None if target in ("", "host") else target, Options()) for body in bodies]
    jobs = await jobs_of(request).accept(compile_requests, "warming", checked_label(label) if label else None)
    files = {job.id: str(upload.filename) for job, upload in zip(jobs, uploads)}
    files |= list((await _stored(request, earlier)).files.items())[: MOST_FILES - len(files)]
    batch_id, batch = secrets.token_hex(32), Batch(target=target, label=label, files=files)
    await node_of(request).store.write_blob(f"batch:{batch_id}", batch.model_dump_json().encode(), KEPT_SECONDS)
    return done(f"{request.url.path}?batch={batch_id}")


async def _stored(request: Request, batch_id: str) -> Batch:
    document = await node_of(request).store.blob(f"batch:{batch_id}") if is_key(batch_id) else None
    return documents.read(Batch, document) or Batch()
