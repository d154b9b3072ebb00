"""Finds the place of a module's error in the text that was sent, so that the playground can mark it."""

import itertools
import re
from typing import NamedTuple

from emitters import pipeline
from emitters.hlo import readers
from emitters.hlo.readers import places
from emitters.hlo.readers.scanner import Span
from hlokiln.errors import ModuleError
from hlokiln.format import targets
from service.compile import work
from service.compile.job import CompileRequest

_CONTEXT_LINES = 2
_CONTEXT_COLUMNS = 120
_MODULE_STRING = re.compile(r'"module"\s*:\s*"(?:\\ufeff|\ufeff)?')
# What stands in a JSON string for one character of the text that a reader sees.
_SPELLING = re.compile(r"\\r\\n|\\u[dD][89abAB]..\\u....|\\u....|\\.|.")


class ErrorLocation(NamedTuple):
    """The start of an error, counted from 1. Stored drafts hold these fields by position, so none can be added."""

    line: int
    column: int
    excerpt: list[tuple[int, str]]
    """The lines around the error, each with its number. Long lines are cut to the part around the column."""
    indent: str
    """The whitespace that puts a caret under the column in the excerpt."""


def locate(request: CompileRequest) -> tuple[ErrorLocation, int] | None:
    """Return where the error in a request's text starts and its length, or None if it has no place in that text.

    This reads the module again, so it runs in a parser process.
    """
    if readers.is_binary(request.body):
        return None
    text, (module, target, options) = readers.as_text(request.body), work.unwrap(request)
    try:
        pipeline.identify(module, targets.resolve(target or "host"), options)
        return None
    except ModuleError as error:
        if isinstance(module, str):
            span = _in_envelope(places.span_of(error, readers.as_text(module)), text)
        else:
            span = places.span_of(error, text)
    return (_location(span[0], text), span[1] - span[0]) if span else None


def _in_envelope(span: Span | None, envelope: str) -> Span | None:
    """Return where a span of a module's text lies in the JSON request that holds this text as a string."""
    opening = _MODULE_STRING.search(envelope)
    if not (span and opening):
        return None
    start, end = (next(itertools.islice(_SPELLING.finditer(envelope, opening.end()), n, None)) for n in span)
    return start.start(), end.start()


def _location(offset: int, text: str) -> ErrorLocation:
    lines, line, column = text.split("\n"), text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    left = column - _CONTEXT_COLUMNS // 2 if column > _CONTEXT_COLUMNS else 0
    numbers = range(max(line - _CONTEXT_LINES, 1), min(line + _CONTEXT_LINES, len(lines)) + 1)
    excerpt = [(number, lines[number - 1][left : left + 2 * _CONTEXT_COLUMNS].rstrip()) for number in numbers]
    return ErrorLocation(line, column, excerpt, re.sub(r"\S", " ", lines[line - 1][left : column - 1]))
