"""Writes the result of each pass to a numbered file, so that a compile can be read, or compared, pass by pass."""

from collections.abc import Iterator
from pathlib import Path

from emitters.cpu.backend import CpuCode
from emitters.gpu.backend import GpuCode
from emitters.hlo.module import Computation, Module
from emitters.hlo.printer import Names, print_entry, print_module
from emitters.planning.listing import print_plan
from emitters.planning.plan import Plan, walk

_LARGEST_PRINTED_LITERAL = 256


class Dump:
    """The folder of one compile. It has a file for each pass's result, and `times.txt`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._times: list[str] = []

    def add(self, name: str, result: object, seconds: float) -> None:
        stem = f"{len(self._times)}-{name}"
        for suffix, text in _texts(result):
            (self._folder / f"{stem}{suffix}").write_text(text, encoding="utf-8")
        self._times.append(f"{stem:20}{1e3 * seconds:10.2f} ms\n")
        (self._folder / "times.txt").write_text("".join(self._times), encoding="utf-8")


def _texts(result: object) -> Iterator[tuple[str, str]]:
    """Yield the suffix and the contents of each file that shows a pass's result. Machine code has none."""
    match result:
        case Module():
            yield ".hlo", print_module(result, max_literal=_LARGEST_PRINTED_LITERAL)
        case Computation():
            yield ".hlo", print_entry(result, max_literal=_LARGEST_PRINTED_LITERAL)
        case Plan():
            yield ".txt", print_plan(result)
            yield "-not-fused.txt", _refusals(result)
        case CpuCode() | GpuCode():
            yield ".ll", result.listing()


def _refusals(plan: Plan) -> str:
    """Return a paragraph for each operation that reads another kernel's result, with the names of the last HLO dump."""
    names, paragraphs = Names(plan.entry), []
    for kernel in dict.fromkeys(step.kernel for step in walk(plan.steps)):
        for refusal in kernel.refusals:
            lines = [f"{names[refusal.producer]} -> {names[refusal.user]}"]
            lines.append(f"  The producer is not inlined, because {refusal.why_stored}.")
            lines.append(f"  The user is in another kernel, because {refusal.why_apart}.")
            paragraphs.append("\n".join(lines) + "\n")
    return "".join(paragraphs)
