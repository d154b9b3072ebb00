"""Views a `matmul`'s operands as a batch of matrices: the left is m by k, and the right is k by n.

The depth k may span several dimensions, which need not be evenly spaced in the left operand's memory. So k is divided
into `segments` runs of `run_length` steps, where a run is a stretch that the left operand walks at one stride. A plain
dot has one segment. A channels-last convolution has a segment for each row of its window, whose run covers the window's
width and the input features.
"""

import math
from collections.abc import Mapping

from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize, variable_below, variables_for
from emitters.indexing.index_maps import VIEWS
from emitters.kernel.elements import formats
from emitters.kernel.memory import Memory

_LONG_RUN_STEPS = 32
"""A run of this many steps hides the cost of starting it, so a longer run is not preferred for its length."""


class MatrixProduct:
    """Translates positions in the matrices into indices of the `matmul`'s operands and result."""

    def __init__(self, matmul: Instruction, memory: Mapping[Instruction, Memory]) -> None:
        self._memory = memory
        self._lhs, self.rhs = matmul.operands
        batch, depth = matmul.attributes["batch"], matmul.attributes["depth"]
        dims = self._lhs.array.dims
        self._batch_dims, self._m_dims, self._k_dims = dims[:batch], dims[batch:-depth], dims[-depth:]
        self._n_dims = self.rhs.array.dims[batch + depth :]
        self.batches, self.m, self.n = map(math.prod, (self._batch_dims, self._m_dims, self._n_dims))
        self.type = formats.memory_type(matmul.array.element)
        self._run_axes, self.left_stride = self._choose_run()
        self.run_length = math.prod(self._k_dims[axis] for axis in self._run_axes)
        self.segments = math.prod(self._k_dims) // self.run_length

    def result_index(self, batch: Index, row: Index, column: Index) -> Indices:
        return (*self._batch_index(batch), *delinearize(row, self._m_dims), *delinearize(column, self._n_dims))

    def right_index(self, batch: Index, segment: Index, step: Index, column: Index) -> Indices:
        return (*self._batch_index(batch), *self._depth_index(segment, step), *delinearize(column, self._n_dims))

    def locate_left(self, batch: Index, row: Index, segment: Index = ZERO, step: Index = ZERO) -> tuple[Memory, Index]:
        """Return the array that holds an element of the left matrix, and the element's position in that array."""
        index = (*self._batch_index(batch), *delinearize(row, self._m_dims), *self._depth_index(segment, step))
        return self.locate(self._lhs, index)

    def locate(self, value: Instruction, index: Indices) -> tuple[Memory, Index]:
        """Follow a chain of views down to memory, and return the array and the position that `value[index]` has."""
        while value not in self._memory:
            value, index = value.operands[0], VIEWS[value.opcode](value, index)
        return self._memory[value], self._memory[value].position(index)

    def right_strides(self) -> tuple[int, int] | None:
        """Return the right matrix's strides between rows and between columns, in elements.

        Return None if the operand is computed, or if its rows or columns are not evenly spaced in memory.
        """
        source = self.rhs
        while source not in self._memory and source.opcode in VIEWS:
            source = source.operands[0]
        if source not in self._memory:
            return None
        segment, step, column = variables_for((self.segments, self.run_length, self.n))
        _, position = self.locate(self.rhs, self.right_index(variable_below(self.batches), segment, step, column))
        down, across = position.stride(step.as_atom()), position.stride(column.as_atom())
        if not down or not across:
            return None
        if self.segments > 1 and position.stride(segment.as_atom()) != down * self.run_length:
            return None
        return down, across

    def right_row_stride(self) -> int | None:
        """Return the stride between the right matrix's rows if each is contiguous in memory, and otherwise None."""
        strides = self.right_strides()
        return strides[0] if strides and strides[1] == 1 else None

    def _batch_index(self, batch: Index) -> Indices:
        return delinearize(batch, self._batch_dims)

    def _depth_index(self, segment: Index, step: Index) -> Indices:
        """Return the index into the summed dimensions for one step of one segment."""
        dims, run_axes = self._k_dims, self._run_axes
        outer = iter(delinearize(segment, [size for axis, size in enumerate(dims) if axis not in run_axes]))
        inner = iter(delinearize(step, [dims[axis] for axis in run_axes]))
        return tuple(next(inner if axis in run_axes else outer) for axis in range(len(dims)))

    def _choose_run(self) -> tuple[list[int], int]:
        """Return the summed axes that make up a run, and the left operand's stride along it in elements.

        Neighbouring axes join into one candidate where one continues the other in memory. The innermost candidate that
        is long enough wins, or else the longest.
        """
        dims, index = self._k_dims, variables_for(self._lhs.array.dims)
        _, position = self.locate(self._lhs, index)
        candidates: list[tuple[list[int], int]] = []
        for axis, variable in enumerate(index[-len(dims) :]):
            if dims[axis] > 1:
                stride = position.stride(variable.as_atom())
                assert stride is not None
                continues_previous = bool(candidates) and candidates[-1][1] == stride * dims[axis]
                outer_axes = candidates.pop()[0] if continues_previous else []
                candidates.append(([*outer_axes, axis], stride))

        def useful_length(candidate: tuple[list[int], int]) -> int:
            axes, _ = candidate
            return min(_LONG_RUN_STEPS, math.prod(dims[axis] for axis in axes))

        return max(reversed(candidates), key=useful_length)
