"""Picks each kernel's schedule by the opcode of its hero, and lists the rewrite rules that those schedules rely on."""

from collections.abc import Callable, Iterable

from emitters.gpu.attention.lowering import NARROW_ATTENTION
from emitters.gpu.attention.schedule import emit_attention
from emitters.gpu.context import GpuContext, Phase
from emitters.gpu.matmul.lowering import absorb_transpose, early_product_rules, late_product_rules
from emitters.gpu.matmul.schedule import emit_matmul
from emitters.gpu.scan import scan_phases
from emitters.gpu.sort import sort_phases
from emitters.gpu.stages import emit_stages
from emitters.gpu.top_k import top_k_phases
from emitters.gpu.updates import emit_scatter, emit_update_slice, spread_crowded_scatter
from emitters.options import Options
from emitters.passes.convolutions import CONVOLUTIONS
from emitters.passes.dots import DOTS
from emitters.passes.reductions import REDUCTIONS
from emitters.passes.rewrite import AbsorbingRules, Rules
from emitters.passes.top_k import LARGE_TOP_K
from emitters.planning.kernels import Kernel

GPU_ABSORBING_RULES: AbsorbingRules = {"transpose": absorb_transpose}

_SCHEDULES: dict[str, Callable[[GpuContext], None]] = {
    "attention": emit_attention,
    "dynamic-update-slice": emit_update_slice,
    "matmul": emit_matmul,
    "scatter": emit_scatter,
}
_PHASED_SCHEDULES: dict[str, Callable[[Kernel], Iterable[Phase]]] = {
    "prefix-scan": scan_phases,
    "sort": sort_phases,
    "topk": top_k_phases,
}


def gpu_rules(options: Options) -> list[Rules]:
    """Return the tables of rules that choose how to compute products, reductions and movements of data."""
    early, late = early_product_rules(options.allow_contraction), late_product_rules(options.allow_contraction)
    # A long scan is summed in pieces, so it needs no wider type.
    reductions, movements = {**REDUCTIONS, "prefix-scan": []}, {**LARGE_TOP_K, "scatter": [spread_crowded_scatter]}
    return [early, DOTS, late, NARROW_ATTENTION, CONVOLUTIONS, reductions, movements]


def phases(kernel: Kernel) -> Iterable[Phase]:
    """Return the launches that compute `kernel`, in order."""
    opcode = kernel.hero.opcode
    if opcode in _PHASED_SCHEDULES:
        return _PHASED_SCHEDULES[opcode](kernel)
    return [Phase(_SCHEDULES.get(opcode, emit_stages))]
