"""Renders the Jinja templates, and gives them filters for numbers and times. Jinja escapes every value."""

import hashlib
import time
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlencode

import humanize
import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from emitters.options import Options
from hlokiln.format.targets import TARGETS
from service.common.naming import array_type
from service.compile import work


def render(request: Request, template: str, **values: object) -> HTMLResponse:
    """Return the page that templates/`template`.html makes of the values."""
    page = _TEMPLATES.get_template(f"{template}.html")
    return HTMLResponse(page.render(values, request=request, here=partial(_here, request)))


def _here(request: Request, **changes: object) -> str:
    """Return the current URL with some query parameters changed. A parameter that is empty or None is left out."""
    query = urlencode({name: value for name, value in {**request.query_params, **changes}.items() if value})
    return f"{request.url.path}?{query}".removesuffix("?")


def _duration(seconds: float) -> str:
    if seconds < 60:
        return humanize.metric(seconds, "s") if seconds else "0 s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def _age(moment: float) -> float:
    return max(time.time() - moment, 0)  # The moment may come from a node whose clock is ahead.


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("service.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"TARGETS": TARGETS, "COMPILER": work.COMPILER, "DEFAULT_OPTIONS": vars(Options())}
_TEMPLATES.filters |= {
    "age": _age,
    "ago": lambda moment: humanize.naturaltime(_age(moment)),
    "array_type": array_type,
    "bytes": lambda size: humanize.naturalsize(size, binary=True).replace("Bytes", "B"),
    "duration": _duration,
    "fingerprint": lambda value: hashlib.sha256(repr(value).encode()).hexdigest()[:16],
    "number": "{:,}".format,
    "utc": lambda moment: datetime.fromtimestamp(moment, UTC).isoformat(" ", "seconds"),
}
