"""The second half of fusion: roots are grouped into stages, and stages into kernels.

A root joins the last stage of a kernel if it reads that stage only at its own point, and adds a stage if it reads
only its own row. Softmax, layer norm, Adam and a matmul's epilogue all follow from these two rules.
"""

import itertools
import math
from collections import Counter

from emitters.hlo.builder import tuple_element
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import TupleShape
from emitters.indexing.algebra import Index, linearize
from emitters.planning.kernels import Kernel, Stage
from emitters.planning.roots import SOLITARY, TAKES_BUFFERS, Root, find_roots, is_reduction, producer, storage

_LARGEST_KERNEL = 600  # Instructions.
_MOST_STREAMS = 24  # Arrays that one loop walks; the prefetchers and the registers give out beyond it.
_FEWEST_ROWS = 8  # For threads to share.
_SHORTEST_ROW = 8  # For the lanes to fill.
_LONGEST_ROW = 1 << 17  # Elements, for a row to stay in cache.
_TINY = 64


def fuse(computation: Computation) -> list[Kernel]:
    """The kernels of a computation, with producers before their users."""
    grouping = _Grouping(computation)
    for root in find_roots(computation):
        grouping.place(root)
    return grouping.finish()


class _Grouping:
    def __init__(self, computation: Computation) -> None:
        self._elements = {
            (node.operands[0], node.attributes["index"]): node
            for node in computation.instructions()
            if node.opcode == "get-tuple-element"
        }
        self._home: dict[Instruction, tuple[Kernel, Stage]] = {}
        # The order in which the kernels will run. One moves to the end when a member needs a later kernel's result.
        self._position: dict[Kernel, int] = {}
        self._clock = itertools.count()
        self._weight: Counter[Kernel] = Counter()
        self._last_reader: dict[Instruction, Kernel] = {}
        self._last_of_size: dict[int, Kernel] = {}
        self._is_read: set[Kernel] = set()
        # The values that are read outside their kernel, and those that are read in a later stage of it.
        self._escaping = {storage(result) for result in computation.root.operands}
        self._crossing: set[Instruction] = set()

    def place(self, root: Root) -> None:
        instruction = root.instruction
        inputs = [value for value, _ in root.reads]
        if instruction.opcode in TAKES_BUFFERS:
            inputs = [storage(operand) for operand in instruction.operands]
        sources = dict.fromkeys(self._home[producer(value)][0] for value in inputs if producer(value) in self._home)
        latest = max(map(self._position.__getitem__, sources), default=-1)
        kernel = self._joined(root, list(sources), latest)
        if kernel is None:
            kernel = Kernel([_stage_of(root)], _most_rows(root))
        if kernel not in self._position or self._position[kernel] < latest:
            self._position[kernel] = next(self._clock)

        stage = kernel.stages[-1]
        stage.members.append(instruction)
        stage.cost += root.cost
        kernel.values[instruction] = self._values(instruction)
        self._home[instruction] = kernel, stage
        self._weight[kernel] += root.inlined + 1
        self._last_of_size[stage.size] = kernel
        if instruction.opcode in TAKES_BUFFERS:
            kernel.inputs = inputs
        self._note_reads(root, inputs, kernel)

    def _note_reads(self, root: Root, inputs: list[Instruction], kernel: Kernel) -> None:
        """Records what follows from `root`, now in the last stage of `kernel`, reading `inputs`."""
        stage = kernel.stages[-1]
        for value in [*inputs, *map(storage, kernel.targets)]:
            home, home_stage = self._home.get(producer(value), (None, None))
            if home is not kernel:
                self._escaping.add(value)
                self._last_reader[value] = kernel
                if home:
                    self._is_read.add(home)
            elif home_stage is not stage:
                self._crossing.add(value)
        for value, position in root.reads:
            if producer(value) not in kernel.values:
                is_pointwise = _is_pointwise(root, value, position) and kernel.pointwise.get(value, stage) is not None
                kernel.pointwise[value] = stage if is_pointwise else None

    def finish(self) -> list[Kernel]:
        kernels = sorted(self._position, key=self._position.__getitem__)
        for kernel in kernels:
            values = [value for values in kernel.values.values() for value in values]
            is_solitary = kernel.hero.opcode in SOLITARY
            kernel.inputs = kernel.inputs or list(kernel.pointwise)
            kernel.outputs = [value for value in values if is_solitary or value in self._escaping]
            kernel.row_values = [value for value in values if value in self._crossing and value not in self._escaping]
        return kernels

    def _values(self, instruction: Instruction) -> list[Instruction]:
        if not isinstance(instruction.shape, TupleShape):
            return [instruction]
        count = len(instruction.shape.elements)
        return [self._elements.get((instruction, n)) or tuple_element(instruction, n) for n in range(count)]

    def _joined(self, root: Root, sources: list[Kernel], latest: int) -> Kernel | None:
        """The kernel that has made room for `root` in its last stage, if any can."""
        if root.instruction.opcode in SOLITARY or root.instruction.opcode == "matmul":
            return None
        size = math.prod(root.domain)
        # Siblings gain by reading an array once, and tiny ones by being one function.
        siblings = [self._last_reader.get(value) for value, _ in root.reads if value.array.size == size]
        if size <= _TINY:
            siblings.append(self._last_of_size.get(size))
        sources.sort(key=lambda kernel: (-kernel.stages[-1].size, -self._position[kernel]))
        candidates = sources + [kernel for kernel in siblings if kernel and kernel.hero.opcode != "matmul"]
        for kernel in dict.fromkeys(candidates):
            # A kernel that nothing reads yet can be moved after the root's other sources.
            is_in_time = self._position[kernel] >= latest or (kernel in sources and kernel not in self._is_read)
            has_streams = len(kernel.pointwise) + len(kernel.values) < _MOST_STREAMS or size <= _TINY
            has_room = has_streams and self._weight[kernel] + root.inlined <= _LARGEST_KERNEL
            if is_in_time and has_room and kernel.hero.opcode not in SOLITARY and self._extend(kernel, root):
                return kernel
        return None

    def _extend(self, kernel: Kernel, root: Root) -> bool:
        """Fits the last stage of `kernel` to `root`, or adds a stage for it. If neither can be, nothing changes."""
        last, own = kernel.stages[-1], _stage_of(root)
        edges = [(value, position) for value, position in root.reads if producer(value) in kernel.values]
        recent = [edge for edge in edges if self._home[producer(edge[0])][1] is last]
        is_matmul = kernel.hero.opcode == "matmul"
        is_same_reduction = (own.domain, own.reduced) == (last.domain, last.reduced)
        can_reduce = not is_matmul and (not last.reduced or is_same_reduction)
        shares_loop = (
            own.size == last.size
            and (not own.reduced or can_reduce)
            and all(_is_pointwise(root, *edge) and not is_reduction(producer(edge[0])) for edge in recent)
        )
        crossing = [edge for edge in edges if edge not in recent] if shares_loop else edges
        rows = math.gcd(kernel.rows, _most_rows(root), *(_common_rows(root, *edge) for edge in crossing))
        if not shares_loop or len(kernel.stages) > 1:
            row = max(own.size, *(stage.size for stage in kernel.stages)) // rows
            if is_matmul or not edges or rows < _FEWEST_ROWS or not _SHORTEST_ROW <= row <= _LONGEST_ROW:
                return False
            if own.size == rows and root.cost > row:
                return False  # Cheaper in lanes of its own than as a scalar for each short row.
        kernel.rows = rows
        if not shares_loop:
            kernel.stages.append(own)
        elif own.reduced or (not last.reduced and not is_matmul and len(own.domain) > len(last.domain)):
            last.domain, last.reduced = own.domain, own.reduced
        return True


def _stage_of(root: Root) -> Stage:
    instruction = root.instruction
    return Stage(root.domain, instruction.attributes["dimensions"] if is_reduction(instruction) else ())


def _most_rows(root: Root) -> int:
    return math.prod(root.domain[: min(_stage_of(root).reduced, default=None)])


def _is_pointwise(root: Root, value: Instruction, position: Index) -> bool:
    return value.array.size == math.prod(root.domain) and position == linearize(root.index, root.domain)


def _common_rows(root: Root, value: Instruction, position: Index) -> int:
    """The most rows that `root` and `value` divide into with each row of the one reading only that of the other."""
    size = value.array.size
    for rank in range(len(root.domain), 0, -1):
        rows = math.prod(root.domain[:rank])
        if size % rows == 0 and position // (size // rows) == linearize(root.index[:rank], root.domain[:rank]):
            return rows
    return 1
