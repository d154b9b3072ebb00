"""An artifact's listings, a page at a time, so that one of any length is quick to show."""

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
_HEADINGS = {
    "hlo": r"(?:ENTRY )?%(\S+) \{",
    "optimized-hlo": r"(?:ENTRY )?(\S+) \{",
    "llvm": r"define .*?@([^(]+)\(",
    "asm": r"([A-Za-z_][\w.]*):|.*\.(?:entry|func) (?:\(.*?\) )?([\w$]+)\(",
}


@dataclass(frozen=True)
class Excerpt:
    lines: list[tuple[int, Markup]]
    """One page, or with a search the lines that match; each with its number."""
    total: int
    """The lines of the whole listing, or all that match."""
    headings: list[tuple[int, str]]
    """Where each function or computation begins."""
    previous_page: int | None
    next_page: int | None


def titles(target: str) -> dict[str, str]:
    machine_code = "PTX" if target in COMPUTE_CAPABILITIES else "Assembly"
    return {"hlo": "HLO", "optimized-hlo": "Optimised HLO", "llvm": "LLVM IR", "asm": machine_code}


async def text(request: Request, artifact: Artifact, part: str) -> str:
    if part not in _HEADINGS:
        raise HTTPException(404, f"there is no listing {part!r}; the listings are {', '.join(_HEADINGS)}")
    return await node_of(request).listings.text(artifact, part)


async def excerpt(request: Request, artifact: Artifact, part: str, line: int, find: str) -> Excerpt:
    """The page that holds a line. With `find`, the matches from that line on."""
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
        lines=[(number, marked + _remainder(each)) for (number, each), marked in zip(page, html)],
        total=len(chosen),
        headings=headings[:_MOST_HEADINGS],
        previous_page=chosen[start - PAGE_LINES][0] if start else None,
        next_page=chosen[start + PAGE_LINES][0] if start + PAGE_LINES < len(chosen) else None,
    )


def _remainder(line: str) -> Markup:
    cut = len(line) - _LONGEST_LINE
    return Markup('<span class="c"> … and {:,} more characters</span>').format(cut) if cut > 0 else Markup()
