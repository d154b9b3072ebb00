"""The playground. A compile is an action, and what came of it is a draft, which has a URL to share."""

import asyncio
import json
import secrets
from importlib.resources import files
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from emitters.options import Options
from hlokiln.errors import InvalidRequest
from service import failures
from service.dashboard import excerpts, faults, picture
from service.dashboard.rendering import render
from service.dashboard.routing import done, form, new_router
from service.naming import is_key
from service.node import Node
from service.routing import node_of
from service.work import Submission

_KEPT_SECONDS = 7 * 24 * 3600
_LARGEST_EDITED_BYTES = 1 << 20
_EXAMPLES = {
    file.name.removesuffix(".hlo"): file.read_text()
    for file in sorted(files("service.dashboard").joinpath("examples").iterdir(), key=lambda file: file.name)
}

router = new_router()


class Draft(BaseModel):
    version: Literal[1] = 1
    text: str = ""
    """Empty if the module is binary, or too large to edit."""
    file: str = ""
    target: str = "host"
    excess_precision: bool = False
    key: str | None = None
    cache: str | None = None
    error: str | None = None
    fault: faults.Fault | None = None


@router.get("/playground")
async def playground(
    request: Request, draft: str = "", example: str = "", part: str = "llvm", line: int = 1, find: str = ""
) -> Response:
    node = node_of(request)
    shown = await _stored(node, draft) if draft else Draft(text=_EXAMPLES.get(example, ""))
    entry = await node.cache.get(shown.key) if shown.key else None
    output: dict[str, Any] = {}
    if entry:
        output["parts"] = {"kernels": "Kernels"} | excerpts.titles(entry.record.target)
        if part == "kernels":
            listing = await excerpts.text(request, entry.artifact, "optimized-hlo")
            output["picture"] = await asyncio.to_thread(picture.draw, listing)
        else:
            output["excerpt"] = await excerpts.excerpt(request, entry.artifact, part, line, find)
    view = {"part": part, "line": line, "find": find}
    return render(request, "playground", draft=shown, entry=entry, examples=_EXAMPLES, **view, **output)


@router.post("/playground")
async def compile_draft(request: Request) -> Response:
    node = node_of(request)
    async with form(request, has_modules=True) as fields:
        draft = Draft(target=str(fields.get("target", "host")), excess_precision="excess_precision" in fields)
        upload, part = fields.get("file"), str(fields.get("part", ""))
        if isinstance(upload, UploadFile) and upload.filename:
            draft.file, body = upload.filename, await upload.read()
        else:
            body = str(fields.get("text", "")).encode()
    if not body.strip():
        raise HTTPException(400, "the module is empty; paste one, choose a file or pick an example")
    await _compile(node, draft, body)
    draft_id = secrets.token_hex(32)
    await node.cache.keep_module(f"draft:{draft_id}", draft.model_dump_json().encode(), _KEPT_SECONDS)
    same_tab = f"&part={part}" if part in ("kernels", *excerpts.titles("")) else ""
    return done(f"{request.url.path}?draft={draft_id}{same_tab}")


async def _compile(node: Node, draft: Draft, body: bytes) -> None:
    """Fill the draft in with the module's text, and its key or its error."""
    text = await asyncio.to_thread(_as_text, body)
    draft.text = text if len(body) <= _LARGEST_EDITED_BYTES else ""
    # With no target of ours, a file that is a whole request may name its own.
    submission = Submission(body, None if draft.target == "host" else draft.target, Options(draft.excess_precision))
    try:
        outcome = await node.compile(await node.digest(submission), submission)
    except (*failures.LASTING, InvalidRequest) as error:
        draft.error = failures.Failure.of(error).detail
        draft.fault = await asyncio.to_thread(faults.locate, draft.error, text) if text else None
    else:
        draft.key, draft.cache = outcome.entry.artifact.key, outcome.cache


def _as_text(body: bytes) -> str:
    """The text that the compiler reads, or nothing if the body is a binary proto."""
    encoding = json.detect_encoding(body)
    return "" if encoding == "utf-8" and b"\x12" in body else body.decode(encoding, errors="replace")


async def _stored(node: Node, draft_id: str) -> Draft:
    document = await node.cache.kept_module(f"draft:{draft_id}") if is_key(draft_id) else None
    if document is None:
        raise HTTPException(404, "there is no such draft; drafts are kept for a week")
    return Draft.model_validate_json(document)
