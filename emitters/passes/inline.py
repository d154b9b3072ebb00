"""Turns a module into *flat* HLO, which is all that later passes see.

Calls and fusions are inlined, compound operations are expanded, and tokens are dropped. Every array is row-major:
where a layout matters, at the entry and at a `bitcast`, it becomes a transpose. Tuples remain in two places only:

- Every computation takes arrays, and its root is a `tuple` of arrays.
- The operations in MULTI_RESULT have a tuple shape even for one result, and only `get-tuple-element` reads them.
  A `while` has one operand for each array of its state, and each branch of a `conditional` takes all its arrays.
  An `opt-barrier` has one operand and one result for each array that passes through it.

Random numbers become pure: a counter is threaded through the program, starting from a last, hidden parameter.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from emitters.hlo.builder import HloArray, iota, parameter, tuple_element, tuple_of
from emitters.hlo.module import Computation, Instruction, Module
from emitters.hlo.shapes import TOKEN, U64, ArrayShape, Shape, TupleShape, leaves, without_layout
from emitters.passes.expand import EXPANSIONS

MULTI_RESULT = frozenset(
    {"conditional", "map", "opt-barrier", "reduce", "reduce-window", "scatter", "sort", "topk", "while"}
)
_FORWARDED = frozenset({"add-dependency", "copy"})
REMOVED = _FORWARDED | {"after-all", "bitcast", "call", "fusion", "rng-key"}
"""The opcodes that this pass removes, besides those that have an expansion."""

Tree: TypeAlias = "Instruction | tuple[Tree, ...]"
"""A value of the module as flat instructions. A token is an empty tuple."""
_Role: TypeAlias = Literal["condition", "body"]
_Frame: TypeAlias = Generator[tuple[Computation, Sequence[Tree]], Tree, Tree]


def inline(module: Module) -> Computation:
    inliner = _Inliner(module)
    declared = [array for shape in module.parameter_shapes for array in _arrays_of(shape)]
    stored = [parameter(number, _as_stored(array)) for number, array in enumerate(declared)]
    logical = iter([_from_memory_order(HloArray(value), array).instruction for value, array in zip(stored, declared)])
    counter = None
    if module.entry in inliner.random:
        stored.append(parameter(len(stored), ArrayShape(U64)))
        counter = HloArray(stored[-1])
    result = inliner.run(module.entry, [_tree(shape, logical) for shape in module.parameter_shapes], _Counter(counter))
    results = zip(_flat(result), _arrays_of(module.result_shape))
    return _computation(
        stored, [HloArray(value).transpose(array.major_to_minor).instruction for value, array in results]
    )


def _arrays_of(shape: Shape) -> list[ArrayShape]:
    return [leaf for leaf in leaves(shape) if leaf.element is not TOKEN]


@dataclass
class _Counter:
    """The state of the random numbers, as in SplitMix64."""

    value: HloArray | None

    def next_key(self) -> HloArray:
        assert self.value is not None
        key = self.value = self.value + 0x9E3779B97F4A7C15
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            key = (key ^ (key >> shift)) * multiplier
        return key ^ (key >> 31)


class _Inliner:
    def __init__(self, module: Module) -> None:
        self._bodies: dict[Computation, list[Instruction]] = {}
        self._nested: dict[Computation, Computation] = {}
        self.random: set[Computation] = set()
        for computation in module.computations():
            if any(self._is_random(instruction) for instruction in self._body(computation)):
                self.random.add(computation)

    def _is_random(self, instruction: Instruction) -> bool:
        return instruction.opcode == "rng" or not self.random.isdisjoint(instruction.calls)

    def _body(self, computation: Computation) -> list[Instruction]:
        if computation not in self._bodies:
            self._bodies[computation] = computation.instructions()[len(computation.parameters) :]
        return self._bodies[computation]

    def run(self, computation: Computation, arguments: Sequence[Tree], counter: _Counter) -> Tree:
        """Inline `computation`. Its frames are generators, since calls nest deeper than Python's stack."""
        frames = [self._frame(computation, arguments, counter)]
        result: Tree | None = None
        while frames:
            try:
                callee, passed = next(frames[-1]) if result is None else frames[-1].send(result)
                frames.append(self._frame(callee, passed, counter))
                result = None
            except StopIteration as returned:
                frames.pop()
                result = returned.value
        assert result is not None
        return result

    def _frame(self, computation: Computation, arguments: Sequence[Tree], counter: _Counter) -> _Frame:
        values = dict(zip(computation.parameters, arguments))
        for instruction in self._body(computation):
            operands = [values[operand] for operand in instruction.operands]
            if instruction.opcode in ("call", "fusion"):
                values[instruction] = yield instruction.calls[0], operands
            elif instruction.opcode in EXPANSIONS and (expansion := _expansion(instruction)):
                values[instruction] = yield expansion, operands
            else:
                values[instruction] = self._flatten(instruction, operands, counter)
        return values[computation.root]

    def _flatten(self, instruction: Instruction, operands: list[Tree], counter: _Counter) -> Tree:
        opcode = instruction.opcode
        if opcode == "tuple":
            return tuple(operands)
        if opcode == "get-tuple-element":
            assert isinstance(operands[0], tuple)
            return operands[0][int(instruction.attributes["index"])]
        if opcode in _FORWARDED:
            return operands[0]
        if opcode == "after-all":
            return ()
        if opcode == "rng-key":
            return counter.next_key().instruction
        if opcode in ("while", "conditional"):
            return self._control_flow(instruction, operands, counter)
        arrays = _flat(tuple(operands))
        if opcode == "bitcast":
            return _bitcast(instruction, HloArray(arrays[0])).instruction
        if opcode not in MULTI_RESULT:
            return Instruction(opcode, without_layout(instruction.shape), tuple(arrays), instruction.attributes)
        if opcode == "map" and self._is_random(instruction):
            # Each element counts on from a start of its own.
            dims = instruction.array.dims
            arrays.append((iota(U64, (instruction.array.size,)).reshape(dims) + counter.next_key()).instruction)
            calls: tuple[Computation, ...] = (self._callee(instruction.calls[0], counts=True),)
        else:
            calls = tuple(map(self._scalar_callee, instruction.calls))
        return _tree(instruction.shape, iter(_results(instruction, arrays, calls, _arrays_of(instruction.shape))))

    def _control_flow(self, instruction: Instruction, operands: list[Tree], counter: _Counter) -> Tree:
        counts = self._is_random(instruction)
        hidden = [counter.next_key().instruction] if counts else []
        shapes = _arrays_of(instruction.shape)
        if instruction.opcode == "while":
            condition, body = instruction.calls
            arrays = _flat(operands[0]) + hidden
            calls = [self._callee(condition, counts, "condition"), self._callee(body, counts, "body")]
            shapes += [key.array for key in hidden]
        else:
            # An array that several branches take is passed once, which lets one of them update it in place.
            shared = list(dict.fromkeys([*_flat(tuple(operands[1:])), *hidden]))
            arrays = _flat(operands[0]) + shared
            calls = [
                self._branch(branch, tree, shared, counts) for branch, tree in zip(instruction.calls, operands[1:])
            ]
        return _tree(instruction.shape, iter(_results(instruction, arrays, tuple(calls), shapes)))

    def _branch(self, branch: Computation, argument: Tree, shared: list[Instruction], counts: bool) -> Computation:
        inside = {array: parameter(number, array.shape) for number, array in enumerate(shared)}
        passed = _tree(branch.parameters[0].shape, (inside[array] for array in _flat(argument)))
        result = self.run(branch, [passed], _Counter(HloArray(inside[shared[-1]]) if counts else None))
        return _computation(inside.values(), _flat(result))

    def _scalar_callee(self, computation: Computation) -> Computation:
        if computation not in self._nested:
            self._nested[computation] = self._callee(computation, counts=False)
        return self._nested[computation]

    def _callee(self, computation: Computation, counts: bool, role: _Role | None = None) -> Computation:
        """`computation` made flat. If it `counts`, it takes the counter last, and a loop's body returns it too."""
        shapes = [array for declared in computation.parameters for array in _arrays_of(without_layout(declared.shape))]
        parameters = [parameter(number, shape) for number, shape in enumerate(shapes + [ArrayShape(U64)] * counts)]
        unused = iter(parameters)
        counter = _Counter(None)
        if counts:
            # A loop gives its condition and its body the same counter, and they must not draw the same numbers.
            counter.value = ~HloArray(parameters[-1]) if role == "condition" else HloArray(parameters[-1])
        results = _flat(self.run(computation, [_tree(p.shape, unused) for p in computation.parameters], counter))
        if counts and role == "body":
            results.append(counter.next_key().instruction)
        return _computation(parameters, results)


