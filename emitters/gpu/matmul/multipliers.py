"""How the threads of a block share one tile of a product: which sums each has, and how it adds to them.

A multiplier works through a pair of slabs in *turns*. In each it loads a few steps of both operands into registers, and
multiplies them. At the end it hands its sums over in *bands* of rows, so that little shared memory is needed at a time.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from emitters.gpu import tensor_cores
from emitters.gpu.device import WARP
from emitters.gpu.grid import Grid
from emitters.gpu.matmul.product import Product
from emitters.gpu.slabs import Operand, Slab
from emitters.gpu.tensor_cores import PATCH, PATCH_BYTES, is_interleaved
from emitters.gpu.tiles import CHUNK_BYTES, SharedTile
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize
from emitters.kernel.ir.builder import Value

_MOST_WARPS = 4
"""The warps of a tile on tensor cores. With few warps each has a large part, and so loads less for each `mma`."""
_MOST_THREADS_ALONG = 16
"""The most threads along one side of a tile that is computed by multiply-adds."""
_FEWEST_SUMS_ALONG = 4


class Multiplier(ABC):
    threads: int
    sums: int
    """The number of sums that each thread has."""
    turn_bytes: int
    """The bytes of each row's and each column's steps that one turn takes."""
    bands: int

    def __init__(self, grid: Grid, product: Product, rows: int, columns: int) -> None:
        self._grid, self._b, self._product = grid, grid.builder, product
        self._operands = product.left, product.right
        self.rows, self.columns = rows, columns

    @abstractmethod
    def slabs(self, depth: int) -> list[Slab]:
        """Return the slabs of the left and the right operand."""

    @abstractmethod
    def load(self, tiles: Sequence[SharedTile], turn: int) -> list[Value]:
        """Return what this thread needs of both slabs in one turn."""

    @abstractmethod
    def multiply(self, loaded: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        """Return the `sums` with one turn's products added."""

    @abstractmethod
    def band(self, band: int, sums: Sequence[Value]) -> Iterator[tuple[Index, Index, Sequence[Value]]]:
        """Yield each run of neighbouring sums that this thread has in a band, after its row there and its column."""

    @abstractmethod
    def row(self, band: Index, row: Index) -> Index:
        """Return the row of the tile that is the `row` of a `band`."""


