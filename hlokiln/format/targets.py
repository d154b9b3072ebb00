"""The targets, the hardware that each one needs, and which of them this machine can run."""

import functools
import platform

from hlokiln import forks
from hlokiln.errors import InvalidRequest

_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_VNNI = (*_V4, "avx512vnni")
# Only AMD's CPUs have SSE4a. On Intel's, the dot product of bf16 is slower than two multiply-adds of f32.
_ZEN4 = (*_VNNI, "avx512bf16", "sse4a")

# The features have LLVM's names. The levels of an architecture go from lowest to highest, as `runnable` expects.
CPU_FEATURES: dict[str, tuple[str, ...]] = {
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": _V4,
    "x86-64-vnni": _VNNI,
    "x86-64-zen4": _ZEN4,
    "aarch64": (),
}
# For each GPU target, the lowest compute capability that can run its PTX.
COMPUTE_CAPABILITIES = {"sm_80": (8, 0), "sm_90": (9, 0)}
TARGETS = (*CPU_FEATURES, *COMPUTE_CAPABILITIES)

_ARCHITECTURES = {"x86_64": "x86-64", "AMD64": "x86-64", "aarch64": "aarch64", "arm64": "aarch64"}


def runnable() -> list[str]:
    """Return the CPU targets that this machine can run, the best first."""
    return [name for name in reversed(CPU_FEATURES) if not why_not_runnable(name)]


def resolve(target: str) -> str:
    """Return `target` if it is known, or for "host" the best target that this machine can run."""
    if target == "host":
        if not runnable():
            raise InvalidRequest(
                f"this {platform.machine()} machine runs none of the targets, so name one instead of host"
            )
        return runnable()[0]
    if target not in TARGETS:
        raise InvalidRequest(f"unknown target {target!r}; the targets are host, {', '.join(TARGETS)}")
    return target


@functools.cache
def why_not_runnable(target: str) -> str | None:
    """Return the reason why this machine's CPU cannot run code for `target`, or None if it can."""
    with forks.postponed():  # LLVM is slow to import, and a client that names its targets never needs it.
        import llvmlite.binding as llvm

    if not target.startswith(_ARCHITECTURES.get(platform.machine(), "?")):
        return f"this machine is {platform.machine()}"
    present = llvm.get_host_cpu_features()
    missing = [feature for feature in CPU_FEATURES[target] if not present.get(feature)]
    return f"this CPU lacks {', '.join(missing)}" if missing else None
