"""The compiler, top to bottom."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from emitters import fingerprint
from emitters.cpu import backend as cpu
from emitters.gpu import backend as gpu
from emitters.gpu.schedules import GPU_RULES
from emitters.hlo import calling_convention, canonical
from emitters.hlo.module import Computation
from emitters.hlo.printer import print_module
from emitters.hlo.readers import read
from emitters.hlo.verifier import verify
from emitters.kernel import codegen
from emitters.machine import MACHINES, Machine
from emitters.options import Options
from emitters.passes.barriers import BARRIERS
from emitters.passes.convolutions import CONVOLUTIONS
from emitters.passes.dots import DOTS, TRANSPOSED_PRODUCTS
from emitters.passes.inline import inline
from emitters.passes.movement import MOVEMENTS
from emitters.passes.multiply_add import MULTIPLY_ADDS
from emitters.passes.reductions import REDUCTIONS
from emitters.passes.rewrite import rewrite
from emitters.passes.simplify import SIMPLIFICATIONS
from emitters.passes.split_complex import split_complex
from emitters.planning.buffers import assign_buffers
from emitters.planning.listing import describe_plan
from emitters.planning.plan import launches
from hlokiln.format import container, outline, schema, targets
from hlokiln.runtime.artifact import Artifact

Source: TypeAlias = Mapping[str, Any] | str | bytes | os.PathLike[str]

_LARGEST_LISTED_LITERAL = 1 << 14
_WARM_UP = """
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
ENTRY e {
  x = f32[384,64] parameter(0)
  product = f32[384,384] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  squashed = f32[384,384] tanh(product)
  rows = f32[384,384] sort(squashed), dimensions={1}, to_apply=less
  flat = f32[147456] reshape(rows)
  ROOT all = f32[147456] sort(flat), dimensions={0}, to_apply=less
}"""


class Identity(NamedTuple):
    key: str
    name: str
    canonical: bytes


class Build(NamedTuple):
    artifact: bytes
    timings: dict[str, float]
    """Seconds, by stage."""


def compile(module: Source, target: str = "host", options: Mapping[str, object] | None = None) -> Artifact:
    """Compile an HLO module in this process. It gives the same bytes as the service would."""
    resolved, chosen = targets.resolve(target), Options.parse(options)
    return Artifact(build(identify(module, resolved, chosen).canonical, resolved, chosen).artifact)


def identify(source: Source, target: str, options: Options) -> Identity:
    """Read and verify a module, and reduce it to the bytes that its key and its artifact are made from."""
    module = read(source)
    verify(module)
    encoded = canonical.encode(module)
    return Identity(fingerprint.key(encoded, target, options), module.name, encoded)


def build(encoded: bytes, target: str, options: Options) -> Build:
    """The artifact of a canonical module, for a resolved target."""
    return build_with_code(encoded, target, options)[0]


def build_with_code(encoded: bytes, target: str, options: Options) -> tuple[Build, cpu.CpuCode | gpu.GpuCode]:
    """Build an artifact, and also return what the back end emitted for it. The GPU simulator runs that kernel IR."""
    machine, timings = MACHINES[target], dict[str, float]()
    with _timed(timings, "simplify"):
        module = canonical.decode(encoded)
        entry = _simplify(split_complex(inline(module)), machine, options)
    with _timed(timings, "fuse"):
        aliases = calling_convention.aliases(module)
        plan = assign_buffers(entry, aliases)
    with _timed(timings, "emit"):
        code = (gpu if machine.is_gpu else cpu).emit(plan, len(entry.parameters), machine, options)
    with _timed(timings, "llvm"):
        sections = {**code.sections(), "constants": plan.constants}
    with _timed(timings, "pack"):
        manifest = {
            "key": fingerprint.key(encoded, target, options),
            "target": target,
            "options": vars(options),
            "compiler": fingerprint.compiler_fingerprint(),
            **calling_convention.describe(module, aliases),
            "takes_seed": len(entry.parameters) > len(calling_convention.parameters(module)),
            "arena_bytes": plan.arena_size,
            "launches": sum(1 for _ in launches(plan.steps)),
            **code.manifest,
        }
        plan_outline, plan_listing = describe_plan(plan)
        texts = {
            "hlo": print_module(module, max_literal=_LARGEST_LISTED_LITERAL),
            "optimized-hlo": plan_listing,
            "llvm": code.listing(),
            "outline": outline.encode(plan_outline),
        }
        packed = container.pack(manifest, sections, texts)
    return Build(packed, timings), code


def _simplify(entry: Computation, machine: Machine, options: Options) -> Computation:
    for_target = GPU_RULES if machine.is_gpu else {}
    rules = SIMPLIFICATIONS, for_target, DOTS, CONVOLUTIONS, REDUCTIONS, MOVEMENTS
    contracts = machine.has_fma and options.allow_contraction
    absorbing = {**TRANSPOSED_PRODUCTS, **MULTIPLY_ADDS} if contracts else TRANSPOSED_PRODUCTS
    # Two sweeps, because only after the first is it known which values have a single user.
    # The barriers' rule waits for the second, in which a matmul may absorb the transpose between it and a barrier.
    return rewrite(rewrite(entry, *rules), *rules, BARRIERS, absorbing=absorbing)


def assembly(compiled: Artifact) -> str:
    """An artifact's machine code as text. For a CPU it takes as long as compiling did, so it is made on demand."""
    machine = MACHINES[compiled.target]
    if machine.is_gpu:
        return bytes(container.unpack(bytes(compiled))[1]["ptx"]).decode()
    return "\n".join(codegen.assembly(text, machine) for text in cpu.modules(compiled.text("llvm")))


def warm_up() -> None:
    """Pay for starting protobuf and LLVM, and for the commonest routines, so that the first real module does not."""
    schema.message_classes()
    compile(_WARM_UP, "host")


@contextmanager
def _timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[stage] = time.perf_counter() - start
