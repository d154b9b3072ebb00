"""Picks each kernel's schedule, and estimates what it costs."""

import math
from collections.abc import Callable

from emitters.cpu.context import Context
from emitters.cpu.matmul.schedule import emit_matmul
from emitters.cpu.scan import emit_scan
from emitters.cpu.sort import emit_sort
from emitters.cpu.stages import emit_stages
from emitters.cpu.top_k import emit_top_k
from emitters.cpu.updates import emit_scatter, emit_update_slice
from emitters.machine import Machine
from emitters.planning.kernels import Kernel
from emitters.planning.roots import SOLITARY

_SCHEDULES: dict[str, Callable[[Context], int]] = {
    "dynamic-update-slice": emit_update_slice,
    "matmul": emit_matmul,
    "prefix-scan": emit_scan,
    "scatter": emit_scatter,
    "sort": emit_sort,
    "topk": emit_top_k,
}
_VISITED_OPERANDS = {"dynamic-update-slice": 1, "scatter": -1}
"""These visit their updates, and not the array that is their first operand."""


def emit_kernel(context: Context) -> int:
    """Emit the context's share of its kernel, and return the number of tasks."""
    return _SCHEDULES.get(context.kernel.hero.opcode, emit_stages)(context)


def cycles(kernel: Kernel, machine: Machine) -> float:
    """A kernel's time on one core, to within a small factor."""
    hero, lanes = kernel.hero, machine.vector_bytes // 4
    streams = len(kernel.inputs) + len(kernel.outputs)
    if hero.opcode in SOLITARY:
        size = hero.operands[_VISITED_OPERANDS.get(hero.opcode, 0)].array.size
        return size * (24 if hero.opcode == "sort" else (kernel.stages[0].cost + 2 * streams) / lanes)
    total = sum(stage.size * (stage.cost / 2 + 2 * streams) for stage in kernel.stages)
    if hero.opcode == "matmul":
        total += hero.array.size * math.prod(hero.operands[0].array.dims[-hero.attributes["depth"] :]) / 2
    return total / lanes
