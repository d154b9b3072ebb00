"""Describes a plan twice: as an outline for programs, and as the listing `optimized-hlo` for people.

The listing has each distinct kernel as HLO, and then the steps that launch them. One walk over the plan makes both
descriptions, and the listing's steps are printed from the outline's, so the two agree on every name and buffer.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from emitters.hlo.attribute_text import format_value
from emitters.hlo.literal_text import format_literal
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import operator_of
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, ExternalCall, Launch, Plan, Step, While
from hlokiln.format.outline import KernelOutline, Outline, Place, StepOutline

_NO_WORK = frozenset({"constant", "get-tuple-element", "parameter"})


def describe_plan(plan: Plan, functions: Mapping[Hashable, Sequence[str]] | None = None) -> tuple[Outline, str]:
    """Return the plan's outline and its listing.

    `functions` names the functions that a back end has emitted, by their kernel's key. A kernel takes the name of its
    first, so that it has one name in every listing and in a profile. Any other kernel is numbered.
    """
    names: dict[Hashable, str] = {}
    kernels: dict[str, KernelOutline] = {}
    lines: list[str] = []

    def name_of(kernel: Kernel) -> str:
        """Return the name that the kernel shares with its equals. The first of them is outlined and printed."""
        own = None if functions is None else functions.get(kernel.key, ())
        name = names.setdefault(kernel.key, own[0] if own else f"{kernel.hero.opcode}_fusion.{len(names)}")
        if name not in kernels:
            body = kernel.body()
            kernels[name] = _outline_kernel(kernel, body, len(lines) + 1, own)
            lines.extend([f"{name} {{", *_print_kernel(kernel, body), "}", ""])
        return name

    def outline_step(step: Step) -> StepOutline:
        if isinstance(step, Launch):
            places, count = tuple(map(_place, step.buffers)), len(step.kernel.inputs)
            return StepOutline("launch", name_of(step.kernel), reads=places[:count], writes=places[count:])
        if isinstance(step, ExternalCall):
            reads, writes = tuple(map(_place, step.operands)), tuple(map(_place, step.results))
            return StepOutline("call", step.callee.target, reads, writes)
        if isinstance(step, While):
            kind, control, bodies = "while", step.predicate, [step.condition, step.body]
        else:
            kind, control, bodies = "conditional", step.selector, step.branches
        return StepOutline(kind, reads=(_place(control),), bodies=tuple(map(outline_steps, bodies)))

    def outline_steps(steps: list[Step]) -> tuple[StepOutline, ...]:
        return tuple(map(outline_step, steps))

    steps = outline_steps(plan.steps)
    lines += [f"ENTRY plan {{ // arena: {plan.arena_size} bytes", *_print_steps(steps, "  "), "}", ""]
    return Outline(kernels, steps), "\n".join(lines)


def print_plan(plan: Plan) -> str:
    """Return the listing of a plan that has no code yet."""
    return describe_plan(plan)[1]


def _place(buffer: Buffer) -> Place:
    home = buffer.home
    return Place(home.space.name.lower(), home.place)


def _outline_kernel(
    kernel: Kernel, body: list[Instruction], line: int, functions: Sequence[str] | None
) -> KernelOutline:
    """Count the kernel's operations by stage. An operation that several stages inline is counted in the first."""
    stage_of = _stage_numbers(kernel)
    operations: list[list[str]] = [[] for _ in kernel.stages]
    inlined: list[str] = []
    for node in body:
        if node.opcode not in _NO_WORK:
            inlined.append(" ".join([node.opcode, *filter(None, map(operator_of, node.calls))]))
        if node in stage_of:  # In the body, a stage's member follows the operations that were inlined into it.
            operations[stage_of[node]] += inlined
            inlined = []
    shapes = [str(output.shape) for output in kernel.outputs]
    stages = list(map(Counter, operations))
    return KernelOutline(kernel.hero.opcode, stages, shapes, bool(kernel.targets), line, functions)


def _stage_numbers(kernel: Kernel) -> dict[Instruction, int]:
    return {member: number for number, stage in enumerate(kernel.stages) for member in stage.members}


def _print_kernel(kernel: Kernel, body: list[Instruction]) -> Iterator[str]:
    names: dict[Instruction, str] = {}
    for number, value in enumerate(dict.fromkeys(kernel.given())):
        names[value] = f"%p{number}"
        yield f"  %p{number} = {value.shape} parameter({number})"
    stage_of = _stage_numbers(kernel) if len(kernel.stages) > 1 else {}
    for node in body:
        names[node] = f"%v{len(names)}"
        if node.opcode == "constant":
            inside, attributes = format_literal(node.attributes["literal"], node.array.element), ""
        else:
            inside = ", ".join(names[operand] for operand in node.operands)
            attributes = "".join(
                f", {name}={format_value(name, x)}" for name, x in node.attributes.items() if x is not None
            )
        calls = "".join(f", to_apply={operator_of(callee) or 'nested'}" for callee in node.calls)
        note = f" // stage {stage_of[node]} of each of {kernel.rows} rows" if node in stage_of else ""
        yield f"  {names[node]} = {node.shape} {node.opcode}({inside}){attributes}{calls}{note}"
    yield f"  ROOT %results = tuple({', '.join(names[output] for output in kernel.outputs)})"


def _print_steps(steps: Sequence[StepOutline], indent: str) -> Iterator[str]:
    for step in steps:
        reads = _print_places(step.reads)
        if step.kind == "while":
            titles = ["while", f"do if {reads}"]
        elif step.kind == "conditional":
            titles = [f"branch {number} of {reads}" for number in range(len(step.bodies))]
        else:
            titles = []
            callee = f"call {format_value('custom_call_target', step.callee)}" if step.kind == "call" else step.callee
            yield f"{indent}{_print_places(step.writes)} = {callee}({reads})"
        for title, body in zip(titles, step.bodies):
            yield from [f"{indent}{title} {{", *_print_steps(body, indent + "  "), f"{indent}}}"]


def _print_places(places: Sequence[Place]) -> str:
    return ", ".join(f"{space}{'.' if space in ('parameter', 'result') else '+'}{number}" for space, number in places)
