"""Lowers a jaxpr to portable HLO, and traces a refusal back to the line of the user's code that caused it."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import mlir, pxla
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params, primitives
from jaxlib.mlir import ir, passmanager
from numpy.typing import NDArray

from hlokiln.adapters import jax_hlo
from hlokiln.adapters.base import LARGEST_EMBEDDED_BYTES
from hlokiln.adapters.jax import arrays, modules, portable_linalg
from hlokiln.errors import UnsupportedModule

# JAX has no lowering rules for this platform, so it uses its portable ones. The CPU's rules would call LAPACK.
_PLATFORM = "hlokiln"


def lower(closed: Any, donated: Sequence[int]) -> tuple[bytes, list[NDArray[Any]]]:
    """Return the module, and the closed-over arrays that are its first parameters. The jaxpr's inputs follow them."""
    module, constants = lower_by_reference(closed, donated)
    return module, [snapshot(constant) for constant in constants]


def lower_by_reference(closed: Any, donated: Sequence[int]) -> tuple[bytes, list[Any]]:
    """Return what `lower` does, but with the closed-over arrays as the very objects that the jaxpr holds."""
    inputs = *closed.jaxpr.constvars, *closed.jaxpr.invars
    if any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in inputs):
        raise UnsupportedModule("a jax.Ref from outside the function is not supported")
    hoisted = {n: each for n, each in enumerate(closed.consts) if getattr(each, "nbytes", 0) > LARGEST_EMBEDDED_BYTES}

    # JAX passes no argument that the results do not depend on, so the module must not read one, even in dead code.
    live, live_constants, live_inputs = pxla.prune_unused_inputs(closed.jaxpr)

    def flat(constants: dict[int, Any], arguments: list[Any]) -> Any:
        used = [constants.get(number, closed.consts[number]) for number in sorted(live_constants)]
        return core.eval_jaxpr(live, used, *(arguments[number] for number in sorted(live_inputs)))

    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in closed.in_avals]
    traced = jax.jit(flat, keep_unused=True).trace(hoisted, specs)
    rules = mlir.LoweringParameters(override_lowering_rules=portable_linalg.RULES)
    try:
        lowering = traced.lower(lowering_platforms=(_PLATFORM,), _private_parameters=rules)._lowering
    except (NotImplementedError, ValueError) as error:
        raise explained(closed, UnsupportedModule(str(error))) from error
    # Newer releases of JAX make parameters of the arrays that inner functions close over, and those come first.
    constants = [*lowering.const_args, *hoisted.values()]

    module = _bytecode(lowering.stablehlo(), [len(constants) + number for number in donated])
    return jax_hlo.to_hlo(module), constants


def snapshot(constant: Any) -> NDArray[Any]:
    """Return a closed-over array as NumPy's. A mutable one is copied, so that a later write does not reach it."""
    array = arrays.reader(jax.typeof(constant))(constant)
    return array if isinstance(constant, jax.Array) else array.copy()


def _bytecode(cached: Any, donated: Sequence[int]) -> bytes:
    """Return the StableHLO as bytecode, with its donations marked. JAX marks them only for platforms that it knows."""
    module = cached.operation.clone()
    with module.context:
        main = modules.main_of(module)
        attributes = modules.argument_attributes(main)
        for number in donated:
            attributes[number]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        modules.set_argument_attributes(main, attributes)
        # Instructions get their names from their locations, which depend on what the process has traced before.
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
    return bytes(mlir.module_to_bytecode(module))


def explained(closed: Any, refusal: UnsupportedModule, *, allows_callbacks: bool = False) -> UnsupportedModule:
    """Return the refusal with the name of the operation that caused it, and the user's line that asked for it."""
    for equation, place in _equations(closed.jaxpr, None):
        name = equation.params.get("target_name", equation.primitive.name)
        calls_python = "callback" in equation.params or equation.primitive.name == "debug_print"
        is_refused_callback = calls_python and not allows_callbacks
        if is_refused_callback or repr(name) in str(refusal):
            cause = "a portable module cannot call back into Python" if is_refused_callback else refusal
            line = source_info_util.summarize(place)  # This is empty if the whole function is one of JAX's own.
            prefix = f"{line}: " if line else ""
            error = UnsupportedModule(
                f"{prefix}hlokiln cannot compile {name} ({cause}). "
                'With fallback="jax", jax.jit runs this function instead.'
            )
            error.problem = refusal.problem
            return error
    return refusal


def _equations(jaxpr: Any, library_call: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each equation, at any depth, with the place in the source to blame for it.

    JAX caches the traces of its own library functions, so an equation inside one remembers only the first caller. Such
    an equation is blamed on `library_call`, the place where this program calls the function.
    """
    for equation in jaxpr.eqns:
        yield equation, library_call or equation.source_info
        for inner in jaxprs_in_params(equation.params):
            is_library = (inner.debug_info.func_filename or "").startswith(jax.__path__[0] + os.sep)
            is_call = is_library and equation.primitive is primitives.jit_p
            yield from _equations(inner, library_call or (equation.source_info if is_call else None))
