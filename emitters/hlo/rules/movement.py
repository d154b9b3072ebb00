"""The shape rules of the operations that create, select or rearrange elements, from `constant` to `scatter`."""

from collections.abc import Sequence

from emitters.hlo.module import Instruction
from emitters.hlo.refusals import DYNAMIC_SHAPES, counted
from emitters.hlo.rules import checks
from emitters.hlo.rules.checks import arrays, axes, declared, expect, one_per_dimension, require, without
from emitters.hlo.shapes import PRED, S32, ArrayShape, Shape
from hlokiln.errors import UnsupportedModule


def constant(instruction: Instruction) -> ArrayShape:
    shape, literal = declared(instruction), instruction.attributes["literal"]
    matches = literal.dtype == shape.element.dtype and literal.shape == shape.dims
    require(matches, "the constant's values do not have the shape {}", shape)
    return shape


def iota(instruction: Instruction) -> ArrayShape:
    shape = declared(instruction)
    axes([instruction.attributes["iota_dimension"]], shape.rank, "iota_dimension")
    return shape


def broadcast(instruction: Instruction) -> ArrayShape:
    (operand,), result = arrays(instruction), declared(instruction)
    dimensions = instruction.attributes["dimensions"]
    one_per_dimension(dimensions, operand.rank, "dimensions")
    axes(dimensions, result.rank, "dimensions")
    expect(operand, ArrayShape(operand.element, tuple(result.dims[axis] for axis in dimensions)), "the operand")
    return ArrayShape(operand.element, result.dims)


def reshape(instruction: Instruction) -> ArrayShape:
    (operand,), result = arrays(instruction), declared(instruction)
    message = "the operand {} and the result {} have different numbers of elements"
    require(operand.size == result.size, message, operand, result)
    return ArrayShape(operand.element, result.dims)


def bitcast(instruction: Instruction) -> ArrayShape:
    (operand,), result = arrays(instruction), declared(instruction)
    old, new = operand.element, result.element
    same_bits = operand.size * old.bits == result.size * new.bits
    require(same_bits, "the operand {} and the result {} have different sizes in bits", operand, result)
    if (old.bits, old is PRED, old.is_complex) != (new.bits, new is PRED, new.is_complex):
        raise UnsupportedModule(f"a bitcast from {old} to {new} is not supported; use bitcast-convert")
    return result


def transpose(instruction: Instruction) -> ArrayShape:
    (operand,), dimensions = arrays(instruction), instruction.attributes["dimensions"]
    one_per_dimension(dimensions, operand.rank, "dimensions")
    axes(dimensions, operand.rank, "dimensions")
    return ArrayShape(operand.element, tuple(operand.dims[axis] for axis in dimensions))


def reverse(instruction: Instruction) -> ArrayShape:
    (operand,) = arrays(instruction)
    axes(instruction.attributes["dimensions"], operand.rank, "dimensions")
    return operand


