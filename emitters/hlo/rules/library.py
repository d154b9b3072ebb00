"""The shape rules of batch normalisation, linear algebra, FFTs, random numbers and custom calls.

No kernel computes these operations: `passes/expand/` rebuilds each from simpler ones.
"""

import math
import re
from collections.abc import Callable

from emitters.hlo.external_calls import is_external
from emitters.hlo.module import Instruction
from emitters.hlo.refusals import counted, quoted
from emitters.hlo.rules import structure
from emitters.hlo.rules.checks import arrays, as_array, axes, declared, expect, require
from emitters.hlo.shapes import COMPLEX_OF, PRED, S32, U64, ArrayShape, Shape, TupleShape, component_type
from hlokiln.errors import InvalidModule, UnsupportedModule

_EIGH_CONFIG = re.compile(r"[01],[01],\d{1,9},(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)


def _per_feature(instruction: Instruction, count: int) -> tuple[ArrayShape, ArrayShape]:
    """Check the `count` operands after a batch norm's input, which have one value for each feature.

    Return the input's shape and the shape of those operands.
    """
    operand, *others = arrays(instruction)
    axis = instruction.attributes["feature_index"]
    axes([axis], operand.rank, "feature_index")
    require(math.isfinite(instruction.attributes["epsilon"]), "epsilon must be finite")
    features = ArrayShape(operand.element, (operand.dims[axis],))
    for number, other in enumerate(others[:count], 1):
        expect(other, features, f"operand {number}")
    return operand, features


def batch_norm_inference(instruction: Instruction) -> Shape:
    return _per_feature(instruction, 4)[0]


def batch_norm_training(instruction: Instruction) -> Shape:
    operand, features = _per_feature(instruction, 2)
    return TupleShape((operand, features, features))


def batch_norm_grad(instruction: Instruction) -> Shape:
    operand, features = _per_feature(instruction, 3)
    expect(instruction.operands[4].shape, operand, "the output's gradient")
    return TupleShape((operand, features, features))


def _matrices(shape: ArrayShape, *, square: bool = False) -> ArrayShape:
    """Return `shape`, which must be a matrix or a batch of matrices, of floats or complex numbers."""
    require(
        shape.element.is_float or shape.element.is_complex, "the operand {} must be floating-point or complex", shape
    )
    require(shape.rank >= 2, "the operand {} must have at least two dimensions", shape)
    require(not square or shape.dims[-1] == shape.dims[-2], "the matrices of {} must be square", shape)
    return shape


def cholesky(instruction: Instruction) -> Shape:
    return _matrices(arrays(instruction)[0], square=True)


def triangular_solve(instruction: Instruction) -> Shape:
    a, b = arrays(instruction)
    size = _matrices(b).dims[-2 if instruction.attributes["left_side"] else -1]
    expect(a, ArrayShape(b.element, (*b.dims[:-2], size, size)), "the triangular operand")
    return b


def fft(instruction: Instruction) -> Shape:
    """The last dimensions are transformed. The spectrum of n real values holds only its first n // 2 + 1 entries."""
    (operand,), kind = arrays(instruction), instruction.attributes["fft_type"]
    length = instruction.attributes["fft_length"]
    message = "fft_length must have 1 to 3 entries, and no more than the operand {} has dimensions"
    require(1 <= len(length) <= min(3, operand.rank), message, operand)
    require(min(length) >= 0, "fft_length must not be negative")
    batch = operand.dims[: -len(length)]
    half_length = length[-1] // 2 + 1 if length[-1] else 0
    whole, half = (*batch, *length), (*batch, *length[:-1], half_length)
    real = component_type(operand.element)
    require(real in COMPLEX_OF, "the operand must be f32, f64, c64 or c128, not {}", operand.element)
    if kind == "RFFT":
        expect(operand, ArrayShape(real, whole), "the operand")
        return ArrayShape(COMPLEX_OF[real], half)
    expect(operand, ArrayShape(COMPLEX_OF[real], half if kind == "IRFFT" else whole), "the operand")
    return ArrayShape(real, whole) if kind == "IRFFT" else operand


def rng(instruction: Instruction) -> Shape:
    result = declared(instruction)
    for operand in arrays(instruction):
        expect(operand, ArrayShape(result.element), "each operand")
    normal = instruction.attributes["distribution"] == "rng_normal"
    require(result.element.is_float or not normal, "a normal distribution needs a float type, not {}", result.element)
    return result


def rng_bit_generator(instruction: Instruction) -> Shape:
    (state,), result = arrays(instruction), instruction.shape
    if not isinstance(result, TupleShape) or len(result.elements) != 2:
        raise InvalidModule("the result must be a tuple of the new state and the bits")
    fits = state.element is U64 and state.dims in ((2,), (3,))
    require(fits, "the state must be u64[2] or u64[3], not {}", state)
    bits = as_array(result.elements[1], "the bits")
    if bits.element is PRED or bits.element.is_complex or bits.element.bits < 8:
        raise UnsupportedModule(f"random bits of type {bits.element} are not supported")
    return TupleShape((state, bits))


def _operands(instruction: Instruction, count: int) -> list[ArrayShape]:
    given = len(instruction.operands)
    require(given == count, "this custom call takes {}, not {}", counted(count, "operand"), given)
    return arrays(instruction)


def _annotation(instruction: Instruction) -> Shape:
    """The rule of Shardy's custom calls. Each returns its operands, or only marks them and returns an empty tuple."""
    return instruction.shape if instruction.shape == TupleShape(()) else structure.unchanged_on_one_device(instruction)


def _allocation(instruction: Instruction) -> Shape:
    _operands(instruction, 0)
    require(instruction.shape is not None, "its shape must be written, because no operand decides it")
    return declared(instruction)


def _lu(instruction: Instruction) -> Shape:
    a = _matrices(_operands(instruction, 1)[0])
    *batch, rows, columns = a.dims
    return TupleShape((a, ArrayShape(S32, (*batch, min(rows, columns))), ArrayShape(S32, (*batch, rows))))


def _qr(instruction: Instruction) -> Shape:
    a = _matrices(_operands(instruction, 1)[0])
    return TupleShape((a, ArrayShape(a.element, (*a.dims[:-2], min(a.dims[-2:])))))


def _householder_product(instruction: Instruction) -> Shape:
    a, taus = _operands(instruction, 2)
    *batch, rows, columns = _matrices(a).dims
    message = "the matrix {} needs a column for each of the reflectors in {}, and at least as many rows as columns"
    require(taus.rank and taus.dims[-1] <= columns <= rows, message, a, taus)
    expect(taus, ArrayShape(a.element, (*batch, taus.dims[-1])), "the second operand")
    return a


def _eigh(instruction: Instruction) -> Shape:
    a = _matrices(_operands(instruction, 1)[0], square=True)
    config = instruction.attributes["backend_config"]
    readable = len(config) < 100 and _EIGH_CONFIG.fullmatch(config)
    require(readable, "backend_config must be 'lower,sort,iterations,tolerance', as in '1,1,15,1e-6', not '{}'", config)
    return TupleShape((a, ArrayShape(component_type(a.element), a.dims[:-1])))


_TARGETS: dict[str, Callable[[Instruction], Shape]] = {
    "Sharding": structure.unchanged_on_one_device,
    "AllocateBuffer": _allocation,
    "LuDecomposition": _lu,
    "Qr": _qr,
    "ProductOfElementaryHouseholderReflectors": _householder_product,
    "Eigh": _eigh,
}


def is_built_in(target: str) -> bool:
    """Return whether hlokiln compiles the custom calls to `target` itself."""
    return target in _TARGETS or target.startswith("xla.sdy.")


def target_rule(target: str) -> Callable[[Instruction], Shape]:
    """Return the shape rule of a custom call's `target`, refusing a target that is not supported."""
    if target.startswith("xla.sdy."):
        return _annotation
    if target not in _TARGETS:
        known = ", ".join(_TARGETS) + " and xla.sdy.*"
        raise UnsupportedModule(
            f"the custom call {quoted(target)} is not supported; it must use the typed FFI, or be one of {known}"
        )
    return _TARGETS[target]


def _external_call(call: Instruction) -> Shape:
    """Check a call through the FFI. Only the callee knows what it returns, so its shape is taken as written."""
    require(call.shape is not None, "its shape must be written, because only the callee knows it")
    is_tuple = isinstance(call.shape, TupleShape)
    results = call.shape.elements if isinstance(call.shape, TupleShape) else (call.shape,)
    operands = [operand.shape for operand in call.operands]
    if any(isinstance(shape, TupleShape) for shape in (*operands, *results)):
        raise UnsupportedModule("a call through the FFI cannot take a tuple, or return nested tuples")
    layouts = call.attributes["operand_layout_constraints"]
    require(len(layouts) in (0, len(operands)), "operand_layout_constraints must have a shape for each operand")
    for layout, operand in zip(layouts, call.operands):
        fits = layout is None or sorted(layout) == list(range(operand.array.rank))
        require(fits, "operand_layout_constraints has a layout that does not fit {}", operand.shape)
    aliases = call.attributes["output_to_operand_aliasing"]
    for path, operand in aliases:
        number = path[0] if path else 0
        exists = len(path) == is_tuple and 0 <= number < len(results) and 0 <= operand < len(operands)
        require(exists, "output_to_operand_aliasing names a result or an operand that does not exist")
        expect(results[number], operands[operand], "a result that aliases an operand")
    is_one_to_one = len(aliases) == len({path for path, _ in aliases}) == len({operand for _, operand in aliases})
    require(is_one_to_one, "output_to_operand_aliasing names a result or an operand twice")
    return call.shape


def custom_call(instruction: Instruction) -> Shape:
    if is_external(instruction):
        return _external_call(instruction)
    return target_rule(instruction.attributes["custom_call_target"])(instruction)
