"""`hlokiln.jit`, which picks the adapter for a function's framework. Each adapter is imported when first needed."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from hlokiln import _old_paths, forks
from hlokiln.adapters.base import Adapter, log
from hlokiln.adapters.jitted import Jitted
from hlokiln.client import Client

if not TYPE_CHECKING:
    __getattr__ = _old_paths.attributes_of(__name__)


class _JaxSettings(TypedDict, total=False):
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]
    donate_argnums: int | Iterable[int]
    donate_argnames: str | Iterable[str]
    fallback: Literal["jax"] | None


class _Settings(_JaxSettings, total=False):
    url: str | None
    client: Client | None
    options: Mapping[str, object] | None


@overload
def jit(function: Callable[..., Any], /, **settings: Unpack[_Settings]) -> Jitted: ...
@overload
def jit(**settings: Unpack[_Settings]) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Compile a JAX function, a `tf.function` or a `torch.nn.Module` through the service, once for each signature.

    `url` or `client` names the service, and `options` are the compiler's. A JAX function also takes `jax.jit`'s
    `static_argnums`, `static_argnames`, `donate_argnums` and `donate_argnames`, and `fallback="jax"`, which hands to
    `jax.jit` what the service cannot compile.
    """
    if unknown := settings.keys() - _Settings.__optional_keys__:
        raise TypeError(f"hlokiln.jit has no setting {min(unknown)!r}")
    if function is None:
        return functools.partial(jit, **settings)
    if not callable(function):
        raise TypeError(f"hlokiln.jit takes a function or a model, not {type(function).__name__}")
    url, client, options = (settings.pop(name, None) for name in ("url", "client", "options"))
    if url and client:
        raise TypeError("hlokiln.jit takes a url or a client, not both")
    if adapter := _adapter_unless_jax(function, settings):
        return Jitted(function, adapter, client or Client(url), options)
    with forks.postponed():
        from hlokiln.adapters.jax.adapter import JaxAdapter

        try:
            from hlokiln.adapters.jax.dispatch import JaxJitted
        except ImportError as error:  # This JAX has moved a private module that only the seam needs.
            log.info("hlokiln.jit uses its portable lowering: %s", error)
            return Jitted(function, JaxAdapter(function, **settings), client or Client(url), options)

    return JaxJitted(function, JaxAdapter(function, **settings), client or Client(url), options)


def _adapter_unless_jax(function: Callable[..., Any], jax_settings: Mapping[str, Any]) -> Adapter | None:
    # Importing a framework takes seconds. One that is not imported yet cannot have made the function, so it is skipped.
    torch, tensorflow = sys.modules.get("torch"), sys.modules.get("tensorflow")
    is_torch = torch and isinstance(function, torch.nn.Module)
    is_tensorflow = tensorflow and isinstance(function, tensorflow.types.experimental.PolymorphicFunction)
    if (is_torch or is_tensorflow) and jax_settings:
        raise TypeError(f"{min(jax_settings)} applies only to JAX functions")
    if is_torch:
        with forks.postponed():
            from hlokiln.adapters.torch_module import TorchAdapter

        return TorchAdapter(function)
    if is_tensorflow:
        with forks.postponed():
            from hlokiln.adapters.tf_function import TensorFlowAdapter

        return TensorFlowAdapter(function)
    return None
