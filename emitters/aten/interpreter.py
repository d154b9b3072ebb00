"""Walks an ATen graph and applies each operator's rule, for one concrete size of each input.

A graph with symbolic sizes is traced once and walked again for each new shape. Its arithmetic on sizes is simply done
in Python, so a walk needs neither fake tensors nor SymPy.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree

from emitters.aten.elements import ELEMENTS, cast, literal
from emitters.aten.table import Call, Check, Evaluation, rule_for
from emitters.hlo.builder import HloArray

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ARITHMETIC_MODULES = ("_operator", "builtins", "math", "torch", "torch.fx.experimental.sym_node")
_RESULT_KEYWORDS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


class Evaluated(NamedTuple):
    """A graph's results, and the errors that its data may yet cause."""

    outputs: list[HloArray | int | float | bool | None]
    checks: list[Check]


def evaluate(
    graph_module: fx.GraphModule, arguments: Sequence[HloArray | int | float | bool], seed: HloArray | None
) -> Evaluated:
    """Build the HLO for a graph of supported operators. One that draws random numbers needs a u64 scalar as `seed`."""
    evaluation = Evaluation(seed)
    with np.errstate(over="ignore"):  # A constant that is too large for its type becomes infinite, as in PyTorch.
        return Evaluated(_walk(graph_module, arguments, evaluation), evaluation.checks)


def _walk(graph_module: fx.GraphModule, arguments: Sequence[Any], evaluation: Evaluation) -> list[Any]:
    values, remaining = evaluation.values, iter(arguments)
    for node in graph_module.graph.nodes:
        if node.op == "call_function":
            values[node] = _apply(node, evaluation)
        elif node.op == "placeholder":
            values[node] = next(remaining)
        elif node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(graph_module)
            values[node] = literal(attribute) if isinstance(attribute, torch.Tensor) else attribute
    outputs = fx.map_arg(graph_module.graph.output_node().args[0], values.__getitem__)
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def _apply(node: fx.Node, evaluation: Evaluation) -> Any:
    look_up = evaluation.values.__getitem__
    args, rule = fx.map_arg(node.args, look_up), rule_for(node.target)
    if rule is None:
        assert _is_arithmetic(node), why_unsupported(node)
        return node.target(*args)
    kwargs = {name: fx.map_arg(value, look_up) for name, value in node.kwargs.items() if name not in _RESULT_KEYWORDS}
    fake = node.meta.get("val")
    return _rounded(rule.lower(Call(node, fake, evaluation), *args, **kwargs), fake)


def _rounded(result: Any, fake: Any) -> Any:
    """Convert each array in a rule's result to the type that PyTorch gives it."""
    if isinstance(result, HloArray):
        return None if fake is None else cast(result, ELEMENTS[fake.dtype])
    return list(map(_rounded, result, fake)) if isinstance(result, tuple | list) else result


def _is_arithmetic(node: fx.Node) -> bool:
    """Return whether a node picks one of several results, or is Python's own arithmetic on sizes."""
    if node.target in (operator.getitem, math.ceil, math.floor, math.trunc):
        return True
    on_numbers = all(isinstance(each.meta.get("val"), _NUMBERS) for each in (node, *node.all_input_nodes))
    return on_numbers and getattr(node.target, "__module__", None) in _ARITHMETIC_MODULES


def why_unsupported(node: fx.Node) -> str | None:
    """Return the reason why a node cannot be lowered, which names its operator, or None if it can."""
    if node.op in ("placeholder", "get_attr", "output"):
        return None
    if (rule := rule_for(node.target)) is None:
        return None if _is_arithmetic(node) else f"the operator {node.target} is not supported"
    for fake in pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
        if isinstance(fake, torch.Tensor) and (trait := _unsupported_trait(fake)):
            return f"the operator {node.target} is not supported on tensors of {trait}"
    if rule.refusal is None:
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), _stand_in)
    reason = rule.refusal(*args, **{name: value for name, value in kwargs.items() if name not in _RESULT_KEYWORDS})
    return reason and f"the operator {node.target} is not supported {reason}"


def _stand_in(node: fx.Node) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module) if node.op == "get_attr" else node.meta.get("val")


def _unsupported_trait(tensor: torch.Tensor) -> str | None:
    if tensor.dtype not in ELEMENTS:
        return f"the type {tensor.dtype}"
    if tensor.layout != torch.strided:
        return f"the layout {tensor.layout}"
    return None if tensor.device.type == "cpu" else f"the device {tensor.device}"


def draws_random_numbers(graph: fx.Graph) -> bool:
    """Return whether `evaluate` needs a seed for the graph."""
    return any(rule.draws for node in graph.nodes if (rule := rule_for(node.target)))
