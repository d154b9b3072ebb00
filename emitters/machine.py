"""The properties of each target that the emitters depend on. `MACHINES` has a row for every target."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Machine:
    """One target, as the compiler sees it. `triple`, `cpu` and `features` are passed to LLVM."""

    triple: str
    cpu: str
    vector_bytes: int
    """The size of a vector register. On a GPU, the size of the widest load that one thread can make."""
    vector_registers: int
    has_fma: bool
    """Whether the machine has a fused multiply-add instruction."""
    has_half_conversions: bool
    """Whether one instruction converts between f16 and f32."""
    has_lane_masks: bool = False
    """Whether every load and store can take a mask at no extra cost, as with AVX-512."""
    has_byte_dots: bool = False
    """Whether one instruction adds four products of bytes to each lane, as with AVX512-VNNI."""
    has_bf16_dots: bool = False
    """Whether one instruction adds two products of bf16 to each lane, in the time of one multiply-add."""
    features: str = ""
    multiprocessors: int = 0
    """The multiprocessors of the GPU that launch dimensions are chosen for. Zero for a CPU."""

    @property
    def is_gpu(self) -> bool:
        return self.multiprocessors > 0

    def has_masked_loads(self, element_size: int) -> bool:
        """Return whether one instruction loads such elements under a mask. Otherwise each lane takes a branch."""
        return self.has_lane_masks or (self.vector_bytes >= 32 and element_size >= 4)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def baseline(self) -> "Machine":
        """The lowest level of this architecture. The thread pool is built for it, so all levels share one pool."""
        return MACHINES["x86-64-v2"] if self.is_x86 else self

    @property
    def has_avx512(self) -> bool:
        return self.is_x86 and self.vector_bytes == 64


_X86 = "x86_64-unknown-linux-gnu"
# Haswell is the one CPU of v3 or above that does not report `prefetchw`, and it runs that instruction as a no-op.
_V4 = Machine(
    _X86, "x86-64-v4", 64, 32, has_fma=True, has_half_conversions=True, has_lane_masks=True,
    features="+prfchw,-prefer-256-bit",
)  # fmt: skip
_VNNI = replace(_V4, has_byte_dots=True, features=f"{_V4.features},+avx512vnni")


def _gpu(name: str, multiprocessors: int) -> Machine:
    # PTX 8.1 is the first to allow a kernel more than 4 KB of parameters.
    return Machine(
        "nvptx64-nvidia-cuda", name, 16, 64, has_fma=True, has_half_conversions=True, features="+ptx81",
        multiprocessors=multiprocessors,
    )  # fmt: skip


MACHINES = {
    "x86-64-v2": Machine(_X86, "x86-64-v2", 16, 16, has_fma=False, has_half_conversions=False),
    "x86-64-v3": Machine(_X86, "x86-64-v3", 32, 16, has_fma=True, has_half_conversions=True, features="+prfchw"),
    "x86-64-v4": _V4,
    "x86-64-vnni": _VNNI,
    "x86-64-zen4": replace(_VNNI, has_bf16_dots=True, features=f"{_VNNI.features},+avx512bf16"),
    "aarch64": Machine(
        "aarch64-unknown-linux-gnu", "generic", 16, 32, has_fma=True, has_half_conversions=True,
        features="+neon,-outline-atomics",
    ),
    "sm_80": _gpu("sm_80", 108),
    "sm_90": _gpu("sm_90", 132),
}  # fmt: skip
