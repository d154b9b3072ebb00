"""Names a module that JAX dumped, much as `hlokiln.enable` would have named it, from the dump's debug info.

JAX locates each operation by the user's Python stack, without JAX's own frames. If the function that was compiled has
no frame there, it is one of JAX's own: an eager operation, or something like a `scan` around the user's code.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from hlokiln.names import EAGER_OPERATIONS

_LARGEST_EAGER_OPERATION = 200
"""In operations."""
_MODULE = re.compile(r"(?m)^module @(?:jit_)?([\w.$-]+)")
_ALIAS = re.compile(r"(?m)^(#loc\d*) = loc\((.*)\)$")
_REFERENCE = re.compile(r"#loc\d*")
# The first function is `main`. Its `return` is located at the call of the function that was compiled.
_RETURN = re.compile(r"(?m)^    return\b.* loc\((#loc\d*)\)$")
_CALL = re.compile(r'"jit\(([^"/]*)\)"(?:\(#loc\d*\))?')
_FRAME = re.compile(r'"(?:[^"]*\.)?([^".]*)"\((#loc\d*)\)')
_LINE = re.compile(r'"([^"]*)":(\d+).*')


def name_in_dump(text: str) -> str:
    """Return a function's name, a place such as `lambda at train.py:12`, or the name that eager operations share."""
    locations = dict(_ALIAS.findall(text))
    returned = _RETURN.search(text)
    call = _CALL.fullmatch(locations.get(returned[1], "")) if returned else None
    if not (returned and call):
        module = _MODULE.search(text)
        return module[1] if module else "jit"
    function = call[1]
    callers = list(_reachable(returned[1], locations))
    # Each frame is a function's name around the alias of a line.
    frames = {
        alias: (frame[1], f"{PurePath(line[1]).name}:{line[2]}")
        for alias, each in locations.items()
        if (frame := _FRAME.fullmatch(each)) and (line := _LINE.fullmatch(locations.get(frame[2], "")))
    }
    if own := [place for alias, (name, place) in frames.items() if name == function and alias not in callers]:
        return f"{function.strip('<>')} at {own[0]}" if function.startswith("<") else function
    if len(re.findall(r"(?m)^ +%", text)) <= _LARGEST_EAGER_OPERATION:
        return EAGER_OPERATIONS
    return next((f"{function} at {frames[alias][1]}" for alias in callers if alias in frames), function)


def _reachable(start: str, locations: Mapping[str, str]) -> Iterator[str]:
    """Yield the aliases that a location is made of, with the innermost frame first."""
    pending, seen = [start], set()
    while pending:
        if (alias := pending.pop()) not in seen:
            seen.add(alias)
            yield alias
            pending += reversed(_REFERENCE.findall(locations.get(alias, "")))
