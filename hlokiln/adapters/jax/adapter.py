"""The JAX adapter. It finds each call's signature, traces the function, and runs the artifact on JAX arrays.

Ordinary calls go through `dispatch.py`. An artifact is run from here after `lower(...).compile()`, and in a process
where JAX cannot do the dispatch: one whose default device is not the CPU, one whose JAX has moved the seam, or a
forked child.
"""

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax._src import api_util, config, core
from jax.extend import source_info_util
from jax.tree_util import default_registry
from numpy.typing import NDArray

from hlokiln import forks
from hlokiln.adapters.base import Adapter, Call, Runner, Specialization, log, name_of
from hlokiln.adapters.jax import arrays, on_gpu, portable
from hlokiln.adapters.jitted import is_full
from hlokiln.errors import UnsupportedModule
from hlokiln.runtime.artifact import Artifact
from hlokiln.runtime.gpu.executable import GpuExecutable

_is_lowering = ContextVar("is_lowering", default=False)
# These extra keyword arguments carry the state of NNX objects and of Keras variables into the trace.
_NNX, _KERAS = "_hlokiln_nnx", "_hlokiln_keras"

# Leave this package out of source locations, so that JAX's messages and ours point at the user's code.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A static argument, boxed to become a part of the pytree's structure. `type` tells 1 from 1.0 and True."""

    value: Any
    type: type


class _WriteBack(NamedTuple):
    """The functions that take the state which a call has changed, for each kind of state that the call has."""

    nnx: Callable[[Any], None] | None
    keras: Callable[[Any], None] | None


class JaxAdapter(Adapter):
    """The adapter for a function that JAX can trace. Its settings mean what those of `jax.jit` do."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: int | Iterable[int] | None = None,
        static_argnames: str | Iterable[str] | None = None,
        donate_argnums: int | Iterable[int] | None = None,
        donate_argnames: str | Iterable[str] | None = None,
        fallback: str | None = None,
    ) -> None:
        if fallback not in (None, "jax"):
            raise ValueError(f'fallback is "jax" or None, not {fallback!r}')
        self.function, self._name = function, name_of(function)
        signature = api_util.fun_signature(function)  # This is None for some built-in functions.
        # This validates the settings as `jax.jit` does, and finds each chosen argument's position and its name.
        donated_numbers, donated_names, self._static_numbers, self._static_names = api_util.resolve_argnums(
            function, signature, donate_argnums, donate_argnames, static_argnums, static_argnames
        )
        self._donation: dict[str, Any] = {"donate_argnums": donated_numbers, "donate_argnames": donated_names or None}
        static = {"static_argnums": self._static_numbers, "static_argnames": self._static_names or None}
        self.jit_settings = self._donation | static
        """The same settings, as keyword arguments of `jax.jit`."""
        self._run_in_jax = self.jit_runner(self._name)
        self.fallback = self._run_in_jax if fallback else None
        self._has_warned = False
        self._keras_variables: dict[Hashable, Any] = {}
        """For each signature of the user's own arguments, the Keras variables that the function uses."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        args, kwargs = self._with_static_boxed(args, kwargs)
        write_back = None
        if "flax.nnx" in sys.modules and (found := _nnx_state().extract(args, kwargs)):
            args, kwargs, write_back = found.args, {**found.kwargs, _NNX: found.state}, found.write_back
        call = _flattened(args, kwargs, _WriteBack(write_back, None))
        if _has_keras() and (variables := self._variables_of(call)):
            kwargs = {**kwargs, _KERAS: (variables, variables.values())}
            return _flattened(args, kwargs, _WriteBack(write_back, variables.assign))
        return call

    def lower(self, call: Call) -> Specialization:
        return _JaxSpecialization(self._traced(call))

    def is_tracing(self) -> bool:
        return not core.trace_state_clean()

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_lowering.get() and not self._has_warned:
            self._has_warned = True
            log.warning("%s is inside a JAX transformation, so JAX runs it: apply hlokiln.jit last", self._name)
        return self._run_in_jax(self.bind(args, kwargs))

    def jit_runner(self, name: str) -> Runner:
        """Return a runner that leaves each call to a new `jax.jit`, which knows the function by this name."""
        jitted = jax.jit(_pure(self.function, name), **self._donation)

        def run(call: Call) -> Any:
            args, kwargs = call.structure.unflatten(call.leaves)
            return _finish(call, *jitted(*args, **kwargs))

        return run

    def holds_objects(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether any argument that is not static holds a mutable object of Flax's."""
        args, kwargs = self._with_static_boxed(args, kwargs)
        return "flax.nnx" in sys.modules and _nnx_state().extract(args, kwargs) is not None

    def watching_variables(self, on_use: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
        """Return a block in which each use of a Keras variable calls `on_use` first."""
        return _keras_state().watching(on_use) if _has_keras() else contextlib.nullcontext()

    def _with_static_boxed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._static_numbers or self._static_names:
            numbers = {number if number >= 0 else len(args) + number for number in self._static_numbers}
            args = tuple(_boxed(value) if number in numbers else value for number, value in enumerate(args))
            kwargs = {name: _boxed(value) if name in self._static_names else value for name, value in kwargs.items()}
        return args, kwargs

    def _traced(self, call: Call) -> Any:
        args, kwargs = call.structure.unflatten(call.leaves)
        token = _is_lowering.set(True)
        try:
            # JAX keeps every trace of a function for as long as the function lives, so trace one that is short-lived.
            return jax.jit(_pure(self.function, self._name), **self._donation).trace(*args, **kwargs)
        finally:
            _is_lowering.reset(token)

    def _variables_of(self, call: Call) -> Any:
        variables = self._keras_variables.get(call.signature)
        if variables is None:
            if is_full(len(self._keras_variables)):
                self._keras_variables.clear()  # Finding them again costs a trace, and no compile.
            variables = _keras_state().Variables(functools.partial(self._traced, call))
            self._keras_variables[call.signature] = variables
        return variables


class _JaxSpecialization(Specialization):
    def __init__(self, traced: Any) -> None:
        self._jaxpr, self._out_tree = traced.jaxpr, jax.tree.structure(traced.out_info)
        donated = [info.donated for info in jax.tree.leaves(traced.args_info)]
        self._donated = [number for number, is_donated in enumerate(donated) if is_donated]
        self.module, self._constants = portable.lower(self._jaxpr, self._donated)
        self._readers = [arrays.reader(aval) for aval in self._jaxpr.in_avals]
        self._makers = [arrays.maker(aval) for aval in self._jaxpr.out_avals]

    def parameters(self, call: Call) -> list[NDArray[Any]]:
        return _parameters(self._constants, self._readers, call)

    def load(self, artifact: Artifact) -> Runner:
        # The runner must not refer to `self`. That would keep a jaxpr and a module for each cached signature.
        executable, constants, donated = artifact.load(), self._constants, self._donated
        readers, makers, out_tree = self._readers, self._makers, self._out_tree
        if isinstance(executable, GpuExecutable) and (device := on_gpu.device_of(executable)):
            run_flat = on_gpu.runner(executable, device, constants, self._jaxpr, donated)
            return lambda call: _finish(call, *out_tree.unflatten(run_flat(call.leaves)))

        def run(call: Call) -> Any:
            parameters = _parameters(constants, readers, call)
            if donated:
                arrays.donate({len(constants) + number: call.leaves[number] for number in donated}, parameters)
            results = executable(*parameters, donate=bool(donated))
            return _finish(call, *out_tree.unflatten(map(operator.call, makers, results)))

        return run

    def explained(self, refusal: UnsupportedModule) -> UnsupportedModule:
        return portable.explained(self._jaxpr, refusal)


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any], write_back: _WriteBack) -> Call:
    leaves, tree = default_registry.flatten((args, kwargs))
    # The trace context holds JAX's settings that change a trace, such as 64-bit mode and matmul precision.
    return Call((tree, tuple(map(arrays.type_of, leaves)), config.trace_context()), leaves, tree, write_back)


