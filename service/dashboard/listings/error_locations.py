"""Finds the place in a module's text that an error message refers to, so that the playground can mark it."""

import re
from typing import NamedTuple

_CONTEXT_LINES = 2
_CONTEXT_COLUMNS = 120


class ErrorLocation(NamedTuple):
    """The place of an error, counted from 1. Stored drafts hold these fields by position, so their order is fixed."""

    line: int
    column: int
    excerpt: list[tuple[int, str]]
    """The lines around the error, each with its number. Long lines are cut to the part around the column."""
    indent: str
    """The whitespace that puts a caret under the column in the excerpt."""


def locate(message: str, text: str) -> ErrorLocation | None:
    """Return the place that the message refers to, or None if the message names no place.

    A syntax error states its line and column. The verifier never sees the text, so its errors name an instruction and
    a computation, and the instruction's definition has to be searched for.
    """
    lines = text.split("\n")
    if place := re.match(r"line (\d+), column (\d+)", message):
        line, column = min(int(place[1]), len(lines)), int(place[2])
    elif (offset := _definition(message, text)) is not None:
        line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    else:
        return None
    left = column - _CONTEXT_COLUMNS // 2 if column > _CONTEXT_COLUMNS else 0
    numbers = range(max(line - _CONTEXT_LINES, 1), min(line + _CONTEXT_LINES, len(lines)) + 1)
    excerpt = [(number, lines[number - 1][left : left + 2 * _CONTEXT_COLUMNS].rstrip()) for number in numbers]
    return ErrorLocation(line, column, excerpt, re.sub(r"\S", " ", lines[line - 1][left : column - 1]))


def _definition(message: str, text: str) -> int | None:
    """Return the offset, in HLO text or JSON, of the definition of the instruction that the message names."""
    names = re.search(r"instruction '([^']+)'(?: \(\S+\))?(?: in computation '([^']+)')?", message)
    if not names:
        return None
    instruction, computation = re.escape(names[1]), re.escape(names[2] or "")
    # Two computations may use the same instruction name, so the search starts at the computation's head.
    head = re.search(rf'(?m)^[ \t]*(ENTRY\s+)?%?{computation}\s*[({{]|"name"\s*:\s*"{computation}"', text)
    definition = re.compile(rf'(?<![\w.%-])%?{instruction}\s*=\s*(\(|\w+\[)|"name"\s*:\s*"{instruction}"')
    found = definition.search(text, head.end() if head else 0) or definition.search(text)
    return found.start() if found else None
