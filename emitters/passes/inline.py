"""Turns a module into *flat* HLO, which is all that later passes see.

Calls and fusions are inlined, compound operations are expanded, and tokens are dropped. Every array is row-major:
where a layout matters, such as at the entry, it becomes a transpose. Tuples remain in two places only:

- Every computation takes arrays, and its root is a `tuple` of arrays.
- The operations in MULTI_RESULT have a tuple shape even for one result, and only `get-tuple-element` reads them.
  A `while` has one operand for each array of its state, and each branch of a `conditional` takes all its arrays.
  An `opt-barrier` has one operand and one result for each array that passes through it.

Flat HLO is pure, because two hidden values are threaded through the program:

- Random numbers come from a counter, which starts from an extra last parameter of the entry, the seed.
- Each call with a side effect takes the *effects* so far, a scalar whose value means nothing, and gives their
  successor. No later pass can then drop, merge or reorder such calls. The entry, and a loop's condition, return the
  last successor as an extra last result, which has no destination.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from emitters.hlo.builder import HloArray, constant, iota, parameter, tuple_element, tuple_of
from emitters.hlo.external_calls import CallSite, has_side_effect, import_of, is_external
from emitters.hlo.module import Computation, Instruction, Module, callees, post_order
from emitters.hlo.shapes import PRED, TOKEN, U64, ArrayShape, Shape, TupleShape, leaves, without_layout
from emitters.passes.expand import EXPANSIONS
from emitters.passes.external_calls import flatten_external_call
from emitters.passes.layouts import from_stored, stored_shape, to_stored

MULTI_RESULT = frozenset(
    {"conditional", "map", "opt-barrier", "reduce", "reduce-window", "scatter", "sort", "topk", "while"}
    | {"factorize", "matrix-routine"}
)
_FORWARDED = frozenset({"add-dependency", "copy"})
REMOVED = _FORWARDED | {"after-all", "bitcast", "call", "fusion", "rng-key"}
"""The opcodes that this pass removes, besides those that have an expansion."""

Tree: TypeAlias = "Instruction | tuple[Tree, ...]"
"""A value of the module as flat instructions, nested as its tuples are. A token is an empty tuple."""
_Role: TypeAlias = Literal["condition", "body", "scalar"]
_Frame: TypeAlias = Generator[tuple[Computation, Sequence[Tree]], Tree, Tree]


def inline(module: Module) -> Computation:
    inliner = _Inliner(module)
    declared = [array for shape in module.parameter_shapes for array in _arrays_of(shape)]
    stored = [parameter(number, stored_shape(array)) for number, array in enumerate(declared)]
    logical = iter([from_stored(HloArray(value), array).instruction for value, array in zip(stored, declared)])
    hidden = _Hidden()
    if module.entry in inliner.random:
        stored.append(parameter(len(stored), ArrayShape(U64)))
        hidden.counter = HloArray(stored[-1])
    if module.entry in inliner.effectful:
        hidden.effects = constant(PRED, False).instruction
    result = inliner.run(module.entry, [_tree(shape, logical) for shape in module.parameter_shapes], hidden)
    pairs = zip(_flat(result), _arrays_of(module.result_shape))
    results = [to_stored(HloArray(value), array).instruction for value, array in pairs]
    return _computation(stored, [*results, *hidden.effects_if_any()])


@dataclass
class _Hidden:
    """The hidden values at one point of the program. Each is None in a computation that has no use for it."""

    counter: HloArray | None = None
    effects: Instruction | None = None

    @classmethod
    def taken_from(cls, values: Sequence[Instruction], is_random: bool, is_effectful: bool) -> _Hidden:
        """Return the hidden values that end a list of parameters. The counter comes before the effects."""
        counter = HloArray(values[-1 - is_effectful]) if is_random else None
        return cls(counter, values[-1] if is_effectful else None)

    def next_key(self) -> HloArray:
        """Advance the counter, and return a hash of it. This is the generator SplitMix64."""
        assert self.counter is not None
        key = self.counter = self.counter + 0x9E3779B97F4A7C15
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            key = (key ^ (key >> shift)) * multiplier
        return key ^ (key >> 31)

    def effects_if_any(self) -> list[Instruction]:
        return [] if self.effects is None else [self.effects]


class _Inliner:
    def __init__(self, module: Module) -> None:
        self._bodies: dict[Computation, list[Instruction]] = {}
        self._nested: dict[Computation, Computation] = {}
        self._reads: dict[Computation, dict[Instruction, set[int]]] = {}
        self._loop_depth = 0
        self.random: set[Computation] = set()
        self.effectful: set[Computation] = set()
        self._find_hidden_uses(module.entry)

    def _find_hidden_uses(self, entry: Computation) -> None:
        """Note which of the computations that `entry` reaches draw random numbers, and which have side effects."""
        for computation in post_order([entry], callees):
            if any(map(self._is_random, self._body(computation))):
                self.random.add(computation)
            if any(map(self._is_effectful, self._body(computation))):
                self.effectful.add(computation)

    def _is_random(self, instruction: Instruction) -> bool:
        return instruction.opcode == "rng" or not self.random.isdisjoint(instruction.calls)

    def _is_effectful(self, instruction: Instruction) -> bool:
        return has_side_effect(instruction) or not self.effectful.isdisjoint(instruction.calls)

    def _body(self, computation: Computation) -> list[Instruction]:
        if computation not in self._bodies:
            self._bodies[computation] = computation.instructions()[len(computation.parameters) :]
        return self._bodies[computation]

    def run(self, computation: Computation, arguments: Sequence[Tree], hidden: _Hidden) -> Tree:
        """Inline `computation`. Each call in progress is a generator, since calls nest deeper than Python's stack."""
        frames = [self._frame(computation, arguments, hidden)]
        result: Tree | None = None
        while frames:
            try:
                callee, passed = next(frames[-1]) if result is None else frames[-1].send(result)
                frames.append(self._frame(callee, passed, hidden))
                result = None
            except StopIteration as returned:
                frames.pop()
                result = returned.value
        assert result is not None
        return result

    def _frame(self, computation: Computation, arguments: Sequence[Tree], hidden: _Hidden) -> _Frame:
        """Flatten each instruction. To inline a callee, yield it with its arguments, and be sent its result."""
        values = dict(zip(computation.parameters, arguments))
        for instruction in self._body(computation):
            operands = [values[operand] for operand in instruction.operands]
            if instruction.opcode in ("call", "fusion"):
                values[instruction] = yield instruction.calls[0], operands
            elif instruction.opcode in EXPANSIONS and (expansion := self._expansion(instruction, computation)):
                values[instruction] = yield expansion, operands
            else:
                values[instruction] = self._flatten(instruction, operands, hidden)
        return values[computation.root]

    def _expansion(self, instruction: Instruction, parent: Computation) -> Computation | None:
        """Return an instruction's expansion as a computation of its operands, or None if it is to be kept."""
        parameters = tuple(parameter(n, without_layout(each.shape)) for n, each in enumerate(instruction.operands))
        shape, attributes = without_layout(instruction.shape), instruction.attributes
        if is_external(instruction):
            site = CallSite(import_of(instruction), self._loop_depth > 0, self._results_read(parent).get(instruction))
            attributes = {**attributes, "site": site}
        detached = Instruction(instruction.opcode, shape, parameters, attributes, instruction.calls)
        root = EXPANSIONS[instruction.opcode](detached)
        if root is detached:
            return None
        expansion = Computation(parameters, root)
        if any(callee in self.random or callee in self.effectful for callee in instruction.calls):
            self._find_hidden_uses(expansion)  # The expansion may call those from a loop of its own.
        return expansion

    def _results_read(self, computation: Computation) -> dict[Instruction, set[int]]:
        """Return the elements that are read of each tuple, leaving out any tuple that is also used as a whole."""
        if computation not in self._reads:
            reads: dict[Instruction, set[int]] = {}
            whole = {computation.root}
            for user in self._body(computation):
                if user.opcode == "get-tuple-element":
                    reads.setdefault(user.operands[0], set()).add(user.attributes["index"])
                else:
                    whole.update(user.operands)
            self._reads[computation] = {value: read for value, read in reads.items() if value not in whole}
        return self._reads[computation]

    def _flatten(self, instruction: Instruction, operands: list[Tree], hidden: _Hidden) -> Tree:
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
            return hidden.next_key().instruction
        if opcode in ("while", "conditional", "custom-call"):
            return self._with_effects(instruction, operands, hidden)
        arrays = _flat(tuple(operands))
        if opcode == "bitcast":
            return _bitcast(instruction, HloArray(arrays[0])).instruction
        if opcode not in MULTI_RESULT:
            return Instruction(opcode, without_layout(instruction.shape), tuple(arrays), instruction.attributes)
        if opcode == "map" and self._is_random(instruction):
            # Each element gets a counter with a start of its own.
            dims = instruction.array.dims
            arrays.append((iota(U64, (instruction.array.size,)).reshape(dims) + hidden.next_key()).instruction)
            calls: tuple[Computation, ...] = (self._callee(instruction.calls[0], "scalar", is_random=True),)
        else:
            calls = tuple(map(self._scalar_callee, instruction.calls))
        return _tree(instruction.shape, iter(_results(instruction, arrays, calls, _arrays_of(instruction.shape))))

    def _with_effects(self, instruction: Instruction, operands: list[Tree], hidden: _Hidden) -> Tree:
        """Flatten control flow or an external call. If it has effects, its last result is their successor."""
        effects = hidden.effects if self._is_effectful(instruction) else None
        if instruction.opcode == "custom-call":
            results = flatten_external_call(instruction, _flat(tuple(operands)), effects)
        else:
            passed = _Hidden(hidden.next_key() if self._is_random(instruction) else None, effects)
            results = (self._while if instruction.opcode == "while" else self._conditional)(
                instruction, operands, passed
            )
        if effects is not None:
            hidden.effects = results[-1]
        return _tree(instruction.shape, iter(results))

    def _while(self, loop: Instruction, operands: list[Tree], passed: _Hidden) -> list[Instruction]:
        (condition, body), uses = loop.calls, (passed.counter is not None, passed.effects is not None)
        state = _flat(operands[0]) + _hidden_operands(passed)
        self._loop_depth += 1
        calls = self._callee(condition, "condition", *uses), self._callee(body, "body", *uses)
        self._loop_depth -= 1
        return _results(loop, state, calls, [value.array for value in state])

    def _conditional(self, conditional: Instruction, operands: list[Tree], passed: _Hidden) -> list[Instruction]:
        # An array that several branches take is passed once, which lets one of them update it in place.
        shared = [*dict.fromkeys(_flat(tuple(operands[1:]))), *_hidden_operands(passed)]
        calls = []
        for branch, argument in zip(conditional.calls, operands[1:]):
            parameters = [parameter(number, array.shape) for number, array in enumerate(shared)]
            inside = dict(zip(shared, parameters))
            hidden = _Hidden.taken_from(parameters, passed.counter is not None, passed.effects is not None)
            given = _tree(branch.parameters[0].shape, (inside[array] for array in _flat(argument)))
            results = _flat(self.run(branch, [given], hidden))
            calls.append(_computation(parameters, [*results, *hidden.effects_if_any()]))
        shapes = [*_arrays_of(conditional.shape), *(effects.array for effects in passed.effects_if_any())]
        return _results(conditional, _flat(operands[0]) + shared, tuple(calls), shapes)

    def _scalar_callee(self, computation: Computation) -> Computation:
        if computation not in self._nested:
            self._nested[computation] = self._callee(computation, "scalar")
        return self._nested[computation]

    def _callee(
        self, computation: Computation, role: _Role, is_random: bool = False, is_effectful: bool = False
    ) -> Computation:
        """Return `computation` in flat form, with parameters for the hidden values that its caller passes."""
        shapes = [array for declared in computation.parameters for array in _arrays_of(without_layout(declared.shape))]
        shapes += [ArrayShape(U64)] * is_random + [ArrayShape(PRED)] * is_effectful
        parameters = [parameter(number, shape) for number, shape in enumerate(shapes)]
        hidden = _Hidden.taken_from(parameters, is_random, is_effectful)
        if hidden.counter is not None and role == "condition":
            # A loop gives its condition and its body the same counter, and they must not draw the same numbers.
            hidden.counter = ~hidden.counter
        unused = iter(parameters)
        results = _flat(self.run(computation, [_tree(p.shape, unused) for p in computation.parameters], hidden))
        if is_random and role == "body":
            results.append(hidden.next_key().instruction)
        return _computation(parameters, [*results, *hidden.effects_if_any()])


