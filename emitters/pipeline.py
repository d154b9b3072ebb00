"""The compiler from top to bottom: `identify` gives a module its key, and `build` runs every pass on it."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from emitters import fingerprint
from emitters.cpu import backend as cpu
from emitters.cpu.attention import shape as cpu_attention
from emitters.cpu.channels_last import channels_last
from emitters.cpu.fft.lowering import lower_fft
from emitters.cpu.matmul.lowering import late_product_rules, product_rules
from emitters.cpu.matmul.weight_rules import weight_rules
from emitters.cpu.rewrites import CPU_RULES, LATE_CPU_RULES
from emitters.cpu.units import Lookup, UnitSupplier
from emitters.gpu import backend as gpu
from emitters.gpu.attention.lowering import suits_gpu
from emitters.gpu.schedules import GPU_ABSORBING_RULES, gpu_rules
from emitters.hlo import calling_convention, canonical
from emitters.hlo.module import Computation, Module
from emitters.hlo.printer import print_module
from emitters.hlo.readers import read
from emitters.hlo.verifier import verify
from emitters.kernel import codegen
from emitters.kernel.ir.verifier import verify_unit
from emitters.kernel.nested import is_inlined
from emitters.machine import MACHINES, Machine
from emitters.options import Options
from emitters.pass_manager import PassManager
from emitters.passes.attention.fuse import fuse_attention
from emitters.passes.barriers import BARRIERS
from emitters.passes.concatenations import CONCATENATIONS
from emitters.passes.constants import CONSTANTS
from emitters.passes.convolutions import CONVOLUTIONS
from emitters.passes.dilation import DILATED_INPUTS
from emitters.passes.dots import DOTS, TRANSPOSED_PRODUCTS
from emitters.passes.expand.fft import fft
from emitters.passes.floor_division import FLOOR_DIVISIONS
from emitters.passes.inline import inline
from emitters.passes.loops.rules import LATE_LOOPS, LOOPS
from emitters.passes.loops.state import drop_unread_state
from emitters.passes.matrix_routines import WITH_ROUTINES, WITHOUT_ROUTINES
from emitters.passes.multiply_add import MULTIPLY_ADDS
from emitters.passes.ranges import narrow_ranges
from emitters.passes.reductions import REDUCTIONS
from emitters.passes.rewrite import AbsorbingRules, Rules, rewrite
from emitters.passes.simplify import SIMPLIFICATIONS
from emitters.passes.sparse.selects import SELECTED_UPDATES
from emitters.passes.sparse.sums import add_sparsely
from emitters.passes.split_complex import INTERLEAVING, split_complex
from emitters.passes.top_k import LARGE_TOP_K
from emitters.passes.updates import LATE_UPDATES, UPDATES
from emitters.passes.verifier import verify_flat, verify_real, verify_simple
from emitters.planning.buffers import assign_buffers
from emitters.planning.listing import describe_plan
from emitters.planning.plan import Plan, launches
from emitters.planning.verifier import verify_plan
from hlokiln.format import container, outline, schema, targets
from hlokiln.runtime.artifact import Artifact, OwnArtifact
from hlokiln.runtime.cores import available_cores

Source: TypeAlias = Mapping[str, Any] | str | bytes | bytearray | os.PathLike[str]
Code: TypeAlias = cpu.CpuCode | gpu.GpuCode

_LARGEST_LISTED_LITERAL = 1 << 14
_PHASES = {
    "simplify": ("decode", "inline", "split-complex", "layout", "attention", "simplify", "narrow", "absorb"),
    "fuse": ("plan",),
    "emit": ("emit",),
    "llvm": ("llvm",),
    "pack": ("listings", "pack"),
}
"""The passes whose times are added up under each name in a cache entry's record."""
_WARM_UP = Path(__file__).with_name("warm_up.hlo")


class Identity(NamedTuple):
    """A module that has been read and verified: its cache key, its name, and the bytes that it is built from."""

    key: str
    name: str
    canonical: bytes


