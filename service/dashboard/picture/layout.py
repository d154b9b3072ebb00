"""Arranges a plan as a picture: a row for each step, beside vertical lanes that carry values down to their readers.

A run of steps that repeats, like the layers of a transformer, is drawn once.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlokiln.format.outline import Outline
from service.dashboard.picture import dataflow
from service.dashboard.picture.dataflow import Trace, TracedBody, TracedStep

_MOST_ROWS = 400
_LONGEST_PERIOD = 200
_FEWEST_FOLDED = 4
"""A repeated run is folded only if that hides at least this many steps."""
_LANE_PITCH_PIXELS = 14
_ALL_LANES_PIXELS = 168
_VIEWS = {"broadcast", "reshape"}
_HEROES_BY_KIND = {
    "product": ("attention", "attention-gradient", "matmul"),
    "reduction": ("reduce", "reduce-window", "prefix-scan"),
    "sorting": ("sort", "topk"),
    "movement": (
        *("broadcast", "concatenate", "copy", "dynamic-slice", "dynamic-update-slice", "gather", "iota"),
        *("pad", "reshape", "reverse", "scatter", "slice", "transpose"),
    ),
}


class Wire(NamedTuple):
    """A line that carries one step's values down a lane. It has the colour of that step's kind."""

    lane: int
    kind: str


@dataclass
class Row:
    """One row of the picture. It has either a step, or the title of a loop, a branch or a repeated run."""

    depth: int
    """How many loops, branches and repeated runs enclose the row."""
    step: TracedStep | None = None
    title: str = ""
    later_results: list[int] = field(default_factory=list)
    """The module's results that come from the step's repeats, which are not drawn."""
    lane: int = 0
    """The lane in which the step's dot is drawn and its wire starts."""
    passing: list[Wire] = field(default_factory=list)
    """The wires from earlier rows that go on to later rows."""
    arriving: list[Wire] = field(default_factory=list)
    """The wires that the step reads."""
    is_read: bool = False
    """Whether a later row reads the step's values."""

    @property
    def kind(self) -> str:
        """The family of the step's kernel, which decides its colour."""
        if not (self.step and self.step.kernel):
            return "other"
        hero = self.step.kernel.hero
        return next((kind for kind, heroes in _HEROES_BY_KIND.items() if hero in heroes), "elementwise")

    @property
    def stages(self) -> list[Mapping[str, int]]:
        """The operations to show for each stage. Views cost nothing, so they show only where there is nothing else."""
        stages = self.step.kernel.stages if self.step and self.step.kernel else ()
        return [{name: n for name, n in stage.items() if name not in _VIEWS} or stage for stage in stages if stage]


@dataclass
class Picture:
    """The rows to draw, and the totals for the whole plan."""

    rows: list[Row]
    rows_left_out: int
    lanes: int
    kernels: int
    launches: int

    @property
    def pitch(self) -> float:
        """The distance between two lanes, in pixels. Many lanes are drawn closer together."""
        return round(min(_LANE_PITCH_PIXELS, _ALL_LANES_PIXELS / self.lanes), 2)


def arrange(outline: Outline) -> Picture:
    """Return the picture of an outline."""
    drawn_as: dict[TracedStep, TracedStep] = {}
    every_row = list(_rows(dataflow.trace(outline), 0, drawn_as))
    rows = every_row[:_MOST_ROWS]
    lanes = _route_wires(rows, drawn_as)
    steps = [*(row.step for row in every_row if row.step), *drawn_as]
    launches = sum(step.kernel is not None for step in steps)
    return Picture(rows, len(every_row) - len(rows), lanes, len(outline.kernels), launches)


def _rows(steps: Trace, depth: int, drawn_as: dict[TracedStep, TracedStep]) -> Iterator[Row]:
    """Yield the rows for the steps. `drawn_as` gains each hidden repeat, with the step that is drawn in its place."""
    names = [step.name if isinstance(step, TracedStep) else step for step in steps]  # A body equals only itself.
    start = 0
    while start < len(steps):
        step, (period, count) = steps[start], _repetition(names, start)
        if count > 1:
            run = [each for each in steps[start : start + period * count] if isinstance(each, TracedStep)]
            drawn_as |= zip(run[period:], itertools.cycle(run[:period]))
            yield Row(depth, title=f"{count} times, of which this is the first")
            for position, first in enumerate(run[:period]):
                repeats = run[position + period :: period]
                yield Row(depth + 1, first, later_results=[result for each in repeats for result in each.results])
        elif isinstance(step, TracedBody):
            yield Row(depth, title=step.title)
            yield from _rows(step.steps, depth + 1, drawn_as)
        else:
            yield Row(depth, step)
        start += period * count


def _repetition(items: Sequence[object], start: int) -> tuple[int, int]:
    """Return the period and the count of the run from `start` whose folding hides the most items, or (1, 1)."""
    best, most_folded = (1, 1), _FEWEST_FOLDED - 1
    for period in range(1, min(_LONGEST_PERIOD, (len(items) - start) // 2) + 1):
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        count = (end - start) // period
        if period * (count - 1) > most_folded:
            best, most_folded = (period, count), period * (count - 1)
    return best


def _route_wires(rows: list[Row], drawn_as: dict[TracedStep, TracedStep]) -> int:
    """Give each step the leftmost free lane, which it holds until its last reader. Return the number of lanes."""
    positions = {row.step: position for position, row in enumerate(rows) if row.step}
    sources = [
        {positions[drawn_as.get(source, source)] for source in row.step.sources} if row.step else set() for row in rows
    ]
    last_reader = {source: position for position, read in enumerate(sources) for source in read}
    live: list[int] = []
    for position, row in enumerate(rows):
        wires = {source: Wire(rows[source].lane, rows[source].kind) for source in live}
        live = [source for source in live if last_reader[source] > position]
        row.arriving = [wire for source, wire in wires.items() if source in sources[position]]
        row.passing = [wires[source] for source in live]
        row.lane = min(set(range(len(live) + 1)) - {wire.lane for wire in row.passing})
        row.is_read = position in last_reader
        if row.is_read:
            live.append(position)
    return 1 + max((row.lane for row in rows if row.step), default=0)
