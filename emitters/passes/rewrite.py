"""Applies tables of rewrite rules to flat HLO, and merges equal instructions as it goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from emitters.hlo.builder import HloArray
from emitters.hlo.equality import graph_summary, operation_summary
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.invariants import ensure

Replacement: TypeAlias = Instruction | HloArray | None
Rule: TypeAlias = Callable[[Instruction], Replacement]
"""Returns an equivalent graph over the instruction's operands, or None. The new graph is rewritten in turn."""
Rules: TypeAlias = Mapping[str, Sequence[Rule]]
"""A table with the rules for each opcode, in the order in which they are tried."""
AbsorbingRules: TypeAlias = Mapping[str, Callable[[Instruction, int], Replacement]]
"""Rules that fold an operand into its user. Each is called with the position of an operand that has no other user."""

ANY = "*"
"""Stands for every opcode. It can only be the first entry of the first table."""


def rewrite(entry: Computation, *tables: Rules, absorbing: AbsorbingRules | None = None) -> Computation:
    """Return `entry` with the rules applied until none applies, also inside every computation that it calls."""
    return _Rewriter(tables, absorbing or {}).computation(entry)


class _Rewriter:
    def __init__(self, tables: Sequence[Rules], absorbing: AbsorbingRules) -> None:
        self.rules: dict[str, list[Rule]] = {}
        for table in tables:
            for opcode, rules in table.items():
                self.rules.setdefault(opcode, list(self.rules.get(ANY, ()))).extend(rules)
        self.absorbing = absorbing
        self._done: dict[Computation, Computation] = {}
        self._equal: dict[Hashable, Computation] = {}

    def computation(self, original: Computation) -> Computation:
        """Return the rewritten computation. Equal ones become one object, so that their callers compare equal too."""
        if original not in self._done:
            result = Computation(original.parameters, _Graph(self, original).root)
            key = graph_summary(result.parameters, result.instructions()[len(result.parameters) :])
            self._done[original] = self._done[result] = self._equal.setdefault(key, result)
        return self._done[original]


class _Graph:
    """Rewrites one computation, visiting operands before their users. The result is in `root`."""

    def __init__(self, rewriter: _Rewriter, computation: Computation) -> None:
        self._rewriter = rewriter
        self._new = {parameter: parameter for parameter in computation.parameters}
        self._equal: dict[Hashable, Instruction] = {}
        body = computation.instructions()[len(computation.parameters) :]
        self._uses = Counter(operand for user in body for operand in user.operands) if rewriter.absorbing else Counter()
        for instruction in body:
            self._add(instruction)
        self.root = self._new[computation.root]

    def _add(self, original: Instruction) -> None:
        operands = tuple([self._new[operand] for operand in original.operands])
        calls = tuple(map(self._rewriter.computation, original.calls)) if original.calls else ()
        instruction = original
        if operands != original.operands or calls != original.calls:
            instruction = Instruction(original.opcode, original.shape, operands, original.attributes, calls)
        # Two barriers stay two even if their operands are the same, or the work that follows them would be merged.
        # Two unwritten arrays stay two as well, or what is written to both would have to be copied.
        key = (
            original if original.opcode in ("opt-barrier", "unwritten") else (operation_summary(instruction), operands)
        )
        if key not in self._equal:
            replacement = self._replacement(instruction, original)
            if replacement is None:
                self._new[instruction] = result = instruction
            else:
                for new in post_order([replacement], lambda node: () if node in self._new else node.operands):
                    if new not in self._new:
                        self._add(new)
                result = self._new[replacement]
            self._equal[key] = result
        self._new[original] = self._equal[key]

    def _replacement(self, instruction: Instruction, original: Instruction) -> Instruction | None:
        """Return what the first rule that applies makes of `instruction`, if any does."""
        rules = self._rewriter.rules
        for rule in rules.get(instruction.opcode) or rules.get(ANY, []):
            if (replacement := rule(instruction)) is not None:
                return _checked(replacement, instruction, rule)
        if absorb := self._rewriter.absorbing.get(instruction.opcode):
            for position, operand in enumerate(original.operands):
                if self._uses[operand] == 1 and (replacement := absorb(instruction, position)) is not None:
                    return _checked(replacement, instruction, absorb)
        return None


def _checked(replacement: Instruction | HloArray, replaced: Instruction, rule: Callable[..., object]) -> Instruction:
    """Return a rule's result as an instruction. A change of shape is caught here, where the rule is still known."""
    result = replacement.instruction if isinstance(replacement, HloArray) else replacement
    ensure(result.shape == replaced.shape, "the rule {} turns {} into {}", rule.__name__, replaced, result)
    return result
