"""An artifact's kernels and launches, read back from the listing that emitters/passes/listing.py prints.

The listing is the source, rather than a section of its own, so that a compile pays nothing for the dashboard.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

_INSTRUCTION = re.compile(r"  (?P<name>%[pv]\d+) = (?P<shape>\(.*?\)|\S+) (?P<opcode>[\w-]+)\(")
_LAUNCH = re.compile(r"(?P<outputs>.*?) ?= (?P<kernel>\S+)\((?P<inputs>.*)\)")
_PLACE = re.compile(r"\w+[.+]\d+")
_BOOKKEEPING = {"parameter", "constant", "get-tuple-element"}
_VIEWS = {"broadcast", "reshape"}

Writers = dict[str, set["Launch"]]
"""For each place in memory, the launches that may have been the last to write it."""


@dataclass(eq=False)
class Kernel:
    name: str
    line: int
    stages: list[Counter[str]]
    """The operations that were fused into each."""
    parameters: int
    shapes: list[str]

    @property
    def hero(self) -> str:
        return self.name.rpartition("_fusion")[0]


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    sources: set["Launch"]
    """The launches whose values it reads. Inside a loop, those of the first turn."""
    parameters: list[int]
    results: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Block:
    title: str
    steps: list["Launch | Block"]


def read(listing: str) -> list[Launch | Block]:
    lines, kernels = enumerate(listing.splitlines(), 1), {}
    for number, line in lines:
        if line.startswith("ENTRY"):
            break
        if line.endswith(" {"):
            kernels[line[:-2]] = _kernel(line[:-2], number, lines)
    writers: Writers = {}
    steps = _steps(lines, kernels, writers)
    # A result's memory also holds other values before its own.
    for place, launches in writers.items():
        for launch in launches:
            launch.results += _numbers("result", [place])
    return steps


def _kernel(name: str, number: int, lines: Iterator[tuple[int, str]]) -> Kernel:
    shapes, staged, pending = {}, defaultdict[int, Counter[str]](Counter), Counter[str]()
    while instruction := _INSTRUCTION.match(line := next(lines)[1]):
        shapes[instruction["name"]], opcode = instruction["shape"], instruction["opcode"]
        if opcode not in _BOOKKEEPING:
            operator = re.search(r"to_apply=(?!nested)([\w-]+)", line)
            pending[f"{opcode} {operator[1]}" if operator else opcode] += 1
        # Only a stage's results are marked, and each follows the operations that were fused into it.
        if mark := re.search(r" // stage (\d+)", line):
            staged[int(mark[1])] += pending
            pending = Counter()
    stages = [_without_views(stage) for stage in [*map(staged.get, sorted(staged)), pending] if stage]
    parameters = sum(value.startswith("%p") for value in shapes)
    return Kernel(name, number, stages, parameters, [shapes[value] for value in re.findall(r"%[pv]\d+", line)])


def _without_views(operations: Counter[str]) -> Counter[str]:
    """Views cost no instructions, so they are worth showing only where there is nothing else."""
    return Counter({opcode: count for opcode, count in operations.items() if opcode not in _VIEWS}) or operations


def _steps(lines: Iterator[tuple[int, str]], kernels: dict[str, Kernel], writers: Writers) -> list[Launch | Block]:
    steps: list[Launch | Block] = []
    before_branches: Writers = {}
    while (line := next(lines)[1].strip()) != "}":
        if launch := _LAUNCH.fullmatch(line):
            inputs, outputs = _PLACE.findall(launch["inputs"]), _PLACE.findall(launch["outputs"])
            steps.append(_launch(kernels[launch["kernel"]], inputs, outputs, writers))
        elif branch := re.match(r"branch (\d+)", line):
            if is_first := branch[1] == "0":
                before_branches = dict(writers)
            own = dict(before_branches)
            steps.append(Block(branch[0], _steps(lines, kernels, own)))
            writers |= own if is_first else {place: own[place] | writers.get(place, set()) for place in own}
        else:
            steps.append(Block(line.split()[0], _steps(lines, kernels, writers)))
    return steps


def _launch(kernel: Kernel, inputs: list[str], outputs: list[str], writers: Writers) -> Launch:
    updates_in_place = kernel.parameters > len(inputs)
    read = inputs + outputs * updates_in_place
    sources = {source for place in read for source in writers.get(place, ())}
    launch = Launch(kernel, sources, _numbers("parameter", [place for place in read if place not in writers]))
    writers |= {place: {launch} for place in outputs}
    return launch


def _numbers(space: str, places: list[str]) -> list[int]:
    return sorted({int(place.partition(".")[2]) for place in places if place.startswith(space)})
