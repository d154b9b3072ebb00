"""What `hlokiln.jit` returns for a JAX function. A real `jax.jit` dispatches each call, at JAX's own cost.

One `jax.jit` serves every signature for as long as it can. It cannot write state back to Flax's or Keras's objects, nor
forget a single signature. A function that turns out to need either gets a `jax.jit` for each signature instead, which
Python code looks up on each call.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from hlokiln.adapters import jitted
from hlokiln.adapters.base import Call, Runner, log
from hlokiln.adapters.jax import routing, seam
from hlokiln.adapters.jax.adapter import JaxAdapter
from hlokiln.client import Client


class _NeedsSignatures(BaseException):
    """Abandons a trace by the shared `jax.jit`. It is no `Exception`, which the user's code or Keras might catch."""


class JaxJitted(jitted.Jitted):
    """A JAX function that is compiled the first time it is called with each signature. Threads may share it."""

    _adapter: JaxAdapter

    def __init__(
        self, function: Callable[..., Any], adapter: JaxAdapter, client: Client, options: Mapping[str, object] | None
    ) -> None:
        super().__init__(function, adapter, client, options)
        self._route = routing.Route(self._name, client, options, falls_back=adapter.fallback is not None)
        self._shared: Any = None
        """The `jax.jit` that serves every signature, while there is one."""
        self._uses_seam: bool | None = None
        """The first call decides this. Asking JAX for its device any sooner would start it before it is configured."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._route.outage and self._route.ends_outage():
            self._forget_signatures()
        shared = self._shared
        try:
            return self._call_unshared(args, kwargs) if shared is None else shared(*args, **kwargs)
        except _NeedsSignatures:
            if shared is None:
                raise  # This belongs to the trace of an outer function.
            self._shared = None
        except routing.CompileAfterFork:
            if not self._uses_seam:
                raise
            self._uses_seam, self._shared, self._runners = False, None, {}
        except Exception as error:
            if _is_about_donation(error) and (separate := _without_repeats(args, kwargs)):
                args, kwargs = separate
            elif shared is not None and self._adapter.holds_objects(args, kwargs):
                self._shared = None  # Some of Flax's objects are not pytrees, so JAX refuses them before it traces.
            else:
                raise
        return self(*args, **kwargs)

    def _call_unshared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._uses_seam is None:
            with self._compiling.get():
                if self._uses_seam is None:
                    uses_seam = _install_routes()
                    self._shared = self._new_shared() if uses_seam else None
                    self._uses_seam = uses_seam
            return self(*args, **kwargs)
        if self._shared is not None:  # Another thread has just made the first call.
            return self(*args, **kwargs)
        return self._run(self._adapter.bind(args, kwargs)) if self._uses_seam else super().__call__(*args, **kwargs)

    def _compiled_runner(self, call: Call) -> Runner:
        if self._uses_seam:
            return self._adapter.jit_runner(self._route.marked_name())
        return super()._compiled_runner(call)

    def _new_shared(self) -> Any:
        adapter, traces = self._adapter, itertools.count()

        def abandon() -> None:
            raise _NeedsSignatures

        @functools.wraps(adapter.function, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            if jitted.is_full(next(traces)) or adapter.holds_objects(args, kwargs):
                abandon()
            with adapter.watching_variables(abandon):
                return adapter.function(*args, **kwargs)

        traced.__name__ = self._route.marked_name()
        return jax.jit(traced, **adapter.jit_settings)

    def _forget_signatures(self) -> None:
        """Drop all code, since JAX cannot drop only the signatures that fell back to XLA."""
        with self._compiling.get():
            self._runners.clear()
            self._shared = self._shared and self._new_shared()


def _install_routes() -> bool:
    """Return whether JAX will hand this process's modules to the routes. If not, Python code converts each array."""
    if jax.default_backend() != "cpu":
        return False
    try:
        routing.install()
    except seam.SeamMoved as error:
        log.info("hlokiln.jit uses its portable lowering: %s", error)
        return False
    return True


def _is_about_donation(error: Exception) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "donate" in str(error).partition("\n")[0]


def _without_repeats(args: Any, kwargs: Any) -> Any:
    """Return the arguments with a copy in place of each repeat of an array, or None if there is no repeat.

    XLA refuses a donated array that is passed twice. An array that an earlier call has deleted raises `RuntimeError`.
    """
    (leaves, tree), seen = jax.tree.flatten((args, kwargs)), set()
    has_repeats = False
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            if leaf.is_deleted():
                raise RuntimeError(f"an argument of type {jax.typeof(leaf)} has been deleted, as a donated array is")
            if id(leaf) in seen:
                leaves[number], has_repeats = jax.device_put(leaf, may_alias=False), True
            seen.add(id(leaf))
    return tree.unflatten(leaves) if has_repeats else None