def _pure(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap `function` to take the arguments as `bind` leaves them, and to return its result and the changed state."""

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*map(_unboxed, args), **{name: _unboxed(value) for name, value in kwargs.items()})

    def call_with_objects(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _NNX not in kwargs:
            return call(args, kwargs), None
        return _nnx_state().call_with(kwargs.pop(_NNX), call, args, kwargs)

    @functools.wraps(function, updated=())
    def pure(*args: Any, **kwargs: Any) -> Any:
        if _KERAS not in kwargs:
            return *call_with_objects(args, kwargs), None
        variables, values = kwargs.pop(_KERAS)
        (result, changed), assigned = variables.call_with(values, lambda: call_with_objects(args, kwargs))
        return result, changed, assigned

    pure.__name__ = name
    return pure


def _has_keras() -> bool:
    """Return whether Keras is loaded with its JAX back end, so that a function might use its variables."""
    return "keras.src.backend.jax" in sys.modules and sys.modules["keras"].backend.backend() == "jax"


@functools.cache
def _keras_state() -> Any:
    """Return the module that handles Keras. It imports Keras, which a program need not have."""
    with forks.postponed():
        from hlokiln.adapters.jax import keras_state
    return keras_state


@functools.cache
def _nnx_state() -> Any:
    """Return the module that handles Flax NNX. It imports Flax, which a program need not have."""
    with forks.postponed():
        from hlokiln.adapters.jax import nnx_state
    return nnx_state


def _parameters(constants: list[NDArray[Any]], readers: list[Any], call: Call) -> list[NDArray[Any]]:
    return [*constants, *map(operator.call, readers, call.leaves)]


def _finish(call: Call, result: Any, *changed_states: Any) -> Any:
    """Write changed state back to the call's NNX objects and Keras variables, if it has any, and return the result."""
    for write_back, changed in zip(call.state, changed_states):
        if write_back:
            write_back(changed)
    return result


def _boxed(value: Any) -> _Static:
    try:
        hash(value)
    except TypeError as error:
        raise ValueError(f"a static argument must be hashable, and this {type(value).__name__} is not") from error
    return _Static(value, type(value))


def _unboxed(value: Any) -> Any:
    return value.value if isinstance(value, _Static) else value
