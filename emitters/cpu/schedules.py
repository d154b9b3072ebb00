"""Picks each kernel's schedule by the opcode of its hero, and estimates how long the kernel runs."""

import math
from collections.abc import Callable

from emitters.cpu.attention.forward import emit_attention
from emitters.cpu.attention.gradient import emit_attention_gradient
from emitters.cpu.attention.shape import attention_cycles
from emitters.cpu.context import CpuContext
from emitters.cpu.fft.schedule import emit_round, emit_untangle, fft_cycles
from emitters.cpu.linear_algebra.schedule import emit_linear_algebra, linear_algebra_cycles
from emitters.cpu.matmul.lanewise import emit_lanewise
from emitters.cpu.matmul.schedule import emit_matmul
from emitters.cpu.scan import emit_scan
from emitters.cpu.sort.schedule import emit_sort
from emitters.cpu.stages import emit_stages
from emitters.cpu.straight import try_straight_code
from emitters.cpu.top_k import emit_top_k
from emitters.cpu.updates import emit_scatter, emit_update_slice, scatter_cycles
from emitters.machine import Machine
from emitters.planning.kernels import Kernel
from emitters.planning.values import ATTENTION, SOLITARY

_SCHEDULES: dict[str, Callable[[CpuContext], int]] = {
    "attention": emit_attention,
    "attention-gradient": emit_attention_gradient,
    "dynamic-update-slice": emit_update_slice,
    "fft-round": emit_round,
    "fft-untangle": emit_untangle,
    "factorize": emit_linear_algebra,
    "matmul": emit_matmul,
    "matrix-routine": emit_linear_algebra,
    "prefix-scan": emit_scan,
    "scatter": emit_scatter,
    "sort": emit_sort,
    "topk": emit_top_k,
}
_UPDATES_OPERAND = {"dynamic-update-slice": 1}
"""The operand that holds an operation's updates. Their size decides its cost, and the target's size does not."""

_SORT_CYCLES_PER_ELEMENT = 24


def emit_kernel(context: CpuContext) -> int:
    """Emit the code for the context's range of tasks, and return the number of tasks in the whole kernel."""
    if context.unrolls_tiny_loops and try_straight_code(context):
        return 1
    if "is_lanewise" in context.kernel.hero.attributes:
        return emit_lanewise(context)
    return _SCHEDULES.get(context.kernel.hero.opcode, emit_stages)(context)


def estimate_cycles(kernel: Kernel, machine: Machine) -> float:
    """Return the cycles that a kernel takes on one core, to within a small factor.

    The model assumes vectors of 32-bit elements, two cycles for each vector of each input and output, and for ordinary
    loops two arithmetic operations in a cycle. The estimate decides whether a kernel is emitted in line or shared among
    threads.
    """
    hero, lanes = kernel.hero, machine.vector_bytes // 4
    memory_cost = 2 * (len(kernel.inputs) + len(kernel.outputs))
    if hero.opcode in ATTENTION:
        return attention_cycles(hero, machine)
    if hero.opcode in ("fft-round", "fft-untangle"):
        return fft_cycles(hero)
    if hero.opcode in ("factorize", "matrix-routine"):
        return linear_algebra_cycles(hero, machine)
    if hero.opcode in SOLITARY:
        size = hero.operands[_UPDATES_OPERAND.get(hero.opcode, 0)].array.size
        if hero.opcode == "scatter":
            return scatter_cycles(kernel, lanes)
        if hero.opcode == "sort":
            return size * _SORT_CYCLES_PER_ELEMENT
        return size * ((kernel.stages[0].cost + memory_cost) / lanes)
    total = sum(stage.size * (stage.cost / 2 + memory_cost) for stage in kernel.stages)
    if hero.opcode == "matmul":
        depth = math.prod(hero.operands[0].array.dims[-hero.attributes["depth"] :])
        total += hero.array.size * depth / 2
    return total / lanes
