"""The QR factorisation by blocked Householder reflections, in the format of LAPACK's `geqrf` and `orgqr`.

Each column gets a reflector I - tau v vᴴ that zeroes it below the diagonal. What remains is R, and Q is the product of
the reflectors. They are unitary, so the method is backward stable for any matrix. Each v starts with an implied 1 on
the diagonal, and the rest of it is stored in the zeroed part of its column.

Where no routine suits, loops factor a block of columns, the panel, one column at a time. All its reflectors are then
applied to the later columns at once, with dots.
"""

from emitters.hlo.builder import HloArray, concatenate, for_loop, full, operands_of, where
from emitters.hlo.module import Instruction
from emitters.passes.expand import matrix_routines
from emitters.passes.expand.matrices import (
    adjoint,
    as_result,
    as_stack,
    blocks,
    columns,
    divided,
    empty_result,
    identity_like,
    rows,
    scaled_norm,
    transposed,
)
from emitters.passes.expand.triangular import solve_lower

_MOST_ROWS_PER_COLUMN = 256
"""The routines' lanes run along a row and the loops' along a column, which is faster on a skinnier matrix."""


def _suits_routines(a: HloArray) -> bool:
    return matrix_routines.suited(a) and a.dims[1] <= _MOST_ROWS_PER_COLUMN * a.dims[2]


def qr(instruction: Instruction) -> Instruction:
    """Return one matrix that holds both R and the reflectors' vectors, and the reflectors' taus."""
    (a,) = map(as_stack, operands_of(instruction))
    if 0 in a.dims:
        return empty_result(instruction)
    return as_result(instruction, *(matrix_routines.qr(a) if _suits_routines(a) else qr_by_loops(a)))


def qr_by_loops(a: HloArray) -> tuple[HloArray, HloArray]:
    batch, m, n = a.dims
    starts = blocks(min(m, n))
    size = starts.step

    def factor_block(start: HloArray, a: HloArray, taus: HloArray) -> list[HloArray]:
        state = [transposed(a.read(2, start, size)), full(a.element, (batch, size, 1), 0)]
        panel, panel_taus = for_loop(range(size), _eliminate, state, [start])
        panel = transposed(panel)
        if a.dims[2] > size:
            a = where(columns(a) >= start + size, _reflect(_vectors(panel, start), panel_taus.conj(), a), a)
        return [a.write(2, start, panel), taus.write(1, start, panel_taus)]

    # The rows and columns of zeros that fill the last block give tau = 0, which is a reflector that changes nothing.
    a = a.pad_to((batch, max(m, starts.stop), max(n, starts.stop)))
    a, taus = for_loop(starts, factor_block, [a, full(a.element, (batch, starts.stop, 1), 0)])
    return a[:, :m, :n], taus[:, : min(m, n), 0]


def householder_product(instruction: Instruction) -> Instruction:
    """Return the leading columns of Q, by applying the reflectors to those of the identity."""
    if instruction.array.size == 0:
        return empty_result(instruction)
    a, taus = operands_of(instruction)
    a, taus = as_stack(a), as_stack(taus, rank=1)
    if 0 in taus.dims:
        return as_result(instruction, identity_like(a))
    product = matrix_routines.householder_product if _suits_routines(a) else householder_product_by_loops
    return as_result(instruction, product(a, taus))


def householder_product_by_loops(a: HloArray, taus: HloArray) -> HloArray:
    (batch, m, _), count, taus = a.dims, taus.dims[1], taus[..., None]
    starts = blocks(count)

    def apply_block(step: HloArray, q: HloArray, vectors: HloArray, taus: HloArray) -> list[HloArray]:
        # Q is the product of the reflectors in order, so the last one is applied to the identity first.
        start = starts[-1] - step
        block, block_taus = vectors.read(2, start, starts.step), taus.read(1, start, starts.step)
        return [_reflect(block.reverse(2), block_taus.reverse(1), q)]

    fixed = [_vectors(a[:, :, :count], 0).pad_to((batch, m, starts.stop)), taus.pad_to((batch, starts.stop, 1))]
    return for_loop(starts, apply_block, [identity_like(a)], fixed)[0]


def _eliminate(step: HloArray, panel: HloArray, taus: HloArray, start: HloArray) -> list[HloArray]:
    """Find the reflector of the panel's column `step`, and apply it to the later columns, as LAPACK's `geqr2` does.

    `panel` is transposed, so that each column is contiguous. Its first column is column `start` of the matrix.
    """
    pivot = start + step
    x = panel.read(1, step)
    position = columns(x)
    alpha = x.read(2, pivot)
    tail_norm = scaled_norm(where(position > pivot, x, 0), 2)
    norm = scaled_norm(concatenate([abs(alpha), tail_norm], 2), 2)
    # The reflector turns the diagonal element alpha into beta. Their signs are opposite, so alpha - beta cannot cancel.
    beta = where(alpha.real < 0, norm, -norm)
    is_reduced = tail_norm.eq(0) & alpha.imag.eq(0)
    gap = alpha - beta.convert(x.element)
    tau = where(is_reduced, 0, divided(-gap, beta))
    v = where(position.eq(pivot), 1, where((position > pivot) & ~is_reduced, x / gap, 0))
    stored = where(position > pivot, v, where(position.eq(pivot) & ~is_reduced, beta.convert(x.element), x))
    reflected = panel - tau.conj() * (panel * v.conj()).sum(2) * v
    new_panel = where(rows(panel) > step, reflected, where(rows(panel).eq(step), stored, panel))
    return [new_panel, taus.write(1, step, tau)]


def _vectors(panel: HloArray, start: HloArray | int) -> HloArray:
    """Return the reflectors' vectors, with their implied zeros and ones, from a panel that begins at column `start`."""
    depth = rows(panel) - (columns(panel) + start)
    return where(depth > 0, panel, depth.eq(0).convert(panel.element))


def _reflect(vectors: HloArray, taus: HloArray, x: HloArray) -> HloArray:
    """Apply the reflectors to `x` from first to last, all at once as x - V w.

    Reflector j subtracts v[j] w[j], where w[j] = tau[j] v[j]ᴴ (x - Σ v[i] w[i]) and the sum is over i < j. These
    equations are a lower-triangular system for w.
    """
    projections = adjoint(vectors)
    return x - vectors @ solve_lower(taus * (projections @ vectors), taus * (projections @ x), unit_diagonal=True)