class Build(NamedTuple):
    """The bytes of an artifact, and how long they took to make."""

    artifact: bytes
    timings: dict[str, float]
    """The seconds spent in each phase."""
    units: dict[str, bytes]
    """What the kernel cache should store, by key. It is empty for a build that had no cache."""


def compile(module: Source, target: str = "host", options: Mapping[str, object] | None = None) -> Artifact:
    """Compile an HLO or StableHLO module in this process. It gives the same bytes as the service would."""
    resolved, chosen = targets.resolve(target), Options.parse(options)
    encoded = identify(module, resolved, chosen).canonical
    return OwnArtifact(build(encoded, resolved, chosen, threads=available_cores()).artifact)


def identify(source: Source | Module, target: str, options: Options) -> Identity:
    """Read and verify a module, and reduce it to the bytes that its key and its artifact are made from."""
    module = source if isinstance(source, Module) else read(source)
    verify(module)
    if MACHINES[target].is_gpu:
        gpu.refuse_external_calls(module)
    encoded = canonical.encode(module)
    return Identity(fingerprint.key(encoded, target, options), module.name, encoded)


def build(encoded: bytes, target: str, options: Options, cache: Lookup | None = None, threads: int = 1) -> Build:
    """Compile a canonical module. `target` is never "host".

    Kernels that are in the `cache` are not generated again, and LLVM compiles the rest on up to that many `threads`.
    Neither changes the artifact.
    """
    return build_with_code(encoded, target, options, cache, threads)[0]


def build_with_code(
    encoded: bytes, target: str, options: Options, cache: Lookup | None = None, threads: int = 1
) -> tuple[Build, Code]:
    """Build an artifact, and also return what the back end emitted for it."""
    machine, key = MACHINES[target], fingerprint.key(encoded, target, options)
    expand_fft = fft if machine.is_gpu else partial(lower_fft, machine=machine)
    rules, absorbing_rules = _rules(machine, options)
    passes = PassManager(f"{key[:12]}-{target}")

    module = passes.run("decode", lambda: canonical.decode(encoded))
    flat = passes.run("inline", lambda: inline(module), verify_flat)
    real = passes.run("split-complex", lambda: split_complex(flat, expand_fft), verify_real)
    laid_out = passes.run("layout", lambda: real if machine.is_gpu else channels_last(real, machine), verify_real)
    fused = passes.run("attention", lambda: _with_fused_attention(laid_out, machine, options), verify_real)
    simple = passes.run("simplify", lambda: rewrite(fused, *rules), verify_simple)
    narrow = passes.run("narrow", lambda: add_sparsely(drop_unread_state(narrow_ranges(simple))), verify_simple)
    # Only a second sweep knows which values have a single user, which may then absorb them. The barriers' rule waits
    # for it too, because a matmul may absorb the transpose between itself and a barrier.
    for_target = {} if machine.is_gpu else {**LATE_CPU_RULES, **late_product_rules(machine)}
    late = *rules, BARRIERS, LATE_UPDATES, for_target, LATE_LOOPS
    entry = passes.run("absorb", lambda: rewrite(narrow, *late, absorbing=absorbing_rules), verify_simple)
    aliases = calling_convention.aliases(module)
    result_count = len(calling_convention.results(module))
    plan = passes.run("plan", lambda: assign_buffers(entry, aliases, result_count), _verify_plans)
    with codegen.batch(threads) as batch:
        supplier = UnitSupplier(machine, options, batch, cache)
        code = passes.run("emit", lambda: _emit(plan, supplier), _verify_code)
        listings = passes.run("listings", lambda: _listings(module, plan, code))  # LLVM's threads work meanwhile.
        sections = passes.run("llvm", code.sections)

    manifest = {
        "key": key,
        "target": target,
        "options": vars(options),
        "compiler": fingerprint.compiler_fingerprint(),
        **calling_convention.describe(module, aliases),
        "takes_seed": len(entry.parameters) > len(calling_convention.parameters(module)),
        "arena_bytes": plan.arena_size,
        "launches": sum(1 for _ in launches(plan.steps)),
        **code.manifest,
    }
    sections["constants"] = plan.constants
    artifact = passes.run("pack", lambda: container.pack(manifest, sections, listings))
    timings = {phase: sum(passes.seconds[name] for name in names) for phase, names in _PHASES.items()}
    return Build(artifact, timings, supplier.unstored()), code


