"""Rewrite rules that prepare a `matmul` for a GPU."""

import math

from emitters.gpu.device import VECTOR_BYTES
from emitters.gpu.matmul.convolutions import in_whole_vectors
from emitters.gpu.matmul.product import MAX_SUM_STEPS
from emitters.gpu.narrowing import before_widening, narrow_float_for, narrowed
from emitters.hlo.builder import HloArray, constant, in_parts, instructions, operands_of, operation, where
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import ELEMENT_TYPES, F32, S32, ElementType
from emitters.indexing.index_maps import VIEWS
from emitters.indexing.sizes import ceil_div
from emitters.passes import dots
from emitters.passes.dots import TRANSPOSED_PRODUCTS, contiguous_axis, in_matmul_form, materialized, product
from emitters.passes.reductions import reduce_by
from emitters.passes.rewrite import Replacement, Rules

_SPLITS = ((1 << 19, 256), (1 << 21, 2048))
"""How many results a split sum aims at, if each part keeps at least so many steps.

The first gives every multiprocessor a tile. The second gives it one of the largest, but has more parts to add up.
"""
_MOST_ROWS_TO_RECOMPUTE = 128
"""Each row of tiles fetches all of the right operand, so with more rows than this it is computed once and stored."""
_SHORTEST_LONG_ROW = 64
"""A shorter row is not worth padding, or a pipeline."""
_LARGE_MATRIX = 1 << 18
"""A product of a vector needs this many elements to be bound by memory, and not by its launch."""
_S8, _U8 = ELEMENT_TYPES["s8"], ELEMENT_TYPES["u8"]


def early_product_rules(allow_contraction: bool) -> Rules:
    """Return the rules that are tried before those of every target."""
    dot_rules = [*([_tf32] if allow_contraction else []), _vector_by_matrix]
    return {"convolution": [in_whole_vectors], "dot": dot_rules, "matmul": [_split_long_sum]}


def late_product_rules(allow_contraction: bool) -> Rules:
    """Return the rules that are tried last. Tensor cores do not round each product, so floats need contraction."""
    return {
        "matmul": [
            *([_narrow_floats] if allow_contraction else []),
            _narrow_integers,
            _align_operands,
            _store_right_operand,
        ]
    }


def absorb_transpose(transpose: Instruction, position: int) -> Replacement:
    """Apply the rule for the transpose of a product, which knows only wide operands. They are narrowed again later."""
    (matmul,) = transpose.operands
    if matmul.opcode != "matmul" or dots.is_windows(matmul.operands[0]):
        return None
    wide = instructions(operand.convert(matmul.array.element) for operand in operands_of(matmul))
    widened = Instruction("matmul", matmul.shape, wide, matmul.attributes)
    found = TRANSPOSED_PRODUCTS["transpose"](
        Instruction("transpose", transpose.shape, (widened,), transpose.attributes), position
    )
    return _in_tf32(found) if isinstance(found, HloArray) and "is_tf32" in matmul.attributes else found


def _tf32(dot: Instruction) -> Replacement:
    """Round the operands of a dot that asks for TF32, and mark its `matmul` for tensor cores."""
    if dot.attributes["algorithm"] != "dot_tf32_tf32_f32" or not all(operand.array.size for operand in dot.operands):
        return None
    if any(each.array.element is not F32 for each in (dot, *dot.operands)):
        return None
    rounded = instructions(map(_rounded_to_tf32, operands_of(dot)))
    return _in_tf32(product(*in_matmul_form(Instruction("dot", dot.shape, rounded, dot.attributes))))


def _in_tf32(result: HloArray) -> HloArray:
    """Mark the `matmul` that gives `result`, unless the product was too narrow to become one."""
    source = result.instruction
    if source.opcode == "transpose":
        return _in_tf32(*operands_of(source)).transpose(source.attributes["dimensions"])
    if source.opcode != "matmul":
        return result
    return operation("matmul", F32, result.dims, *operands_of(source), **source.attributes, is_tf32=True)


def _rounded_to_tf32(x: HloArray) -> HloArray:
    """Round to nearest. Tensor cores would just drop the low bits, and so take some NaNs for infinities."""
    if x.instruction.opcode == "transpose":  # The product reads a transpose in place.
        return _rounded_to_tf32(*operands_of(x.instruction)).transpose(x.instruction.attributes["dimensions"])
    rounded = operation("reduce-precision", F32, x.dims, x, exponent_bits=8, mantissa_bits=10)
    return where(x.ne(x), math.nan, rounded)


