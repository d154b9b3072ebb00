"""The second half of fusion, which groups roots into stages, and stages into kernels.

A root joins the last stage of a kernel if it reads that stage's values only at its own point. It adds a stage to the
kernel if it reads only its own row of them. Softmax, layer norm, Adam and a matmul's epilogue all follow from these
two rules. Whenever a root stays out of a kernel that it reads from, the reason is kept for the dump.
"""

import itertools
import math
from collections import Counter

from emitters.hlo.builder import tuple_element
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import TupleShape
from emitters.indexing.algebra import Index, linearize
from emitters.planning.kernels import FusionRefusal, Kernel, Stage
from emitters.planning.roots import Root, find_roots
from emitters.planning.values import SOLITARY, TAKES_BUFFERS, is_reduction, producer, storage, targets

_LARGEST_KERNEL = 600
"""The most instructions in a kernel, which bounds the time that LLVM spends on one function."""
_MOST_STREAMS = 24
"""The most arrays that one loop walks. Beyond that, the CPU's prefetchers and registers run out."""
_FEWEST_ROWS = 8
"""A kernel with several stages needs this many rows, for threads to share."""
_SHORTEST_ROW = 8
"""A row needs this many elements, to fill the lanes."""
_LONGEST_ROW = 1 << 17
"""A row may have this many elements, and still stay in cache between stages."""
_TINY = 64
"""Loops over at most this many elements are fused even if they share no data, to save launches."""


def fuse(computation: Computation) -> list[Kernel]:
    """Return the kernels of a computation, with producers before their users."""
    roots = find_roots(computation)
    grouping = _Grouping(computation, roots)
    for root in roots:
        grouping.place(root)
    return grouping.finish()


