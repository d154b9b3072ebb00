"""Lets any number of threads share one factorisation, as a relay over its panels.

    while a panel is unclaimed:
        claim the first such panel
        for each earlier panel, in order: wait until it is finished, and apply it to mine
        factor mine, and mark it as finished

A thread waits only for panels that running threads have claimed, so the relay ends even if a single thread runs it.
While one thread factors a panel, the others apply earlier panels to theirs. Each panel sees the same operations in the
same order whichever thread has it, so no result depends on the number of threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from emitters.cpu.linear_algebra.panels import Arithmetic, Vector
from emitters.hlo.rules.linear_algebra import Status
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64, VOID

_SPINS_BEFORE_YIELD = 1 << 12


class Relay:
    """Emits the relay of one matrix, whose words of `Status` are at `status`. A panel is known by its first column."""

    def __init__(self, on: Arithmetic, status: Value) -> None:
        self._b, self._width = on.b, on.width
        self.status = Vector(I32, status)

    @contextmanager
    def panels(self, columns: Value) -> Iterator[tuple[Value, Value]]:
        """Emit the loop that claims panels, and yield each one's first column and its number of columns."""
        b, claimed = self._b, self.status.after(Status.CLAIMED).base
        with b.forever():
            first = b.effect("atomicrmw", I32, claimed, b.constant(I32, 1), data="add").to(I64) * self._width
            b.leave_if(first >= columns)
            yield first, b.minimum(columns - first, self._width)

    def wait_for(self, panel: Value) -> None:
        """Emit a wait until `panel` and all before it are finished. The wait for a negative column ends at once."""
        b = self._b
        with b.loop(0, 1 << 62) as spins:
            b.leave_if(b.effect("load", I32, self.status.after(Status.FINISHED).base, data="acquire").to(I64) > panel)
            with b.when((spins & (_SPINS_BEFORE_YIELD - 1)).eq(_SPINS_BEFORE_YIELD - 1), rarely=True):
                b.call("sched_yield", result=I32)

    def finish(self, panel: Value) -> None:
        """Mark `panel` as finished. Its thread must have waited for the panel before it."""
        finished = self.status.after(Status.FINISHED).base
        self._b.effect("store", VOID, finished, (panel + 1).to(I32), data="release")

    def report_failure(self, column: Value) -> None:
        """Make `column` the matrix's `info`, counting from 1, unless an earlier column has failed."""
        with self._b.when(self.status.get(Status.INFO).eq(0)):
            self.status.set(Status.INFO, (column + 1).to(I32))
