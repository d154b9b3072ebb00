"""The private parts of JAX that hlokiln hooks into. No other file depends on where JAX compiles or first runs a module.

The hook replaces `compile_or_get_cached`, which is above JAX's persistent cache. A wrapper is therefore never stored
in that cache, and an executable of XLA's is never taken from it in place of hlokiln's code.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import compiler
from jax._src.interpreters import mlir, pxla
from jaxlib import _jax

from hlokiln.errors import Error

_ARGUMENTS = {"backend", "computation", "compile_options", "host_callbacks", "executable_devices"}
_WRAPPER_ARGUMENTS = ["backend", "module", "executable_devices", "options", "host_callbacks"]


class SeamMoved(Error):
    """This release of JAX no longer has the private functions that hlokiln hooks into."""


class SourceFunction(NamedTuple):
    """The Python function that a module was traced from."""

    name: str
    file: str
    line: int


class CompileCall(NamedTuple):
    """One request by JAX to compile a module for the CPU."""

    module: Any
    """The StableHLO, as an `ir.Module`. JAX keeps it, so it must not be changed."""
    devices: int
    callbacks: Sequence[Callable[..., Any]]
    """The Python functions that the module calls, in the order of their `index` attributes."""
    function: SourceFunction | None
    compile_with_xla: Callable[[], Any]
    """Does what JAX would have done, and returns XLA's executable."""
    compile_wrapper: Callable[[Any], Any]
    """Has XLA compile another module of the same signature in its place, bypassing the persistent cache."""


_original: Any = None


def install(compile_module: Callable[[CompileCall], Any]) -> None:
    """Send each compile for the CPU to `compile_module`, or raise `SeamMoved` and leave JAX as it was."""
    global _original
    original = _original or _checked(compiler, "compile_or_get_cached", lambda names: set(names) >= _ARGUMENTS)
    _checked(compiler, "backend_compile_and_load", lambda names: names == _WRAPPER_ARGUMENTS)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        backend, module, devices = given["backend"], given["computation"], given["executable_devices"]
        options, callbacks = given["compile_options"], given["host_callbacks"]
        if backend.platform != "cpu" or isinstance(backend, _jax.CompileOnlyPyClient):
            return original(*args, **kwargs)

        def compile_wrapper(wrapper: Any) -> Any:
            mlir.dump_module_to_file(module, "compile")  # The function that was replaced does this for JAX_DUMP_IR_TO.
            # XLA runs an executable that has callbacks on the calling thread, and so it must the wrapper.
            return compiler.backend_compile_and_load(backend, wrapper, devices, options, callbacks)

        with_xla = functools.partial(original, *args, **kwargs)
        return compile_module(
            CompileCall(module, len(devices), callbacks, _source_function(), with_xla, compile_wrapper)
        )

    _original, compiler.compile_or_get_cached = original, hook


def uninstall() -> None:
    global _original
    if _original:
        compiler.compile_or_get_cached, _original = _original, None


@functools.cache
def watch_first_calls(observe: Callable[[Any, Callable[[], Any]], None]) -> None:
    """Call `observe` before JAX runs an executable from Python, which it does at least for the first call.

    `observe` is given the executable, and a function that returns the call's arguments as a list of arrays.
    """
    run = _checked(pxla.ExecuteReplicated, "__call__", lambda names: names == ["self", "args"])

    @functools.wraps(run)
    def hook(self: Any, *args: Any) -> Any:
        def arguments() -> Any:
            kept = [argument for number, argument in enumerate(args) if number in self.kept_var_idx]
            return self.in_handler([*kept, *(self.mut.in_mut if self.mut else ())])

        observe(self.xla_executable, arguments)
        return run(self, *args)

    pxla.ExecuteReplicated.__call__ = hook


def _checked(owner: Any, name: str, has_known_parameters: Callable[[list[str]], bool]) -> Any:
    function = getattr(owner, name, None)
    if not callable(function) or not has_known_parameters(list(inspect.signature(function).parameters)):
        raise SeamMoved(f"JAX {jax.__version__} has moved or changed {owner.__name__}.{name}; upgrade hlokiln")
    return function


def _source_function() -> SourceFunction | None:
    """Return the function that is being compiled. JAX does not pass that down, but a caller still holds it."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "from_hlo":
        frame = frame.f_back
    details = getattr(frame and frame.f_locals.get("all_args_info"), "debug_info", None)
    return details and SourceFunction(details.func_name, details.func_filename or "", details.func_lineno or 0)
