"""`hlokiln.jit`, which picks the adapter for a function's framework. Each adapter is imported when first needed."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from hlokiln import _old_paths, forks
from hlokiln.adapters.base import Adapter, log
from hlokiln.adapters.jitted import Jitted, LoweredFunction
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
    """Compile a JAX function, a `tf.function` or a PyTorch model or function through the service, once per signature.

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
    client = client or Client(url)
    if adapter := _adapter_unless_jax(function, settings):
        return Jitted(function, adapter, client, options)
    if "torch" in sys.modules and not settings:
        return _JaxOrTorch(function, client, options)
    return _jax_jitted(function, settings, client, options)


def _jax_jitted(
    function: Callable[..., Any], settings: Mapping[str, Any], client: Client, options: Mapping[str, object] | None
) -> Jitted:
    with forks.postponed():
        from hlokiln.adapters.jax.adapter import JaxAdapter

        try:
            from hlokiln.adapters.jax.dispatch import JaxJitted
        except ImportError as error:  # This JAX has moved a private module that only the seam needs.
            log.info("hlokiln.jit uses its portable lowering: %s", error)
            return Jitted(function, JaxAdapter(function, **settings), client, options)

    return JaxJitted(function, JaxAdapter(function, **settings), client, options)


def _adapter_unless_jax(function: Callable[..., Any], jax_settings: Mapping[str, Any]) -> Adapter | None:
    # Importing a framework takes seconds. One that is not imported yet cannot have made the function, so it is skipped.
    torch, tensorflow = sys.modules.get("torch"), sys.modules.get("tensorflow")
    is_torch = torch and isinstance(getattr(function, "__self__", function), torch.nn.Module)
    is_tensorflow = tensorflow and isinstance(function, tensorflow.types.experimental.PolymorphicFunction)
    if (is_torch or is_tensorflow) and jax_settings:
        raise TypeError(f"{min(jax_settings)} applies only to JAX functions")
    if is_torch:
        return _torch_adapter(function)
    if is_tensorflow:
        with forks.postponed():
            from hlokiln.adapters.tf_function import TensorFlowAdapter

        return TensorFlowAdapter(function)
    return None


def _torch_adapter(function: Callable[..., Any]) -> Adapter:
    with forks.postponed():
        from hlokiln.adapters.torch.adapter import TorchAdapter

    return TorchAdapter(function)


class _JaxOrTorch(Jitted):
    """A plain function in a program that has imported PyTorch. Its first arguments show which framework it is for."""

    def __init__(self, function: Callable[..., Any], client: Client, options: Mapping[str, object] | None) -> None:
        super().__init__(function, _torch_adapter(function), client, options)
        self._function = function
        self._chosen: Jitted | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._chosen or self._choose(args, kwargs))(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> LoweredFunction:
        return (self._chosen or self._choose(args, kwargs)).lower(*args, **kwargs)

    def _choose(self, *arguments: Any) -> Jitted:
        torch = sys.modules["torch"]
        has_tensors = torch.utils._pytree.tree_any(torch.is_tensor, arguments)
        if has_tensors or importlib.util.find_spec("jax") is None:
            self._chosen = Jitted(self._function, self._adapter, self._client, self._options)
        else:
            self._chosen = _jax_jitted(self._function, {}, self._client, self._options)
        return self._chosen
