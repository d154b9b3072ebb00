"""The rewrite rules that only the CPU's schedules rely on."""

from emitters.cpu.gather_rules import flatten_gather_starts
from emitters.cpu.pairs import transpose_points
from emitters.cpu.scatter_rules import fill_in_kernel, flatten_starts, leading_windows_as_batches
from emitters.cpu.sort.parts import sort_in_parts
from emitters.passes.movement import join_short_rows_flat, scatter_in_parts
from emitters.passes.rewrite import Rules

CPU_RULES: Rules = {
    "concatenate": [join_short_rows_flat],
    "scatter": [flatten_starts, leading_windows_as_batches, scatter_in_parts, fill_in_kernel],
    "sort": [sort_in_parts],
    "subtract": [transpose_points],
}
LATE_CPU_RULES: Rules = {"gather": [flatten_gather_starts]}
"""These wait for the passes in `passes/sparse/`, which match a gather with a scatter of the same windows."""
