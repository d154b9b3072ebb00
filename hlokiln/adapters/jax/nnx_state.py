"""Lets Flax NNX's mutable objects be arguments. Their state goes in as arrays, and what changed is written back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax import nnx

_MUTABLE = frozenset({nnx.Pytree, nnx.Variable})
# Flattening stops at a State too, so that the variables in it are left alone: its owner updates a State by hand.
_NOT_FLATTENED = _MUTABLE | {nnx.State}


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Placeholder:
    """Stands in the arguments where an NNX object was. `number` is that object's key in the extracted state."""

    number: int


class Extracted(NamedTuple):
    """A call's arguments without their NNX objects, the objects' state, and the function that updates the objects."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Any
    write_back: Callable[[Any], None]


def extract(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Extracted | None:
    """Take any NNX objects out of the arguments. They are split all at once, because they may share variables."""
    # This runs on every call, and looking through `__mro__` is quicker than `isinstance` for these classes.
    leaves, tree = jax.tree.flatten((args, kwargs), lambda node: not _NOT_FLATTENED.isdisjoint(type(node).__mro__))
    objects = {number: leaf for number, leaf in enumerate(leaves) if not _MUTABLE.isdisjoint(type(leaf).__mro__)}
    if not objects:
        return None
    args, kwargs = tree.unflatten(_Placeholder(n) if n in objects else leaf for n, leaf in enumerate(leaves))
    return Extracted(args, kwargs, nnx.split(objects), lambda changed: nnx.update(objects, changed))


def call_with(state: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Rebuild the objects in the arguments and make the call. Return its result and the state that it changed."""
    before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state[1])}
    objects = nnx.merge(*state)

    def restored(node: Any) -> Any:
        return objects[node.number] if isinstance(node, _Placeholder) else node

    result = call(*jax.tree.map(restored, (args, kwargs), is_leaf=lambda node: isinstance(node, _Placeholder)))
    changed = [
        (path, value)
        for path, value in nnx.to_flat_state(nnx.state(objects))
        if list(map(id, jax.tree.leaves(value))) != list(map(id, before.get(path, ())))
    ]
    return result, nnx.from_flat_state(changed)