def _expansion(instruction: Instruction) -> Computation | None:
    parameters = tuple(parameter(n, without_layout(operand.shape)) for n, operand in enumerate(instruction.operands))
    detached = Instruction(
        instruction.opcode, without_layout(instruction.shape), parameters, instruction.attributes, instruction.calls
    )
    root = EXPANSIONS[instruction.opcode](detached)
    return None if root is detached else Computation(parameters, root)


def _results(
    original: Instruction, operands: list[Instruction], calls: tuple[Computation, ...], shapes: list[ArrayShape]
) -> list[Instruction]:
    shape = TupleShape(tuple(map(without_layout, shapes)))
    flat = Instruction(original.opcode, shape, tuple(operands), original.attributes, calls)
    return [tuple_element(flat, index) for index in range(len(shapes))]


def _computation(parameters: Iterable[Instruction], results: Sequence[Instruction]) -> Computation:
    return Computation(tuple(parameters), tuple_of(results))


def _bitcast(instruction: Instruction, operand: HloArray) -> HloArray:
    stored = operand.transpose(instruction.operands[0].array.major_to_minor).bitcast(instruction.array.element)
    return _from_memory_order(stored.reshape(_as_stored(instruction.array).dims), instruction.array)


def _as_stored(array: ArrayShape) -> ArrayShape:
    return ArrayShape(array.element, tuple(array.dims[axis] for axis in array.major_to_minor))


def _from_memory_order(stored: HloArray, array: ArrayShape) -> HloArray:
    return stored.transpose(map(array.major_to_minor.index, range(array.rank)))


def _flat(tree: Tree) -> list[Instruction]:
    return [tree] if isinstance(tree, Instruction) else list(itertools.chain.from_iterable(map(_flat, tree)))


def _tree(shape: Shape, arrays: Iterator[Instruction]) -> Tree:
    if isinstance(shape, TupleShape):
        return tuple(_tree(element, arrays) for element in shape.elements)
    return () if shape.element is TOKEN else next(arrays)
