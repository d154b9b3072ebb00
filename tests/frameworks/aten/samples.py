"""Checks the table of operators against PyTorch's own samples, and reports the share of core ATen that passes.

    python -m tests.frameworks.aten.samples [--samples 4] [--dtype float32] [--no-gradients] [NAME ...]

Each sample is traced with the table's decompositions, compiled, and compared with eager PyTorch. An operator passes if
it was called, and every sample that called it gave eager's result.
"""

import argparse
import collections
import functools
import random
import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from emitters import aten
from tests.frameworks.aten.lowering import Batch, Unsupported

BATCH_SIZE = 40
UNDEFINED = ("empty", "resize")
"""These operators leave elements uninitialised."""
# Sums in another order differ by more than PyTorch's default tolerances, which are meant for one rounding.
TOLERANCES = {torch.float32: 1e-4, torch.complex64: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Case(NamedTuple):
    name: str
    graph: Any
    arguments: list
    expected: list
    wide: Any
    """For narrow floats, a function that gives eager's results in f32."""
    called: set
    has_values: bool
    """Whether the values are defined. Of random and uninitialised tensors, only the shapes and types are compared."""


class Outcome(NamedTuple):
    name: str
    called: set
    verdict: str
    detail: str = ""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.called = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.called.add(operator)
        return operator(*args, **(kwargs or {}))


def core_operators():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = (getattr(getattr(torch.ops.aten, a), b or "default") for a, _, b in (n.partition(".") for n in names))
    return {overload for overload in overloads if torch.Tag.core in overload.tags}


def _as_function(info, sample, gradients):
    """Return a function of a sample's tensors, and those tensors."""
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], tree)
        results = [x for x in pytree.tree_leaves(info.op(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]
        if info.name == "linalg.eigh":  # Each eigenvector's sign is left open.
            results = [x.abs() for x in results]
        if info.name == "kthvalue" and first.dtype != torch.float32:  # So is the index of a tie, common in these types.
            results = results[:1]
        if not gradients:
            return results
        results = [x for x in results if x.requires_grad]
        weights = [torch.arange(x.numel()).cos().reshape(x.shape).to(x.dtype) for x in results]
        found = torch.autograd.grad(results, [x for x in tensors if x.requires_grad], weights, allow_unused=True)
        return [x for x in found if x is not None]

    return function, [leaves[at] for at in places]


def _copies(tensors):
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]


def _in_f32(function, tensors):
    return function(*(x.float() if x.is_floating_point() else x for x in _copies(tensors)))


def _trace(function, tensors):
    """Trace as AOTAutograd does: without mutation, and with the table's decompositions."""
    with torch._dispatch.python.enable_python_dispatcher():
        if any(x.requires_grad for x in tensors):
            function = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*_copies(tensors))
        pure = dispatch_functionalize(function, FunctionalTensorMode(_allow_token_discovery=True))
        tracer = make_fx(pure, aten.decompositions(), "fake", _allow_non_fake_inputs=True)
        graph = tracer(*(x.detach().clone() for x in tensors))
    graph.graph.eliminate_dead_code()
    return graph


def cases(info, dtype, count, gradients=False):
    """Yield a `Case` for a seeded choice of an operator's samples, or an `Outcome` for one that cannot be traced."""
    if dtype not in info.supported_dtypes("cpu") or (gradients and not info.supports_autograd):
        return
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=gradients))
    for number in sorted(random.Random(info.full_name).sample(range(len(samples)), min(count, len(samples)))):
        name, (function, tensors) = f"{info.full_name}[{number}]", _as_function(info, samples[number], gradients)
        try:
            with Recorder() as recorder:
                expected = function(*_copies(tensors))
        except Exception:
            continue  # Eager PyTorch has no result for this sample, so there is nothing to compare with.
        try:
            graph = _trace(function, tensors)
        except Exception as error:
            yield Outcome(name, recorder.called, "untraced", _summary(error))
            continue
        # An operator that PyTorch splits up before dispatch, such as avg_pool1d, is known only by the entry's name.
        called = {node.target for node in graph.graph.nodes} | recorder.called & aten.decompositions().keys()
        called.add(f"aten.{info.aten_name}")
        has_values = not any(word in name for word in UNDEFINED) and not aten.draws_random_numbers(graph.graph)
        wide = functools.partial(_in_f32, function, tensors) if dtype in (torch.float16, torch.bfloat16) else None
        tokens = [torch.empty(0)] * (len(graph.graph.find_nodes(op="placeholder")) - len(tensors))
        yield Case(name, graph, tensors + tokens, expected, wide, called, has_values)