class _Grouping:
    def __init__(self, computation: Computation, roots: list[Root]) -> None:
        self._unplaced_reads = Counter(value for root in roots for value, _ in root.reads)
        self._elements = {
            (node.operands[0], node.attributes["index"]): node
            for node in computation.instructions()
            if node.opcode == "get-tuple-element"
        }
        self._home: dict[Instruction, tuple[Kernel, Stage]] = {}
        self._why_stored: dict[Instruction, str] = {}
        # The order in which the kernels will run. A kernel moves to the end when it needs a later kernel's result.
        self._position: dict[Kernel, int] = {}
        self._clock = itertools.count()
        self._weight: Counter[Kernel] = Counter()
        self._last_reader: dict[Instruction, Kernel] = {}
        self._last_of_size: dict[int, Kernel] = {}
        self._is_read: set[Kernel] = set()
        # An escaping value is read outside its kernel. A crossing value is read in a later stage of its kernel.
        self._escaping = {storage(result) for result in computation.root.operands}
        self._crossing: set[Instruction] = set()

    def place(self, root: Root) -> None:
        """Put `root` in an existing kernel if one will take it, and otherwise in a new kernel."""
        instruction = root.instruction
        inputs = [value for value, _ in root.reads]
        if instruction.opcode in TAKES_BUFFERS:
            inputs = [storage(operand) for operand in instruction.operands]
        sources = dict.fromkeys(self._home[producer(value)][0] for value in inputs if producer(value) in self._home)
        latest = max(map(self._position.__getitem__, sources), default=-1)

        refusals: dict[Kernel, str] = {}
        for kernel in self._candidates(root, list(sources)):
            if not (refusal := self._why_not(kernel, root, kernel in sources, latest) or self._extend(kernel, root)):
                break
            refusals[kernel] = refusal
        else:
            kernel = Kernel([_stage_of(root)], _most_rows(root))
        if kernel not in self._position or self._position[kernel] < latest:
            self._position[kernel] = next(self._clock)

        stage = kernel.stages[-1]
        stage.members.append(instruction)
        stage.cost += root.cost
        kernel.values[instruction] = self._values(instruction)
        self._home[instruction] = kernel, stage
        self._why_stored[instruction] = root.why_stored
        self._weight[kernel] += root.inlined + 1
        self._last_of_size[stage.size] = kernel
        if instruction.opcode in TAKES_BUFFERS:
            kernel.inputs = inputs
        self._unplaced_reads.subtract(value for value, _ in root.reads)
        self._note_reads(root, inputs, kernel)
        self._note_refusals(instruction, inputs, kernel, refusals)

    def _note_reads(self, root: Root, inputs: list[Instruction], kernel: Kernel) -> None:
        """Record which values escape or cross stages, now that `root` reads `inputs` in the last stage of `kernel`."""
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

    def _note_refusals(
        self, user: Instruction, inputs: list[Instruction], kernel: Kernel, refusals: dict[Kernel, str]
    ) -> None:
        """Record why each operation that `user` reads from is in another kernel."""
        untried = "it gains more by joining that one"
        for source in dict.fromkeys(map(producer, [*inputs, *map(storage, targets(user))])):
            if source in self._home and (home := self._home[source][0]) is not kernel:
                why_apart = _why_alone(user) or refusals.get(home, untried)
                kernel.refusals.append(FusionRefusal(source, user, self._why_stored[source], why_apart))

    def finish(self) -> list[Kernel]:
        kernels = sorted(self._position, key=self._position.__getitem__)
        for kernel in kernels:
            values = [value for values in kernel.values.values() for value in values]
            is_solitary = kernel.hero.opcode in SOLITARY
            if not kernel.inputs:
                kernel.inputs = _in_order_of_use(kernel, values)
                kernel.pointwise = {value: kernel.pointwise[value] for value in kernel.inputs}
            kernel.outputs = [value for value in values if is_solitary or value in self._escaping]
            kernel.row_values = [value for value in values if value in self._crossing and value not in self._escaping]
        return kernels

    def _values(self, instruction: Instruction) -> list[Instruction]:
        """Return an instruction for each array that `instruction` gives, even for those that nothing reads."""
        if not isinstance(instruction.shape, TupleShape):
            return [instruction]
        count = len(instruction.shape.elements)
        return [self._elements.get((instruction, n)) or tuple_element(instruction, n) for n in range(count)]

    def _candidates(self, root: Root, sources: list[Kernel]) -> list[Kernel]:
        """Return the kernels that `root` would gain by joining, best first: those that it reads, and then siblings."""
        if _why_alone(root.instruction):
            return []
        size = math.prod(root.domain)
        # Siblings that read the same array then read it once, and tiny siblings become one function.
        siblings = [
            self._last_reader.get(value)
            for value, at in root.reads
            if value.array.size == size or _is_strided(root, at)
        ]
        if size <= _TINY:
            siblings.append(self._last_of_size.get(size))
        # Joining the kernel of a value that nothing else reads saves storing that value.
        reads = Counter(value for value, _ in root.reads if value not in self._escaping)
        last_reads = [producer(value) for value, count in reads.items() if self._unplaced_reads[value] == count]
        relieved = {self._home[value][0] for value in last_reads if value in self._home}
        sources.sort(key=lambda kernel: (-kernel.stages[-1].size, kernel not in relieved, -self._position[kernel]))
        return list(dict.fromkeys(sources + [each for each in siblings if each and each.hero.opcode != "matmul"]))

    def _why_not(self, kernel: Kernel, root: Root, is_source: bool, latest: int) -> str | None:
        """Return why `kernel` cannot take `root`, whatever their loops are. `latest` is the root's last source."""
        if kernel.hero.opcode in SOLITARY:
            return "the producer has a schedule of its own, which takes no users"
        # A kernel that nothing reads yet can be moved after the root's other sources.
        if self._position[kernel] < latest and not (is_source and kernel not in self._is_read):
            return "it needs a later kernel too, and the producer's kernel cannot wait for it"
        if math.prod(root.domain) > _TINY and self._streams(kernel) >= _MOST_STREAMS:
            return "the producer's kernel already walks as many arrays as one loop should"
        if self._weight[kernel] + root.inlined > _LARGEST_KERNEL:
            return "the producer's kernel would have too many instructions"
        return None

    def _streams(self, kernel: Kernel) -> int:
        """Return how many arrays `kernel` would walk if it took no more roots. Its other values stay in registers."""
        values = (value for values in kernel.values.values() for value in values)
        return len(kernel.pointwise) + sum(self._unplaced_reads[x] > 0 or x in self._escaping for x in values)

    def _extend(self, kernel: Kernel, root: Root) -> str | None:
        """Fit the last stage of `kernel` to `root`, or add a stage for it. If neither will do, return the reason."""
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
            if is_matmul:
                return "a matmul's epilogue can only use each element where it stands"
            if not edges:
                return "they share neither a loop nor a value"
            if rows < _FEWEST_ROWS:
                return "it reads other positions than its own, and the two have too few independent rows"
            if row < _SHORTEST_ROW:
                return "it reads other positions than its own, and their rows are too short to fill the lanes"
            if row > _LONGEST_ROW:
                return "it reads other positions than its own, and their rows are too long to stay in cache"
            if own.size == rows and root.cost > row:
                return "it is cheaper in lanes of its own than as one scalar for each short row"
            if len(kernel.stages) == 1 and last.size == rows and last.cost > row:
                return "the producer is cheaper in lanes of its own than as one scalar for each short row"
        kernel.rows = rows
        if not shares_loop:
            kernel.stages.append(own)
        elif own.reduced or (not last.reduced and not is_matmul and len(own.domain) > len(last.domain)):
            last.domain, last.reduced = own.domain, own.reduced
        return None


