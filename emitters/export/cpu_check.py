"""Emits an exported model's check that the CPU has every feature that the model's target needs."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

from emitters.kernel import codegen
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, U32, U64
from emitters.machine import Machine

_CPUID = "loader.cpuid"  # Defined in cpuid.ll.

_EAX, _EBX, _ECX = range(3)

# For each leaf, sub-leaf and register of CPUID, the bit that reports each feature. The bit for "xsave" is OSXSAVE,
# which also says that the operating system has enabled the feature.
_BITS_BY_LEAF = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"xsave": 27, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avx512bf16": 5},
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6},
}
_CPUID_BITS = {feature: (place, bit) for place, bits in _BITS_BY_LEAF.items() for feature, bit in bits.items()}

# A feature with wider registers is usable only if the operating system saves them. These bits of XCR0 say that it does.
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE0}


def has_features(b: Builder, features: Sequence[str]) -> Value:
    """Emit a test of whether the CPU has all of `features`. Only x86 targets have any."""
    masks = defaultdict[tuple[int, int, int], int](int)
    for place, bit in map(_CPUID_BITS.__getitem__, features):
        masks[place] |= 1 << bit
    has_all, words = b.variable(b.constant(BOOL, 1)), b.stack(12)
    for (leaf, subleaf, register), mask in masks.items():
        b.call(_CPUID, b.constant(U32, leaf), b.constant(U32, subleaf), words)
        has_all.set(has_all.get() & (b.load(b.offset(words, register, U32), U32) & mask).eq(mask))
    if saved := sum(_SAVED_REGISTERS.get(feature, 0) for feature in features):
        with b.when(has_all.get()):  # Reading XCR0 traps unless CPUID has reported "xsave".
            has_all.set((b.call("llvm.x86.xgetbv", b.constant(U32, 0), result=U64) & saved).eq(saved))
    return has_all.get()


def support_objects(machine: Machine) -> list[bytes]:
    """Return the object files that define what `has_features` calls."""
    if not machine.is_x86:
        return []
    return [codegen.object_code(resources.files(__package__).joinpath("cpuid.ll").read_text(), machine)]
