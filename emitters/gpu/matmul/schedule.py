"""The schedule of a `matmul`: a block for each tile of the result, with a pipeline that hides the time of the fetches.

    start to fetch the first few pairs of slabs, each into a stage of shared memory
    for each pair of slabs:
        start to fetch a later pair, into the stage that the last pair has left
        for each turn of the pair:
            if it is the last: wait for the next pair, and pass a barrier
            load the next turn into registers, and multiply this one
    for each band of the sums:
        write it to shared memory, and pass a barrier
        apply the epilogue to it, with neighbouring threads on neighbouring vectors

Because the sums pass through shared memory, the epilogue's code appears once, and its accesses coalesce.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from emitters.gpu.context import GpuContext
from emitters.gpu.device import assign, join, values_of
from emitters.gpu.grid import SHARED_BYTES
from emitters.gpu.matmul.direct import emit_direct
from emitters.gpu.matmul.multipliers import Multiplier, ScalarMultiplier, TensorCoreMultiplier
from emitters.gpu.matmul.product import Product
from emitters.gpu.slabs import Corner
from emitters.gpu.team import Team, only_below, vector_at
from emitters.gpu.tiles import CHUNK_BYTES, SharedTile
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize
from emitters.indexing.sizes import ceil_div, ceil_power_of_two
from emitters.kernel.ir.builder import Value, Variable
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop

_MAX_DIRECT_RESULTS, _MAX_DIRECT_STEPS = 256, 128
"""A product that is no larger than this would leave most of the smallest tile empty, and needs no pipeline."""
_TILE_ROWS, _TILE_COLUMNS = (16, 32, 64, 128), (32, 64, 128)
_FETCH_COSTS = {TensorCoreMultiplier: 64, ScalarMultiplier: 16}
"""Roughly how many multiply-adds take as long as fetching one element and loading it into registers."""
_FEWEST_STAGES, _MOST_STAGES = 3, 4
_ROWS_IN_GROUP = 8
"""Blocks that run together take this many rows of tiles, so that they find both operands in the cache."""


def emit_matmul(context: GpuContext) -> None:
    product = Product(context)
    is_small = product.m * product.n <= _MAX_DIRECT_RESULTS and product.k <= _MAX_DIRECT_STEPS
    if is_small or context.grid.max_block_threads == 1:
        emit_direct(context, product)
    else:
        _TiledMatmul(context, product, _multiplier(context, product)).emit()


def _multiplier(context: GpuContext, product: Product) -> Multiplier:
    """Return a multiplier for the tile with which the busiest multiprocessor should finish soonest."""
    kind = TensorCoreMultiplier if product.uses_tensor_cores else ScalarMultiplier
    # The largest tile's sums leave no registers for a second set, for 64 bits, or for fetching in small pieces.
    is_lean = all(operand.copy_width * operand.element.size == CHUNK_BYTES for operand in (product.left, product.right))
    most = _TILE_ROWS[-1] * _TILE_COLUMNS[-1] // (1 if is_lean and product.part_steps == product.k else 2)
    if product.element.size == 8:
        most = _TILE_ROWS[-2] * _TILE_COLUMNS[-2]

    def cost(tile: tuple[int, int]) -> int:
        blocks = math.prod(product.batch_dims) * ceil_div(product.m, tile[0]) * ceil_div(product.n, tile[1])
        waves = ceil_div(blocks, context.builder.machine.multiprocessors)
        return waves * (math.prod(tile) + _FETCH_COSTS[kind] * sum(tile))

    tiles = [tile for tile in itertools.product(_TILE_ROWS, _TILE_COLUMNS) if math.prod(tile) <= most]
    return kind(context.grid, product, *min(tiles, key=cost))


class _TiledMatmul:
    def __init__(self, context: GpuContext, product: Product, multiplier: Multiplier) -> None:
        self.context, self.grid, self.b = context, context.grid, context.grid.builder
        self.product, self.multiplier, self.team = product, multiplier, Team(context.grid, multiplier.threads)
        size = product.left.element.size
        # A slab takes a whole 128-byte line of each row if there is room. Multiply-adds would make too much code.
        has_room = _FEWEST_STAGES * (multiplier.rows + multiplier.columns) * 128 <= SHARED_BYTES
        most_bytes = 128 if has_room and product.uses_tensor_cores else 64
        depth_bytes = min(most_bytes, max(2 * CHUNK_BYTES, ceil_power_of_two(product.k * size)))
        self.depth, self.turns = depth_bytes // size, depth_bytes // multiplier.turn_bytes
        self.slabs, self.pairs = multiplier.slabs(self.depth), ceil_div(product.k, self.depth)
        self.stage_bytes = sum(slab.nbytes for slab in self.slabs)
        self.stages = min(self.pairs, _MOST_STAGES, SHARED_BYTES // self.stage_bytes)
        self.ahead = self.pairs if self.stages == self.pairs else self.stages - 1
        """How many pairs of slabs are fetched before the first is multiplied."""

    def emit(self) -> None:
        product, multiplier = self.product, self.multiplier
        down, across = ceil_div(product.m, multiplier.rows), ceil_div(product.n, multiplier.columns)
        group = math.gcd(down, _ROWS_IN_GROUP)
        tiles = (*product.batch_dims, down // group, across, group)
        band_bytes = multiplier.rows // multiplier.bands * multiplier.columns * product.element.size
        with self.grid.blocks(math.prod(tiles), multiplier.threads) as block:
            *batch, row_group, column, row = delinearize(block, tiles)
            starts = (row_group * group + row) * multiplier.rows, column * multiplier.columns
            shared = self.grid.shared(max(self.stages * self.stage_bytes, band_bytes))
            sums = self._sum(shared, tuple(batch), starts)
            self._epilogue(shared, tuple(batch), starts, sums)

    def _sum(self, shared: Value, batch: Indices, starts: Indices) -> list[Value]:
        """Emit the pipeline, and return this thread's sums."""
        b, multiplier = self.b, self.multiplier

        def tiles(pair: Index) -> list[SharedTile]:
            stage = b.offset(shared, Lanes(b).value(pair % self.stages * self.stage_bytes))
            left, right = self.slabs
            return [left.tile(stage), right.tile(b.offset(stage, left.nbytes))]

        def fetch(pair: Index) -> list[Callable[[], None]]:
            finishers = [
                slab.fetch(self.context, self.team, tile, Corner(batch, pair * self.depth, start))
                for slab, tile, start in zip(self.slabs, tiles(pair), starts)
                if pair.low < self.pairs
            ]
            b.commit_copies()
            return finishers

        def first_turn(pair: Index) -> list[Value]:
            b.wait_for_copies(self.ahead - 1)
            self.grid.barrier()
            return multiplier.load(tiles(pair), 0)

        for pair in range(self.ahead):
            for finish in fetch(ZERO + pair):
                finish()
        carried = [b.variable(value) for value in first_turn(ZERO)]
        partial = self._zeroed_sums()
        pairs_in_part = ceil_div(self.product.part_steps, self.depth)
        totals = self._zeroed_sums() if pairs_in_part < self.pairs else []
        with counted_loop(b, self.pairs, unroll=False) as number:
            # Every thread loaded its last turn from that stage before the barrier that it last passed.
            finishers = fetch(number + self.ahead)
            loaded, sums = values_of(carried), values_of(partial)
            for turn in range(1, self.turns + 1):
                if turn < self.turns:
                    following = multiplier.load(tiles(number), turn)
                else:
                    following = first_turn(number + 1) if self.pairs > 1 else loaded
                loaded, sums = following, multiplier.multiply(loaded, sums)
            for finish in finishers:
                finish()
            assign([*carried, *partial], [*loaded, *sums])
            if totals:
                with b.when(Lanes(b).value((number + 1) % pairs_in_part).eq(0)):
                    for total, part in zip(totals, partial):
                        total.set(total.get() + part.get())
                        part.set(0)
        b.wait_for_copies()  # The fetches past the last pair write zeros, in memory that the epilogue reuses.
        return [total.get() + part.get() for total, part in zip(totals, partial)] or values_of(partial)

    def _zeroed_sums(self) -> list[Variable]:
        return [self.b.variable(self.product.zero) for _ in range(self.multiplier.sums)]

    def _epilogue(self, shared: Value, batch: Indices, starts: Indices, sums: Sequence[Value]) -> None:
        b, product, multiplier = self.b, self.product, self.multiplier
        size, width = product.element.size, product.epilogue_width
        tile = SharedTile(shared, multiplier.columns * size, alternates=width * size > CHUNK_BYTES)
        vectors = (multiplier.rows // multiplier.bands, multiplier.columns // width)
        with counted_loop(b, multiplier.bands, unroll=False) as band:
            self.grid.barrier()
            for number in range(multiplier.bands):  # Registers cannot be indexed by a loop's counter.
                with b.when(Lanes(b).value(band).eq(number)):
                    for row, column, run in multiplier.band(number, sums):
                        b.store(tile.address(row, column * size), join(run))
            self.grid.barrier()
            with self.team.each(math.prod(vectors)) as piece:
                row, vector = delinearize(piece, vectors)
                with (
                    only_below(b, starts[0] + multiplier.row(band, row), product.m) as own_row,
                    only_below(b, starts[1] // width + vector, product.n // width) as own_vector,
                ):
                    lanes, column = vector_at(b, own_vector, width)
                    values = tile.read(row, vector * (width * size), product.zero.type, width)
                    product.finish(lanes, batch, own_row, column, values)
