"""Cuts an ATen graph into the regions that hlokiln compiles, and builds the function that runs them in turn.

Most graphs are one region. There are two reasons for a cut:

- An operator that hlokiln lacks runs in PyTorch, between two regions.
- When a model decodes with a growing cache, only its attention depends on the length. The rest, which reads the
  weights, gets regions of its own. Those are compiled once, and a new length needs only one small module.

A view or a size is *floating*: it belongs to no region, and is computed afresh wherever it is needed. So a view is
never copied to cross a cut, and a result that is a view shares its memory with its base, as in eager PyTorch.
"""

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import fx
from torch.utils import _pytree as pytree

from hlokiln.embedded import compiler

_Node: TypeAlias = Any
_Kind: TypeAlias = Literal["fixed", "varying", "pytorch"]
_aten = torch.ops.aten
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_EMBEDDED_CONSTANT = 8
"""A constant tensor with more elements than this is passed to a region as an argument."""


class Subgraph(NamedTuple):
    """A region as a functional graph of its own."""

    module: Any
    """A GraphModule. Its last results are the new values of the `written` arguments."""
    orders: list[tuple[int, ...] | None]
    """For each result, its axes from major to minor in memory."""
    written: list[int]
    weights: list[int]
    """The arguments that are a model's parameters or buffers, of a shape that Dynamo's guards keep fixed."""


class _Step(NamedTuple):
    kind: _Kind
    nodes: list[_Node]
    writes: list[_Node]
    """The `copy_` nodes, each of which overwrites an input of the graph, that take effect at the end of this step."""


def partition(
    module: Any,
    weights: Collection[_Node],
    saved: Collection[_Node],
    new_region: Callable[[Subgraph], Callable[..., Any]],
    hand_back: Callable[[str, str], None],
) -> Callable[..., Any]:
    """Return a function that does what the GraphModule does. `hand_back` is told each missing operator and its place.

    The `saved` results are those that only the backward graph reads.
    """
    return _Partition(module, weights, saved).driver(new_region, hand_back)


