"""The rewrite rules that only the CPU's schedules rely on."""

from emitters.cpu.sort.parts import sort_in_parts
from emitters.passes.rewrite import Rules

CPU_RULES: Rules = {"sort": [sort_in_parts]}
