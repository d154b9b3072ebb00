"""The private parts of JAX that hlokiln hooks into. No other file depends on where JAX compiles or first runs a module.

The hook replaces `compile_or_get_cached`, which is above JAX's persistent cache. A wrapper is therefore never stored
in that cache, and an executable of XLA's is never taken from it in place of hlokiln's code.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import cache_key, compiler
from jax._src.interpreters import mlir, pxla
from jax.experimental import serialize_executable
from jaxlib import _jax

from hlokiln.embedded.disk_cache import DiskCache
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


class SourceJaxpr(NamedTuple):
    """The jaxpr that a module was lowered from."""

    closed: Any
    donated: Sequence[int]
    constants: Sequence[Any]
    """The closed-over arrays that the module takes first. Only newer releases of JAX pass any."""
    kept: Collection[int]
    """The numbers of the inputs that the module takes next. JAX drops those that no result depends on."""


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
    compile_wrapper: Callable[[Any, DiskCache | None], Any]
    """Has XLA compile another module of the same signature in its place, through hlokiln's cache and not JAX's."""


class Claimant(enum.IntEnum):
    """Who has asked for JAX's modules. Each module is offered to them in this order."""

    JIT = enum.auto()
    ENABLE = enum.auto()


_original: Any = None
_compilers: dict[Claimant, Callable[[CompileCall], Any]] = {}


def install(compile_module: Callable[[CompileCall], Any], claimant: Claimant = Claimant.ENABLE) -> None:
    """Offer each compile for the CPU to `compile_module`, or raise `SeamMoved` and leave JAX as it was.

    `compile_module` returns an executable, or None to pass the module on to the next claimant, and in the end to XLA.
    """
    global _original
    original = _original or _checked(compiler, "compile_or_get_cached", lambda names: set(names) >= _ARGUMENTS)
    _checked(compiler, "backend_compile_and_load", lambda names: names == _WRAPPER_ARGUMENTS)
    _checked(cache_key, "get", lambda names: names[:4] == ["module", "devices", "compile_options", "backend"])
    signature = inspect.signature(original)

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        backend, module, devices = given["backend"], given["computation"], given["executable_devices"]
        options, callbacks = given["compile_options"], given["host_callbacks"]
        if backend.platform != "cpu" or isinstance(backend, _jax.CompileOnlyPyClient):
            return original(*args, **kwargs)

        def compile_wrapper(wrapper: Any, disk: DiskCache | None) -> Any:
            mlir.dump_module_to_file(module, "compile")  # The function that was replaced does this for JAX_DUMP_IR_TO.
            if disk and not callbacks:
                return _compile_through(disk, backend, wrapper, devices, options)
            # XLA runs an executable that has callbacks on the calling thread, and so it must the wrapper.
            return compiler.backend_compile_and_load(backend, wrapper, devices, options, callbacks)

        with_xla = functools.partial(original, *args, **kwargs)
        call = CompileCall(module, len(devices), callbacks, _source_function(), with_xla, compile_wrapper)
        for _, offer in sorted(_compilers.items()):
            if (executable := offer(call)) is not None:
                return executable
        return with_xla()

    _compilers[claimant] = compile_module
    _original, compiler.compile_or_get_cached = original, hook


def _compile_through(disk: DiskCache, backend: Any, wrapper: Any, devices: Any, options: Any) -> Any:
    """Return a wrapper's executable, which XLA loads from its serialised form several times faster than it compiles it.

    JAX's own key covers the module, the release of jaxlib, XLA's flags and options, and the machine.
    """
    key = cache_key.get(wrapper, np.array(list(devices)), options, backend)
    if serialized := disk.get_attachment(key):
        return backend.deserialize_executable(serialized, devices, options)
    executable = compiler.backend_compile_and_load(backend, wrapper, devices, options, ())
    disk.put_attachment(key, executable.serialize())
    return executable


def uninstall(claimant: Claimant = Claimant.ENABLE) -> None:
    """Stop offering modules to `claimant`, and remove the hook unless another still needs it."""
    global _original
    _compilers.pop(claimant, None)
    if _original and not _compilers:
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