def slice_(instruction: Instruction) -> ArrayShape:
    (operand,), ranges = arrays(instruction), instruction.attributes["slice"]
    one_per_dimension(ranges, operand.rank, "slice")
    for (start, limit, stride), size in zip(ranges, operand.dims):
        require(0 <= start <= limit <= size, "the range [{}:{}] is not within [0:{}]", start, limit, size)
        require(stride > 0, "a stride must be positive, not {}", stride)
        checks.bounded([stride], "a stride")
    return ArrayShape(operand.element, tuple(-((start - limit) // stride) for start, limit, stride in ranges))


def pad(instruction: Instruction) -> ArrayShape:
    (operand, value), padding = arrays(instruction), instruction.attributes["padding"]
    expect(value, ArrayShape(operand.element), "the padding value")
    one_per_dimension(padding, operand.rank, "padding")
    dims = []
    for (low, high, interior), size in zip(padding, operand.dims):
        require(interior >= 0, "interior padding must not be negative")
        checks.bounded([low, high, interior], "the padding")
        dims.append(low + high + size + interior * max(size - 1, 0))
        require(dims[-1] >= 0, "the padding would give a dimension the negative size {}", dims[-1])
    return ArrayShape(operand.element, tuple(dims))


def concatenate(instruction: Instruction) -> ArrayShape:
    operands = arrays(instruction)
    first = operands[0]
    axis = checks.only_axis(instruction, first.rank)
    others = without(first.dims, [axis])
    for operand in operands:
        fits = operand.element is first.element and operand.rank == first.rank
        message = "{} and {} cannot be joined, because they may differ only in the size of dimension {}"
        require(fits and without(operand.dims, [axis]) == others, message, first, operand, axis)
    total = sum(operand.dims[axis] for operand in operands)
    return ArrayShape(first.element, (*others[:axis], total, *others[axis:]))


def _start_indices(indices: Sequence[ArrayShape], rank: int) -> None:
    one_per_dimension(indices, rank, "the start indices")
    for index in indices:
        checks.integer(index.element, "a start index")
        expect(index, ArrayShape(indices[0].element), "each start index")


def _window_within(sizes: Sequence[int], operand: ArrayShape, what: str) -> None:
    one_per_dimension(sizes, operand.rank, what)
    fits = all(0 <= size <= bound for size, bound in zip(sizes, operand.dims))
    require(fits, "{} must fit in the operand {}, but {} does not", what, operand, list(sizes))


def dynamic_slice(instruction: Instruction) -> ArrayShape:
    operand, *indices = arrays(instruction)
    sizes = instruction.attributes["dynamic_slice_sizes"]
    _start_indices(indices, operand.rank)
    _window_within(sizes, operand, "dynamic_slice_sizes")
    return ArrayShape(operand.element, sizes)


def dynamic_update_slice(instruction: Instruction) -> ArrayShape:
    operand, update, *indices = arrays(instruction)
    _start_indices(indices, operand.rank)
    expect(update, ArrayShape(operand.element, update.dims), "the update")
    _window_within(update.dims, operand, "the update")
    return operand


def _index_batch(instruction: Instruction, operand: ArrayShape, indices: ArrayShape, *names: str) -> tuple[int, ...]:
    """Check how a gather or a scatter maps its indices into the operand, and return the indices' batch dimensions.

    The two opcodes have the same four attributes for this under different `names`: the map from an index vector to the
    operand's dimensions, the collapsed dimensions, and the batching dimensions of the operand and of the indices.
    """
    map_name, collapsed_name, batching_name, index_batching_name = names
    index_map, collapsed, batching, index_batching = (instruction.attributes[name] for name in names)
    vector_axis = instruction.attributes["index_vector_dim"]
    checks.integer(indices.element, "the indices")
    axes([vector_axis], indices.rank + 1, "index_vector_dim")
    # An index_vector_dim equal to the rank means that each index is a vector of length 1.
    length = (*indices.dims, 1)[vector_axis]
    entries = counted(length, "entry", "entries")
    require(len(index_map) == length, "{} must have {}, the length of an index vector", map_name, entries)
    axes(index_map + batching, operand.rank, f"{map_name} and {batching_name}")
    checks.sorted_axes(collapsed, operand.rank, collapsed_name)
    axes(collapsed + batching, operand.rank, f"{collapsed_name} and {batching_name}")
    axes(index_batching, indices.rank, index_batching_name)
    require(vector_axis not in index_batching, "{} must not include index_vector_dim", index_batching_name)
    paired = [operand.dims[axis] for axis in batching] == [indices.dims[axis] for axis in index_batching]
    require(paired, "{} and {} must name dimensions of equal sizes", batching_name, index_batching_name)
    return without(indices.dims, [vector_axis])


def gather(instruction: Instruction) -> ArrayShape:
    (operand, indices), attributes = arrays(instruction), instruction.attributes
    names = ("start_index_map", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims")
    batch = _index_batch(instruction, operand, indices, *names)
    sizes, offset_dims = attributes["slice_sizes"], attributes["offset_dims"]
    _window_within(sizes, operand, "slice_sizes")
    dropped = attributes["collapsed_slice_dims"] + attributes["operand_batching_dims"]
    require(all(sizes[axis] <= 1 for axis in dropped), "a collapsed or batching dimension's slice size must be 0 or 1")
    window = without(sizes, dropped)
    one_per_dimension(offset_dims, len(window), "offset_dims")
    checks.sorted_axes(offset_dims, len(batch) + len(window), "offset_dims")
    dims = list(batch)
    for axis, size in zip(offset_dims, window):
        dims.insert(axis, size)
    result = ArrayShape(operand.element, tuple(dims))
    if result.size and 0 in sizes:
        raise UnsupportedModule("the slices are empty but the result is not, so its values are undefined")
    return result


def scatter(instruction: Instruction) -> Shape:
    operands, attributes = arrays(instruction), instruction.attributes
    require(len(operands) % 2, "the operands must be the inputs, then the indices, then an update for each input")
    count = len(operands) // 2
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    dims, update_dims = checks.same_dims(inputs, "the inputs"), checks.same_dims(updates, "the updates")
    for operand, update in zip(inputs, updates):
        expect(update, ArrayShape(operand.element, update_dims), "the update")
    names = ("scatter_dims_to_operand_dims", "inserted_window_dims", "input_batching_dims")
    batch = _index_batch(instruction, inputs[0], indices, *names, "scatter_indices_batching_dims")
    window_dims = attributes["update_window_dims"]
    bounds = without(dims, attributes["inserted_window_dims"] + attributes["input_batching_dims"])
    one_per_dimension(window_dims, len(bounds), "update_window_dims")
    checks.sorted_axes(window_dims, len(update_dims), "update_window_dims")
    fits = all(update_dims[axis] <= bound for axis, bound in zip(window_dims, bounds))
    require(fits, "the windows of the update {} must fit in the input {}", updates[0], inputs[0])
    message = "the update {} must have a window for each index vector in {}"
    require(without(update_dims, window_dims) == batch, message, updates[0], indices)
    checks.reducer(instruction.calls[0], inputs)
    return checks.one_or_tuple(inputs)


def get_dimension_size(instruction: Instruction) -> ArrayShape:
    checks.only_axis(instruction, arrays(instruction)[0].rank)
    return ArrayShape(S32)


def set_dimension_size(instruction: Instruction) -> ArrayShape:
    """Shapes are static, so the only size that can be set is the one that the dimension already has."""
    operand, size = arrays(instruction)
    expect(size, ArrayShape(S32), "the size")
    static = operand.dims[checks.only_axis(instruction, operand.rank)]
    if _known_size(instruction.operands[1]) != static:
        raise UnsupportedModule(f"{DYNAMIC_SHAPES}: the size must be the constant {static}")
    return operand


def _known_size(size: Instruction) -> int | None:
    """Return the value of `size` if it is a constant or the size of a dimension, or else None."""
    if size.opcode == "constant":
        return int(size.attributes["literal"])
    # When the text reader infers a shape, `size` has not been verified yet, so its operands are checked here.
    if size.opcode == "get-dimension-size" and len(size.operands) == 1:
        (measured,) = arrays(size)
        return measured.dims[checks.only_axis(size, measured.rank)]
    return None
