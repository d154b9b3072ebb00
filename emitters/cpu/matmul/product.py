"""Views a `matmul`'s operands as a batch of matrices: the left is m by k, and the right is k by n.

The depth k may span several dimensions, which need not be evenly spaced in memory. So k is divided into `segments` runs
of `run_length` steps, where a run is a stretch that the left operand walks at one stride. A plain dot has one segment.
A channels-last convolution has a segment for each row of its window, whose run covers the window's width and the input
features.

The columns are divided in the same way, into `lines` of `width` that the right operand walks at one stride. A plain dot
has one line. A channels-first convolution has one for each row of its output.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from emitters.cpu.matmul.weights import find_weights
from emitters.cpu.matmul.words import Words
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Division, Index, Indices, delinearize, variable_below, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.index_maps import VIEWS
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.memory import Memory
from emitters.machine import Machine

GATHER_CYCLES = 2.5
"""The cycles that it takes to gather one element."""
_LONG_RUN_STEPS = 32
"""A run of this many steps hides the cost of starting it, so a longer run is not preferred for its length."""
_LONGEST_PERIOD = 1024
_MANY_ROWS = 64
"""With this many rows, the time that packing takes matters less than the length of the micro-kernel's runs."""


class Depth(NamedTuple):
    """A position along k."""

    segment: Index = ZERO
    step: Index = ZERO


class Column(NamedTuple):
    """A position along n."""

    line: Index
    position: Index


class RightAccess(NamedTuple):
    """How the loads of the right operand move, in elements. None stands for a stride that is not constant."""

    step_strides: list[int | None]
    """Each load's stride along a run."""
    lane_strides: list[int | None]
    """Each load's stride within a vector of columns."""
    is_stored: bool
    """Whether the operand is a view of one array, in which every column has its runs at the same offsets."""
    can_overhang: bool
    """Whether a vector that overhangs the end of a line still lies inside that array."""


