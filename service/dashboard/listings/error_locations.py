"""Where in a module's text an error is."""

import re
from typing import NamedTuple

_CONTEXT_LINES = 2
_CONTEXT_COLUMNS = 120


class Fault(NamedTuple):
    line: int
    column: int
    excerpt: list[tuple[int, str]]
    """The lines around it, each with its number. Long ones are cut to the part around its column."""
    indent: str
    """What sets a mark under the column, in the excerpt."""


def locate(message: str, text: str) -> Fault | None:
    """A reader's message has the line and column. The verifier's has only names, since it does not see the text."""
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
    return Fault(line, column, excerpt, re.sub(r"\S", " ", lines[line - 1][left : column - 1]))


def _definition(message: str, text: str) -> int | None:
    """Where the instruction that the message names is defined, in HLO text or in JSON."""
    names = re.search(r"instruction '([^']+)'(?: \(\S+\))?(?: in computation '([^']+)')?", message)
    if not names:
        return None
    instruction, computation = re.escape(names[1]), re.escape(names[2] or "")
    # An instruction's name need only be unique in its computation.
    head = re.search(rf'(?m)^[ \t]*(ENTRY\s+)?%?{computation}\s*[({{]|"name"\s*:\s*"{computation}"', text)
    definition = re.compile(rf'(?<![\w.%-])%?{instruction}\s*=\s*(\(|\w+\[)|"name"\s*:\s*"{instruction}"')
    found = definition.search(text, head.end() if head else 0) or definition.search(text)
    return found.start() if found else None
