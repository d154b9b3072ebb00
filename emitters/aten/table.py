"""The table of operators, and what a rule is told about the call that it lowers.

A rule takes a `Call` and then the operator's own arguments, with an `HloArray` for each tensor and a Python number for
each size. It works out its result's shape, because the graph's may be symbolic. It may return a wider type than the
operator's, which the interpreter then rounds once. It is not given the keywords that only describe the result's type
or memory, such as `dtype` and `memory_format`.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from emitters.aten.elements import ELEMENTS, opmath
from emitters.hlo.builder import HloArray
from emitters.hlo.shapes import ElementType

aten, prims = torch.ops.aten, torch.ops.prims
Function = TypeVar("Function", bound=Callable[..., Any])
Refusal = Callable[..., str | None]
"""Takes an operator's arguments, with fake tensors for its tensors, and says why the rule cannot lower them."""


class Check(NamedTuple):
    """An error that PyTorch would raise, which only the data can reveal. `failed` is a scalar."""

    failed: HloArray
    error: type[Exception]
    message: str


class Rule(NamedTuple):
    """One row of the table."""

    lower: Callable[..., Any]
    refusal: Refusal | None
    draws: bool
    """Whether the operator draws random numbers."""


@dataclass(slots=True)
class Evaluation:
    """The state of one walk over a graph."""

    seed: HloArray | None
    """The state from which the next random operator takes its key."""
    values: dict[fx.Node, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)

    def concrete(self, size: Any) -> int:
        """Return the value of a size or a stride from a node's metadata. This is slow if it is symbolic."""
        if isinstance(size, int):
            return size
        known: dict[Any, int] = {}
        for node, value in self.values.items():
            fake = node.meta.get("val")
            pairs = zip(getattr(fake, "shape", ()), value.dims) if isinstance(value, HloArray) else [(fake, value)]
            known |= {symbolic.node.expr: actual for symbolic, actual in pairs if isinstance(symbolic, torch.SymInt)}
        return int(size.node.expr.xreplace(known))


class Call(NamedTuple):
    """One call of an operator. `fake` is PyTorch's stand-in for its result, whose sizes may be symbolic."""

    node: fx.Node
    fake: Any
    evaluation: Evaluation

    @property
    def element(self) -> ElementType:
        """The type of the result, or of the first of several."""
        return ELEMENTS[(self.fake[0] if isinstance(self.fake, tuple | list) else self.fake).dtype]

    @property
    def opmath(self) -> ElementType:
        """The type in which the result is computed."""
        return opmath(self.element)

    def is_used(self, result: int) -> bool:
        """Return whether the graph reads one of the operator's several results."""
        return any(user.target is not operator.getitem or user.args[1] == result for user in self.node.users)

    def check(self, failed: HloArray, error: type[Exception], message: str) -> None:
        """Have the run raise an error if any element of `failed` is true."""
        if 0 not in failed.dims:
            anywhere = failed.reduce("or", False, range(failed.rank)).reshape(()) if failed.rank else failed
            self.evaluation.checks.append(Check(anywhere, error, message))


RULES: dict[Any, Rule] = {}
"""The rule for each overload of an operator, or for the operator itself if all its overloads share one."""


def lowers(*operators: Any, unless: Refusal | None = None, draws: bool = False) -> Callable[[Function], Function]:
    """Enter a function in the table as the rule for some operators."""

    def enter(function: Function) -> Function:
        for each in operators:
            assert each not in RULES, f"{each} has two rules"
            RULES[each] = Rule(function, unless, draws)
        return function

    return enter


def rule_for(target: Any) -> Rule | None:
    """Return the rule for a node's target. An overload that writes to an argument has none."""
    if (rule := RULES.get(target)) is None and isinstance(target, torch._ops.OpOverload):
        return None if target._schema.is_mutable else RULES.get(target.overloadpacket)
    return rule


def axis_of(x: HloArray, dim: int) -> int:
    """Return the axis that a possibly negative `dim` names. PyTorch lets a scalar have the axes 0 and -1."""
    return dim % max(x.rank, 1)


def axes_of(x: HloArray, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """Return, in order, the axes that a reduction names. If it names none, it means all."""
    named = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.rank for dim in named)) if named and x.rank else tuple(range(x.rank))


def per_axis(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    """Return a stride, a padding or the like for each of `count` axes. One value stands for all."""
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * count if len(listed) == 1 else listed


def replaced(dims: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """Return `dims` with any number of sizes in place of the one at `axis`."""
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def along(x: HloArray, axis: int, key: int | slice) -> HloArray:
    """Return `x` indexed or sliced along one axis."""
    return x[(*(slice(None),) * axis, key)]
