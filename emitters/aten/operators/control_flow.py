"""`torch.cond` and `torch.while_loop`, whose branches and bodies are graphs of their own.

A computation cannot add to its caller's checks, so it returns the number of the first check that failed in it, or 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from emitters.aten.elements import cast
from emitters.aten.interpreter import draws_random_numbers, evaluate, why_unsupported
from emitters.aten.table import RULES, Call, Check, aten, lowers
from emitters.hlo.builder import HloArray, constant, pack, parameter, unpack, where, while_loop
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import PRED, S32


def _refusal(*args: Any) -> str | None:
    for graph in (each.graph for each in args if isinstance(each, fx.GraphModule)):
        if reason := next(filter(None, map(why_unsupported, graph.nodes)), None):
            return f"here, because {reason}"
        if draws_random_numbers(graph):
            return "around random operators"
        for output in pytree.tree_leaves(graph.output_node().args[0]):
            if not isinstance(output, fx.Node) or not isinstance(output.meta.get("val"), torch.Tensor):
                return "with a result that is not a tensor"
    return None


def _run(graph: fx.GraphModule, originals: Sequence[Any], arrays: Sequence[HloArray], checks: list[Check]) -> list[Any]:
    """Return a graph's results and the number of its first failed check. `arrays` replace those among `originals`."""
    remaining = iter(arrays)
    inner = evaluate(graph, [next(remaining) if isinstance(each, HloArray) else each for each in originals], None)
    failure = constant(S32, 0)
    for number, check in reversed(list(enumerate(inner.checks, len(checks) + 1))):
        failure = where(check.failed, constant(S32, number), failure)
    checks += inner.checks
    return [*inner.outputs, failure]


def _arrays(values: Sequence[Any]) -> list[HloArray]:
    return [each for each in values if isinstance(each, HloArray)]


def _report(call: Call, results: Sequence[HloArray], checks: Sequence[Check]) -> Sequence[HloArray]:
    for number, check in enumerate(checks, 1):
        call.check(results[-1].eq(number), check.error, check.message)
    return results[:-1]


def _cond_refusal(condition: Any, on_true: Any, on_false: Any, operands: Any) -> str | None:
    if reason := _refusal(on_true, on_false):
        return reason
    shapes = [[str(x.meta["val"].shape) for x in each.graph.output_node().args[0]] for each in (on_true, on_false)]
    return None if shapes[0] == shapes[1] else "with branches whose results differ in shape"


@lowers(torch.ops.higher_order.cond, unless=_cond_refusal)
def cond(call: Call, condition: Any, on_true: fx.GraphModule, on_false: fx.GraphModule, operands: Any) -> Any:
    checks: list[Check] = []
    packed, branches = pack(_arrays(operands)), []
    for graph in (on_true, on_false):
        given = parameter(0, packed.shape)
        branches.append(Computation((given,), pack(_run(graph, operands, unpack(given), checks))))
    arguments = (cast(condition, PRED).reshape(()).instruction, packed, packed)
    return _report(
        call, unpack(Instruction("conditional", branches[0].root.shape, arguments, calls=(*branches,))), checks
    )


@lowers(torch.ops.higher_order.while_loop, unless=_refusal)
def loop(call: Call, test: fx.GraphModule, body: fx.GraphModule, state: Sequence[HloArray], fixed: Any) -> Any:
    """The state also holds the test's answer and the failure, since only a loop's body can report one."""
    checks: list[Check] = []
    originals, count = [*state, *fixed], len(state)

    def turn(goes_on: HloArray, *arrays: HloArray) -> list[HloArray]:
        invariants = arrays[count + 1 :]
        *new_state, failure = _run(body, originals, [*arrays[:count], *invariants], checks)
        goes_on, later = _run(test, originals, [*new_state, *invariants], checks)
        return [goes_on.reshape(()), *new_state, where(failure.eq(0), later, failure)]

    starts, failure = _run(test, originals, _arrays(originals), checks)
    first = [starts.reshape(()), *state, failure]
    last = while_loop(lambda goes_on, *arrays: goes_on & arrays[count].eq(0), turn, first, _arrays(fixed))
    return _report(call, last[1:], checks)


def _effect_refusal(token: Any, operator: Any, *args: Any, **kwargs: Any) -> str | None:
    return None if operator is aten._linalg_check_errors.default else f"around {operator}"


@lowers(torch.ops.higher_order.with_effects, unless=_effect_refusal)
def with_effects(call: Call, token: HloArray, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch threads a token, an empty tensor, through the calls whose order matters. Checks keep their order."""
    return token, RULES[operator.overloadpacket].lower(call, *args, **kwargs)
