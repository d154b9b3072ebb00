"""What the worker processes do. All that reads a module's contents is here, away from the event loop."""

import gc
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from emitters import pipeline
from emitters.fingerprint import compiler_fingerprint
from emitters.hlo.readers.from_json import parse_json
from emitters.options import Options
from hlokiln.errors import InvalidRequest, MalformedModule
from hlokiln.format import targets
from hlokiln.runtime.artifact import Artifact
from service.compile.job import CompileJob, CompileRequest

# Taken on import, with the code. A worker forked after an upgrade in place must not hash the new files.
COMPILER = compiler_fingerprint()

_ENVELOPE_FIELDS = {"module", "target", "options"}
_JSON_START = re.compile(rb'\s*[{"]')
_NAME_LENGTH = 256


def prepare() -> None:
    pipeline.warm_up()
    # A compile allocates many objects and few cycles, so at the default thresholds the collector mostly wastes time.
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)


def identify(request: CompileRequest) -> CompileJob:
    module, target, options = _unwrap(request)
    target = targets.resolve("host" if target is None else target)
    identity = pipeline.identify(module, target, options)
    name = request.name or identity.name[:_NAME_LENGTH]
    return CompileJob(identity.key, name, identity.canonical, target, options)


def build(job: CompileJob) -> pipeline.Build:
    return pipeline.build(job.canonical, job.target, job.options)


def assembly(artifact: bytes) -> str:
    return pipeline.assembly(Artifact(artifact))


def _unwrap(request: CompileRequest) -> tuple[Mapping[str, Any] | str | bytes, str | None, Options]:
    """The module, target and options. The bytes alone tell the body's form, so their digest can stand for them."""
    document = _parse_if_json(request.body)
    if not isinstance(document, dict) or (document and not document.keys() & _ENVELOPE_FIELDS):
        return document, request.target, request.options

    if "module" not in document:
        raise MalformedModule('the body has no "module"')
    if unknown := sorted(document.keys() - _ENVELOPE_FIELDS):
        raise InvalidRequest(f"unknown field {unknown[0]!r}; the body's fields are module, target and options")
    module, target, options = document["module"], document.get("target"), document.get("options")
    if not isinstance(module, dict | str):
        raise MalformedModule('"module" must be an HloModuleProto as a JSON object, or HLO text as a string')
    if not isinstance(target, str | None):
        raise InvalidRequest('"target" must be a string')
    if not isinstance(options, dict | None):
        raise InvalidRequest('"options" must be an object')
    if target is None:
        target = request.target
    elif request.target is not None and targets.resolve(request.target) != targets.resolve(target):
        raise InvalidRequest(f"the query names the target {request.target!r}, but the body {target!r}")
    return module, target, Options.parse(asdict(request.options) | (options or {}))


def _parse_if_json(body: bytes) -> Any:
    encoding = json.detect_encoding(body)
    text = body if encoding == "utf-8" else body.decode(encoding, errors="replace").encode()
    if _JSON_START.match(text):
        # A binary proto can begin like JSON. The compiler's reader tells them apart, and places the error in bad JSON.
        with suppress(MalformedModule):
            return parse_json(text)
    return body