class TensorCoreMultiplier(Multiplier):
    """Each warp has a rectangle of 16 x 16 squares. A band has one row of squares from each warp."""

    turn_bytes = PATCH_BYTES

    def __init__(self, grid: Grid, product: Product, rows: int, columns: int) -> None:
        super().__init__(grid, product, rows, columns)
        down, across = rows // PATCH, columns // PATCH
        self.threads = WARP * min(_MOST_WARPS, down * across)
        while down * across * PATCH * PATCH * self.threads > rows * columns * WARP:
            down, across = (down // 2, across) if down > across else (down, across // 2)
        self._squares = down, across
        self.sums, self.bands = 8 * down * across, down

    def slabs(self, depth: int) -> list[Slab]:
        return [
            tensor_cores.slab_of(each, depth, size) for each, size in zip(self._operands, (self.rows, self.columns))
        ]

    def load(self, tiles: Sequence[SharedTile], turn: int) -> list[Value]:
        thread = self._grid.thread % WARP
        return [
            word
            for operand, tile, warp, count in zip(self._operands, tiles, self._warp(), self._squares)
            for start in ((warp * count + square) * PATCH for square in range(count))
            for word in tensor_cores.load_patch(
                self._b, operand, tile, thread, turn, start, operand is self._operands[0]
            )
        ]

    def multiply(self, loaded: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        patches, elements = _in_groups(loaded, 4), [operand.element for operand in self._operands]
        pairs = itertools.product(patches[: self.bands], patches[self.bands :])
        return [
            total
            for (left, right), square in zip(pairs, _in_groups(sums, 8))
            for total in tensor_cores.multiply(self._b, elements, left, right, square)
        ]

    def band(self, band: int, sums: Sequence[Value]) -> Iterator[tuple[Index, Index, Sequence[Value]]]:
        (warp_row, warp_column), across = self._warp(), self._squares[1]
        group, member = delinearize(self._grid.thread % WARP, (8, 4))
        for number, square in enumerate(_in_groups(sums, 8)[band * across :][:across]):
            column = (warp_column * across + number) * PATCH
            for half in range(2):
                row, (first, second) = warp_row * PATCH + group + 8 * half, _in_groups(square, 2)[half::2]
                if is_interleaved(self._product.right):
                    yield row, column + member * 4, [first[0], second[0], first[1], second[1]]
                else:
                    yield row, column + member * 2, first
                    yield row, column + member * 2 + 8, second

    def row(self, band: Index, row: Index) -> Index:
        within = row % 8 * 2 + row // 8 % 2 if is_interleaved(self._product.left) else row % PATCH
        return (row // PATCH * self.bands + band) * PATCH + within

    def _warp(self) -> Indices:
        """Return this warp's row and column among the warps of its block."""
        down, across = self._squares
        return delinearize(self._grid.thread // WARP, (self.rows // (down * PATCH), self.columns // (across * PATCH)))


class ScalarMultiplier(Multiplier):
    """Each thread adds outer products to 4 or 8 rows by 4 or 8 columns of sums. A band has one row from each thread.

    A thread reads the slabs a chunk at a time, and its neighbours read the next chunks. So if a slab's rows run along
    its side, the thread has runs of neighbouring positions. If they run along k, it has single positions.
    """

    turn_bytes = CHUNK_BYTES

    def __init__(self, grid: Grid, product: Product, rows: int, columns: int) -> None:
        super().__init__(grid, product, rows, columns)
        self._threads = [min(_MOST_THREADS_ALONG, size // _FEWEST_SUMS_ALONG) for size in (rows, columns)]
        self._counts = rows // self._threads[0], columns // self._threads[1]
        self._chunk = CHUNK_BYTES // product.element.size
        self.threads, self.bands = self._threads[0] * self._threads[1], self._counts[0]
        self.sums = rows * columns // self.threads

    def slabs(self, depth: int) -> list[Slab]:
        return [
            Slab(each, depth, size, each.is_along_k) for each, size in zip(self._operands, (self.rows, self.columns))
        ]

    def load(self, tiles: Sequence[SharedTile], turn: int) -> list[Value]:
        b, size, chunks = self._b, self._product.element.size, []
        for side, thread in enumerate(delinearize(self._grid.thread, self._threads)):
            operand = self._operands[side]
            for step, number in self._chunk_starts(side):
                row, column = operand.fast_last(
                    ZERO + turn * self._chunk + step, self._position(side, thread, ZERO + number)
                )
                chunks.append(b.load(tiles[side].address(row, column * size), self._product.zero.type, self._chunk))
        return chunks

    def multiply(self, loaded: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        left, right = self._elements(0, loaded[: self.bands]), self._elements(1, loaded[self.bands :])
        for step in range(self._chunk):
            places = itertools.product(*map(range, self._counts))
            sums = [
                self._product.add_product(left[step, i], right[step, j], total) for (i, j), total in zip(places, sums)
            ]
        return list(sums)

    def band(self, band: int, sums: Sequence[Value]) -> Iterator[tuple[Index, Index, Sequence[Value]]]:
        down, across = delinearize(self._grid.thread, self._threads)
        length = self._run(self._product.right)
        for number, run in enumerate(_in_groups(_in_groups(sums, self._counts[1])[band], length)):
            yield down, self._position(1, across, ZERO + number * length), run

    def row(self, band: Index, row: Index) -> Index:
        return self._position(0, row, band)

    def _run(self, operand: Operand) -> int:
        return 1 if operand.is_along_k else self._chunk

    def _position(self, side: int, thread: Index, number: Index) -> Index:
        """Return where the row or column that has this `number` among a thread's own lies in the tile."""
        run = self._run(self._operands[side])
        return (number // run * self._threads[side] + thread) * run + number % run

    def _chunk_starts(self, side: int) -> list[tuple[int, int]]:
        """Return the step and the number of the position at which each of a turn's chunks starts."""
        run = self._run(self._operands[side])
        return list(itertools.product(range(run), range(0, self._counts[side], run)))

    def _elements(self, side: int, chunks: Sequence[Value]) -> dict[tuple[int, int], Value]:
        """Return the elements in one operand's chunks, by their step and the number of their position."""
        is_along_k = self._operands[side].is_along_k
        return {
            (step + lane, number) if is_along_k else (step, number + lane): self._b.extract(chunk, lane)
            for (step, number), chunk in zip(self._chunk_starts(side), chunks)
            for lane in range(self._chunk)
        }


def _in_groups(values: Sequence[Value], size: int) -> list[Sequence[Value]]:
    return [values[start : start + size] for start in range(0, len(values), size)]
