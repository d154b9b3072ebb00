"""Cuts an artifact's listings into highlighted pages, so that a listing of any length is quick to show."""

import asyncio
import re
from dataclasses import dataclass

from fastapi import Request
from markupsafe import Markup
from starlette.exceptions import HTTPException

from hlokiln.format.targets import COMPUTE_CAPABILITIES
from hlokiln.runtime.artifact import Artifact
from service.dashboard.listings import highlighting
from service.web.routing import node_of

PAGE_LINES = 1000
_LONGEST_LINE = 500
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
    """Return the page that holds `line`. With `find`, the pages hold only the lines that contain that text."""
    return await asyncio.to_thread(_excerpt, await text(request, artifact, part), part, artifact.target, line, find)


def _excerpt(listing: str, part: str, target: str, line: int, find: str) -> Excerpt:
    lines = list(enumerate(listing.splitlines(), 1))
    heading = re.compile(_HEADINGS[part])
    headings = [(number, match[match.lastindex or 0]) for number, each in lines if (match := heading.match(each))]
    chosen = [(number, each) for number, each in lines if find.lower() in each.lower()]
    position = min(sum(number < line for number, _ in chosen), max(len(chosen) - 1, 0))
    start = position - position % PAGE_LINES
    page = chosen[start : start + PAGE_LINES]
    html = highlighting.highlight([each[:_LONGEST_LINE] for _, each in page], highlighting.lexer(part, target))
    return Excerpt(
        lines=[(number, marked + _truncation_note(each)) for (number, each), marked in zip(page, html)],
        total=len(chosen),
        headings=headings[:_MOST_HEADINGS],
        previous_page=chosen[start - PAGE_LINES][0] if start else None,
        next_page=chosen[start + PAGE_LINES][0] if start + PAGE_LINES < len(chosen) else None,
    )


def _truncation_note(line: str) -> Markup:
    cut = len(line) - _LONGEST_LINE
    return Markup('<span class="c"> … and {:,} more characters</span>').format(cut) if cut > 0 else Markup()
