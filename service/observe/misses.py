"""Explains a cache miss, by comparing the new artifact with the previous one for a module of the same name."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from emitters.options import Options
from hlokiln.runtime.artifact import Artifact
from service.common.naming import array_type

_MOST_REASONS = 5
_QUOTED_LENGTH = 160


def explain(before: Artifact, now: Artifact) -> list[str]:
    """Return a few sentences that each name one difference between the two artifacts."""
    reasons = [*_interface_changes(before.manifest, now.manifest)]
    # If the shapes differ then almost every instruction does, so the instructions are not worth comparing.
    if not reasons:
        reasons += _body_changes(before.text("hlo"), now.text("hlo"))
    reasons += _setting_changes(before.manifest, now.manifest)
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more changes"]
    return reasons or ["the values of a large constant changed"]


def _setting_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    if before["target"] != now["target"]:
        yield f"the target was {before['target']}, is {now['target']}"
    # A release that did not have an option compiled as the option's default does.
    earlier = asdict(Options()) | before["options"]
    for name, value in now["options"].items():
        if earlier.get(name, value) != value:
            yield f"the option {name} was {str(earlier[name]).lower()}, is {str(value).lower()}"
    if before["compiler"] != now["compiler"]:
        yield f"the compiler's version was {before['compiler'][:12]}, is {now['compiler'][:12]}"


def _interface_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for side, noun in (("parameters", "parameter"), ("results", "result")):
        if len(before[side]) != len(now[side]):
            yield f"the number of {side} was {len(before[side])}, is {len(now[side])}"
            continue
        for number, (old, new) in enumerate(zip(before[side], now[side])):
            if (old["dtype"], old["shape"]) != (new["dtype"], new["shape"]):
                yield f"{noun} {number} was {array_type(old)}, is {array_type(new)}"


def _body_changes(before: str, now: str) -> Iterator[str]:
    """Describe the first line that differs between two HLO listings."""
    for old, new in itertools.zip_longest(before.splitlines(), now.splitlines(), fillvalue=""):
        if old != new:
            subject = "an instruction"
            if old.startswith("HloModule"):
                subject = "the layout or donation"
            elif " constant(" in old and " constant(" in new:
                subject = "a constant"
            yield f"{subject} was {_excerpt(old, new)}, is {_excerpt(new, old)}"
            return


def _excerpt(line: str, other: str) -> str:
    """Return the line to quote. A long line is cut to the part around its first difference from `other`."""
    line, other = (text.split(" = ", 1)[-1].strip() for text in (line, other))
    if len(line) <= _QUOTED_LENGTH:
        return line or "absent"
    same = next((position for position, pair in enumerate(zip(line, other)) if pair[0] != pair[1]), len(other))
    start = max(same - _QUOTED_LENGTH // 2, 0)
    return f"{'...' * bool(start)}{line[start : start + _QUOTED_LENGTH]}..."
