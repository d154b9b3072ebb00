"""The playground, which compiles a module that is typed in or uploaded.

Compiling stores the form and its result as a draft, and sends the browser to the draft's URL, which can be shared.
"""

import asyncio
import hashlib
from contextlib import suppress
from dataclasses import asdict
from importlib.resources import files
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException

from emitters.hlo import readers
from emitters.options import Options
from hlokiln.errors import InvalidRequest, ModuleError
from service.cache import failures
from service.common import documents
from service.common.concurrency import sized_call
from service.common.naming import guess_name, is_key
from service.compile import work
from service.compile.job import CompileRequest
from service.compile.node import Node
from service.dashboard import picture
from service.dashboard.common.rendering import render
from service.dashboard.common.routing import done, form, new_router
from service.dashboard.listings import error_locations, excerpts
from service.web import refusals
from service.web.routing import node_of

_DRAFT_SECONDS = 7 * 24 * 3600
_UPLOAD_SECONDS = 3600
_LARGEST_EDITED_BYTES = 1 << 20
_LARGEST_LOCATED_BYTES = 64 << 20
_HEAD_BYTES = 4096
_REFUSALS = (*failures.LASTING, InvalidRequest)
_EXAMPLES = {
    file.name.partition(".")[0]: file.read_text()
    for file in sorted(files("service.dashboard").joinpath("examples").iterdir(), key=lambda file: file.name)
}

router = new_router()


class Draft(BaseModel):
    """What was sent from the playground's form, with the key that it compiled to or its error."""

    version: Literal[1] = 1
    text: str = ""
    file: str = ""
    """The name of the uploaded file, if the module came from one."""
    upload: str = ""
    """The hash of a file that is binary or too large to edit. Such a file is stored separately, and `text` is empty."""
    target: str = "host"
    excess_precision: bool = False
    contraction: bool = True
    overridden: list[str] = []
    """The settings that a pasted JSON request gave other values than the form had. The fields above have its values."""
    name: str = ""
    """The module's name, as far as its first bytes show it."""
    key: str | None = None
    cache: str | None = None
    """Whether the request was a miss, a hit, or joined another request's compile."""
    error: str | None = None
    fault: error_locations.ErrorLocation | None = None
    fault_length: int = 1

    @property
    def options(self) -> Options:
        return Options(self.excess_precision, self.contraction)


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
            output["picture"] = await asyncio.to_thread(picture.draw, entry.artifact)
        else:
            output["excerpt"] = await excerpts.excerpt(request, entry.artifact, part, line, find)
    view = {"part": part, "line": line, "find": find}
    return render(request, "playground", draft=shown, entry=entry, examples=_EXAMPLES, **view, **output)


@router.post("/playground")
async def compile_draft(request: Request) -> Response:
    node = node_of(request)
    async with form(request, has_modules=True) as fields:
        draft = Draft(
            target=str(fields.get("target", "host")),
            excess_precision="excess_precision" in fields,
            contraction="no_contraction" not in fields,
        )
        body, part = await _module(node, fields, draft), fields.get("part")
    await _compile(node, draft, body)
    draft_id = await _keep(node, "draft", draft.model_dump_json().encode(), _DRAFT_SECONDS)
    same_tab = f"&part={part}" if part in ("kernels", *excerpts.titles("")) else ""
    return done(f"{request.url.path}?draft={draft_id}{same_tab}")


async def _module(node: Node, fields: FormData, draft: Draft) -> bytes:
    """Return the module to compile, and record in the draft where it came from.

    An uploaded file comes first, then the editor's text, and then the stored file of the draft that the page showed.
    """
    upload, text = fields.get("file"), str(fields.get("text", ""))
    if isinstance(upload, UploadFile) and upload.filename:
        draft.file, body = upload.filename, await upload.read()
    elif not text.strip() and (earlier_id := fields.get("draft")):
        earlier = await _stored(node, str(earlier_id))
        draft.file, body = earlier.file, await node.cache.kept_module(f"upload:{earlier.upload}") or b""
    else:
        draft.text, body = text, text.encode()
    if not body.strip():
        raise HTTPException(400, "there is no module to compile; paste one, upload a file or pick an example")
    if draft.file and len(body) <= _LARGEST_EDITED_BYTES:
        draft.text = _as_text(body)
    if not draft.text:
        draft.upload = await _keep(node, "upload", body, _UPLOAD_SECONDS)
    return body


async def _keep(node: Node, kind: str, data: bytes, seconds: int) -> str:
    """Store the data under its hash, and return the hash. Storing the same data again takes no more room."""
    digest = await sized_call(len(data), lambda: hashlib.sha256(data).hexdigest())
    await node.cache.keep_module(f"{kind}:{digest}", data, seconds)
    return digest


async def _compile(node: Node, draft: Draft, body: bytes) -> None:
    """Compile the module, and record its key or its error in the draft."""
    draft.name = guess_name(body)
    with refusals.noted(node, draft.target, body):
        if readers.is_json(_as_text(body[:_HEAD_BYTES])):
            await _follow_envelope(node, draft, body)
        # "host" is the form's default, so it is sent as no target.
        compile_request = CompileRequest(body, None if draft.target == "host" else draft.target, draft.options)
        digest = await node.digest(compile_request)
    try:
        entry, status = await node.compile(digest, compile_request)
    except _REFUSALS as error:
        draft.error = failures.Failure.of(error).detail
        if isinstance(error, ModuleError) and len(body) <= _LARGEST_LOCATED_BYTES:
            with suppress(*_REFUSALS):
                found = await node.parsers.run(digest, error_locations.locate, compile_request, "interactive")
                draft.fault, draft.fault_length = found or (None, 1)
    else:
        draft.key, draft.cache = entry.artifact.key, status


async def _follow_envelope(node: Node, draft: Draft, body: bytes) -> None:
    """Give the draft the settings that a JSON request names, and record those that the form had otherwise."""
    request = CompileRequest(body, None, draft.options)
    try:
        target, options = await node.parsers.run("envelope", work.settings_of, request, "interactive")
    except _REFUSALS:
        return  # The compile meets the same error, and reports it.
    before = {"target": draft.target, **asdict(draft.options)}
    draft.target = target or draft.target
    draft.excess_precision, draft.contraction = options.allow_excess_precision, options.allow_contraction
    after = {"target": draft.target, **asdict(draft.options)}
    draft.overridden = [name for name in after if after[name] != before[name]]


def _as_text(body: bytes) -> str:
    """Return the body as the text that the compiler reads, or an empty string for a binary form."""
    return "" if readers.is_binary(body) else readers.as_text(body)


async def _stored(node: Node, draft_id: str) -> Draft:
    document = await node.cache.kept_module(f"draft:{draft_id}") if is_key(draft_id) else None
    if (draft := documents.read(Draft, document)) is None:
        raise HTTPException(404, "there is no such draft; drafts are kept for a week")
    return draft
