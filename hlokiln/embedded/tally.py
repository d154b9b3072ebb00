"""Counts what hlokiln has done in this process, for `hlokiln.report()` and the summary at exit."""

import atexit
import functools
import logging
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlokiln.forks import PerProcess

_log = logging.getLogger("hlokiln")

_MOST_PLACES = 3
"""The most lines of the user's code that the summary gives for one reason."""
_MOST_CHECKS = 20
"""The most rows in the summary's table of functions that agreed with their peer."""


class Check(NamedTuple):
    """How one function's first call compared with the framework's own."""

    name: str
    difference: str | None
    """What differed by more than rounding, or None if nothing did."""
    seconds: float
    peer: str
    """What ran the function otherwise: XLA or PyTorch."""
    peer_seconds: float


@dataclass
class _Tally:
    compiled: int = 0
    hits: int = 0
    deferred: int = 0
    seconds: float = 0.0
    handed_back: dict[str, Counter[str]] = field(default_factory=dict)
    """For each reason, how many modules were handed back from each place in the user's code."""
    checks: list[Check] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


_tally = PerProcess(_Tally)


def count_module(was_compiled: bool, seconds: float) -> None:
    tally = _tally.get()
    with tally.lock:
        tally.compiled += was_compiled
        tally.hits += not was_compiled
        tally.seconds += seconds


def count_handed_back(reason: str, place: str, peer: str) -> None:
    """Count a module or an operator that goes to the framework's `peer`, and warn the first time for each reason."""
    tally = _tally.get()
    with tally.lock:
        is_new = reason not in tally.handed_back
        tally.handed_back.setdefault(reason, Counter())[place] += 1
    if is_new:
        _log.warning("hlokiln leaves %s to %s: %s", place, peer, reason)


def count_deferred() -> None:
    tally = _tally.get()
    with tally.lock:
        tally.deferred += 1


def count_check(check: Check) -> None:
    _tally.get().checks.append(check)
    if check.difference:
        _log.warning("hlokiln and %s disagree on %s: %s", check.peer, check.name, check.difference)


def report() -> dict[str, Any]:
    """Return what hlokiln has done in this process, under `enable` and `torch.compile`.

    `compiled` counts the modules that were built, here or by the service, and `hits` those that were found in a cache.
    `seconds` is the time that both took. `handed_back` counts the modules that went to XLA and the operators that went
    to PyTorch, by the reason. `deferred` counts the calls that ran in PyTorch because their shape had not yet proved
    worth compiling. `checks` has an entry for each function that `HLOKILN_CHECK` compared.
    """
    tally = _tally.get()
    with tally.lock:
        return {
            "compiled": tally.compiled,
            "hits": tally.hits,
            "handed_back": {reason: places.total() for reason, places in tally.handed_back.items()},
            "deferred": tally.deferred,
            "seconds": tally.seconds,
            "checks": [check._asdict() for check in tally.checks],
        }


@functools.cache
def print_summary_at_exit() -> None:
    atexit.register(lambda: print(summary(), file=sys.stderr))


def summary() -> str:
    tally = _tally.get()
    handed_back = sum(places.total() for places in tally.handed_back.values())
    lines = [
        f"hlokiln: {tally.compiled} compiled, {tally.hits} hits, {handed_back} handed back; "
        f"{tally.seconds:.2f} s spent compiling and loading"
    ]
    if tally.deferred:
        lines.append(f"  {tally.deferred} calls ran in PyTorch, with shapes that were not yet worth compiling")
    for reason, places in tally.handed_back.items():
        lines.append(f"  handed back: {reason}")
        lines += [f"    {count} from {place}" for place, count in places.most_common(_MOST_PLACES)]
    return "\n".join(lines + _check_table(tally.checks))


def _check_table(checks: list[Check]) -> list[str]:
    """Return a row for each function that differed, and for those of the others that take their peer longest."""
    if not checks:
        return []
    different = [check for check in checks if check.difference]
    same = sorted((check for check in checks if not check.difference), key=lambda check: -check.peer_seconds)
    peer = " or ".join(sorted({check.peer for check in checks}))
    lines = [f"hlokiln: {len(checks)} functions checked against {peer}, {len(different)} differ"]
    lines.append(f"  {'function':40}{'hlokiln':>12}{peer:>12}{'ratio':>8}")
    for check in [*different, *same[:_MOST_CHECKS]]:
        times = f"{1e3 * check.seconds:9.3f} ms{1e3 * check.peer_seconds:9.3f} ms"
        ratio = f"{check.peer_seconds / check.seconds:7.2f}x"
        lines.append(f"  {check.name:40}{times}{ratio}  {check.difference or 'same'}")
    return lines