def _rules(machine: Machine, options: Options) -> tuple[list[Rules], AbsorbingRules]:
    """Return the tables of rewrite rules, of which earlier ones are tried first, and the absorbing rules."""
    rules = [SIMPLIFICATIONS, CONSTANTS, FLOOR_DIVISIONS, INTERLEAVING, LOOPS, UPDATES, SELECTED_UPDATES]
    rules += [CONCATENATIONS, DILATED_INPUTS]
    contracted = MULTIPLY_ADDS if machine.has_fma and options.allow_contraction else {}
    if machine.is_gpu:
        return [*rules, *gpu_rules(options), WITHOUT_ROUTINES], {**GPU_ABSORBING_RULES, **contracted}
    rules += [weight_rules(machine), {**CPU_RULES, **product_rules(machine)}]
    rules += [DOTS, CONVOLUTIONS, REDUCTIONS, LARGE_TOP_K, WITH_ROUTINES]
    return rules, {**TRANSPOSED_PRODUCTS, **contracted}


def _with_fused_attention(entry: Computation, machine: Machine, options: Options) -> Computation:
    if not machine.is_gpu:
        suits = partial(cpu_attention.suits_cpu, machine=machine)
        return fuse_attention(entry, suits, cpu_attention.LEAST_SHALLOW_SIDE)
    # A GPU has no kernel for the gradient.
    return fuse_attention(entry, lambda fused: all(x.opcode == "attention" and suits_gpu(x, options) for x in fused), 2)


def _emit(plan: Plan, supplier: UnitSupplier) -> Code:
    parameters = len(plan.entry.parameters)
    if supplier.machine.is_gpu:
        return gpu.emit(plan, parameters, supplier.machine, supplier.options)
    return cpu.emit(plan, parameters, supplier)


def _verify_plans(plan: Plan) -> None:
    """Verify a plan, and those that the back end will make for the nested computations that become functions."""
    verify_plan(plan)
    instructions = (instruction for launch in launches(plan.steps) for instruction in launch.kernel.body())
    for callee in dict.fromkeys(callee for instruction in instructions for callee in instruction.calls):
        if not is_inlined(callee):
            _verify_plans(assign_buffers(callee, {}))


def _verify_code(code: Code) -> None:
    for unit in code.units():
        verify_unit(unit)


def _listings(module: Module, plan: Plan, code: Code) -> dict[str, str]:
    plan_outline, plan_listing = describe_plan(plan, code.functions)
    return {
        "hlo": print_module(module, max_literal=_LARGEST_LISTED_LITERAL),
        "optimized-hlo": plan_listing,
        "llvm": code.listing(),
        "outline": outline.encode(plan_outline),
    }


def assembly(compiled: Artifact) -> str:
    """Return an artifact's machine code as text. For a CPU that takes as long as compiling, so it is not stored."""
    machine = MACHINES[compiled.target]
    if machine.is_gpu:
        return bytes(container.unpack(bytes(compiled))[1]["ptx"]).decode()
    return "\n".join(codegen.assembly(text, machine) for text in cpu.modules(compiled.text("llvm")))


def warm_up() -> None:
    """Start protobuf and LLVM and compile the commonest routines, so that the first real module need not wait."""
    warm_up_readers()
    matrices = _WARM_UP.with_name("warm_up_matrices.hlo").read_text(encoding="utf-8")
    for module in (_WARM_UP, matrices, matrices.replace("f32", "f64")):
        compile(module, "host")


def warm_up_readers() -> None:
    """Prepare a process that only identifies modules."""
    schema.message_classes()
    identify(_WARM_UP, targets.resolve("host"), Options())
