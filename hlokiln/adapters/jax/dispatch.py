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

    # A method would add a Python frame to each call, which is a tenth of the cost of a small one. With a slot, Python
    # calls whatever the instance holds there.
    __slots__ = ("__call__",)
    __call__: Callable[..., Any]
    _adapter: JaxAdapter

    def __init__(
        self, function: Callable[..., Any], adapter: JaxAdapter, client: Client, options: Mapping[str, object] | None
    ) -> None:
        super().__init__(function, adapter, client, options)
        self._route = routing.Route(self._name, client, options, falls_back=adapter.fallback is not None)
        self._shared: Any = None
        """The `jax.jit` that serves every signature, while there is one."""
        self._uses_seam = False
        self.__call__ = self._first_call

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Choose how calls are dispatched. Asking JAX for its device sooner would start it before it is configured."""
        with self._compiling.get():
            if self.__call__ == self._first_call:
                self._uses_seam = _install_routes()
                self._share(self._new_shared() if self._uses_seam else None)
        return self(*args, **kwargs)

    def _share(self, shared: Any) -> None:
        """Send calls to this `jax.jit`, or with None, to a runner for each signature."""
        self._shared = shared
        # A call with static or donated arguments can fail in native code too, so Python must watch every such call.
        is_native = shared is not None and not any(self._adapter.jit_settings.values())
        self.__call__ = (is_native and seam.with_miss_handler(shared, self._attempt)) or self._call_from_python

    def _call_from_python(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._route.outage and self._route.ends_outage():
            self._forget_signatures()
        return self._attempt(self._shared, args, kwargs)

    def _attempt(self, shared: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, through `shared` if it is given, and make it again in another way if that is what it needs."""
        try:
            if shared is not None:
                return shared(*args, **kwargs)
            return self._run(self._adapter.bind(args, kwargs)) if self._uses_seam else super().__call__(*args, **kwargs)
        except _NeedsSignatures:
            if shared is None:
                raise  # This belongs to the trace of an outer function.
            self._share(None)
        except routing.CompileAfterFork:
            if not self._uses_seam:
                raise
            self._uses_seam, self._runners = False, {}
            self._share(None)
        except Exception as error:
            if _is_about_donation(error) and (separate := _without_repeats(args, kwargs)):
                args, kwargs = separate
            elif shared is not None and self._adapter.holds_objects(args, kwargs):
                self._share(None)  # Some of Flax's objects are not pytrees, so JAX refuses them before it traces.
            else:
                raise
        finally:
            if self._route.outage:
                self.__call__ = self._call_from_python
        return self._call_from_python(*args, **kwargs)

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
            self._share(self._shared and self._new_shared())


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