class MatrixProduct:
    """Translates positions in the matrices into indices of the `matmul`'s operands and result."""

    def __init__(self, matmul: Instruction, memory: Mapping[Instruction, Memory], machine: Machine) -> None:
        self._memory = memory
        self._lhs, self.rhs = matmul.operands
        batch, depth = matmul.attributes["batch"], matmul.attributes["depth"]
        dims = self._lhs.array.dims
        self._batch_dims, self._m_dims, self._k_dims = dims[:batch], dims[batch:-depth], dims[-depth:]
        self._n_dims = self.rhs.array.dims[batch + depth :]
        self.batches, self.m, self.n = map(math.prod, (self._batch_dims, self._m_dims, self._n_dims))
        self.type = formats.memory_type(matmul.array.element)
        self.words: Words | None = matmul.attributes.get("words")
        self.lanes = machine.vector_bytes // self.type.size
        self.run_axes, self.left_stride = self._choose_run()
        self.run_length = math.prod(self._k_dims[axis] for axis in self.run_axes)
        self.segments = math.prod(self._k_dims) // self.run_length
        self._line_rank, self.right = self._choose_lines()
        self.lines = math.prod(self._n_dims[: self._line_rank])
        self.width = self.n // self.lines
        self.depth = self.segments * self.run_length
        self.weights = find_weights(self.rhs, batch, depth, self.lanes, memory) if self.lines == 1 else None
        self.is_prepacked = self.weights is not None and self.weights.is_prepacked
        self.periods = self._find_periods() if self.weights and self.weights.is_narrow else []
        """The lengths of the groups of steps that share a scale or a word, as `steps.py` describes them."""

    def result_index(self, batch: Index, row: Index, column: Column) -> Indices:
        columns = self._column_index(column, self._line_rank)
        return (*self._batch_index(batch), *delinearize(row, self._m_dims), *columns)

    def right_index(self, batch: Index, depth: Depth, column: Column) -> Indices:
        return (*self._batch_index(batch), *self._depth_index(depth), *self._column_index(column, self._line_rank))

    def locate_left(self, batch: Index, row: Index, depth: Depth) -> tuple[Memory, Index]:
        """Return the array that holds an element of the left matrix, and the element's position in that array."""
        index = (*self._batch_index(batch), *delinearize(row, self._m_dims), *self._depth_index(depth))
        return self._locate(self._lhs, index)

    def locate_right(self, batch: Index, depth: Depth, column: Column) -> tuple[Memory, Index]:
        """Do the same for the right matrix, which must be stored."""
        return self._locate(self.rhs, self.right_index(batch, depth, column))

    def _locate(self, value: Instruction, index: Indices) -> tuple[Memory, Index]:
        """Follow a chain of views down to memory, and return the array and the position that `value[index]` has."""
        while value not in self._memory:
            value, index = value.operands[0], VIEWS[value.opcode](value, index)
        return self._memory[value], self._memory[value].position(index)

    def _batch_index(self, batch: Index) -> Indices:
        return delinearize(batch, self._batch_dims)

    def _depth_index(self, depth: Depth) -> Indices:
        dims, run_axes = self._k_dims, self.run_axes
        outer = iter(delinearize(depth.segment, [size for axis, size in enumerate(dims) if axis not in run_axes]))
        inner = iter(delinearize(depth.step, [dims[axis] for axis in run_axes]))
        return tuple(next(inner if axis in run_axes else outer) for axis in range(len(dims)))

    def _column_index(self, column: Column, line_rank: int) -> Indices:
        dims = self._n_dims
        return (*delinearize(column.line, dims[:line_rank]), *delinearize(column.position, dims[line_rank:]))

    def _right_loads(self, index: Indices) -> list[Index]:
        return Footprint.of([(self.rhs, index)], self._memory).loads

    def _find_periods(self) -> list[int]:
        batch, segment, step, column = variables_for((self.batches, self.segments, self.run_length, self.n))
        index = self.right_index(batch, Depth(segment, step), Column(ZERO, column))
        atoms = (atom for at in Footprint.of([(self.rhs, index)], self._memory).indices for atom, _ in at.terms)
        divisors = {atom.divisor for atom in atoms if isinstance(atom, Division) and atom.dividend == step}
        periods = [self.run_length]
        for divisor in sorted(divisors, reverse=True):
            if divisor <= _LONGEST_PERIOD and periods[-1] % divisor == 0:
                periods.append(divisor)
        return periods[1:]

    def _choose_run(self) -> tuple[list[int], int]:
        """Return the summed axes that make up a run, and the left operand's stride along it in elements.

        Neighbouring axes join into one candidate where one continues the other in memory. Of the candidates that are
        long enough, one along which the left operand is contiguous wins, or else the innermost.
        """
        dims, index = self._k_dims, variables_for(self._lhs.array.dims)
        summed = index[-len(dims) :]
        _, left = self._locate(self._lhs, index)
        right = self._right_loads((*index[: len(self._batch_dims)], *summed, *variables_for(self._n_dims)))

        def continues(load: Index, outer: int, inner: int) -> bool:
            stride = load.stride(summed[inner].as_atom())
            return stride is None or load.stride(summed[outer].as_atom()) == stride * dims[inner]

        def joins(outer: int, inner: int) -> bool:
            ignores_right = self.m >= _MANY_ROWS and dims[inner] < self.lanes
            return all(continues(load, outer, inner) for load in ([left] if ignores_right else [left, *right]))

        def stride_along(axes: list[int]) -> int:
            stride = left.stride(summed[axes[-1]].as_atom())
            assert stride is not None
            return stride

        def merit(axes: list[int]) -> tuple[int, bool]:
            return min(_LONG_RUN_STEPS, math.prod(dims[axis] for axis in axes)), stride_along(axes) == 1

        candidates: list[list[int]] = []
        for axis in (axis for axis, size in enumerate(dims) if size > 1):
            outer_axes = candidates.pop() if candidates and joins(candidates[-1][-1], axis) else []
            candidates.append([*outer_axes, axis])
        best = max(reversed(candidates), key=merit, default=[0])
        return best, stride_along(best)

    def _choose_lines(self) -> tuple[int, RightAccess]:
        """Return how many of the columns' dimensions count the lines, and how the right operand is then read.

        Lines are as long as they can be without gathers, unless their ragged ends would cost more than gathering does.
        """
        as_one_line = self._right_access(0)
        for rank in range(len(self._n_dims)):
            access, width = self._right_access(rank) if rank else as_one_line, math.prod(self._n_dims[rank:])
            if None not in access.lane_strides:
                idle_lanes = -width % self.lanes
                wasted_cycles = idle_lanes / self.lanes * max(self.m / 2, 1)
                return (rank, access) if wasted_cycles < GATHER_CYCLES * width and width > 1 else (0, as_one_line)
        return 0, as_one_line

    def _right_access(self, line_rank: int) -> RightAccess:
        lines = math.prod(self._n_dims[:line_rank])
        batch, segment, step, line = variables_for((self.batches, self.segments, self.run_length, lines))
        vector, lane = variable_below(ceil_div(self.n // lines, self.lanes)), variable_below(self.lanes)
        column = self._column_index(Column(line, vector * self.lanes + lane), line_rank)
        loads = self._right_loads((*self._batch_index(batch), *self._depth_index(Depth(segment, step)), *column))
        steps, lanes = ([load.stride(variable.as_atom()) for load in loads] for variable in (step, lane))
        source = self.rhs
        while source not in self._memory and source.opcode in VIEWS:
            source = source.operands[0]
        if source not in self._memory or steps[0] is None:
            return RightAccess(steps, lanes, is_stored=False, can_overhang=False)
        _, run_offset = loads[0].split_by(segment.as_atom())
        is_inside = loads[0].low >= 0 and loads[0].high < source.array.size
        # A vector that must not overhang is moved back, and has to be contiguous there too.
        can_move = loads[0].stride(vector.as_atom()) is not None
        is_stored = run_offset.variables() <= segment.variables() and (is_inside or can_move)
        return RightAccess(steps, lanes, is_stored, is_inside)