def _in_order_of_use(kernel: Kernel, values: list[Instruction]) -> list[Instruction]:
    """Return a kernel's inputs in an order that the rest of the module does not affect, so that equal kernels match."""
    if len(kernel.pointwise) < 2:
        return list(kernel.pointwise)
    given = {*kernel.pointwise, *kernel.targets}
    reached = post_order(values, lambda node: () if node in given else node.operands)
    return list(dict.fromkeys([*(node for node in reached if node in kernel.pointwise), *kernel.pointwise]))


def _why_alone(instruction: Instruction) -> str | None:
    """Return why an instruction always starts a kernel, if it does."""
    is_alone = instruction.opcode in SOLITARY or instruction.opcode == "matmul"
    return "it has a schedule of its own" if is_alone else None


def _stage_of(root: Root) -> Stage:
    instruction = root.instruction
    return Stage(root.domain, instruction.attributes["dimensions"] if is_reduction(instruction) else ())


def _most_rows(root: Root) -> int:
    """Return the size of the dimensions before the first reduced one, which is the finest division into rows."""
    return math.prod(root.domain[: min(_stage_of(root).reduced, default=None)])


def _is_pointwise(root: Root, value: Instruction, position: Index) -> bool:
    """Return whether `root` reads `value` at the same row-major position that it is computing."""
    return value.array.size == math.prod(root.domain) and position == linearize(root.index, root.domain)


def _is_strided(root: Root, position: Index) -> bool:
    """Return whether `root` skips elements at each step, so that a sibling may read those in the same cache lines."""
    variables = [variable for at in root.index if (variable := at.as_atom())]
    return bool(variables) and 1 < (position.stride(variables[-1]) or 0) <= _MOST_STREAMS


def _common_rows(root: Root, value: Instruction, position: Index) -> int:
    """Return the most rows into which `root` and `value` divide, such that each row of `root` reads only its own."""
    size = value.array.size
    for rank in range(len(root.domain), 0, -1):
        rows = math.prod(root.domain[:rank])
        if size % rows == 0 and position // (size // rows) == linearize(root.index[:rank], root.domain[:rank]):
            return rows
    return 1
