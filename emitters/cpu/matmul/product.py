"""A `matmul`'s operands as matrices: m rows, n columns, and a depth of `segments` times `run`."""

import math
from collections.abc import Mapping

from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize, variable_below, variables_for
from emitters.indexing.index_maps import VIEWS
from emitters.kernel.elements import formats
from emitters.kernel.memory import Memory

_LONG_RUN = 32


class Product:
    """A run is the summed dimensions that the left operand steps through evenly; for a convolution, the features
    and the width of the window. The other summed dimensions number the segments."""

    def __init__(self, matmul: Instruction, memory: Mapping[Instruction, Memory]) -> None:
        self._memory = memory
        self._lhs, self.rhs = matmul.operands
        batch, depth, dims = matmul.attributes["batch"], matmul.attributes["depth"], self._lhs.array.dims
        self._batch_dims, self._m_dims, self._k_dims = dims[:batch], dims[batch:-depth], dims[-depth:]
        self._n_dims = self.rhs.array.dims[batch + depth :]
        self.batches, self.m, self.n = map(math.prod, (self._batch_dims, self._m_dims, self._n_dims))
        self.type = formats.memory_type(matmul.array.element)
        self._run_axes, self.left_step = self._choose_run()
        self.run = math.prod(self._k_dims[axis] for axis in self._run_axes)
        self.segments = math.prod(self._k_dims) // self.run

    def result_index(self, batch: Index, row: Index, column: Index) -> Indices:
        return (*self._batch(batch), *delinearize(row, self._m_dims), *delinearize(column, self._n_dims))

    def right_index(self, batch: Index, segment: Index, step: Index, column: Index) -> Indices:
        return (*self._batch(batch), *self._depth(segment, step), *delinearize(column, self._n_dims))

    def left(self, batch: Index, row: Index, segment: Index = ZERO, step: Index = ZERO) -> tuple[Memory, Index]:
        index = (*self._batch(batch), *delinearize(row, self._m_dims), *self._depth(segment, step))
        return self.stored(self._lhs, index)

    def stored(self, value: Instruction, index: Indices) -> tuple[Memory, Index]:
        """Where an element of a view of memory is."""
        while value not in self._memory:
            value, index = value.operands[0], VIEWS[value.opcode](value, index)
        return self._memory[value], self._memory[value].position(index)

    def right_strides(self) -> tuple[int, int] | None:
        """The distances between the right operand's rows and between its columns, if it is a matrix in memory."""
        source = self.rhs
        while source not in self._memory and source.opcode in VIEWS:
            source = source.operands[0]
        if source not in self._memory:
            return None
        segment, step, column = variables_for((self.segments, self.run, self.n))
        _, position = self.stored(self.rhs, self.right_index(variable_below(self.batches), segment, step, column))
        down, across = position.stride(step.as_atom()), position.stride(column.as_atom())
        if not down or not across or (self.segments > 1 and position.stride(segment.as_atom()) != down * self.run):
            return None
        return down, across

    def right_step(self) -> int | None:
        """The distance between the right operand's rows, if the micro-kernel could read them where they lie."""
        strides = self.right_strides()
        return strides[0] if strides and strides[1] == 1 else None

    def _batch(self, batch: Index) -> Indices:
        return delinearize(batch, self._batch_dims)

    def _depth(self, segment: Index, step: Index) -> Indices:
        dims, run_axes = self._k_dims, self._run_axes
        outer = iter(delinearize(segment, [size for axis, size in enumerate(dims) if axis not in run_axes]))
        inner = iter(delinearize(step, [dims[axis] for axis in run_axes]))
        return tuple(next(inner if axis in run_axes else outer) for axis in range(len(dims)))

    def _choose_run(self) -> tuple[list[int], int]:
        """The axes of the last run that is long, or else of the longest, and the distance between its elements."""
        dims, index = self._k_dims, variables_for(self._lhs.array.dims)
        _, position = self.stored(self._lhs, index)
        runs: list[tuple[list[int], int]] = []
        for axis, variable in enumerate(index[-len(dims) :]):
            if dims[axis] > 1:
                stride = position.stride(variable.as_atom())
                assert stride is not None
                earlier = runs.pop()[0] if runs and runs[-1][1] == stride * dims[axis] else []
                runs.append(([*earlier, axis], stride))
        return max(reversed(runs), key=lambda run: min(_LONG_RUN, math.prod(dims[axis] for axis in run[0])))