def _hidden_operands(hidden: _Hidden) -> list[Instruction]:
    return [*([] if hidden.counter is None else [hidden.counter.instruction]), *hidden.effects_if_any()]


def _results(
    original: Instruction, operands: list[Instruction], calls: tuple[Computation, ...], shapes: list[ArrayShape]
) -> list[Instruction]:
    """Return each result of the flat form of a multi-result operation."""
    shape = TupleShape(tuple(map(without_layout, shapes)))
    flat = Instruction(original.opcode, shape, tuple(operands), original.attributes, calls)
    return [tuple_element(flat, index) for index in range(len(shapes))]


def _computation(parameters: Iterable[Instruction], results: Sequence[Instruction]) -> Computation:
    return Computation(tuple(parameters), tuple_of(results))


def _bitcast(instruction: Instruction, operand: HloArray) -> HloArray:
    """Return the array that has the same bytes in memory as `operand`, given the layouts of the two."""
    stored = to_stored(operand, instruction.operands[0].array).bitcast(instruction.array.element)
    return from_stored(stored.reshape(stored_shape(instruction.array).dims), instruction.array)


def _arrays_of(shape: Shape) -> list[ArrayShape]:
    return [leaf for leaf in leaves(shape) if leaf.element is not TOKEN]


def _flat(tree: Tree) -> list[Instruction]:
    return [tree] if isinstance(tree, Instruction) else list(itertools.chain.from_iterable(map(_flat, tree)))


def _tree(shape: Shape, arrays: Iterator[Instruction]) -> Tree:
    """Return the next of the `arrays`, nested as `shape` is."""
    if isinstance(shape, TupleShape):
        return tuple(_tree(element, arrays) for element in shape.elements)
    return () if shape.element is TOKEN else next(arrays)
