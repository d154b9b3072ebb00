"""Counts what each workload's kernels would ask of a GPU, by executing their PTX in the simulator. It needs no GPU.

    launches   The kernels that one call launches.
    M instr    Millions of instructions, where a warp's execution counts once.
    mma        The share of those that run on tensor cores.
    MB         The sectors of global memory that the warps' requests touch.
    /asked     That, over the bytes which those requests ask for. 1.00 means that every access is coalesced.
    /needed    That, over the distinct bytes which each launch reads and writes. The excess is left to the caches.
    16 B       The share of the bytes that threads ask for 16 at a time.
    conflicts  The share of the passes through shared memory that are bank conflicts.
    registers  The most that a thread has in any kernel, and `spills` the bytes that do not fit, by ptxas.

To save time, only the middle --blocks of a larger grid run, and only in the first of its equal launches. Their counts
are scaled up. The results are then wrong, so a program whose loops depend on its data needs --whole.
"""

import argparse
import ctypes
import dataclasses
import re
import runpy
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import emitters
from emitters.pipeline import assembly
from emitters.simulator import Counts
from emitters.simulator.device import SimulatedDevice
from emitters.simulator.threads import Grid
from hlokiln.runtime.artifact import contents_of
from hlokiln.runtime.gpu.device import Allocation, BoundLaunch
from hlokiln.runtime.gpu.executable import GpuExecutable
from tests.emitters.gpu.assemble import assemble_text

_COLUMNS = "launches", "M instr", "mma", "MB", "/asked", "/needed", "16 B", "conflicts", "registers", "spills"


class SamplingDevice(SimulatedDevice):
    """A simulated GPU that runs at most `blocks` blocks of a launch, and estimates the counts of the whole."""

    def __init__(self, ptx: str, blocks: int | None) -> None:
        super().__init__(ptx)
        self.totals: dict[str, Counts] = defaultdict(Counts)
        self._blocks, self._known = blocks, dict[tuple[str, int], Counts]()

    def allocate(self, size: int) -> Allocation:
        """Fill memory with zeros. A block that does not run then leaves indices that a later launch can follow."""
        memory = super().allocate(size)
        ctypes.memset(memory.address, 0, size)
        return memory

    def launch(self, calls: Sequence[BoundLaunch]) -> None:
        for call in calls:
            name, blocks, threads = call.kernel
            # A launch of one block always runs, because it may be what counts a loop's turns.
            if (name, call.argument) not in self._known or self._blocks is None or blocks == 1:
                size, counts = min(blocks, self._blocks or blocks), Counts()
                sample = range((blocks - size) // 2, (blocks + size) // 2)
                self.program.launch(
                    name, Grid(blocks, threads), call.words(), call.buffers, counts=counts, blocks=sample
                )
                scaled = Counts(*(each * blocks // size for each in dataclasses.astuple(counts)))
                self._known[name, call.argument] = dataclasses.replace(scaled, launches=1)
            self.totals[name] += self._known[name, call.argument]


def resources(ptx: str, target: str) -> dict[str, tuple[int, int]]:
    """Return the registers and the bytes of spills of each kernel."""
    pattern = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.findall(pattern, assemble_text(ptx, target), re.DOTALL)
    return {name: (int(registers), int(spills)) for name, spills, registers in found}


def row(name: str, counts: Counts, registers: int, spills: int) -> list[str]:
    def ratio(part: int, whole: int, form: str) -> str:
        return format(part / whole, form) if whole else "-"

    touched = 32 * counts.sectors
    return [
        name,
        str(counts.launches),
        f"{counts.instructions / 1e6:.2f}",
        ratio(counts.matrix_instructions, counts.instructions, ".0%") if counts.matrix_instructions else "-",
        f"{touched / 1e6:.1f}",
        ratio(touched, counts.requested_bytes, ".2f"),
        ratio(touched, counts.needed_bytes, ".2f"),
        ratio(counts.wide_bytes, counts.requested_bytes, ".0%"),
        ratio(counts.bank_conflicts, counts.shared_passes, ".0%"),
        str(registers),
        str(spills),
    ]


def show(cells: Sequence[str]) -> None:
    print(
        f"| {cells[0]:24} |",
        *(f"{cell:>{max(len(title), 7)}} |" for cell, title in zip(cells[1:], _COLUMNS)),
        flush=True,
    )


def measure(name: str, function: Any, arguments: Any, options: argparse.Namespace) -> None:
    module = jax.jit(function, keep_unused=True).lower(*arguments).compiler_ir("hlo").as_serialized_hlo_module_proto()
    artifact = emitters.compile(module, options.target)
    device = SamplingDevice(assembly(artifact), None if options.whole else options.blocks)
    GpuExecutable(*contents_of(artifact), device)(*jax.tree.leaves(arguments))
    used = resources(assembly(artifact), options.target)
    show(row(name, sum(device.totals.values(), Counts()), *map(max, zip((0, 0), *used.values()))))
    for kernel in device.program.module.functions if options.kernels else ():
        if kernel in device.totals:
            show(row(f"  {kernel}", device.totals[kernel], *used[kernel]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = Path(__file__).with_name("gpu_workloads.py")
    parser.add_argument("workloads", type=Path, nargs="?", default=default, help="a Python file that has WORKLOADS")
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--target", default="sm_90", help="the GPU to compile for")
    parser.add_argument("--kernels", action="store_true", help="also print a row for each kernel")
    parser.add_argument("--blocks", type=int, default=16, help="the most blocks of a launch that run")
    parser.add_argument("--whole", action="store_true", help="run every block of every launch")
    options = parser.parse_args()
    show(["workload", *_COLUMNS])
    show(["---", *["--:"] * len(_COLUMNS)])
    for name, build in runpy.run_path(str(options.workloads))["WORKLOADS"].items():
        if re.search(options.k, name):
            measure(name, *build(), options)


if __name__ == "__main__":
    main()
