"""Emits the calls that a program makes to the process that hosts it: imports, and the polls that let a loop be stopped.

Either kind of call returns a status. Any status but zero ends the program at once, which returns that status.
"""

import math
from collections.abc import Callable, Sequence

from emitters.cpu.runtime import dismiss_workers
from emitters.cpu.schedules import estimate_cycles
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I64, POINTER
from emitters.planning.plan import ExternalCall, Launch, While, walk
from hlokiln.format.abi import HostWord
from hlokiln.format.imports import Import

_CYCLES_BETWEEN_POLLS = 1 << 18
"""About a tenth of a millisecond, beside which a poll's few dozen nanoseconds cannot be measured."""
_LEAST_CYCLES_OF_A_STEP = 8
_CYCLES_OF_A_CALL = _CYCLES_BETWEEN_POLLS // 2
"""What an import is assumed to take, since it may take any time at all."""
_FEWEST_THREADED_ELEMENTS = 64 * 64
"""On smaller arrays, a library is assumed to use one thread, or to finish sooner than our workers could wake."""


class HostCalls:
    """Emits calls to `host`, the entry function's second parameter.

    `arguments` has room for the addresses that any import takes, and `leave` emits what must precede a return. `pool`
    emits the address of the thread pool.
    """

    def __init__(self, host: Value, arguments: Value, leave: Callable[[], object], pool: Callable[[], Value]) -> None:
        self._b, self._host, self._arguments, self._leave = host.builder, host, arguments, leave
        self._pool = pool
        self.imports: dict[Import, int] = {}
        """The position of each import in the artifact's table."""
        self._cycles_until_poll = self._b.variable(self._b.constant(I64, 0))

    def call(self, step: ExternalCall, addresses: Sequence[Value]) -> None:
        b, arguments, number = self._b, self._arguments, self.imports.setdefault(step.callee, len(self.imports))
        if _may_need_the_cores(step.callee):
            dismiss_workers(self._pool())
        for position, address in enumerate(addresses):
            b.store(b.offset(arguments, position, POINTER), address)
        entry = b.load(b.offset(self._word(HostWord.IMPORTS), number, POINTER), POINTER)
        self._return_unless_zero(b.call(b.load(entry, POINTER), entry, arguments, self._host, result=I64))

    def start_turn(self, loop: While) -> None:
        """Emit the start of a loop's body, which counts down the turn's estimated cycles and polls when they run out.

        That is one subtraction and one predictable branch, on which none of the loop's own work depends.
        """
        b, remaining = self._b, self._cycles_until_poll
        remaining.set(remaining.get() - self._cycles_of_turn(loop))
        with b.when(remaining.get() < 0, rarely=True):
            remaining.set(_CYCLES_BETWEEN_POLLS)
            with b.when(self._host.ne(0)):
                self._return_unless_zero(b.call(self._word(HostWord.POLL), self._host, result=I64))

    def _cycles_of_turn(self, loop: While) -> int:
        cycles = 0.0
        for step in walk([loop]):
            cycles += _LEAST_CYCLES_OF_A_STEP
            if isinstance(step, Launch):
                cycles += estimate_cycles(step.kernel, self._b.machine)
            elif isinstance(step, ExternalCall):
                cycles += _CYCLES_OF_A_CALL
        return int(min(cycles, 2 * _CYCLES_BETWEEN_POLLS))

    def _word(self, word: HostWord) -> Value:
        return self._b.load(self._b.offset(self._host, word, POINTER), POINTER)

    def _return_unless_zero(self, status: Value) -> None:
        with self._b.when(status.ne(0), rarely=True):
            self._leave()
            self._b.ret(status)


def _may_need_the_cores(callee: Import) -> bool:
    """Return whether a call may run threads of its own. A Python callback can do anything, whatever it is passed."""
    largest = max((math.prod(array.shape) for array in (*callee.operands, *callee.results)), default=0)
    return largest >= _FEWEST_THREADED_ELEMENTS or callee.target.endswith("python_cpu_callback")
