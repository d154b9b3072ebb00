"""The optimised module, for people to read: each distinct kernel as HLO, and then the plan that launches them.

The dashboard draws its picture from this text, also that in the artifacts of earlier releases.
"""

from collections.abc import Hashable, Iterator

from emitters.hlo.attribute_text import format_value
from emitters.hlo.literal_text import format_literal
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import operator_of
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Buffer, Launch, Plan, Space, Step, While, launches


def print_plan(plan: Plan) -> str:
    names: dict[Hashable, str] = {}
    lines: list[str] = []
    for launch in launches(plan.steps):
        if launch.kernel.key not in names:
            names[launch.kernel.key] = f"{launch.kernel.hero.opcode}_fusion.{len(names)}"
            lines += [f"{names[launch.kernel.key]} {{", *_kernel(launch.kernel), "}", ""]
    return "\n".join(
        [*lines, f"ENTRY plan {{ // arena: {plan.arena_size} bytes", *_steps(plan.steps, names, "  "), "}", ""]
    )


def _kernel(kernel: Kernel) -> Iterator[str]:
    names: dict[Instruction, str] = {}
    for number, value in enumerate(dict.fromkeys([*kernel.inputs, *kernel.targets])):
        names[value] = f"%p{number}"
        yield f"  %p{number} = {value.shape} parameter({number})"
    stages = {member: number for number, stage in enumerate(kernel.stages) for member in stage.members}
    for node in kernel.body():
        names[node] = f"%v{len(names)}"
        if node.opcode == "constant":
            inside, attributes = format_literal(node.attributes["literal"], node.array.element), ""
        else:
            inside = ", ".join(names[operand] for operand in node.operands)
            attributes = "".join(
                f", {name}={format_value(name, x)}" for name, x in node.attributes.items() if x is not None
            )
        calls = "".join(f", to_apply={operator_of(callee) or 'nested'}" for callee in node.calls)
        note = f" // stage {stages[node]} of each of {kernel.rows} rows" if node in stages and kernel.stages[1:] else ""
        yield f"  {names[node]} = {node.shape} {node.opcode}({inside}){attributes}{calls}{note}"
    yield f"  ROOT %results = tuple({', '.join(names[output] for output in kernel.outputs)})"


def _steps(steps: list[Step], names: dict[Hashable, str], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Launch):
            places, count = list(map(_place, step.buffers)), len(step.kernel.inputs)
            yield f"{indent}{', '.join(places[count:])} = {names[step.kernel.key]}({', '.join(places[:count])})"
            continue
        if isinstance(step, While):
            parts = {"while": step.condition, f"do if {_place(step.predicate)}": step.body}
        else:
            parts = {f"branch {n} of {_place(step.selector)}": branch for n, branch in enumerate(step.branches)}
        for title, inner in parts.items():
            yield from [f"{indent}{title} {{", *_steps(inner, names, indent + "  "), f"{indent}}}"]


def _place(buffer: Buffer) -> str:
    home = buffer.home
    return f"{home.space.name.lower()}{'.' if home.space in (Space.PARAMETER, Space.RESULT) else '+'}{home.place}"
