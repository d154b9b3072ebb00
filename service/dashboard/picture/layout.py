"""The picture of a plan: a row for each launch, beside lanes that carry values down to their readers.

A run that repeats, like the layers of a transformer, is drawn once.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from service.dashboard.picture import released_listing
from service.dashboard.picture.released_listing import Block, Launch

_MOST_ROWS = 400
_LONGEST_PERIOD = 200
_FEWEST_FOLDED = 4
_LANE_PITCH = 14
_WIDEST_LANES = 168
_KINDS = {
    "product": ("matmul",),
    "reduction": ("reduce", "reduce-window", "prefix-scan"),
    "sorting": ("sort", "topk"),
    "movement": (
        *("broadcast", "concatenate", "copy", "dynamic-slice", "dynamic-update-slice", "gather", "iota"),
        *("pad", "reshape", "reverse", "scatter", "slice", "transpose"),
    ),
}


class Wire(NamedTuple):
    lane: int
    kind: str


@dataclass
class Row:
    """A launch, or with only a title the head of a loop, a branch or a repeated run."""

    depth: int
    launch: Launch | None = None
    title: str = ""
    later_results: list[int] = field(default_factory=list)
    """Those that the launch's repeats give."""
    lane: int = 0
    passing: list[Wire] = field(default_factory=list)
    arriving: list[Wire] = field(default_factory=list)
    is_read: bool = False

    @property
    def kind(self) -> str:
        hero = self.launch and self.launch.kernel.hero
        return next((kind for kind, heroes in _KINDS.items() if hero in heroes), "elementwise")


@dataclass
class Picture:
    rows: list[Row]
    rows_left_out: int
    lanes: int
    kernels: int
    launches: int

    @property
    def pitch(self) -> float:
        return round(min(_LANE_PITCH, _WIDEST_LANES / self.lanes), 2)


def draw(listing: str) -> Picture:
    drawn_as: dict[Launch, Launch] = {}
    every_row = list(_rows(released_listing.read(listing), 0, drawn_as))
    rows = every_row[:_MOST_ROWS]
    kernels = [row.launch.kernel for row in every_row if row.launch]
    lanes = _route(rows, drawn_as)
    return Picture(rows, len(every_row) - len(rows), lanes, len(set(kernels)), len(kernels) + len(drawn_as))


def _rows(steps: Sequence[Launch | Block], depth: int, drawn_as: dict[Launch, Launch]) -> Iterator[Row]:
    kernels = [step.kernel if isinstance(step, Launch) else step for step in steps]
    start = 0
    while start < len(steps):
        step, (period, count) = steps[start], _repetition(kernels, start)
        if count > 1:
            run = [each for each in steps[start : start + period * count] if isinstance(each, Launch)]
            drawn_as |= zip(run[period:], itertools.cycle(run[:period]))
            yield Row(depth, title=f"{count} times, of which this is the first")
            for position, launch in enumerate(run[:period]):
                repeats = run[position + period :: period]
                yield Row(depth + 1, launch, later_results=[result for each in repeats for result in each.results])
        elif isinstance(step, Block):
            yield Row(depth, title=step.title)
            yield from _rows(step.steps, depth + 1, drawn_as)
        else:
            yield Row(depth, step)
        start += period * count


def _repetition(items: Sequence[object], start: int) -> tuple[int, int]:
    """The period and the count of the run from `start` whose folding saves the most rows, or (1, 1)."""
    best, most_folded = (1, 1), _FEWEST_FOLDED - 1
    for period in range(1, min(_LONGEST_PERIOD, (len(items) - start) // 2) + 1):
        end = start + period
        while end < len(items) and items[end] is items[end - period]:
            end += 1
        count = (end - start) // period
        if period * (count - 1) > most_folded:
            best, most_folded = (period, count), period * (count - 1)
    return best


def _route(rows: list[Row], drawn_as: dict[Launch, Launch]) -> int:
    """Give each launch the first free lane, which it keeps until its last reader. Returns the number of lanes."""
    positions = {row.launch: position for position, row in enumerate(rows) if row.launch}
    sources = [
        {positions[drawn_as.get(source, source)] for source in row.launch.sources} if row.launch else set()
        for row in rows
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
        live += [position] * row.is_read
    return 1 + max((row.lane for row in rows if row.launch), default=0)