def _compare(case, results):
    if isinstance(results, Exception):
        raise results
    for number, (actual, expected) in enumerate(zip(results, case.expected, strict=True)):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{actual.shape} {actual.dtype}"
        tolerance = TOLERANCES.get(expected.dtype)
        close = functools.partial(torch.testing.assert_close, actual, rtol=tolerance, atol=tolerance, equal_nan=True)
        try:
            if case.has_values:
                close(expected.detach())
        except AssertionError:
            if case.wide is None:
                raise
            # Some of eager's kernels add up in the narrow type, and so are further from the truth than hlokiln is.
            close(case.wide()[number].detach().to(actual.dtype))


def _summary(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _failure(case, error):
    verdict = "unsupported" if isinstance(error, Unsupported) else "failed"
    return Outcome(case.name, case.called, verdict, _summary(error))


def _run(pending):
    batch, added = Batch(), []
    for case in pending:
        try:
            batch.add(case.graph, case.arguments)
            added.append(case)
        except Exception as error:
            yield _failure(case, error)
    try:
        results = batch.run() if added else []
    except Exception as error:
        halves = added[: len(added) // 2], added[len(added) // 2 :]
        yield from [_failure(added[0], error)] if len(added) == 1 else [x for half in halves for x in _run(half)]
        return
    for case, result in zip(added, results):
        try:
            _compare(case, result)
            yield Outcome(case.name, case.called, "passed")
        except Exception as error:
            yield _failure(case, error)


def outcomes(infos, dtype, count, gradients=False):
    pending = []
    for info in infos:
        for case in cases(info, dtype, count, gradients):
            if isinstance(case, Outcome):
                yield case
            else:
                pending.append(case)
        if len(pending) >= BATCH_SIZE:
            yield from _run(pending)
            pending = []
    yield from _run(pending)


def core_share(found):
    """Return the core operators that passed, that failed, that were refused every time, and that no sample called."""
    verdicts = collections.defaultdict(set)
    for outcome in found:
        for operator in outcome.called:
            verdicts[_name(operator)].add(outcome.verdict)
    groups = {"passed": [], "failed": [], "never lowered": [], "never called": []}
    for name in sorted(set(map(_name, core_operators()))):
        seen = verdicts[name]
        group = "failed" if "failed" in seen else "passed" if "passed" in seen else "never lowered"
        groups[group if seen else "never called"].append(name)
    return groups


def _name(operator):
    return str(getattr(operator, "overloadpacket", operator))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="Check only the entries of op_db with these names.")
    parser.add_argument("--samples", type=int, default=4, help="The most samples to take from each entry.")
    parser.add_argument("--dtype", default="float32", help="The type of the samples.")
    parser.add_argument("--no-gradients", action="store_true", help="Compare only results, and not gradients too.")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    infos, dtype = [info for info in op_db if info.name in flags.names or not flags.names], getattr(torch, flags.dtype)
    found = []
    for gradients in [False] if flags.no_gradients or not dtype.is_floating_point else [False, True]:
        for outcome in outcomes(infos, dtype, flags.samples, gradients):
            found.append(outcome)
            if outcome.verdict != "passed":
                print(outcome.verdict, outcome.name, "(gradient)" * gradients, outcome.detail, flush=True)
    groups = core_share(found)
    passed, total = len(groups.pop("passed")), len(set(map(_name, core_operators())))
    if not flags.names:
        for group, names in groups.items():
            print(f"core operators, {group}:", *names or ["none"])
        print(f"core ATen: {passed} of {total} operators pass ({passed / total:.0%})")
    print("samples:", dict(collections.Counter(outcome.verdict for outcome in found)))
    sys.exit(any(outcome.verdict == "failed" for outcome in found))


if __name__ == "__main__":
    main()
