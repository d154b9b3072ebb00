"""Shape rules for the operations that only the compiler's own passes make."""

from collections.abc import Sequence

from emitters.hlo.module import Instruction
from emitters.hlo.rules import checks
from emitters.hlo.rules.checks import arrays, declared, expect, require
from emitters.hlo.shapes import F32, F64, S32, S64, U64, ArrayShape, Shape, TupleShape, leaves

_SUM_TYPES = {
    **{(element.name, element.name): element for element in (F32, F64, S32, S64)},
    # Only a GPU takes narrow operands, for its tensor cores.
    **{(name, name): F32 for name in ("f16", "bf16")},
    **{(left, right): S32 for left in ("s8", "u8") for right in ("s8", "u8")},
}
"""The type of a `matmul`'s result, for each pair of types that its operands may have."""


def matmul(instruction: Instruction) -> ArrayShape:
    """Multiply [batch..., m..., k...] by [batch..., k..., n...], giving [batch..., m..., n...]."""
    (lhs, rhs), batch, depth = arrays(instruction), instruction.attributes["batch"], instruction.attributes["depth"]
    element = _SUM_TYPES.get((lhs.element.name, rhs.element.name))
    require(element is not None, "{} and {} are not of types that can be multiplied", lhs, rhs)
    assert element
    require(batch >= 0 and 0 < depth <= min(lhs.rank, rhs.rank) - batch, "batch and depth must fit both operands")
    require(lhs.dims[:batch] == rhs.dims[:batch], "{} and {} have different batch dimensions", lhs, rhs)
    require(lhs.dims[-depth:] == rhs.dims[batch : batch + depth], "{} and {} have different k dimensions", lhs, rhs)
    return ArrayShape(element, (*lhs.dims[:-depth], *rhs.dims[batch + depth :]))


def attention(instruction: Instruction) -> Shape:
    """Check queries [rows..., d], keys [batch..., n, d], values [batch..., n, e], and *extras* of [rows..., n].

    `batch_dims` says which of the rows' dimensions the keys and the values have too. For each row, with j along n:

        scores[j] = score(query . keys[j], extras[j]...)
        peak = max(scores)
        exponentials[j] = exp(scores[j] - shift(peak)), in the type of the scores
        total = sum(exponentials), in f32
        result = sum(weight(exponentials[j], peak, total, extras[j]...) * values[j])

    If `has_statistics` is false, nothing reads the peaks or the totals, and they need not be stored.
    """
    (queries, keys, values, *extras), (score, shift, weight) = arrays(instruction), instruction.calls
    rows, number = queries.dims[:-1], ArrayShape(F32)
    _check_attention_operands(instruction, [queries], [keys, values], extras)
    require(queries.dims[-1] == keys.dims[-1], "{} and {} have different depths", queries, keys)
    (scalar,) = leaves(checks.signature(score, [number, *checks.scalars(extras)]))
    checks.signature(shift, [scalar], scalar)
    checks.signature(weight, [scalar, scalar, number, *checks.scalars(extras)], number)
    results = ArrayShape(F32, (*rows, values.dims[-1])), ArrayShape(scalar.element, rows), ArrayShape(F32, rows)
    return TupleShape(results)


def attention_gradient(instruction: Instruction) -> Shape:
    """Check queries, keys, *slopes*, values, three factors and extras, which are laid out as for `attention`.

    The slopes are the gradient of the attention's result. The factors usually equal the keys, the queries and the
    slopes. For each row i, with j along n:

        first[i, j], second[i, j] = queries[i] . keys[j], slopes[i] . values[j]
        x[i, j] = exp(exponent(first[i, j], extras[i, j]...))
        total[i] = sum(term(x[i, j], first[i, j], second[i, j], extras[i, j]...))
        of_scores[i, j], weights[i, j] = gradient(x[i, j], first[i, j], second[i, j], total[i], extras[i, j]...)

    The results are of_scores @ factors[0], of_scores.T @ factors[1] and weights.T @ factors[2]. In the last two, n
    comes after `key_axis` of the batch dimensions.
    """
    operands, (exponent, term, gradient), number = arrays(instruction), instruction.calls, ArrayShape(F32)
    queries, keys, slopes, values, by_key, *by_query = operands[:7]
    _check_attention_operands(instruction, [queries, slopes, *by_query], [keys, values, by_key], operands[7:])
    for left, right in ((queries, keys), (slopes, values)):
        require(left.dims[-1] == right.dims[-1], "{} and {} have different depths", left, right)
    extras = checks.scalars(operands[7:])
    (scalar,) = leaves(checks.signature(exponent, [number, *extras]))
    checks.signature(term, [scalar, number, number, *extras], number)
    checks.signature(gradient, [scalar, number, number, number, *extras], TupleShape((number, number)))
    return TupleShape(gradient_shapes(operands, instruction.attributes["key_axis"]))