def _vector_by_matrix(dot: Instruction) -> Replacement:
    """Give tiles to a large product of a vector that sums down the columns of its matrix, as decoding does.

    All but one row of each tile is then idle, but memory bounds the time, and the pipeline keeps it busier than a
    reduction down the columns would. A sum along the rows stays a reduction.
    """
    if max(operand.array.size for operand in dot.operands) < _LARGE_MATRIX or not dot.array.size:
        return None
    lhs, rhs, batch, depth = in_matmul_form(dot)
    m_axes, n_axes = range(batch, lhs.rank - depth), range(batch + depth, rhs.rank)
    m, n = math.prod(lhs.dims[batch:-depth]), math.prod(rhs.dims[batch + depth :])
    if lhs.element.size > 4 or min(m, n) > 1 or min(max(m, n), math.prod(lhs.dims[-depth:])) < _SHORTEST_LONG_ROW:
        return None
    matrix, side, multiply = (rhs, n_axes, dots.matmul) if m == 1 else (lhs, m_axes, dots.swapped_matmul)
    is_down_columns = contiguous_axis(matrix.instruction) in side
    return multiply(lhs, rhs, batch, depth).convert(dot.array.element) if is_down_columns else None


def _narrow_floats(matmul: Instruction) -> Replacement:
    element = narrow_float_for(*matmul.operands) if matmul.operands[0].array.element is F32 else None
    return _with_elements(matmul, [element, element]) if element else None


def _narrow_integers(matmul: Instruction) -> Replacement:
    sources = list(map(before_widening, matmul.operands))
    if matmul.operands[0].array.element is not S32 or any(each.is_float or each.bits > 8 for each in sources):
        return None
    return _with_elements(matmul, [_U8 if element is _U8 else _S8 for element in sources])


def _with_elements(matmul: Instruction, elements: list[ElementType]) -> Instruction:
    return Instruction(
        "matmul", matmul.shape, instructions(map(narrowed, matmul.operands, elements)), matmul.attributes
    )


def _split_long_sum(matmul: Instruction) -> Replacement:
    """Split the sum of a `matmul` that has few results and a long depth, as a weight's gradient has.

    One summed dimension is cut into as many equal parts as are useful, and at least four. The parts become a new batch
    dimension, which a `reduce` then adds up.
    """
    (lhs, rhs), batch, depth = operands_of(matmul), matmul.attributes["batch"], matmul.attributes["depth"]
    k_dims, element = lhs.dims[-depth:], matmul.array.element
    most = max(min(results // matmul.array.size, math.prod(k_dims) // steps) for results, steps in _SPLITS)
    cuts = [(count, axis) for axis, size in enumerate(k_dims) for count in range(4, most + 1) if size % count == 0]
    if math.prod(k_dims) <= MAX_SUM_STEPS or not cuts:
        return None
    # Parts that start at a multiple of 16 elements can be fetched by the widest copies.
    count, axis = max(cuts, key=lambda cut: (k_dims[cut[1]] // cut[0] % 16 == 0 or cut[1] < depth - 1, cut[0]))
    operands = in_parts(lhs, lhs.rank - depth + axis, count)[0], in_parts(rhs, batch + axis, count)[0]
    attributes = {**matmul.attributes, "batch": batch + 1}
    products = operation("matmul", element, (count, *matmul.array.dims), *operands, **attributes)
    return reduce_by("add", products, constant(element, 0), [0])


def _align_operands(matmul: Instruction) -> Replacement:
    """Pad the rows of a large product's narrow operands, if they are too ragged for `cp.async`, as a vocabulary is."""
    (lhs, rhs), batch, depth = operands_of(matmul), matmul.attributes["batch"], matmul.attributes["depth"]
    sides = math.prod(lhs.dims[batch:-depth]), math.prod(rhs.dims[batch + depth :])
    if lhs.element is matmul.array.element:
        return None
    aligned = [_aligned(x) if other > _MOST_ROWS_TO_RECOMPUTE else x for x, other in zip((lhs, rhs), sides[::-1])]
    operands = instructions(aligned)
    return None if operands == matmul.operands else Instruction("matmul", matmul.shape, operands, matmul.attributes)


def _aligned(operand: HloArray) -> HloArray:
    """Return an array, or a transpose of one, as a view of a copy whose rows are whole vectors."""
    source, width = operand.instruction, VECTOR_BYTES // operand.element.size
    if source.opcode == "transpose":
        (array,) = operands_of(source)
        aligned = _aligned(array)
        return operand if aligned is array else aligned.transpose(source.attributes["dimensions"])
    length = operand.dims[-1]
    if source.opcode in VIEWS or length % width == 0 or length < _SHORTEST_LONG_ROW:
        return operand
    return materialized(operand.pad_to((*operand.dims[:-1], ceil_div(length, width) * width)))[..., :length]


def _store_right_operand(matmul: Instruction) -> Replacement:
    """Have a right operand that many tiles fetch read from memory, as a left operand always is."""
    attributes = matmul.attributes
    rows = math.prod(matmul.operands[0].array.dims[attributes["batch"] : -attributes["depth"]])
    if rows <= _MOST_ROWS_TO_RECOMPUTE or "stored_operands" in attributes:
        return None
    return Instruction("matmul", matmul.shape, matmul.operands, {**attributes, "stored_operands": (1,)})
