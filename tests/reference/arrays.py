"""Evaluates the operations on whole arrays that call no computation: data movement, dots, convolutions and `topk`."""

import numpy as np

from tests.reference.elementwise import convert, element_of, total_order_key, widen


def pad(x, value, padding):
    """Return `x` padded with `value`. `padding` has the low, high and interior amounts for each axis."""
    for axis, (low, high, interior) in enumerate(padding):
        n = x.shape[axis]
        size = low + high + n + max(n - 1, 0) * interior
        places = low + np.arange(n) * (interior + 1)
        kept = (places >= 0) & (places < size)
        source = np.moveaxis(x, axis, 0)
        padded = np.full((size, *source.shape[1:]), value, x.dtype)
        padded[places[kept]] = source[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def windows(x, value, window, counts):
    """Yield each place in the window, in row-major order, with the elements that it covers as the window slides.

    The window applies to the last axes of `x`, and `counts` has its number of positions along each of them.
    """
    skipped = x.ndim - len(window)
    if 0 in counts:
        return
    x = pad(x, value, [(0, 0, 0)] * skipped + [(w.low, w.high, w.base_dilation - 1) for w in window])
    for place in np.ndindex(*(w.size for w in window)):
        grids = [at * w.window_dilation + np.arange(n) * w.stride for at, w, n in zip(place, window, counts)]
        yield place, x[(..., *np.ix_(*grids))]


def indexed_positions(operand_dims, indices, dims, window_axes, dropped, index_map, batching, vector_axis, limits):
    """Return where each element of a gather's result or a scatter's updates lies in the operand, and a mask.

    That result, or those updates, have `dims`. The starts are clamped to `limits`, and the mask is true where no start
    had to be. `batching` maps the operand's batching axes to the batching axes of `indices`.
    """
    indices = widen(indices[..., None] if vector_axis == indices.ndim else indices)
    grids = np.indices(dims, sparse=True)
    batch_grids = [grid for axis, grid in enumerate(grids) if axis not in window_axes]
    vectors = np.moveaxis(indices, vector_axis, 0)
    position, inside = [0] * len(operand_dims), np.ones(dims, bool)
    for starts, axis in zip(vectors, index_map):
        start = starts[tuple(batch_grids)]
        inside &= (start >= 0) & (start <= limits[axis])
        position[axis] = np.clip(start, 0, max(limits[axis], 0)).astype(np.int64)
    for axis, index_axis in batching.items():
        position[axis] = batch_grids[index_axis - (index_axis > vector_axis)]
    kept = [axis for axis in range(len(operand_dims)) if axis not in dropped and axis not in batching]
    for axis, window_axis in zip(kept, window_axes):
        position[axis] = position[axis] + grids[window_axis]
    return tuple(np.broadcast_to(coordinate, dims) for coordinate in position), inside


def _gather(instruction, x, indices):
    a, dims = instruction.attributes, instruction.array.dims
    position, _ = indexed_positions(
        x.shape,
        indices,
        dims,
        a["offset_dims"],
        a["collapsed_slice_dims"],
        a["start_index_map"],
        dict(zip(a["operand_batching_dims"], a["start_indices_batching_dims"])),
        a["index_vector_dim"],
        [n - size for n, size in zip(x.shape, a["slice_sizes"])],
    )
    return np.broadcast_to(x[position], dims)


def _clamped_window(x, starts, sizes):
    corner = [min(max(int(start), 0), n - size) for start, n, size in zip(starts, x.shape, sizes)]
    return tuple(slice(start, start + size) for start, size in zip(corner, sizes))


def _dynamic_update_slice(_, x, update, *starts):
    result = x.copy()
    result[_clamped_window(x, starts, update.shape)] = update
    return result


def _broadcast(instruction, x):
    dims, axes = instruction.array.dims, instruction.attributes["dimensions"]
    others = tuple(axis for axis in range(len(dims)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(axes)), others), dims)


