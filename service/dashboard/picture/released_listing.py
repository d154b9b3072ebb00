"""A migration: the outline of an artifact that was compiled before artifacts held one.

Such an artifact describes its plan only in the listing `optimized-hlo`. Compiling its module again would not do, since
today's compiler may choose another plan. So this file reads the listing as those releases printed it. It is frozen
with them, and does not follow changes to emitters/planning/listing.py.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from hlokiln.format.outline import KernelOutline, Outline, Place, StepOutline

_INSTRUCTION = re.compile(r"  (?P<name>%[pv]\d+) = (?P<shape>\(.*?\)|\S+) (?P<opcode>[\w-]+)\(")
_LAUNCH = re.compile(r"(?P<writes>.*?) ?= (?P<kernel>\S+)\((?P<reads>.*)\)")
_NO_WORK = {"constant", "get-tuple-element", "parameter"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}

_Lines = Iterator[tuple[int, str]]


def to_outline(listing: str) -> Outline:
    """Return the outline of the plan that a released listing describes."""
    lines, kernels = enumerate(listing.splitlines(), 1), {}
    for number, line in lines:
        if line.startswith("ENTRY"):
            break
        if line.endswith(" {"):
            name = line.removesuffix(" {")
            kernels[name] = _read_kernel(name, number, lines)
    return Outline(kernels, _read_steps(lines))


def _read_kernel(name: str, first_line: int, lines: _Lines) -> KernelOutline:
    """Read a kernel's instructions, up to and including the line that lists its outputs."""
    shapes, staged, unmarked = {}, defaultdict[int, Counter[str]](Counter), Counter[str]()
    while instruction := _INSTRUCTION.match(line := next(lines)[1]):
        shapes[instruction["name"]], opcode = instruction["shape"], instruction["opcode"]
        if opcode not in _NO_WORK:
            unmarked[" ".join([opcode, *re.findall(r"to_apply=(?!nested)([\w-]+)", line)])] += 1
        # Only a stage's results are marked, and each follows the operations that were inlined into it.
        if mark := re.search(r" // stage (\d+)", line):
            staged[int(mark[1])] += unmarked
            unmarked = Counter()
    stages = [staged[number] for number in sorted(staged)] or [unmarked]  # A kernel of one stage has no marks.
    hero = name.rpartition("_fusion")[0]
    outputs = [shapes[value] for value in re.findall(r"%[pv]\d+", line)]
    return KernelOutline(hero, stages, outputs, hero in _IN_PLACE, first_line)


def _read_steps(lines: _Lines) -> tuple[StepOutline, ...]:
    """Read steps up to and including the brace that closes them."""
    steps: list[StepOutline] = []
    while (line := next(lines)[1].strip()) != "}":
        if launch := _LAUNCH.fullmatch(line):
            steps.append(StepOutline("launch", launch["kernel"], _places(launch["reads"]), _places(launch["writes"])))
            continue
        # Each body of a loop or a conditional is printed as a block of its own.
        if line.startswith(("while", "branch 0 ")):
            steps.append(StepOutline("while" if line.startswith("while") else "conditional"))
        steps[-1] = replace(steps[-1], reads=_places(line), bodies=(*steps[-1].bodies, _read_steps(lines)))
    return tuple(steps)


def _places(text: str) -> tuple[Place, ...]:
    return tuple(Place(space, int(number)) for space, number in re.findall(r"(\w+)[.+](\d+)", text))
