"""Cuts an artifact's listings into highlighted pages, so that a listing of any length is quick to show."""

import asyncio
import re
from dataclasses import dataclass
from typing import NamedTuple

from fastapi import Request
from markupsafe import Markup
from starlette.exceptions import HTTPException

from hlokiln.format.targets import COMPUTE_CAPABILITIES
from hlokiln.runtime.artifact import Artifact
from service.dashboard.listings import highlighting
from service.web.routing import node_of

PAGE_LINES = 1000
_LONGEST_LINE = 500
_BEFORE_MATCH = 30
_MOST_HEADINGS = 2000
# For each listing, the form of a line that begins a function or a computation. The menu "Go to" lists these lines.
_HEADINGS = {
    "hlo": r"(?:ENTRY )?%(\S+) \{",
    "optimized-hlo": r"(?:ENTRY )?(\S+) \{",
    "llvm": r"define .*?@([^(]+)\(",
    "asm": r"([A-Za-z_][\w.]*):|.*\.(?:entry|func) (?:\(.*?\) )?([\w$]+)\(",
}


@dataclass(frozen=True)
class Excerpt:
    """One page of a listing, or of the lines that match a search."""

    lines: list[tuple[int, Markup]]
    """Each line's number in the listing, and its HTML."""
    total: int
    """The number of lines on all pages."""
    headings: list[tuple[int, str]]
    """The first line and the name of each function or computation in the whole listing."""
    previous_page: int | None
    """The number of the previous page's first line, if there is such a page."""
    next_page: int | None


class _Cut(NamedTuple):
    """The part of a line that is shown, between the notes on what is left out."""

    before: Markup
    text: str
    after: Markup


def titles(target: str) -> dict[str, str]:
    """Return the title of each listing's tab, by the listing's name in URLs."""
    machine_code = "PTX" if target in COMPUTE_CAPABILITIES else "Assembly"
    return {"hlo": "HLO", "optimized-hlo": "Optimised HLO", "llvm": "LLVM IR", "asm": machine_code}


async def text(request: Request, artifact: Artifact, part: str) -> str:
    """Return the whole listing that is named `part`."""
    if part not in _HEADINGS:
        raise HTTPException(404, f"there is no listing {part!r}; the listings are {', '.join(_HEADINGS)}")
    return await node_of(request).listings.text(artifact, part)


async def excerpt(request: Request, artifact: Artifact, part: str, line: int, find: str) -> Excerpt:
    """Return the page that holds `line`.

    With `find`, the pages hold only the lines that contain that text. Case is ignored, and all white space is alike.
    """
    return await asyncio.to_thread(_excerpt, await text(request, artifact, part), part, artifact.target, line, find)


async def first_line(request: Request, artifact: Artifact, part: str, name: str) -> int:
    """Return the number of the line that begins the function or the computation of this name."""
    headings = await asyncio.to_thread(_headings, await text(request, artifact, part), part)
    for number, heading in headings:
        if heading == name:
            return number
    raise HTTPException(404, f"the listing has no function {name!r}")


def _headings(listing: str, part: str) -> list[tuple[int, str]]:
    matches = enumerate(map(re.compile(_HEADINGS[part]).match, listing.splitlines()), 1)
    return [(number, match[match.lastindex or 0]) for number, match in matches if match]


def _excerpt(listing: str, part: str, target: str, line: int, find: str) -> Excerpt:
    sought = re.compile(r"\s+".join(map(re.escape, find.split())), re.IGNORECASE)
    chosen = [(number, match) for number, match in enumerate(map(sought.search, listing.splitlines()), 1) if match]
    position = min(sum(number < line for number, _ in chosen), max(len(chosen) - 1, 0))
    start = position - position % PAGE_LINES
    page = chosen[start : start + PAGE_LINES]
    cuts = [_cut(match) for _, match in page]
    html = highlighting.highlight([cut.text for cut in cuts], highlighting.lexer(part, target))
    return Excerpt(
        lines=[(number, cut.before + marked + cut.after) for (number, _), cut, marked in zip(page, cuts, html)],
        total=len(chosen),
        headings=_headings(listing, part)[:_MOST_HEADINGS],
        previous_page=chosen[start - PAGE_LINES][0] if start else None,
        next_page=chosen[start + PAGE_LINES][0] if start + PAGE_LINES < len(chosen) else None,
    )


def _cut(match: re.Match[str]) -> _Cut:
    """Return the start of the match's line or, if that would not show the match, the part from just before it."""
    start = max(match.start() - _BEFORE_MATCH, 0) if match.end() > _LONGEST_LINE else 0
    stop = max(start + _LONGEST_LINE, match.end())
    rest = len(match.string) - stop
    before = Markup('<span class="c">{:,} characters … </span>').format(start) if start else Markup()
    after = Markup('<span class="c"> … and {:,} more characters</span>').format(rest) if rest > 0 else Markup()
    return _Cut(before, match.string[start:stop], after)
