"""A part of an ATen graph that hlokiln compiles, once for each signature that proves worth it."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from cachetools import LRUCache

from hlokiln.adapters import jitted
from hlokiln.adapters.torch import check
from hlokiln.adapters.torch.loader import Loader, Request
from hlokiln.adapters.torch.partition import Subgraph
from hlokiln.adapters.torch.specialization import Specialization
from hlokiln.embedded import compiler, tally
from hlokiln.errors import Error, UnsupportedModule
from hlokiln.forks import PerProcess

_log = logging.getLogger("hlokiln")
_Runner: TypeAlias = Callable[[Sequence[Any]], list[Any]]

_COMPILE_SECONDS, _COMPILE_SECONDS_PER_NODE = 0.03, 0.001
"""A rough estimate of what a new shape costs."""
_SHARE_THAT_PROVES = 0.05
"""A shape is compiled once it has spent this share of that cost in PyTorch.

So a whole model is compiled by a shape's second or third call, and one token's attention only after dozens.
"""
_MOST_DEFERRED_SHAPES = 1 << 14


class Policy(NamedTuple):
    """What the `HLOKILN_*` variables ask for."""

    falls_back: bool
    checks: bool

    def hand_back(self, reason: str, place: str) -> None:
        """Count work that PyTorch does in hlokiln's place, or raise if that is not allowed."""
        if not self.falls_back:
            raise UnsupportedModule(f"hlokiln cannot compile {place}: {reason}")
        tally.count_handed_back(reason, place, "PyTorch")


class Region:
    """A function from a subgraph's arguments to its results. Threads may share it."""

    def __init__(self, name: str, loader: Loader, policy: Policy, subgraph: Subgraph, *, keeps_weights: bool) -> None:
        self._name, self._loader, self._policy, self._subgraph = name, loader, policy, subgraph
        self._convention = compiler.part("aten.modules").Convention(subgraph.orders, subgraph.written)
        self._digest = compiler.part("aten.digest").digest(subgraph.module)
        inputs = subgraph.module.graph.find_nodes(op="placeholder")
        read_only = set(subgraph.weights) - set(subgraph.written)
        # Dynamo checks the type of a model's weights in each call, but may know an optimiser's only by their identity.
        self._unguarded = sorted(set(range(len(inputs))) - read_only)
        self._steady = read_only if keeps_weights else set()
        # PyTorch draws other random numbers, so deferring would let the timing and the cache decide a seeded result.
        self._may_defer = policy.falls_back and not compiler.part("aten").draws_random_numbers(subgraph.module.graph)
        self._runners: dict[Hashable, _Runner] = {}
        self._seconds_in_pytorch: LRUCache[Hashable, float] = LRUCache(_MOST_DEFERRED_SHAPES)
        self._proof = _SHARE_THAT_PROVES * (
            _COMPILE_SECONDS + _COMPILE_SECONDS_PER_NODE * len(subgraph.module.graph.nodes)
        )
        self._compiling = PerProcess(threading.Lock)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        signature = tuple([_type_of(arguments[position]) for position in self._unguarded])
        runner = self._runners.get(signature)
        if runner is None or _is_wasteful(runner):
            with self._compiling.get():
                runner = self._runner(signature, arguments)
        return runner(arguments)

    def _runner(self, signature: Hashable, arguments: Sequence[Any]) -> _Runner:
        if runner := self._runners.get(signature):
            if not _is_wasteful(runner):
                return runner  # Another thread has just made it.
            self._steady = set()
        request = self._request(arguments)
        is_proven = runner or not self._runners or self._seconds_in_pytorch.get(signature, 0) >= self._proof
        may_defer = self._may_defer and not torch.are_deterministic_algorithms_enabled()
        if may_defer and not is_proven and not self._loader.is_cached(request):
            return lambda arguments: self._deferred(signature, arguments)
        if jitted.is_full(len(self._runners)):
            del self._runners[secrets.choice(list(self._runners))]
        runner = self._runners[signature] = self._compiled(request)
        return runner

    def _request(self, arguments: Sequence[Any]) -> Request:
        tensors = [position for position, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        steady = [number for number, position in enumerate(tensors) if position in self._steady]
        identity = f"{self._digest} {self._convention} {steady} {list(map(_type_of, arguments))}"
        return Request(self._name, self._subgraph.module, self._convention, arguments, steady, identity)

    def _compiled(self, request: Request) -> _Runner:
        try:
            compiled = Specialization(self._loader.load(request), request.arguments, self._subgraph.written)
        except Exception as error:
            _log.debug("hlokiln cannot compile %s", self._name, exc_info=True)
            reason = str(error) if isinstance(error, Error) else f"hlokiln failed with {type(error).__name__}: {error}"
            self._policy.hand_back(reason, self._name)
            return self._in_pytorch
        if self._policy.checks and not compiled.has_effects:
            check.compare(self._name, compiled, self._in_pytorch, request.arguments)
        return compiled

    def _deferred(self, signature: Hashable, arguments: Sequence[Any]) -> list[Any]:
        start = time.perf_counter()
        results = self._in_pytorch(arguments)
        with self._compiling.get():
            self._seconds_in_pytorch[signature] = (
                self._seconds_in_pytorch.get(signature, 0) + time.perf_counter() - start
            )
        tally.count_deferred()
        return results

    def _in_pytorch(self, arguments: Sequence[Any]) -> list[Any]:
        results, written = list(self._subgraph.module.forward(*arguments)), self._subgraph.written
        returned = len(results) - len(written)
        for position, value in zip(written, results[returned:]):
            arguments[position].detach().copy_(value)
        return results[:returned]


def _type_of(argument: Any) -> Hashable:
    return (argument.dtype, argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else repr(argument)


def _is_wasteful(runner: _Runner) -> bool:
    """Return whether a runner prepares its weights so often that a module which reads them as they are is quicker."""
    return isinstance(runner, Specialization) and runner.weights is not None and not runner.weights.pays