def gradient_shapes(operands: Sequence[ArrayShape], key_axis: int) -> tuple[ArrayShape, ...]:
    """Return the shapes of the results of an `attention-gradient`."""
    *leading, keys, _ = operands[1].dims
    leading.insert(key_axis, keys)
    by_key = (ArrayShape(F32, (*leading, factor.dims[-1])) for factor in operands[5:7])
    return ArrayShape(F32, (*operands[0].dims[:-1], operands[4].dims[-1])), *by_key


def _check_attention_operands(
    instruction: Instruction, by_query: list[ArrayShape], by_key: list[ArrayShape], extras: list[ArrayShape]
) -> None:
    rows, keys, batch_dims = by_query[0].dims[:-1], by_key[0].dims[-2], instruction.attributes["batch_dims"]
    checks.axes(batch_dims, len(rows), "batch_dims")
    element = by_query[0].element
    require(_SUM_TYPES.get((element.name,) * 2) is F32, "the queries cannot be {}", by_query[0])
    for operand in by_query:
        expect(operand, ArrayShape(element, (*rows, operand.dims[-1])), "an operand with a row for each query")
    for operand in by_key:
        dims = (*(rows[axis] for axis in batch_dims), keys, operand.dims[-1])
        expect(operand, ArrayShape(element, dims), "an operand with a row for each key")
    for extra in extras:
        expect(extra, ArrayShape(extra.element, (*rows, keys)), "an extra operand")


def materialize(instruction: Instruction) -> ArrayShape:
    return arrays(instruction)[0]


def windows(instruction: Instruction) -> ArrayShape:
    """Check that every element of the view lies inside its operand."""
    (operand,), result, walks = arrays(instruction), declared(instruction), instruction.attributes["walks"]
    checks.one_per_dimension(walks, result.rank, "walks")
    last = [0] * operand.rank
    for size, (axis, step) in zip(result.dims, walks):
        checks.axes([axis], operand.rank, "the axis of a walk")
        require(step >= 0, "a walk cannot have the negative step {}", step)
        last[axis] += (size - 1) * step
    is_inside = all(position < size for position, size in zip(last, operand.dims))
    require(is_inside or not result.size, "the windows reach the element {}, which is outside {}", last, operand)
    return ArrayShape(operand.element, result.dims)


def prefix_scan(instruction: Instruction) -> Shape:
    inputs = _inputs(instruction, has_initial_values=True)
    checks.axes([instruction.attributes["axis"]], inputs[0].rank, "axis")
    return checks.one_or_tuple(inputs)


def unseeded_reduce(instruction: Instruction) -> Shape:
    """Check the first level of a split reduction, which leaves the initial values to the second level."""
    inputs, dimensions = _inputs(instruction, has_initial_values=False), instruction.attributes["dimensions"]
    checks.axes(dimensions, inputs[0].rank, "dimensions")
    require(all(inputs[0].dims[axis] for axis in dimensions), "a reduction of no elements needs initial values")
    return checks.one_or_tuple([ArrayShape(shape.element, checks.without(shape.dims, dimensions)) for shape in inputs])


def fft_round(instruction: Instruction) -> ArrayShape:
    operand, round = arrays(instruction)[0], instruction.attributes["round"]
    expect(operand, ArrayShape(operand.element, round.input_dims), "the operand")
    return ArrayShape(operand.element, round.output_dims)


def fft_untangle(instruction: Instruction) -> ArrayShape:
    """Check that the operand and the result are rows of pairs, which differ in length by one."""
    operand, length = arrays(instruction)[0], declared(instruction).dims[1]
    require(operand.dims[1:] in ((length - 1, 2), (length + 1, 2)), "{} cannot give rows of {}", operand, length)
    return ArrayShape(operand.element, (operand.dims[0], length, 2))


def external_call(instruction: Instruction) -> Shape:
    operands, results = arrays(instruction), list(leaves(instruction.shape))
    for result, operand in instruction.attributes["aliases"]:
        require(
            results[result].nbytes == operands[operand].nbytes, "result {} cannot alias operand {}", result, operand
        )
    return instruction.shape


def rng_key(instruction: Instruction) -> ArrayShape:
    return ArrayShape(U64)


def _inputs(instruction: Instruction, has_initial_values: bool) -> list[ArrayShape]:
    """Return the arrays that a reducer combines, after checking them against it and against any initial values."""
    operands = arrays(instruction)
    count = len(operands) // 2 if has_initial_values else len(operands)
    inputs = operands[:count]
    checks.same_dims(inputs, "the inputs")
    checks.reducer(instruction.calls[0], inputs)
    for initial, scalar in zip(operands[count:], checks.scalars(inputs)):
        expect(initial, scalar, "the initial value")
    return inputs