@functools.cache
def amend_descriptions(**amendments: Callable[[Any, Any], Any]) -> None:
    """Pass what each named method of JAX's executables returns through its amendment, along with XLA's executable."""

    def amended(method: Any, amend: Callable[[Any, Any], Any]) -> Any:
        return functools.wraps(method)(lambda self: amend(self.xla_executable, method(self)))

    for name, amend in amendments.items():
        method = _checked(pxla.MeshExecutable, name, lambda names: names == ["self"])
        setattr(pxla.MeshExecutable, name, amended(method, amend))


@functools.cache
def surround_deserialization(block_for: Callable[[bytes], AbstractContextManager[None]]) -> None:
    """Have `jax.experimental.serialize_executable` load each executable inside the block that its bytes are given."""
    unpickler: Any = getattr(serialize_executable, "_JaxPjrtUnpickler", serialize_executable)
    load = _checked(unpickler, "persistent_load", lambda names: names == ["self", "pid"])

    @functools.wraps(load)
    def hook(self: Any, pid: tuple[Any, ...]) -> Any:
        with block_for(pid[1]) if pid[0] == "exec" else nullcontext():
            return load(self, pid)

    unpickler.persistent_load = hook


def with_miss_handler(jitted: Any, handle: Callable[[Callable[..., Any], Any, Any], Any]) -> Any:
    """Return a twin of a `jax.jit` function, or None if this JAX cannot make one.

    A call that JAX's native dispatcher cannot run from its cache goes to `handle`. That is given a function that makes
    the call as JAX would, and the call's `args` and `kwargs`, and returns the result.
    """
    state = jitted.__getstate__()
    if not isinstance(state, dict) or "cache_miss" not in state:
        return None
    miss = state["cache_miss"]

    def on_miss(*args: Any, **kwargs: Any) -> Any:
        for_cache: list[Any] = [None, False]  # With these, the dispatcher keeps nothing for the signature.

        def call_as_jax_would(*args: Any, **kwargs: Any) -> Any:
            result, *for_cache[:] = miss(*args, **kwargs)
            return result

        return handle(call_as_jax_would, args, kwargs), *for_cache

    twin = type(jitted).__new__(type(jitted))  # type: ignore[call-overload]
    twin.__setstate__({**state, "cache_miss": on_miss})
    return twin


def _checked(owner: Any, name: str, has_known_parameters: Callable[[list[str]], bool]) -> Any:
    function = getattr(owner, name, None)
    if not callable(function) or not has_known_parameters(list(inspect.signature(function).parameters)):
        raise SeamMoved(f"JAX {jax.__version__} has moved or changed {owner.__name__}.{name}; upgrade hlokiln")
    return function


def source_jaxpr(call: CompileCall) -> SourceJaxpr | None:
    """Return the jaxpr of the module that is being compiled, if JAX's caller still holds it.

    A call of a jitted function does, and a compile ahead of time does not.
    """
    names = _locals_of_caller("_pjit_call_impl_python")
    try:
        lowered, closed, donated = names["computation"], names["jaxpr"], names["donated_invars"]
        if lowered.stablehlo() is not call.module:
            return None
        constants = lowered.const_args
        kept = {number - len(constants) for number in lowered.compile_args["kept_var_idx"]}
    except (AttributeError, KeyError):
        return None
    return SourceJaxpr(closed, [number for number, is_donated in enumerate(donated) if is_donated], constants, kept)


def _source_function() -> SourceFunction | None:
    """Return the function that is being compiled. JAX does not pass that down, but a caller still holds it."""
    details: Any = getattr(_locals_of_caller("from_hlo").get("all_args_info"), "debug_info", None)
    return details and SourceFunction(details.func_name, details.func_filename or "", details.func_lineno or 0)


def _locals_of_caller(name: str) -> Any:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != name:
        frame = frame.f_back
    return frame.f_locals if frame else {}
