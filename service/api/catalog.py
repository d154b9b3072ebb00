"""The routes that manage the cache: they list, delete and pin entries, report what is missing, and warm."""

import codecs
from typing import Annotated, TypeVar

from fastapi import Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from emitters.options import Options
from service.cache.entry import Record
from service.cache.pins import Pin
from service.cache.stores.base import Selection
from service.common.naming import LABEL
from service.compile.job import CompileRequest
from service.web import actions, gate, openapi, refusals, schemas, uploads
from service.web.routing import Key, entry_at, jobs_of, json_reply, new_router, node_of

Document = TypeVar("Document", bound=BaseModel)
Label = Annotated[str, Path(pattern=LABEL, description="A name for a group of pins, such as the name of a release.")]

router = new_router()


@router.get("/entries", operation_id="entries", response_model=schemas.Entries, responses=openapi.problems(422, 503))
async def list_entries(
    request: Request,
    search: Annotated[
        str, Query(description="Part of the module's name or a twin's, ignoring case, or the start of the key.")
    ] = "",
    target: Annotated[str, Query(description="Only entries for this target.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    cursor: Annotated[int, Query(ge=0, le=1 << 40, description="The `next` field of the previous page.")] = 0,
) -> Response:
    """List entries, most recently used first."""
    page = await node_of(request).store.browse(Selection(search, target=target), cursor, limit)
    following = cursor + limit if cursor + limit < page.total else None
    return json_reply(schemas.Entries(entries=schemas.Listing.of(page.entries), next=following))


@router.get("/entries/{key}", operation_id="entry", responses=openapi.problems(404, 503))
async def get_entry(request: Request, key: Key) -> Record:
    """Return an entry's record: its module's name, the compile's timings, and why it was a miss."""
    return (await entry_at(request, key)).record


@router.delete(
    "/entries/{key}", operation_id="delete_entry", status_code=204, responses=openapi.problems(404, 409, 503)
)
async def delete_entry(request: Request, key: Key) -> None:
    """Remove an entry that has no pins."""
    await actions.delete_entry(node_of(request), key)


@router.get("/pins", operation_id="pins", responses=openapi.problems(503))
async def list_pins(request: Request) -> schemas.Pins:
    """List every pin."""
    pins = await node_of(request).pins.all()
    return schemas.Pins(pins=sorted(pins.values(), key=lambda pin: (pin.label, pin.created)))


@router.put("/pins/{label}/{key}", operation_id="pin", responses=openapi.problems(404, 409, 422, 429, 503))
async def pin_entry(request: Request, label: Label, key: Key) -> Pin:
    """Pin an entry. The pin keeps the module from the artifact's HLO listing."""
    return await actions.pin_entry(node_of(request), label, await entry_at(request, key))


@router.delete("/pins/{label}/{key}", operation_id="unpin", status_code=204, responses=openapi.problems(404, 422, 503))
async def unpin_entry(request: Request, label: Label, key: Key) -> None:
    """Remove one pin. The entry stays until it is evicted."""
    if not await node_of(request).pins.remove(label, key):
        raise HTTPException(404, f"there is no pin {label!r} on {key!r}")


@router.delete("/pins/{label}", operation_id="unpin_label", status_code=204, responses=openapi.problems(404, 422, 503))
async def unpin_label(request: Request, label: Label) -> None:
    """Remove all the pins with a label."""
    if not await node_of(request).pins.remove(label, None):
        raise HTTPException(404, f"there is no pin {label!r}")


@router.post(
    "/missing",
    operation_id="missing",
    responses=openapi.problems(400, 408, 413, 415, 422, 429, 503),
    openapi_extra=openapi.json_body(schemas.Digests),
)
async def find_missing(request: Request) -> schemas.Missing:
    """Report which modules are not known to be cached, given the SHA-256 of each module's bytes."""
    node, asked = node_of(request), await _document(request, schemas.Digests)
    options = Options.parse(asked.options)
    keys = await node.cache.keys([node.digest_of(digest, asked.target, options) for digest in asked.digests])
    present = await node.store.present({key for key in keys if key})
    return schemas.Missing(missing=[digest for digest, key in zip(asked.digests, keys) if key not in present])


@router.post(
    "/warm",
    operation_id="warm",
    status_code=202,
    response_model=schemas.Jobs,
    responses=openapi.problems(400, 408, 413, 415, 422, 429, 503),
    openapi_extra=openapi.json_body(schemas.Warming),
)
async def warm(request: Request) -> Response:
    """Start a job for each module. These jobs run after all interactive ones."""
    with refusals.noted(node_of(request)):
        asked = await _document(request, schemas.Warming)
        if asked.pin:
            gate.require(request.scope, "admin")
        compile_requests = [CompileRequest(body, asked.target, Options.parse(asked.options)) for body in asked.modules]
        jobs = await jobs_of(request).accept(compile_requests, "warming", asked.pin)
    return json_reply(schemas.Jobs(jobs=jobs), 202)


async def _document(request: Request, model: type[Document]) -> Document:
    """Parse a JSON body, with the same limits and compression as a module's body. FastAPI would read any size."""
    body = await uploads.read_body(request, node_of(request).settings)
    try:
        return model.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_input=False)) from None
