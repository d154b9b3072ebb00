"""The LU factorisation with partial pivoting, in the format of XLA's `LuDecomposition`.

A block of columns, the panel, is factored one column at a time. Its row exchanges are then applied to the whole matrix
by one gather, and its multipliers to the later columns by a triangular solve and a dot.
"""

from emitters.hlo.builder import HloArray, for_loop, full, iota, operands_of, operation, where
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32
from emitters.passes.expand import matrix_routines
from emitters.passes.expand.matrices import as_result, as_stack, blocks, columns, rows
from emitters.passes.expand.triangular import solve_lower


def lu(instruction: Instruction) -> Instruction:
    """Return one matrix that holds both L and U, the pivots' rows, which count from 0, and their permutation."""
    (a,) = map(as_stack, operands_of(instruction))
    batch, m, n = a.dims
    if 0 in a.dims:
        return as_result(instruction, a, full(S32, (batch, min(m, n)), 0), iota(S32, (batch, m), 1))
    return as_result(instruction, *(matrix_routines.lu(a)[:3] if matrix_routines.suited(a) else lu_by_loops(a)))


def lu_by_loops(a: HloArray) -> tuple[HloArray, HloArray, HloArray]:
    batch, m, n = a.dims
    starts = blocks(min(m, n))
    size = starts.step

    def factor_block(start: HloArray, a: HloArray, pivots: HloArray, order: HloArray) -> list[HloArray]:
        state = [a.read(2, start, size), pivots, rows(order)]
        panel, pivots, exchanged = for_loop(range(size), _eliminate, state, [start])
        a = _take_rows(a, exchanged)
        if a.dims[2] > size:
            band = a.read(1, start, size)
            solved = solve_lower(panel.read(1, start, size), band, unit_diagonal=True)
            is_trailing = (rows(a) >= start + size) & (columns(a) >= start + size)
            a = where(is_trailing, a - panel @ solved, a)
            a = a.write(1, start, where(columns(band) >= start + size, solved, band))
        return [a.write(2, start, panel), pivots, _take_rows(order, exchanged)]

    # The rows of zeros that fill the last block come last, so none of them is chosen as a pivot for a real row.
    a = a.pad_to((batch, max(m, starts.stop), max(n, starts.stop)))
    state = [a, full(S32, (batch, starts.stop, 1), 0), iota(S32, (*a.dims[:2], 1), 1)]
    a, pivots, order = for_loop(starts, factor_block, state)
    return a[:, :m, :n], pivots[:, : min(m, n), 0], order[:, :m, 0]


def _eliminate(step: HloArray, panel: HloArray, pivots: HloArray, order: HloArray, start: HloArray) -> list[HloArray]:
    """Choose the pivot of the panel's column `step`, and eliminate below it. `order` follows the rows' exchanges."""
    top, column = start + step, panel.read(2, step)
    sizes = abs(column.real) + abs(column.imag)  # This is the size by which LAPACK chooses.
    sizes = where(rows(column) < top, -1, where(sizes > 0, sizes, 0))
    is_largest = sizes.eq(sizes.reduce("maximum", 0, [1]))
    chosen = where(is_largest, rows(column), column.dims[1]).reduce("minimum", column.dims[1], [1])
    sources = where(rows(column).eq(top), chosen, where(rows(column).eq(chosen), top, rows(column)))
    panel = _take_rows(panel, sources)
    pivot = panel.read(1, top).read(2, step)
    multipliers = panel.read(2, step) / where(pivot.eq(0), 1, pivot)
    right = where(columns(panel) > step, panel - multipliers * panel.read(1, top), panel)
    panel = where(rows(panel) > top, where(columns(panel).eq(step), multipliers, right), panel)
    return [panel, pivots.write(1, top, chosen), _take_rows(order, sources)]


def _take_rows(x: HloArray, sources: HloArray) -> HloArray:
    """Return the rows of each matrix that the column `sources` names."""
    return operation(
        "gather",
        x.element,
        x.dims,
        x,
        sources,
        offset_dims=(2,),
        collapsed_slice_dims=(1,),
        start_index_map=(1,),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
        index_vector_dim=2,
        slice_sizes=(1, 1, x.dims[2]),
    )
