"""Runs the kernels of a PTX module.

A launch runs in batches of whole blocks. All the threads of a batch that wait at the same basic block execute it
together, one instruction at a time. `flow.py` orders the basic blocks so that threads which branch apart meet again.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from emitters.simulator.counts import Counts, count_runs
from emitters.simulator.decoding import Decoder, Routine
from emitters.simulator.faults import Fault, SimulationError
from emitters.simulator.memory import POISON, Memory
from emitters.simulator.operands import unsigned
from emitters.simulator.syntax import Module, Register
from emitters.simulator.threads import SPECIAL_REGISTERS, WARP, Array, Grid
from hlokiln.runtime.memory import AlignedBuffer

_MOST_BLOCK_THREADS, _MOST_SHARED_BYTES = 1024, 48 << 10
_BATCH_THREADS = 1 << 14  # Longer arrays no longer fit in the CPU's caches.
_BATCH_VALUES = 1 << 24  # A basic block keeps all its results until it ends, so a long one gets fewer threads.
_GUARD_BYTES = 1 << 20  # Variables lie this far apart, so that an access past one never lands in the next.


class _Frame(dict[Register, Array]):
    """The registers of the threads `ids` in one call of a function. A register that was never written holds poison."""

    def __init__(self, grid: Grid, ids: Array) -> None:
        self.grid, self.ids = grid, ids

    def __missing__(self, register: Register) -> Array:
        if register.name in SPECIAL_REGISTERS:
            return self.setdefault(register, self.grid.special_register(register.name, self.ids))
        return np.full(max(register.bits // 8, 1), POISON if register.bits > 1 else 1, np.uint8).view(
            unsigned(register)
        )


class _Window(dict[Register, Array]):
    """The registers of those of a frame's threads that are running a basic block: all of them if `chosen` is None."""

    def __init__(self, frame: _Frame, chosen: Array | None) -> None:
        self._frame, self._chosen = frame, chosen

    def __missing__(self, register: Register) -> Array:
        value = self._frame[register]
        self[register] = value = value if self._chosen is None or len(value) == 1 else value.take(self._chosen)
        return value

    def write_back(self, registers: Iterable[Register]) -> None:
        frame = self._frame
        for register in registers:
            value = self[register]
            if self._chosen is not None:
                merged = np.empty(len(frame.ids), value.dtype)
                merged[:] = frame[register].view(value.dtype)
                merged[self._chosen] = value
                value = merged
            frame[register] = value


class Program:
    """A loaded PTX module. A function is decoded when it first runs, and an unknown instruction is refused then."""

    def __init__(self, ptx: str) -> None:
        self.module = Module(ptx)
        self._tables: list[AlignedBuffer] = []
        self._symbols: dict[str, int] = {}
        self._decoder = Decoder(self.module, self._symbols, self._call)
        for number, (name, (space, size, alignment, initial)) in enumerate(self.module.variables.items(), 1):
            if space in ("shared", "local"):
                # The variable is no better aligned than it asks to be.
                self._symbols[name] = number * _GUARD_BYTES + alignment
            else:
                self._tables.append(table := AlignedBuffer(size))
                table.bytes[:] = np.frombuffer(initial.ljust(size, b"\0"), np.uint8)
                self._symbols[name] = table.address

    def launch(
        self,
        name: str,
        grid: Grid,
        arguments: Sequence[int],
        buffers: Sequence[tuple[int, int]],
        *,
        reverse: bool = False,
        counts: Counts | None = None,
        blocks: range | None = None,
    ) -> None:
        """Run a kernel that may touch only `buffers`, each an address and a size. `blocks` runs a part of the grid."""
        routine, function = self._checked_kernel(name, grid, len(arguments)), self.module.functions[name]
        if routine.has_swap:  # There is no atomic instruction for one byte, so a kernel swaps the word around it.
            buffers = [(start, size + -(start + size) % 4) for start, size in buffers]
        memory = Memory(grid, [*buffers, *((t.address, t.bytes.size) for t in self._tables)], counts, reverse)
        values = [np.array([word]).astype(unsigned(each)) for word, each in zip(arguments, function.parameters)]
        longest = max(len(block.steps) for block in routine.blocks) + 1
        size = max(min(_BATCH_THREADS, _BATCH_VALUES // longest) // grid.stride, 1)
        blocks = range(grid.blocks) if blocks is None else blocks
        try:
            with np.errstate(all="ignore"):
                for start in range(0, len(blocks), size)[:: -1 if reverse else 1]:
                    memory.start_batch(batch := blocks[start : start + size], routine.variables)
                    self._call(name, values, memory, grid.ids(batch))
                    memory.finish_batch()
                memory.finish_launch()
        except Fault as fault:
            place = self.module.quote(fault.line or memory.line)
            raise SimulationError(f"{grid.describe(fault.thread)} of {name} {fault.action}, at {place}") from None

    def _checked_kernel(self, name: str, grid: Grid, argument_count: int) -> Routine:
        """Return a kernel, or raise the error for a launch that the driver would refuse."""
        function = self.module.functions.get(name)
        if function is None or not function.is_kernel or len(function.parameters) != argument_count:
            raise SimulationError(f"the PTX has no kernel {name} with {argument_count} parameters")
        if not 0 < grid.blocks < 1 << 31 or not 0 < grid.threads <= (function.most_threads or _MOST_BLOCK_THREADS):
            raise SimulationError(f"{name} cannot be launched with {grid.blocks} blocks of {grid.threads} threads")
        routine = self._decoder.routine(name)
        if (size := sum(v.size for v in routine.variables.values() if v.space == "shared")) > _MOST_SHARED_BYTES:
            raise SimulationError(f"{name} has {size} bytes of shared memory; the limit is {_MOST_SHARED_BYTES}")
        return routine

    def _call(self, name: str, arguments: Sequence[Array], memory: Memory, ids: Array) -> list[Array]:
        """Run a function on the threads `ids` until all have returned, and return its results."""
        function, blocks, frame = (
            self.module.functions[name],
            self._decoder.routine(name).blocks,
            _Frame(memory.grid, ids),
        )
        frame.update(zip(function.parameters, arguments))
        waiting = {0: [np.arange(len(ids))]}  # For each basic block, the positions in `ids` of the threads there.
        while waiting:
            parts = waiting.pop(number := min(waiting))
            chosen = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts), kind="stable")
            steps, outputs, condition, successors = blocks[number]
            is_all = len(chosen) == len(ids)
            registers, running = _Window(frame, None if is_all else chosen), ids if is_all else ids[chosen]
            for memory.line, step in steps:
                step(registers, memory, running)
            registers.write_back(outputs)
            if memory.counts and steps:
                memory.counts.instructions += len(steps) * count_runs(running // WARP)
            if condition is None:
                targets = [(successor, chosen) for successor in successors]
            elif (taken := np.count_nonzero(is_taken := registers[condition])) in (0, len(is_taken)):
                targets = [(successors[bool(taken)], chosen)]
            else:
                targets = [(successors[0], chosen[~is_taken]), (successors[1], chosen[is_taken])]
            for successor, part in targets:
                waiting.setdefault(successor, []).append(part)
        return [frame[register] for register in function.results]