class _Partition:
    def __init__(self, module: Any, weights: Collection[_Node], saved: Collection[_Node]) -> None:
        self._module, self._nodes = module, list(module.graph.nodes)
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._weights = {node for node in weights if not _is_symbolic(node)}
        writes = [node for node in self._nodes if _is_write(node)]
        for write in writes:
            write.replace_all_uses_with(write.args[0])
        for node in self._nodes:  # A saved result may not have the strides that a view of it was traced with.
            if node.target is _aten.view.default or node.target is _aten._unsafe_view.default:
                node.target = _aten.reshape.default
        operations = [node for node in self._nodes if node.op == "call_function" and not _is_write(node)]
        why_unsupported = compiler.part("aten").why_unsupported
        self._refusals = {node: reason for node in operations if (reason := why_unsupported(node))}
        self._floating: set[_Node] = set()
        for node in self._nodes:
            if self._floats(node):
                self._floating.add(node)
        kinds = self._kinds([node for node in operations if node not in self._floating])
        self._steps = [_Step(kind, list(nodes), []) for kind, nodes in itertools.groupby(kinds, kinds.__getitem__)]
        self._place(writes)
        self._channels_last = self._free_images(set(saved))

    def _free_images(self, saved: set[_Node]) -> set[_Node]:
        """Return the saved results to leave channels-last, which is how the compiler computes convolutions."""
        targets = {node.target for node in self._nodes}
        if len(self._steps) != 1 or _aten.convolution.default not in targets or _aten.as_strided.default in targets:
            return set()
        others = [node for node in self._nodes[-1].all_input_nodes if node not in saved or node in self._floating]
        return {node for node in saved - set(self._reach(others)[1]) if getattr(node.meta.get("val"), "ndim", 0) == 4}

    def _floats(self, node: _Node) -> bool:
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(self._module)
            return not isinstance(constant, torch.Tensor) or constant.numel() <= _LARGEST_EMBEDDED_CONSTANT
        if node.op != "call_function" or node in self._refusals:
            return False
        if node.target is operator.getitem:
            return node.args[0] in self._floating
        return getattr(node.target, "is_view", False) or isinstance(node.meta.get("val"), (*_SYMBOLS, int, float))

    def _reach(self, needed: Iterable[_Node]) -> tuple[list[_Node], list[_Node]]:
        """Return the floating nodes that it takes to make the `needed` ones, and the other nodes that those lead to."""
        found, pending = {}, list(needed)[::-1]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = node in self._floating
                pending += reversed(node.all_input_nodes) if found[node] else ()
        return [node for node in found if found[node]], [node for node in found if not found[node]]

    def _kinds(self, nodes: list[_Node]) -> dict[_Node, _Kind]:
        kinds: dict[_Node, _Kind] = {}
        weight_bytes = {"fixed": 0, "varying": 0, "pytorch": 0}
        for node in nodes:
            floating, read = self._reach(node.all_input_nodes)
            if node.target is operator.getitem and node.args[0] in kinds:
                kinds[node] = kinds[node.args[0]]
            elif node in self._refusals:
                kinds[node] = "pytorch"
            else:
                kinds[node] = "varying" if any(map(_is_symbolic, [node, *floating, *read])) else "fixed"
            weight_bytes[kinds[node]] += sum(each.meta["val"].nbytes for each in read if each in self._weights)
        if weight_bytes["fixed"] > weight_bytes["varying"]:
            return kinds
        return {node: "varying" if kind == "fixed" else kind for node, kind in kinds.items()}

    def _place(self, writes: list[_Node]) -> None:
        """Put each write in the earliest step after which its value is known and the old one is no longer read."""
        last: dict[_Node, int] = {}
        for number, step in enumerate(self._steps):
            last |= dict.fromkeys([*step.nodes, *self._reach(_inputs(step.nodes))[1]], number)
        if writes and not self._steps:
            self._steps.append(_Step("pytorch", [], []))
        for write in writes:
            touched = self._reach(write.all_input_nodes)[1]
            number = max(last.get(node, 0) for node in touched)
            last |= dict.fromkeys(touched, number)
            self._steps[number].writes.append(write)

    def driver(
        self, new_region: Callable[[Subgraph], Callable[..., Any]], hand_back: Callable[[str, str], None]
    ) -> Callable[..., Any]:
        graph = fx.Graph()
        copies: dict[_Node, _Node] = {}

        def copy(node: _Node) -> _Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        output = self._nodes[-1]
        users = [*([*step.nodes, *step.writes] for step in self._steps), [output]]
        reads = [self._reach(_inputs(nodes))[1] for nodes in users]
        last_read = {node: number for number, read in enumerate(reads) for node in read}
        for node in self._module.graph.find_nodes(op="placeholder"):
            copy(node)
        for number, step in enumerate(self._steps):
            if step.kind == "pytorch":
                for node in [*step.nodes, *step.writes]:
                    if node in self._refusals and node.target is not operator.getitem:
                        graph.call_function(_once(hand_back, self._refusals[node], _place_in_source(node)))
                    copy(node)
                continue
            own = set(step.nodes)
            inputs = [node for node in reads[number] if node not in own]
            outputs = [node for node in step.nodes if last_read.get(node, 0) > number]
            region = new_region(self._subgraph(step, inputs, outputs))
            call = graph.call_function(_function(region), tuple(_resolved(copy(node)) for node in inputs))
            copies |= {node: graph.call_function(operator.getitem, (call, n)) for n, node in enumerate(outputs)}
        copy(output)
        return fx.GraphModule(self._module, graph).forward  # type: ignore[no-any-return]

    def _subgraph(self, step: _Step, inputs: list[_Node], outputs: list[_Node]) -> Subgraph:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node, placeholder in copies.items():
            placeholder.meta = dict(node.meta)
        floating = self._reach(_inputs([*step.nodes, *step.writes]))[0]
        for node in sorted([*floating, *step.nodes], key=self._positions.__getitem__):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        results = [*outputs, *(write.args[1] for write in step.writes)]
        graph.output([copies[node] for node in results])
        numbers = {node: number for number, node in enumerate(inputs)}
        written = [numbers[write.args[0]] for write in step.writes]
        weights = [number for node, number in numbers.items() if node in self._weights]
        return Subgraph(fx.GraphModule(self._module, graph), list(map(self._order, results)), written, weights)

    def _order(self, node: _Node) -> tuple[int, ...] | None:
        """Return the order in memory that a region gives a result. It is eager PyTorch's, if the user can see it."""
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return None
        if node in self._channels_last:
            return 0, 2, 3, 1
        sizes, strides = (list(map(_typical, numbers)) for numbers in (value.shape, value.stride()))
        return tuple(compiler.part("aten.modules").memory_order(sizes, strides))


def _typical(size: Any) -> int:
    """Return the value that a size had when the graph was traced. One that depends on data counts as large."""
    return int(size if isinstance(size, int) else 1 << 20 if size.node.hint is None else size.node.hint)


def _inputs(nodes: Iterable[_Node]) -> list[_Node]:
    return [each for node in nodes for each in node.all_input_nodes]


def _is_write(node: _Node) -> bool:
    return node.target is _aten.copy_.default and node.args[0].op == "placeholder" and node.args[0].meta["val"].is_cpu


def _is_symbolic(node: _Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("val"))
    sizes = (size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value]))
    return any(isinstance(size, _SYMBOLS) and not size.node.expr.is_number for size in sizes)


def _resolved(node: _Node) -> _Node:
    """Return a node for the same tensor, without the lazy conjugation or negation that PyTorch may have left on it."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and (value.is_conj() or value.is_neg()):
        return node.graph.call_method("resolve_neg", (node.graph.call_method("resolve_conj", (node,)),))
    return node


def _function(region: Callable[..., Any]) -> Callable[..., Any]:
    """Return `region` as a plain function, the only kind of callable that FX can name in the code that it writes."""

    def run_region(*arguments: Any) -> Any:
        return region(arguments)

    return run_region


def _once(hand_back: Callable[[str, str], None], reason: str, place: str) -> Callable[[], None]:
    """Return a function that reports a missing operator when it first runs. Dynamo would wrap an earlier error."""
    is_reported = False

    def report() -> None:
        nonlocal is_reported
        if not is_reported:
            hand_back(reason, place)
            is_reported = True

    return report


def _place_in_source(node: _Node) -> str:
    """Return the innermost line of the traceback that PyTorch recorded for a node, as `file:line`."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else node.name
