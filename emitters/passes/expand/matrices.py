"""The helpers that the matrix factorisations share. They work on stacks of matrices, `[batch, rows, columns]`.

A CPU has routines for real matrices. Complex matrices, and all matrices on a GPU, get loops of HLO. Those of the
factorisations and the triangular solve are blocked, as in LAPACK. An outer loop over blocks does most of the arithmetic
in dots, and an inner loop over one block's rows does the rest. An HLO loop's shapes cannot change, so masks and zeros
stand in for the shrinking slices of the textbook algorithms. The size of the graph therefore does not depend on the
size of the matrix.
"""

import math

from emitters.hlo.builder import HloArray, elementwise, full, iota, make_complex, pack, where
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, ArrayShape, leaves

_LARGEST_BLOCK = 64
"""The most rows in a block. Larger blocks make the dots more efficient, but leave more work to the inner loop."""


def blocks(n: int) -> range:
    """Return the starts of equal blocks that cover `n` rows. The range's `step` is their size, and `stop` their end."""
    count = -(-n // _LARGEST_BLOCK)
    size = -(-n // count)
    return range(0, count * size, size)


def as_stack(x: HloArray, rank: int = 2) -> HloArray:
    """Return `x` with exactly one batch dimension before its last `rank` dimensions, widened to at least f32."""
    return x.widen().reshape((math.prod(x.dims[:-rank]), *x.dims[-rank:]))


def as_result(instruction: Instruction, *stacks: HloArray) -> Instruction:
    """Return the `stacks` as the results of `instruction`, in its shapes and types. This undoes `as_stack`."""
    results = [x.reshape(shape.dims).convert(shape.element) for x, shape in zip(stacks, leaves(instruction.shape))]
    return results[0].instruction if isinstance(instruction.shape, ArrayShape) else pack(results)


def empty_result(instruction: Instruction) -> Instruction:
    """Return the results of an instruction whose matrices have no elements."""
    return as_result(instruction, *(full(shape.element, shape.dims, 0) for shape in leaves(instruction.shape)))


def transposed(x: HloArray) -> HloArray:
    return x.transpose((0, 2, 1))


def adjoint(x: HloArray) -> HloArray:
    """Return the conjugate transpose of each matrix."""
    return transposed(x).conj()


def rows(x: HloArray) -> HloArray:
    """Return each element's row number."""
    return iota(S32, x.dims, 1)


def columns(x: HloArray) -> HloArray:
    """Return each element's column number."""
    return iota(S32, x.dims, 2)


def identity_like(x: HloArray) -> HloArray:
    """Return matrices of the shape and type of `x`, with ones on the diagonal and zeros elsewhere."""
    return rows(x).eq(columns(x)).convert(x.element)


def diagonal(x: HloArray) -> HloArray:
    """Return the diagonal of each square matrix, as a column."""
    batch, n, _ = x.dims
    return x.reshape((batch, n * n))[:, :: n + 1, None]


def pad_with_identity(x: HloArray, size: int) -> HloArray:
    """Extend square matrices to `size`, with ones on the new diagonal so that they stay invertible."""
    batch, n, _ = x.dims
    padded = x.pad_to((batch, size, size))
    return x if size == n else where(rows(padded).eq(columns(padded)) & (rows(padded) >= n), 1, padded)


def divided(x: HloArray, real: HloArray) -> HloArray:
    """Return `x`, which may be complex, divided by a real array."""
    return make_complex(x.real / real, x.imag / real) if x.element.is_complex else x / real


def scaled_norm(x: HloArray, *axes: int) -> HloArray:
    """Return the Euclidean norm over `axes`. Dividing by the largest element first keeps the squares in range."""
    largest = abs(x).reduce("maximum", 0, axes)
    ratios = abs(x) / where(largest > 0, largest, 1)
    return largest * elementwise("sqrt", (ratios * ratios).sum(*axes))
