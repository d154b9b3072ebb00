"""Keeps what is computed from a model's weights alone, such as packed matrices, for as long as those are unchanged.

`emitters/weights.py` decides what that is, and `watching.py` when it is stale. A prepared array is shared by every
graph and shape that needs it, and is freed when they or its weights are.
"""

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from hlokiln.adapters.torch import tensors, watching
from hlokiln.adapters.torch.loader import Preparation
from hlokiln.forks import PerProcess
from hlokiln.runtime.arguments import ArrayLayout
from hlokiln.runtime.memory import AlignedBuffer

_MOST_STRAIN = 64
_STRAIN_OF_A_CHANGE = 4
"""Each call that finds its weights unchanged takes away 1. So one change in five calls is as much as is tolerated."""


class _Prepared:
    def __init__(self, preparation: Preparation, addresses: list[int]) -> None:
        self.buffer = AlignedBuffer(ArrayLayout(preparation.executable.manifest["results"][0]).nbytes)
        preparation.executable([*addresses, self.buffer.address], tensors.threads())


_prepared: weakref.WeakValueDictionary[Hashable, _Prepared] = weakref.WeakValueDictionary()
_preparing = PerProcess(threading.Lock)


class Binding:
    """The prepared arrays for one set of weights. A call holds on to it while it reads them."""

    def __init__(self, owner: "PreparedWeights", key: Hashable, arrays: list[_Prepared], watches: list[Any]) -> None:
        self._owner, self._key, self._arrays, self.watches = weakref.ref(owner), key, arrays, watches
        self.addresses = [array.buffer.address for array in arrays]

    def release(self) -> None:
        if (owner := self._owner()) and owner.bindings.pop(self._key, None):
            owner.strain += _STRAIN_OF_A_CHANGE


class PreparedWeights:
    """The prepared parameters of one module. Dynamo calls one graph with the weights of every model that fits it."""

    def __init__(self, preparations: Sequence[Preparation]) -> None:
        self._preparations = preparations
        self._sources = sorted({source for each in preparations for source in each.sources})
        self.bindings: dict[Hashable, Binding] = {}
        """By the addresses of the weights."""
        self.strain = 0
        self._unwatched: Binding | None = None

    @property
    def pays(self) -> bool:
        """Whether the weights stay the same for long enough to be worth preparing."""
        return self.strain < _MOST_STRAIN

    def current(self, arguments: Sequence[Any], addresses: Sequence[int]) -> Binding:
        """Return the prepared arrays for a call's tensors, after preparing any that are missing or stale."""
        weights, key = [arguments[n] for n in self._sources], tuple([addresses[n] for n in self._sources])
        binding, now = self.bindings.get(key), watching.observe()
        if binding and all(watch.is_intact(weight, now) for watch, weight in zip(binding.watches, weights)):
            self.strain -= self.strain > 0
            return binding
        with _preparing.get():
            return self._bind(key, weights, addresses)

    def _bind(self, key: Hashable, weights: list[Any], addresses: Sequence[int]) -> Binding:
        watches = dict(zip(self._sources, watching.watch_all(weights)))
        arrays = []
        for preparation in self._preparations:
            sources = [(watches[source], addresses[source]) for source in preparation.sources]
            name = (preparation.identity, *sources) if all(watch for watch, _ in sources) else object()
            arrays.append(_prepared.get(name) or _Prepared(preparation, [address for _, address in sources]))
            _prepared[name] = arrays[-1]
        binding = Binding(self, key, arrays, list(watches.values()))
        for watch in filter(None, watches.values()):
            watch.dependants.add(binding)
        if all(watches.values()):
            self.bindings[key] = binding
        else:  # A weight with no watch is prepared again in each call. This keeps the other arrays alive meanwhile.
            self._unwatched = binding
            self.strain += _STRAIN_OF_A_CHANGE
        return binding
