"""Follows the Keras variables that a function uses, however it reaches them.

A plain trace would take their values for constants, and the function would go on using those after `fit`. Inside a
`StatelessScope`, Keras asks the scope for each variable's value and hands it each assignment. So one trace finds the
variables, and in a second they are arguments and results like any other arrays.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from jax._src import core


class _WatchingScope(keras.StatelessScope):  # type: ignore[misc]
    """A scope that reports each use of a variable that it has no value for."""

    def __init__(self, on_use: Callable[[Any], None], values: Sequence[tuple[Any, Any]] = ()) -> None:
        _let_inner_scopes_see_out()
        super().__init__(values, initialize_variables=False)
        self.on_use = on_use

    def add_update(self, update: tuple[Any, Any]) -> None:
        self.on_use(update[0])
        super().add_update(update)


@functools.cache
def _let_inner_scopes_see_out() -> None:
    """Have any scope inside one of ours ask ours for a variable that it lacks. Keras would read the variable itself."""
    own_value = keras.StatelessScope.get_current_value

    def get_current_value(scope: Any, variable: Any) -> Any:
        value = own_value(scope, variable)
        while scope is not None and not isinstance(scope, _WatchingScope):
            scope = getattr(scope, "original_scope", None)
        if value is None and scope is not None:
            scope.on_use(variable)
            return own_value(scope, variable)
        return value

    keras.StatelessScope.get_current_value = get_current_value


def watching(on_use: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Return a block in which each use of a variable calls `on_use` first."""
    return _tracing(_WatchingScope(lambda _: on_use()))


@contextlib.contextmanager
def _tracing(scope: _WatchingScope) -> Iterator[None]:
    # JAX caches the traces of inner functions, such as a loop's body, with the values of the variables in them.
    # The names of the axes are a part of that cache's key, so an axis that nothing uses keeps this trace apart.
    with core.extend_axis_env_nd([(object(), 1)]), scope:
        yield


@jax.tree_util.register_static
class Variables:
    """The variables that a function uses for one signature, in the order of their first use."""

    def __init__(self, trace: Callable[[], object]) -> None:
        found: dict[int, Any] = {}
        with _tracing(_WatchingScope(lambda variable: found.update({id(variable): variable}))):
            trace()
        # The trace may have built a model. Keras gives the new variables their values as its outermost scope ends.
        with jax.ensure_compile_time_eval(), keras.StatelessScope():
            pass
        self._variables, self._identities = list(found.values()), tuple(found)

    def __bool__(self) -> bool:
        return bool(self._variables)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variables) and self._identities == other._identities

    def __hash__(self) -> int:
        return hash(self._identities)

    def values(self) -> list[Any]:
        return [variable.value for variable in self._variables]

    def call_with(self, values: Sequence[Any], call: Callable[[], Any]) -> tuple[Any, dict[int, Any]]:
        """Make the call while the variables have these values. Return its result, and the values that it assigned."""
        scope = _WatchingScope(lambda _: None, list(zip(self._variables, values, strict=True)))
        before = dict(scope.state_mapping)
        with _tracing(scope):
            result = call()
        after = scope.state_mapping
        return result, {number: after[id] for number, id in enumerate(self._identities) if after[id] is not before[id]}

    def assign(self, values: dict[int, Any]) -> None:
        for number, value in values.items():
            self._variables[number].assign(value)