def _iota(instruction):
    dims = instruction.array.dims
    counts = np.indices(dims, sparse=True)[instruction.attributes["iota_dimension"]]
    return np.broadcast_to(convert(counts, instruction.array.element), dims)


def _bitcast(instruction, x):
    result = instruction.array
    memory = x.transpose(instruction.operands[0].array.major_to_minor).ravel().view(result.element.dtype)
    order = result.major_to_minor
    return memory.reshape([result.dims[axis] for axis in order]).transpose(np.argsort(order))


def _bitcast_convert(instruction, x):
    source, target = element_of(x), instruction.array.element
    stream = np.unpackbits(x.ravel().view(np.uint8).reshape(-1, source.size), 1, source.bits, "little")
    packed = np.packbits(stream.reshape(-1, target.bits), 1, "little")
    return packed.view(target.dtype).reshape(instruction.array.dims)


def _dot(instruction, lhs, rhs):
    a = instruction.attributes

    def as_matrices(x, batch, contracting):
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracting)]
        sizes = [int(np.prod([x.shape[axis] for axis in group])) for group in (batch, free, contracting)]
        return _product_operand(instruction, x).transpose([*batch, *free, *contracting]).reshape(sizes)

    lhs = as_matrices(lhs, a["lhs_batch_dims"], a["lhs_contracting_dims"])
    rhs = as_matrices(rhs, a["rhs_batch_dims"], a["rhs_contracting_dims"])
    return convert(lhs @ rhs.swapaxes(1, 2), instruction.array.element).reshape(instruction.array.dims)


def _product_operand(instruction, x):
    """Return an operand of a dot or a convolution in the 64-bit type that its products are summed in."""
    element = instruction.array.element
    return widen(convert(x, element) if element.is_integer else x)


def _convolution(instruction, x, kernel):
    a, result = instruction.attributes, instruction.array
    labels, window = a["dim_labels"], a["window"]
    x = _product_operand(instruction, x).transpose(labels.input_batch, labels.input_feature, *labels.input_spatial)
    kernel = kernel.transpose(labels.kernel_output, labels.kernel_input, *labels.kernel_spatial)
    kernel = np.flip(_product_operand(instruction, kernel), [axis for axis, w in enumerate(window, 2) if w.reversed])
    order = (labels.output_batch, labels.output_feature, *labels.output_spatial)
    total = np.zeros([result.dims[axis] for axis in order], np.result_type(x, kernel))
    groups = a["feature_group_count"] * a["batch_group_count"]
    inputs = np.split(x, groups, 0 if a["batch_group_count"] > 1 else 1)
    for part, weights, sums in zip(inputs, np.split(kernel, groups), np.split(total, groups, 1)):
        for place, seen in windows(part, 0, window, total.shape[2:]):
            sums += np.einsum("bi...,oi->bo...", seen, weights[(..., *place)])
    return convert(total, result.element).transpose(np.argsort(order))


def _top_k(instruction, x):
    key = total_order_key(x)
    order = np.argsort(~key if instruction.attributes["largest"] else key, kind="stable")
    order = order[..., : instruction.attributes["k"]]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


ARRAY_OPERATIONS = {
    "bitcast": _bitcast,
    "bitcast-convert": _bitcast_convert,
    "broadcast": _broadcast,
    "concatenate": lambda i, *xs: np.concatenate(xs, i.attributes["dimensions"][0]),
    "convolution": _convolution,
    "dot": _dot,
    "dynamic-slice": lambda i, x, *starts: x[_clamped_window(x, starts, i.array.dims)],
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": lambda i, x, value: pad(x, value, i.attributes["padding"]),
    "reshape": lambda i, x: x.reshape(i.array.dims),
    "reverse": lambda i, x: np.flip(x, i.attributes["dimensions"]),
    "slice": lambda i, x: x[tuple(slice(*bounds) for bounds in i.attributes["slice"])],
    "topk": _top_k,
    "transpose": lambda i, x: x.transpose(i.attributes["dimensions"]),
}
