"""Holds XLA and NumPy to the instruction set of one of hlokiln's targets, so that a race on that target is fair.

`--xla_cpu_max_isa` binds only the code that XLA generates. Its YNNPACK kernels choose their own instructions and have
no switch, so they are turned off. Products then go to oneDNN, which has one. `python -m benchmarks.roofline --target`
shows that each peer stays under the target's peak.
"""

import os
import sys


def _limits(xla, onednn, openblas):
    flags = f"--xla_cpu_max_isa={xla} --xla_cpu_experimental_ynn_fusion_type="
    return {"XLA_FLAGS": flags, "ONEDNN_MAX_CPU_ISA": onednn, "OPENBLAS_CORETYPE": openblas}


ENVIRONMENTS = {"x86-64-v2": _limits("SSE4_2", "SSE41", "Nehalem"), "x86-64-v3": _limits("AVX2", "AVX2", "Haswell")}


def hold_peers_to(target):
    """Start this program again with the target's environment, unless it has that. OpenBLAS reads it as it loads."""
    wanted = ENVIRONMENTS.get(target, {})
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)
