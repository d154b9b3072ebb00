"""Picks each kernel's schedule by the opcode of its hero, and lists the rewrite rules that those schedules rely on."""

from collections.abc import Callable, Iterable

from emitters.gpu.context import GpuContext, Phase
from emitters.gpu.matmul import emit_matmul
from emitters.gpu.rewrites import split_long_scan, split_long_sum
from emitters.gpu.scan import emit_scan
from emitters.gpu.sort import sort_phases
from emitters.gpu.stages import emit_stages
from emitters.gpu.updates import emit_scatter, emit_update_slice
from emitters.passes.movement import top_k_by_sorting
from emitters.passes.rewrite import Rules
from emitters.planning.kernels import Kernel

GPU_RULES: Rules = {"matmul": [split_long_sum], "prefix-scan": [split_long_scan], "topk": [top_k_by_sorting]}

_SCHEDULES: dict[str, Callable[[GpuContext], None]] = {
    "dynamic-update-slice": emit_update_slice,
    "matmul": emit_matmul,
    "prefix-scan": emit_scan,
    "scatter": emit_scatter,
}


def phases(kernel: Kernel) -> Iterable[Phase]:
    """Return the launches that compute `kernel`, in order."""
    opcode = kernel.hero.opcode
    return sort_phases(kernel) if opcode == "sort" else [Phase(_SCHEDULES.get(opcode, emit_stages))]
