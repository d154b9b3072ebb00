"""Finds the text that a refusal is about, for a tool that marks it.

A reader that refuses a text knows the line and the column. The resolver and the verifier see only the graph, so their
refusals name an instruction, and its definition is looked up here.
"""

import re

from emitters.hlo.readers import is_hlo_text, is_json
from emitters.hlo.readers.from_text import definitions
from emitters.hlo.readers.scanner import Span
from hlokiln.errors import GraphPlace, ModuleError, TextPlace

_TOKEN = re.compile(r'"[^"\n]*"|[%@#!^]?[\w.$-]+|\S?')


def span_of(error: ModuleError, text: str) -> Span | None:
    """Return the part of `text` that `error` blames, if it blames one. `text` is what `readers.as_text` returns."""
    place = error.place
    if isinstance(place, TextPlace):
        *before, line = text.split("\n", place.line)[: place.line]
        start = sum(len(each) + 1 for each in before) + min(place.column - 1, len(line))
        token = _TOKEN.match(text, start)
        assert token
        return start, token.end() if place.length is None else start + place.length
    if place and is_json(text):
        return _in_json(place, text)
    # StableHLO's operations get their names only when they are converted, so those names are not in its text.
    return _in_hlo_text(place, text) if place and is_hlo_text(text) else None


def _in_hlo_text(place: GraphPlace, text: str) -> Span | None:
    definition = definitions(text).get((place.computation, place.instruction))
    if definition is None:
        return None
    start, operation, end = definition
    if place.word and (found := _word(place.word).search(text, operation, end)):
        return found.span()
    shape = text[start:operation].rstrip()
    return (start, start + len(shape)) if place.is_shape and shape else (operation, end)


def _word(word: str) -> re.Pattern[str]:
    """Return a pattern for a name where it is used, and so not as an opcode."""
    return re.compile(rf"(?<![\w.%-])%?{re.escape(word)}(?![\w.(-])")


def _in_json(place: GraphPlace, text: str) -> Span | None:
    """Return the span of the instruction's name, or else of the computation's."""
    # Two computations may use the same instruction name, so the search starts at the computation's.
    head = _name_field(place.computation).search(text) if place.computation else None
    if not place.instruction:
        return head.span(1) if head else None
    name = _name_field(place.instruction)
    found = name.search(text, head.end() if head else 0) or name.search(text)
    return found.span(1) if found else None


def _name_field(name: str) -> re.Pattern[str]:
    return re.compile(rf'"name"\s*:\s*("{re.escape(name)}")')
