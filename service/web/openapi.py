"""The parts of the OpenAPI document that FastAPI cannot infer: raw request bodies, and responses that are not JSON."""

from dataclasses import fields
from typing import Any

from pydantic import BaseModel

from emitters.options import Options
from hlokiln.client import CACHE_HEADER, WHY_HEADER
from hlokiln.format.targets import TARGETS
from service.web.problems import MEDIA_TYPE
from service.web.schemas import Job

Responses = dict[int | str, dict[str, Any]]

_MEANINGS = {
    400: "The body cannot be read as a module.",
    401: "The service requires a token, and the request carries no valid one.",
    403: "The token's scope is too narrow, or the request comes from another origin's web page or has a refused Host.",
    404: "The artifact, entry, pin or job does not exist.",
    408: "The body took too long to arrive.",
    409: "The entry is pinned and cannot be deleted, or lacks the large constants that a pin needs.",
    413: "The body or the module is past a size limit.",
    415: "The Content-Encoding is not gzip or zstd.",
    422: "The module, target or options are invalid or unsupported, or the job ran past a limit or killed its workers.",
    429: "The queue is full, or the node has no memory to spare for the body.",
    503: "The cache or the workers are unavailable.",
}
_STRING = {"type": "string"}
_BYTES = {"type": "string", "format": "binary"}
_TARGET = {"type": "string", "enum": ["host", *TARGETS], "default": "host"}
_OPTIONS = {
    "type": "object",
    "properties": {field.name: {"type": "boolean", "default": field.default} for field in fields(Options)},
    "additionalProperties": False,
}
_PROTO = {"type": "object", "description": "xla.HloModuleProto in protobuf's JSON mapping."}
_TEXT = {"type": "string", "description": "HLO text, or StableHLO as MLIR text."}
_ENVELOPE = {
    "type": "object",
    "properties": {"module": {"anyOf": [_PROTO, _TEXT]}, "target": _TARGET, "options": _OPTIONS},
    "required": ["module"],
    "additionalProperties": False,
}

_EXAMPLE_TEXT = "HloModule square\n\nENTRY main {\n  x = f32[4] parameter(0)\n  ROOT y = f32[4] multiply(x, x)\n}\n"
_EXAMPLE_STABLEHLO = (
    "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {\n"
    "  %y = stablehlo.multiply %x, %x : tensor<4xf32>\n"
    "  return %y : tensor<4xf32>\n"
    "}\n"
)
_EXAMPLE_SHAPE = {"elementType": "F32", "dimensions": ["4"], "layout": {"minorToMajor": ["0"]}}
_EXAMPLE_PROTO = {
    "name": "square",
    "entryComputationId": "1",
    "computations": [
        {
            "name": "main",
            "id": "1",
            "rootId": "2",
            "instructions": [
                {"name": "x", "id": "1", "opcode": "parameter", "shape": _EXAMPLE_SHAPE},
                {"name": "y", "id": "2", "opcode": "multiply", "shape": _EXAMPLE_SHAPE, "operandIds": ["1", "1"]},
            ],
        }
    ],
}


def problems(*statuses: int) -> Responses:
    """Return the descriptions of the error responses with these statuses."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    responses: Responses = {status: {"description": _MEANINGS[status], "content": content} for status in statuses}
    for status in responses.keys() & {429, 503}:
        responses[status]["headers"] = {"Retry-After": {"description": "Seconds to wait.", "schema": _STRING}}
    # Without a default response, FastAPI would document its own validation error, which no route returns.
    return responses | {"default": {"description": "A bug in hlokiln, with status 500.", "content": content}}


def json_body(model: type[BaseModel]) -> dict[str, Any]:
    """Return the description of a JSON request body that has a target and options."""
    schema = model.model_json_schema()
    schema["properties"] |= {"target": _TARGET, "options": _OPTIONS}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def add_security(document: dict[str, Any]) -> None:
    """Describe bearer tokens as optional, since a service need not require them."""
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"token": []}]


def immutable(*media_types: str) -> Responses:
    """Return the descriptions of the responses of a route whose content never changes."""
    content: dict[str, Any] = {media_type: {} for media_type in media_types}
    return {
        200: {
            "description": "Content that never changes.",
            "content": content,
            "headers": {"ETag": {"schema": _STRING}},
        },
        304: {"description": "The client already has this content: If-None-Match has its ETag."},
        **problems(404, 503),
    }


COMPILE_REQUEST: dict[str, Any] = {
    "parameters": [
        {"name": "target", "in": "query", "schema": _TARGET},
        {"name": "options", "in": "query", "content": {"application/json": {"schema": _OPTIONS}}},
        {"name": "Prefer", "in": "header", "schema": {"type": "string", "enum": ["respond-async"]}},
    ],
    "requestBody": {
        "required": True,
        "description": "The body may be compressed, with a Content-Encoding of gzip or zstd.",
        "content": {
            "application/json": {
                "schema": {"anyOf": [_ENVELOPE, _PROTO, _TEXT]},
                "examples": {
                    "text": {"value": {"module": _EXAMPLE_TEXT, "target": "x86-64-v3"}},
                    "proto": {"value": {"module": _EXAMPLE_PROTO, "options": {"allow_excess_precision": True}}},
                    "bare": {"value": _EXAMPLE_PROTO},
                },
            },
            "text/plain": {
                "schema": _TEXT,
                "examples": {"text": {"value": _EXAMPLE_TEXT}, "stablehlo": {"value": _EXAMPLE_STABLEHLO}},
            },
            "application/x-protobuf": {"schema": _BYTES},
            "application/octet-stream": {
                "schema": _BYTES | {"description": "StableHLO as MLIR bytecode, or a serialised jax.export."}
            },
        },
    },
}

COMPILE_RESPONSES: Responses = {
    200: {
        "description": "A description of the artifact, or with `Accept: application/octet-stream` the artifact.",
        "content": {"application/octet-stream": {"schema": _BYTES}},
        "headers": {
            CACHE_HEADER: {"schema": {"type": "string", "enum": ["miss", "hit", "joined"]}},
            WHY_HEADER: {"description": "When the reply is the artifact, the `why` field as JSON.", "schema": _STRING},
        },
    },
    202: {
        "description": "With `Prefer: respond-async`, a job to poll.",
        "model": Job,
        "headers": {"Location": {"schema": _STRING}},
    },
    **problems(400, 408, 413, 415, 422, 429, 503),
}
