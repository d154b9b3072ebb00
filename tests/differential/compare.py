"""Runs a case on the compiler or on XLA, and says how the results differ from the reference evaluator's."""

import ml_dtypes
import numpy as np

import emitters
from emitters.gpu import simulate
from emitters.hlo.module import post_order
from emitters.hlo.printer import print_module
from hlokiln.format.targets import COMPUTE_CAPABILITIES, CPU_FEATURES, why_not_runnable
from tests.differential.pointwise import ELEMENTARY
from tests.reference import evaluate
from tests.reference.elementwise import widen

# These differ from x86-64-v4 only in products of narrow types, which `test_words.py` tests.
_EXTENSIONS = ("x86-64-vnni", "x86-64-zen4")
RUNNABLE_TARGETS = [target for target in CPU_FEATURES if target not in _EXTENSIONS and not why_not_runnable(target)]


def mismatch(module, results, expected):
    """Return a description of the first wrong result, or None if all are right.

    Results must be equal, unless they depend on an elementary function.
    """
    for index, (result, got, want) in enumerate(zip(module.entry.root.operands, results, expected, strict=True)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"wrong shape: result {index} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        rtol = atol = 0
        if any(node.opcode in ELEMENTARY for node in post_order([result], lambda node: node.operands)):
            # A narrow type's result is one function, rounded once. A wide type's may also be a softmax, whose sum and
            # quotient add to the error.
            info = ml_dtypes.finfo(want.dtype)
            rtol, atol = float(info.eps) * (1 if info.bits < 32 else 16), float(info.smallest_subnormal)
        with np.errstate(all="ignore"):
            got, want = widen(got), widen(want)
            right = (got == want) | ((got != got) & (want != want))
            if rtol:
                right |= np.isclose(got, want, rtol, atol)
        if not right.all():
            at = tuple(np.argwhere(~right)[0].tolist())
            return f"wrong values: result {index} has {(~right).sum()}; at {at} it is {got[at]}, not {want[at]}"
    return None


def compiler_mismatch(case, target):
    """Compile and run a case, with and without donation. Return what went wrong, or None."""
    module, arguments = case
    expected = evaluate(module, *arguments)
    text = print_module(module)
    function = simulate(text, target) if target in COMPUTE_CAPABILITIES else emitters.compile(text, target).load()
    copies = [x.copy() for x in arguments]
    if problem := mismatch(module, function(*copies), expected):
        return problem
    if any(copy.tobytes() != x.tobytes() for copy, x in zip(copies, arguments)):
        return "written argument: the call did not donate it"
    if (module.aliases or module.donors) and (problem := mismatch(module, function(*copies, donate=True), expected)):
        return f"with donation, {problem}"
    return None


def xla_mismatch(case):
    """Return how XLA:CPU's results for a case differ from the evaluator's, or None."""
    from tests.reference.xla import run_on_xla  # JAX is slow to import, and a worker restarts after each crash.

    module, arguments = case
    return mismatch(module, run_on_xla(print_module(module), *arguments), evaluate(module, *arguments))
