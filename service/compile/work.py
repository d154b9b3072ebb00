"""The functions that run in parser and worker processes. Only they read a module, so the event loop never does."""

import gc
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from emitters import pipeline
from emitters.fingerprint import compiler_fingerprint
from emitters.hlo import canonical
from emitters.hlo.printer import print_module
from emitters.hlo.readers.from_json import parse_json
from emitters.kernel import codegen
from emitters.options import Options
from hlokiln.errors import InvalidRequest, MalformedModule
from hlokiln.format import targets
from hlokiln.runtime.artifact import Artifact
from service.cache.kernels.sharing import KernelReader, Location
from service.compile.job import CompileJob, CompileRequest

# The fingerprint is computed on import, so that it describes the code that is loaded. After an upgrade in place, a
# newly forked worker still runs the old code, and must not hash the new files.
COMPILER = compiler_fingerprint()

_ENVELOPE_FIELDS = {"module", "target", "options"}
_JSON_START = re.compile(rb'\s*[{"]')
_NAME_LENGTH = 256


def prepare_parser() -> None:
    pipeline.warm_up_readers()
    _settle_collector()


def prepare_worker(kernels: Location | None) -> None:
    if kernels:
        KernelReader(kernels)([COMPILER])  # The first lookup connects.
    codegen.reserve()
    pipeline.warm_up()
    _settle_collector()


def _settle_collector() -> None:
    # A compile allocates many objects but few cycles, so at the default thresholds the collector would mostly waste
    # time.
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)


def identify(request: CompileRequest) -> CompileJob:
    """Parse and verify the request's module, and return the job that would compile it."""
    module, target, options = unwrap(request)
    target = targets.resolve("host" if target is None else target)
    identity = pipeline.identify(module, target, options)
    name = request.name or identity.name[:_NAME_LENGTH]
    return CompileJob(identity.key, name, identity.canonical, target, options)


def build(kernels: Location | None, threads: int, job: CompileJob) -> tuple[pipeline.Build, list[str]]:
    """Compile the job's module. Also return the keys of the units that were found in the kernel cache."""
    reader = KernelReader(kernels) if kernels else None
    return pipeline.build(job.canonical, job.target, job.options, reader, threads), reader.found if reader else []


def comes_through_parser(job: CompileJob) -> bool:
    """Return whether the job's module is one that a request could have made. `build` assumes that it is."""
    try:
        text = print_module(canonical.decode(job.canonical))
        return pipeline.identify(text, job.target, job.options).key == job.key
    except Exception:  # The decoder and the printer expect a verified module, and may fail in any way on another.
        return False


def assembly(artifact: bytes) -> str:
    return pipeline.assembly(Artifact(artifact))


def settings_of(request: CompileRequest) -> tuple[str | None, Options]:
    """Return the target and the options that apply to a request, of which an envelope may name some."""
    _, target, options = unwrap(request)
    if target is not None:
        targets.resolve(target)  # This refuses an unknown target.
    return target, options


def unwrap(request: CompileRequest) -> tuple[Mapping[str, Any] | str | bytes, str | None, Options]:
    """Return the request's module, target and options, whether its body is a bare module or a JSON envelope.

    Only the body's bytes decide its form, never a header, so equal digests always mean equal requests.
    """
    document = _parse_if_json(request.body)
    if not isinstance(document, dict) or (document and not document.keys() & _ENVELOPE_FIELDS):
        return document, request.target, request.options

    if "module" not in document:
        raise MalformedModule('the body has no "module"')
    if unknown := sorted(document.keys() - _ENVELOPE_FIELDS):
        raise InvalidRequest(f"unknown field {unknown[0]!r}; the body's fields are module, target and options")
    module, target, options = document["module"], document.get("target"), document.get("options")
    if not isinstance(module, dict | str):
        raise MalformedModule(
            '"module" must be an HloModuleProto as a JSON object, or HLO or StableHLO text as a string'
        )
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
    """Return the parsed body if it is JSON, and otherwise the body itself."""
    encoding = json.detect_encoding(body)
    text = body if encoding == "utf-8" else body.decode(encoding, errors="replace").encode()
    if _JSON_START.match(text):
        # A binary proto can begin like JSON. If parsing fails, the compiler's reader gets the raw bytes: it recognises
        # a proto, and reports the position of the error in bad JSON.
        with suppress(MalformedModule):
            return parse_json(text)
    return body
